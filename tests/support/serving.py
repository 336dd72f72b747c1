"""Real servers for tests, in this process or as `lora-cache serve`, on a free loopback port."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import grpc

import lora_cache
from lora_cache import Sampling
from lora_cache.v1.lora_cache_pb2_grpc import LoraCacheStub
from server.access import Access
from server.context import FrontOptions, ServerContext
from server.fronts import Fronts

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "server.cli"]
ENDLESS = Sampling(max_tokens=10**9, ignore_eos=True)  # up to the model's length: far longer than a test waits


def exactly(tokens, **sampling):
    return Sampling(max_tokens=tokens, ignore_eos=True, logprobs=True, **sampling)


def open_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@contextmanager
def serving(model, *, api_key=None, admin_key=None, adapter_root=None, tls=None, client_tls=None, **settings):
    """An engine with these settings, behind `fronts_of`."""
    settings = {"device": "cpu", "device_cache": "64MiB", "host_cache": "64MiB"} | settings
    access = {"api_key": api_key, "admin_key": admin_key, "tls": tls, "client_tls": client_tls}
    with lora_cache.Engine(model, **settings) as engine, fronts_of(engine, adapter_root, **access) as server:
        yield server


@contextmanager
def fronts_of(engine, adapter_root=None, *, api_key=None, admin_key=None, tls=None, client_tls=None, **options):
    """Gives `address`, `http_url`, `http_address`, `fronts`, `context`, `engine`, a `client` that holds the strongest
    key, and a bare `channel` and `stub` that hold none. Any number of these may share an engine.
    """
    context = ServerContext(
        Access(api_key, admin_key), adapter_root and adapter_root.resolve(), FrontOptions(**options)
    )
    context.access.tenants = engine._admin.tenants
    with Fronts("127.0.0.1", 0, http_port=0, context=context, tls=tls) as fronts:
        fronts.serve(engine)
        client = lora_cache.Client(fronts.address, api_key=admin_key or api_key, tls=client_tls)
        with client, open_channel(fronts.address) as channel:
            yield SimpleNamespace(
                address=fronts.address,
                http_url=fronts.http_url,
                http_address=fronts.http_url and fronts.http_url.partition("//")[2],
                fronts=fronts,
                context=context,
                engine=engine,
                client=client,
                channel=channel,
                stub=LoraCacheStub(channel),
            )


@contextmanager
def serve_process(*arguments, command=COMMAND, **popen_options):
    """Runs `lora-cache serve` and gives its process, with `address` set, once it is ready."""
    command = [*command, "serve", "--port", "0", "--http-port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options
    ) as process:
        try:
            line = process.stdout.readline()
            assert "ready" in line, process.stderr.read()
            process.address = line.split()[-1]
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def open_files(folder):
    """Those that this process holds open there, with or without a name."""
    found = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found.append(Path(os.readlink(descriptor)))
    return [path for path in found if path.parent == folder.resolve()]


def wait_for_requests(client, *, running, waiting=0):
    wait_until(lambda: ((stats := client.stats()).running_requests, stats.waiting_requests) == (running, waiting))


def assert_drains(client):
    """Within a few seconds, which an ENDLESS request outlasts, nothing runs and nothing is pinned."""

    def is_drained():
        stats = client.stats()
        busy = (stats.running_requests, stats.waiting_requests, stats.device.pinned_bytes, stats.host.pinned_bytes)
        return not any(busy)

    wait_until(is_drained, seconds=5)


@contextmanager
def left_clean(server):
    """Lends a shared server to one test, and holds the test to leaking nothing."""
    yield server
    for adapter in server.client.list_adapters():
        server.client.delete_adapter(adapter.lora_task_id)
    assert_drains(server.client)
