"""HTTP clients that go to loopback whatever proxy the environment names."""

import functools
import socket
import ssl

import httpx2
import openai


@functools.cache
def _tls_context():
    return ssl.create_default_context()  # loading the authorities takes longer than most tests


def web_client(server, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx2.Client(base_url=server.http_url, headers=headers, trust_env=False, timeout=60, verify=_tls_context())


def openai_client(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.http_url}/v1", api_key=key, max_retries=0, http_client=web_client(server))


def start_post(server, path, body, *, length=None, kind="application/json", method="POST", key=None):
    """An open socket on which this much of a request has been sent."""
    host, _, port = server.http_address.rpartition(":")
    connection = socket.create_connection((host, int(port)), timeout=60)
    head = f"{method} {path} HTTP/1.1\r\nhost: {host}\r\ncontent-type: {kind}\r\n"
    head += f"content-length: {length or len(body)}\r\n" + f"authorization: Bearer {key}\r\n" * bool(key)
    connection.sendall(head.encode() + b"\r\n" + body)
    return connection


def form_of(folder):
    return {
        "config": ("adapter_config.json", (folder / "adapter_config.json").read_bytes()),
        "weights": ("adapter_model.safetensors", (folder / "adapter_model.safetensors").read_bytes()),
    }


def refusal(response):
    """The status and the message, of a body that must have OpenAI's shape."""
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["message"]
