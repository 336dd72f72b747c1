"""Keys, other sites, health, and the server's start and end, as HTTP shows them."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from lora_cache.engine import handle_of
from server.fronts import Fronts
from tests.server.http.clients import form_of, openai_client, refusal, start_post, web_client
from tests.support.serving import ENDLESS as ENDLESS_SAMPLING
from tests.support.serving import assert_drains, fronts_of, serving, wait_for_requests, wait_until
from tests.test_imports import loaded_packages

CHAT = {"model": "7", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
ENDLESS = CHAT | {"max_tokens": None, "ignore_eos": True}
OPEN = {("GET", path) for path in ("/", "/static/status.css", "/static/status.js", "/static/icon.svg")}
CHANGES = {
    ("POST", "/v1/adapters"),
    ("DELETE", "/v1/adapters/7"),
    ("POST", "/v1/adapters/7/rename"),
    ("POST", "/v1/adapters/7/rollback"),
    ("POST", "/v1/load_lora_adapter"),
    ("POST", "/v1/unload_lora_adapter"),
}


def every_route(context):
    from server.http.app import build_app

    routes = build_app(context).routes
    paths = [each.path_format.format(name=7, version=1) for each in routes]
    return {(method, path) for each, path in zip(routes, paths, strict=True) for method in each.methods - {"HEAD"}}


def test_every_route_takes_the_key_that_it_should(server):
    with fronts_of(server.engine, api_key="reader", admin_key="writer") as keyed, web_client(keyed) as web:

        def routes_refusing(key, words):
            headers = {"authorization": f"Bearer {key}"} if key else {}
            responses = {route: web.request(*route, headers=headers) for route in routes}
            return {route for route, each in responses.items() if each.is_error and words in str(each.json()["error"])}

        routes = every_route(keyed.context)
        assert routes_refusing(None, "needs a key") == routes_refusing("wrong", "not one of") == routes - OPEN
        assert routes_refusing("reader", "key") == routes_refusing("reader", "admin key") == CHANGES
        assert routes_refusing("writer", "key") == set()
        assert web.get("/health").status_code == 200
        with openai_client(keyed, "wrong") as api, pytest.raises(openai.AuthenticationError):
            api.models.list()
        with openai_client(keyed, "reader") as api, pytest.raises(openai.PermissionDeniedError):
            api.delete("/adapters/7", cast_to=object)
        # With a key, any name will do, and so will a caller that has an origin of its own.
        headers = {"host": "llm.example", "origin": "app://editor", "authorization": "Bearer reader"}
        assert web.post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "same-site"},
        {"origin": "http://other.example", "authorization": "Basic c2F2ZWQ="},
        {"origin": "http://rebound.example", "host": "rebound.example"},
        {
            "origin": "http://localhost.rebound.example",
            "host": "localhost.rebound.example",
            "authorization": "Bearer a",
        },
    ],
)
def test_another_sites_page_changes_nothing(api, server, adapter_folders, headers):
    with web_client(server) as web:
        responses = [
            web.post("/v1/adapters", files=form_of(adapter_folders[1]), headers=headers),
            web.post("/v1/unload_lora_adapter", content='{"lora_name": "7"}', headers=headers),
            web.options("/v1/adapters/7", headers=headers),
        ]
        assert [refusal(response)[0] for response in responses] == [403] * 3
        assert [adapter.name for adapter in server.client.list_adapters()] == ["tuned"]
        for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
            own = {"host": host, "origin": f"http://{host}"}
            assert web.post("/v1/chat/completions", json=CHAT, headers=own).is_success


def test_unknown_routes_and_no_documentation_pages(server):
    with web_client(server) as web:
        for path in ("/docs", "/redoc", "/openapi.json", "/v1/embeddings", "/static/..%2fapp.py"):
            assert refusal(web.get(path))[0] == 404
        assert refusal(web.get("/v1/completions"))[0] == 405
        metrics = web.get("/metrics")
    assert metrics.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert "\nvllm:num_requests_running 0" in metrics.text


def test_a_fault_is_logged_and_not_shown(server, monkeypatch, caplog):
    monkeypatch.setattr(server.engine, "list_adapters", lambda **_: {}["private"])
    with web_client(server) as web:
        assert refusal(web.get("/v1/models")) == (500, "the server failed with KeyError; see its log")
    assert "private" in caplog.text
    monkeypatch.undo()


def test_listening_waits_for_neither_pydantic_nor_torch():
    code = "from server.fronts import Fronts\nwith Fronts('localhost', 0, http_port=0): pass"
    assert loaded_packages(code) & {"uvicorn", "pydantic", "torch"} == {"uvicorn"}


def test_from_start_to_stop(api, server, caplog):
    with ThreadPoolExecutor(1) as threads, Fronts("127.0.0.1", 0, http_port=0) as fronts:
        own = SimpleNamespace(http_url=fronts.http_url, http_address=fronts.http_url.partition("//")[2])
        web = web_client(own)
        assert [refusal(web.get(path))[0] for path in ("/health", "/metrics", "/v1/models")] == [503] * 3
        fronts.serve(server.engine)
        assert web.get("/health").status_code == 200

        unread = start_post(own, "/v1/chat/completions", json.dumps(ENDLESS | {"stream": True}).encode())
        unsent = start_post(own, "/v1/chat/completions", b"{", length=100)
        whole = threads.submit(web.post, "/v1/chat/completions", json=ENDLESS)
        wait_for_requests(server.client, running=2)
        wait_until(lambda: fronts.context.calls == 3)
        assert fronts.drain(0) == 3
        assert [refusal(web.get(path))[0] for path in ("/health", "/v1/models")] == [503] * 2
        assert "\nvllm:num_requests_running 2" in web.get("/metrics").text
    assert refusal(whole.result()) == (503, "the server has shut down before the answer was complete: retry")
    assert_drains(server.client)
    assert [record for record in caplog.records if record.levelname != "INFO"] == []
    for each in (web, unread, unsent):
        each.close()


def test_a_full_queue_is_a_rate_limit(long_model):
    with serving(long_model, max_batch_size=1, max_waiting_requests=1) as small, openai_client(small) as api:
        request = {
            "model": handle_of(small.engine).models[0].stats.name,
            "messages": CHAT["messages"],
            "extra_body": {"ignore_eos": True},
        }
        running = small.client.submit("Hi", sampling=ENDLESS_SAMPLING)
        wait_for_requests(small.client, running=1)
        waiting = small.client.submit("Hi", sampling=ENDLESS_SAMPLING)
        wait_for_requests(small.client, running=1, waiting=1)
        with pytest.raises(openai.RateLimitError) as caught:
            api.chat.completions.create(**request)
        waiting.cancel()
        running.cancel()
        assert caught.value.response.headers["retry-after"] == "1"
        assert_drains(small.client)
