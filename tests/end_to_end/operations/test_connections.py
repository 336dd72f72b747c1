"""Connections that send nothing, servers that answer nothing, and the calls that are left when a server stops."""

import contextlib
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from lora_cache import Client, LoraCacheError, UnavailableError
from lora_cache.client import common
from lora_cache.engine import handle_of
from lora_cache.v1 import lora_cache_pb2 as pb
from server import limits
from server.grpc import front
from server.grpc.front import SERVICE_NAME
from tests.server.http.clients import openai_client, start_post, web_client
from tests.support.serving import ENDLESS, exactly, fronts_of, serve_process, wait_for_requests, wait_until


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), timeout=60)


def read_to_the_end(connection):
    with contextlib.suppress(ConnectionResetError), connection.makefile("rb") as file:
        return file.read()
    return b""


def endless(server):
    model = handle_of(server.engine).models[0].name
    return {"model": model, "messages": [{"role": "user", "content": "Hi"}], "stream": True}


def test_connections_without_a_request_are_closed_and_busy_ones_are_not(server, monkeypatch):
    monkeypatch.setattr(front, "HANDSHAKE_SECONDS", 0.5)
    with fronts_of(server.engine, http_keep_alive=1) as own, contextlib.ExitStack() as held:
        sent = json.dumps(endless(server) | {"stream": False, "ignore_eos": True}).encode()
        held.enter_context(start_post(own, "/v1/chat/completions", sent))
        wait_for_requests(server.client, running=1)
        silent, unfinished, answered = (held.enter_context(connect(own.http_address)) for _ in range(3))
        unfinished.sendall(b"GET /health HTTP/1.1\r\n")
        answered.sendall(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\nGET")
        assert (read_to_the_end(silent), read_to_the_end(unfinished)) == (b"", b"")
        assert read_to_the_end(answered).startswith(b"HTTP/1.1 200")
        read_to_the_end(held.enter_context(connect(own.address)))
        assert server.client.stats().running_requests == 1


def test_at_the_limit_idle_connections_make_room_and_one_line_is_logged(server, monkeypatch, caplog):
    monkeypatch.setattr(limits.ConnectionLimits, "from_open_files", lambda: limits.ConnectionLimits(http=10, grpc=10))
    with fronts_of(server.engine) as own, contextlib.ExitStack() as held, web_client(own) as web:
        silent = [held.enter_context(connect(own.http_address)) for _ in range(30)]
        assert web.get("/health").status_code == 200
        assert {read_to_the_end(each) for each in silent[:20]} == {b""}
    assert ["10 HTTP connections are open" in each.message for each in caplog.records] == [True]


def test_at_the_limit_a_new_connection_waits_for_a_busy_one(server, monkeypatch):
    monkeypatch.setattr(limits.ConnectionLimits, "from_open_files", lambda: limits.ConnectionLimits(http=1, grpc=10))
    with fronts_of(server.engine) as own, web_client(own) as web, ThreadPoolExecutor() as threads:
        with start_post(own, "/v1/completions", b"{", length=2) as busy:
            wait_until(lambda: own.context.calls == 1)
            waiting = threads.submit(web.get, "/health")
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
            busy.sendall(b"}")
            assert busy.recv(12) == b"HTTP/1.1 400"
        assert waiting.result().status_code == 200


def test_a_stream_that_outlasts_the_grace_period_ends_with_an_error_event(server):
    with contextlib.ExitStack() as held:
        with fronts_of(server.engine) as own:
            api = held.enter_context(openai_client(own))
            events = api.chat.completions.create(**endless(server), extra_body={"ignore_eos": True})
            assert own.fronts.drain(0) == 1
        with pytest.raises(openai.APIError, match="has shut down before the answer was complete") as caught:
            list(events)
    assert caught.value.code == "unavailable"


def test_a_drain_waits_for_a_call_that_only_grpc_holds(server):
    def late_request():
        sending.wait(60)
        yield pb.GetCacheStatsRequest().SerializeToString()

    sending = threading.Event()
    with fronts_of(server.engine) as own:
        call = own.channel.stream_unary(f"/{SERVICE_NAME}/GetCacheStats").future(late_request())
        wait_until(lambda: own.fronts._grpc.intake.held_calls)
        assert (own.context.calls, own.fronts.drain(0)) == (0, 1)
        sending.set()
        assert call.code().name == "UNAVAILABLE"
        assert own.fronts.drain(60) == 0


@pytest.mark.parametrize("grace_seconds", [0, 60])
def test_a_stop_under_load_gives_answers_or_unavailable(server, grace_seconds):
    def call():
        while not stopped.is_set():
            try:
                client.generate("Hi", sampling=exactly(2))
                outcomes.append("OK")
            except LoraCacheError as error:
                outcomes.append(error.status)

    outcomes, stopped = [], threading.Event()
    with contextlib.ExitStack() as held:
        with fronts_of(server.engine) as own:
            client, threads = held.enter_context(Client(own.address)), held.enter_context(ThreadPoolExecutor(32))
            held.callback(stopped.set)
            for _ in range(32):
                threads.submit(call)
            wait_until(lambda: len(outcomes) > 100)
            own.fronts.drain(grace_seconds)
        wait_until(lambda: "UNAVAILABLE" in outcomes)
    assert set(outcomes) == {"OK", "UNAVAILABLE"}


def test_a_frozen_server_ends_a_call_with_unavailable(long_model, monkeypatch):
    monkeypatch.setattr(common, "KEEPALIVE_SECONDS", 2)
    flags = ["--device=cpu", "--device-cache=64MiB", "--host-cache=1MiB"]
    with serve_process(long_model, *flags) as process, Client(process.address) as client:
        next(deltas := client.stream("Hi", sampling=ENDLESS, timeout=60))
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UnavailableError, match=r"(?i)ping|keepalive"):
            list(deltas)


def test_a_grpc_request_that_never_arrives_is_timed_out(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.2)
    over = threading.Event()
    call = server.channel.stream_unary(f"/{SERVICE_NAME}/Generate").future(iter(over.wait, True))
    try:
        assert "did not arrive within 0.2 seconds" in call.exception(60).details()
    finally:
        over.set()
