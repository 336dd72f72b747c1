"""Large requests and replies: what is refused before it is decoded, and what stays off the event loop."""

import contextlib
import json
import socket
import threading

import grpc
import pytest

from lora_cache import InvalidArgumentError, ResourceExhaustedError, Sampling, wire
from lora_cache.engine import handle_of
from lora_cache.v1 import lora_cache_pb2 as pb
from server import limits
from server.fronts import Fronts
from server.grpc.front import SERVICE_NAME
from server.http import body, large_replies
from server.http.openai import choices
from tests.server.http.clients import refusal, start_post, web_client
from tests.support.serving import exactly, open_channel, wait_until

MIB = 1 << 20
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def post(server):
    with web_client(server) as web:
        yield lambda path, **request: web.post(path, json={"model": handle_of(server.engine).models[0].name} | request)


def record_threads(monkeypatch, owner, name):
    """Returns a set that gains the name of each thread that calls the function."""
    threads, original = set(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: threads.add(threading.current_thread().name) or original(*given))
    return threads


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_huge_chat_or_bias_map_is_refused_unparsed(server, monkeypatch, encoding):
    monkeypatch.setattr(body, "_YIELDING_DECODER", None)
    requests = {
        "/v1/chat/completions": {"messages": CHAT["messages"] * 130_000},
        "/tokenize": {"messages": CHAT["messages"] * 130_000},
        "/v1/completions": {"prompt": "Hi", "logit_bias": {f"{token}\\": 1 for token in range(500_000)}},
    }
    with web_client(server) as web:
        for path, request in requests.items():
            status, message = refusal(web.post(path, content=json.dumps(request).encode(encoding)))
            assert (status, "strings and keys; the limit is 465,795" in message) == (400, True)


def test_quotes_inside_a_text_do_not_count_as_strings(post):
    assert post("/tokenize", prompt='"' * 1_000_000).json()["count"] >= 1_000_000


def test_huge_grpc_lists_are_refused_before_they_become_objects(server, monkeypatch):
    monkeypatch.setattr(wire, "decode_prompt", None)
    chat = pb.Chat(messages=[pb.Chat.Message()] * 200_000)
    for request, cause in [
        (pb.GenerateRequest(chat=chat), "165,795 items in messages"),
        (pb.GenerateRequest(token_ids={"ids": [300] * 200_000}), "165,795 items in ids"),
        (pb.GenerateRequest(sampling={"logit_bias": dict.fromkeys(range(200_000), 1)}), "165,795 items in logit_bias"),
        (pb.GenerateRequest(prompt="x" * 9 * MIB), "the limit is 8,388,608"),
    ]:
        with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{cause}"):
            server.stub.Generate(request)


def test_a_large_grpc_request_with_every_kind_of_field_reaches_the_engine(client):
    sampling = exactly(1, temperature=0.5, seed=2**63, stop=["a"], stop_token_ids=[258], logit_bias={5: -1.5})
    with pytest.raises(InvalidArgumentError, match="too long: it has 160,000 tokens"):
        client.generate([258] * 160_000, lora_task_id=None, sampling=sampling, cache_salt="salt")


def test_a_bias_map_larger_than_the_vocabulary_is_refused(client):
    with pytest.raises(InvalidArgumentError, match="more logit_bias entries than the model's 259"):
        client.generate("Hi", sampling=Sampling(logit_bias=dict.fromkeys(range(260), 1)))


def test_a_grpc_message_is_measured_before_it_is_parsed():
    with Fronts("127.0.0.1", 0, max_message_bytes=40 * MIB) as fronts, open_channel(fronts.address) as channel:
        for size_bytes, refused in [
            (100, "INVALID_ARGUMENT.*is not valid"),
            (33 * MIB, "INVALID_ARGUMENT.*the request takes 34,603,008 bytes"),
            (41 * MIB, "RESOURCE_EXHAUSTED.*larger than max"),
        ]:
            with pytest.raises(grpc.RpcError, match=f"(?s){refused}"):
                channel.unary_unary(f"/{SERVICE_NAME}/Generate")(bytes(size_bytes))  # Zeros are not a message.


def test_all_bodies_share_one_budget_that_small_requests_do_not_need(server, post, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 2 * MIB)
    large = {"prompt": "Hi", "max_tokens": 1, "user": "x" * 100_000}
    with contextlib.ExitStack() as held:
        for _ in range(2):
            sent = bytes(MIB + limits.SMALL_BODY_BYTES)
            held.enter_context(start_post(server, "/v1/completions", sent, length=31 * MIB))
        wait_until(lambda: server.context.bodies.held_bytes == 2 * MIB)
        status, message = refusal(post("/v1/completions", **large))
        assert (status, "2 MiB together" in message) == (429, True)
        with pytest.raises(ResourceExhaustedError, match="2 MiB together"):
            server.client.generate("x" * 70_000)
        assert post("/v1/completions", prompt="Hi", max_tokens=1).is_success
    wait_until(lambda: server.context.bodies.held_bytes == 0)
    assert post("/v1/completions", **large).is_success


def test_a_request_that_the_engine_has_leaves_the_budget(server):
    request = {"model": handle_of(server.engine).models[0].name, "prompt": "Hi", "max_tokens": 90_000}
    sent = json.dumps(request | {"ignore_eos": True, "user": "x" * MIB}).encode()
    with start_post(server, "/v1/completions", sent):
        wait_until(lambda: server.client.stats().running_requests and not server.context.bodies.held_bytes)


def test_a_large_whole_answer_is_encoded_off_the_event_loop_and_in_steps(server, post, monkeypatch):
    threads, steps, to_json = record_threads(monkeypatch, choices.Choice, "describe"), [], large_replies.to_json
    monkeypatch.setattr(large_replies, "to_json", lambda value: steps.append(len(text := to_json(value))) or text)
    options = {"n": 2, "max_tokens": 600, "ignore_eos": True, "temperature": 0, "logprobs": True, "top_logprobs": 20}
    reply = post("/v1/chat/completions", **CHAT, **options)
    expected = server.client.generate(CHAT["messages"], sampling=exactly(600))
    for choice in reply.json()["choices"]:
        content = choice["logprobs"]["content"]
        assert [each["logprob"] for each in content] == pytest.approx(expected.logprobs)
        assert {len(each["top_logprobs"]) for each in content} == {20}
    assert len(reply.content) > MIB
    assert 0 < max(steps) < len(reply.content) / 8
    assert threads == {"lora-cache-codec_0"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_scored_prompt_is_encoded_in_steps(post, monkeypatch, stream):
    steps, to_json = [], large_replies.to_json
    monkeypatch.setattr(large_replies, "to_json", lambda value: steps.append(len(text := to_json(value))) or text)
    scores = {"echo": True, "logprobs": 20, "prompt_logprobs": 20}
    reply = post("/v1/completions", prompt=[5] * 2000, max_tokens=1, stream=stream, **scores)
    (choice,) = json.loads(reply.text.removeprefix("data: ").partition("\n")[0])["choices"]
    assert (len(choice["prompt_logprobs"]), len(choice["logprobs"]["top_logprobs"])) == (2000, 2001)
    assert 0 < max(steps) < len(reply.content) / 8


def test_a_large_grpc_answer_is_encoded_off_the_event_loop(client, monkeypatch):
    threads = record_threads(monkeypatch, wire, "encode_completion")
    sampling = exactly(1, prompt_logprobs=True, top_logprobs=20)
    for answer in (client.generate([5] * 300, sampling=sampling), client.submit([5] * 300, sampling=sampling).result()):
        assert len(answer.prompt_top_logprobs) == 299
    assert threads == {"lora-cache-codec_0"}


def test_overlapping_stop_strings_and_stray_bytes_give_the_right_text(server):
    tokenizer = handle_of(server.engine).models[0].tokenizer
    letter, *_, stray = tokenizer.encode("a語", add_special_tokens=False)
    stops = [stop for n in range(100, 132) for stop in ("a" * n + "b", "a" + "b" * n)]
    for token_id, character in [(letter, "a"), (stray, "\N{REPLACEMENT CHARACTER}")]:
        answer = server.client.generate("Hi", sampling=exactly(300, stop=stops, logit_bias={token_id: 100}))
        assert answer.text == character * 300


@pytest.mark.parametrize(("size_bytes", "status"), [(60_000, 200), (70_000, 431)])
@pytest.mark.parametrize("ends", [True, False])
def test_headers_have_one_limit_however_they_arrive(server, size_bytes, status, ends):
    host, _, port = server.http_address.partition(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: a\r\nx: " + b"x" * size_bytes + b"\r\n\r\n" * ends)
        if not ends and status == 200:
            server.client.stats()  # By now the server has read the first part.
            connection.sendall(b"\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 %d" % status
