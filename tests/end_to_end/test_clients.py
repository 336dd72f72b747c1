"""`Client` and `AsyncClient` give what `Engine` gives."""

import asyncio
import inspect
import socket
from dataclasses import replace
from functools import partial

import grpc
import numpy as np
import pytest

from lora_cache import (
    AsyncClient,
    Chat,
    Client,
    DeadlineExceededError,
    Engine,
    InvalidArgumentError,
    LoraCacheError,
    NotFoundError,
    OutputFormat,
    RequestCancelledError,
    Sampling,
    Tier,
    UnavailableError,
    wire,
)
from lora_cache.engine import handle_of
from lora_cache.v1 import lora_cache_pb2 as pb
from server.grpc import intake
from tests.server.http.clients import web_client
from tests.support.serving import ENDLESS, assert_drains, exactly, serving, wait_for_requests, wait_until
from tests.support.tools import ID_OF, QUESTION, TOOLS


class Blocking:
    """Lets one test drive an AsyncClient, or its generation, as it does the others."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        async def call(*arguments, **options):
            result = getattr(self._target, "result_async" if name == "result" else name)(*arguments, **options)
            if inspect.isawaitable(result):
                return await result
            return result and Blocking(result, self._runner)

        return lambda *arguments, **options: self._runner.run(call(*arguments, **options))

    def __iter__(self):
        async def read():
            return [delta async for delta in self._target]

        return iter(self._runner.run(read()))


@pytest.fixture(params=["Client", "AsyncClient"])
def remote(request, server):
    with asyncio.Runner() as runner:
        client = Client(server.address) if request.param == "Client" else Blocking(AsyncClient(server.address), runner)
        yield client
        client.close()


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_the_clients_have_the_engines_methods_and_arguments(kind):
    def arguments(method):
        return [(each.name, each.kind, each.default) for each in inspect.signature(method).parameters.values()]

    names = {"submit", "generate", "stream", "classify", "list_adapters", "stats", "usage", "close"}
    names |= {f"{verb}_adapter" for verb in ("upload", "get", "delete", "pin", "unpin")}
    names |= {"adapter_history", "rollback_adapter", "rename_adapter"}
    assert {name for name in vars(kind) if not name.startswith("_")} == names
    for name in names:
        engine_method = Engine.submit if name in ("generate", "stream") else getattr(Engine, name)
        assert arguments(getattr(kind, name)) == arguments(engine_method)


@pytest.mark.parametrize("prompt", ["Hé 🦜", np.array([5, 6, 7]), [{"role": "user", "content": "Hi"}]], ids=type)
def test_answers_equal_the_engines(server, remote, adapter_folders, prompt):
    remote.pin_adapter(remote.upload_adapter(adapter_folders[0], lora_task_id=3).lora_task_id)
    penalties = {"repetition_penalty": 1.25, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    sampling = exactly(40, temperature=0.75, top_p=0.875, top_k=50, seed=0, top_logprobs=3, logit_bias={9: 2.5})
    options = {"lora_task_id": 3, "sampling": replace(sampling, **penalties)}
    salts = (f"{id(remote)}-{number}" for number in range(4))
    expected = server.engine.generate(prompt, cache_salt=next(salts), **options)
    assert len(expected.top_logprobs) == 40
    assert remote.generate(prompt, cache_salt=next(salts), **options) == expected
    assert remote.submit(prompt, cache_salt=next(salts), **options).result() == expected
    deltas = list(remote.stream(prompt, cache_salt=next(salts), **options))
    assert "".join(delta.text for delta in deltas) == expected.text
    assert [logprob for delta in deltas for logprob in delta.logprobs] == expected.logprobs
    assert deltas[-1].usage == expected.usage


def test_adapters_and_stats_equal_the_engines(server, remote, adapter_folders, monkeypatch):
    monkeypatch.setattr(wire, "MAX_PAGE_SIZE", 2)
    for task_id in range(5):
        uploaded = remote.upload_adapter(adapter_folders[task_id % 4], lora_task_id=task_id, name=f"näme{task_id}")
        assert uploaded == server.engine.get_adapter(task_id) == remote.get_adapter(task_id)
    assert remote.pin_adapter(1, Tier.HOST) == server.engine.get_adapter(1)
    for options in ({}, {"after": 0}, {"limit": 0}, {"limit": 3}, {"after": 1, "limit": 2}, {"after": 4}):
        assert remote.list_adapters(**options) == server.engine.list_adapters(**options)
    assert remote.unpin_adapter(1).pinned_in is None
    assert remote.delete_adapter(1) is None
    found, expected = remote.stats(), server.engine.stats()
    assert (found.device, found.host, found.models) == (expected.device, expected.host, expected.models)


def test_a_name_will_do_wherever_an_id_does(server, remote, adapter_folders):
    for target in (server.engine, remote):
        target.upload_adapter(adapter_folders[1], lora_task_id=0)  # which a name must never fall back on
        task_id = target.upload_adapter(adapter_folders[1], lora_task_id="näme").lora_task_id
        uploaded = target.upload_adapter(adapter_folders[0], lora_task_id="näme", replace=True)
        assert (uploaded.lora_task_id, uploaded.name) == (task_id, "näme")
        with pytest.raises(InvalidArgumentError, match="two names"):
            target.upload_adapter(adapter_folders[0], lora_task_id="näme", name="other")
        assert target.get_adapter("näme") == uploaded and target.list_adapters(after="näme") == []
        assert [version.digest for version in target.adapter_history("näme")] == [uploaded.digest]
        assert target.pin_adapter("näme").pinned_in == Tier.DEVICE and target.unpin_adapter("näme").pinned_in is None
        options = {"lora_task_id": "näme", "sampling": exactly(2)}
        answers = [target.generate("Hi", **options), *target.stream("Hi", **options)]
        assert {answer.adapter_digest for answer in answers} == {uploaded.digest}
        with pytest.raises(InvalidArgumentError, match="classifier"):
            target.classify("Hi", lora_task_id="näme")
        assert target.rename_adapter("näme", "other").lora_task_id == task_id
        target.delete_adapter("other")
        for call in (
            target.delete_adapter,
            target.rollback_adapter,
            partial(target.generate, "Hi"),
        ):
            with pytest.raises(NotFoundError, match="other"):
                call(lora_task_id="other")
        assert [adapter.lora_task_id for adapter in target.list_adapters()] == [0]


def test_n_answers_are_those_that_http_gives(server, remote):
    body = {"model": server.engine.stats().models[0].name, "prompt": "Hi", "max_tokens": 12, "ignore_eos": True}
    with web_client(server) as web:
        choices = web.post("/v1/completions", json=body | {"n": 3, "seed": 5}).json()["choices"]
    expected, options = [choice["text"] for choice in choices], {"sampling": exactly(12, temperature=1, seed=5)}
    assert len(set(expected)) == 3
    for target in (server.engine, remote):
        answers = target.generate("Hi", n=3, **options)
        assert [(answer.index, answer.text) for answer in answers] == list(enumerate(expected))
        assert target.generate("Hi", n=1, **options) == [target.generate("Hi", **options)] == answers[:1]
        deltas = list(target.stream("Hi", n=3, **options))
        assert ["".join(delta.text for delta in deltas if delta.index == index) for index in range(3)] == expected
        assert sorted(delta.index for delta in deltas if delta.usage) == [0, 1, 2]
        with pytest.raises(DeadlineExceededError):
            target.generate("Hi", n=3, sampling=ENDLESS, timeout=0.1)
        assert_drains(server.client)


def test_tools_formats_and_thinking_give_what_the_engine_does(tool_model):
    def without_ids(answer):
        return replace(answer, tool_calls=[replace(call, id="") for call in answer.tool_calls], usage=None)

    call = {"id": "1", "type": "function", "function": {"name": "note", "arguments": "{}"}}
    said = {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]}
    history = [*QUESTION, said, {"role": "tool", "tool_call_id": "1", "content": "Done.", "name": "note"}]
    calling = Chat(history, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    thinking = {ID_OF["<think>"]: 4, ID_OF["</think>"]: 3}
    sampling = Sampling(max_tokens=500, temperature=1, seed=1, logit_bias=thinking)
    choosing = replace(sampling, output_format=OutputFormat(choice=["yes", "no"]))
    with serving(tool_model) as server, asyncio.Runner() as runner:
        targets, answers = (server.engine, server.client, Blocking(AsyncClient(server.address), runner)), []
        for prompt, chosen in ((calling, sampling), (history, choosing)):
            ours, *theirs = ([*map(without_ids, each.generate(prompt, sampling=chosen, n=3))] for each in targets)
            assert theirs == [ours, ours]
            answers.append(ours)
        targets[2].close()
    assert all(each.tool_calls for each in answers[0]) and {each.text for each in answers[1]} <= {"yes", "no"}
    assert any(len(each.reasoning) > 1 for each in answers[0] + answers[1])


def test_n_answers_stream_side_by_side_and_end_together(server):
    for target in (server.engine, server.client):
        seen = set()
        for delta in target.stream("Hi", n=3, sampling=ENDLESS):
            assert delta.finish_reason is None
            if len(seen := seen | {delta.index}) == 3:
                break
        assert_drains(server.client)


def test_a_request_id_reaches_the_log_and_comes_back(server, remote, caplog):
    with caplog.at_level("INFO", "lora_cache"):
        for target, request_id in ((server.engine, "order 1"), (remote, "order 2"), (remote, "")):
            answer = target.generate("Hi", sampling=exactly(1), request_id=request_id)
            assert answer.request_id == request_id or (not request_id and len(answer.request_id) == 32)
            wait_until(lambda answer=answer: answer.request_id in str([*map(vars, caplog.records)]), seconds=5)
            pieces = target.stream("Hi", n=2, sampling=exactly(2), request_id="both")
            assert {piece.request_id for piece in pieces} == {"both"}
    for options in ({"lora_task_id": 404}, {"lora_task_id": 404, "n": 2}, {"sampling": ENDLESS, "timeout": 0.05}):
        with pytest.raises(LoraCacheError) as refusal:
            remote.generate("Hi", request_id="failed", **options)
        assert refusal.value.request_id == "failed"
    with pytest.raises(NotFoundError) as refusal:
        remote.get_adapter(404)
    assert len(refusal.value.request_id) == 32


def test_what_an_earlier_release_would_pass_over_is_an_error(server, remote, adapter_folders, monkeypatch):
    def decode_without_the_new_fields(decode, encoded):
        request = decode(encoded)
        for field in {"adapter_name", "n"} & set(request.DESCRIPTOR.fields_by_name):
            request.ClearField(field)
        return request

    remote.upload_adapter(adapter_folders[0], lora_task_id=0)
    remote.upload_adapter(adapter_folders[1], name="pirate")
    monkeypatch.setattr(intake, "_decode", decode_without_the_new_fields)
    for call in (
        lambda: remote.generate("Hi", lora_task_id="pirate", sampling=exactly(1)),
        lambda: list(remote.stream("Hi", lora_task_id="pirate", sampling=exactly(1))),
        lambda: remote.generate("Hi", n=2, sampling=exactly(1)),
        lambda: remote.delete_adapter("pirate"),
    ):
        with pytest.raises(InvalidArgumentError, match="earlier release"):
            call()
    assert len(remote.list_adapters()) == 2


def test_settings_that_an_earlier_release_would_pass_over_are_an_error(server, remote, monkeypatch):
    monkeypatch.setattr(handle_of(server.engine).models[0], "system_fingerprint", "")  # It sends none.
    messages = [{"role": "user", "content": "Hi"}]
    assert remote.generate(Chat(messages, tools=[]), sampling=Sampling(max_tokens=1, top_k=2, seed=1)).token_ids
    for prompt, settings, names in (
        ("Hi", {"output_format": OutputFormat(regex="a")}, "output_format"),
        ("Hi", {"min_p": 0.5, "skip_special_tokens": False}, "min_p, skip_special_tokens"),
        (Chat(messages, chat_template_kwargs={"brief": True}), {}, "chat_template_kwargs"),
        (Chat(messages, add_generation_prompt=False), {}, "add_generation_prompt"),
    ):
        for call in (remote.generate, remote.stream):
            with pytest.raises(InvalidArgumentError, match=f"earlier release, which does not take {names}$"):
                list(call(prompt, sampling=Sampling(max_tokens=1, **settings)))


def test_grpc_refuses_two_adapters_and_several_answers_in_one_message(server):
    for fields, cause in (({"n": 2}, "GenerateStream"), ({"lora_task_id": 0, "adapter_name": "a"}, "not both")):
        with pytest.raises(grpc.RpcError, match=cause):
            server.stub.Generate(pb.GenerateRequest(prompt="Hi", **fields))


BAD_CALLS = [
    lambda target: target.generate(None),
    lambda target: target.generate(b"bytes"),
    lambda target: target.generate("\ud800"),
    lambda target: target.generate([-1]),
    lambda target: target.generate([1.5]),
    lambda target: target.generate(["a", "b"]),
    lambda target: target.generate([{"role": "user"}]),
    lambda target: target.generate([{"role": "user", "content": None}]),
    lambda target: target.generate("a", lora_task_id=-1),
    lambda target: target.generate("a", lora_task_id="7"),
    lambda target: target.generate("a", lora_task_id=True),
    lambda target: target.generate("a", lora_task_id=""),
    lambda target: target.generate("a", lora_task_id="\ud800"),
    lambda target: target.generate("a", n=0),
    lambda target: target.generate("a", n=257),
    lambda target: target.generate("a", n=True),
    lambda target: target.generate("a", n=2, sampling={}),
    lambda target: target.generate("a", request_id="two\nlines"),
    lambda target: target.generate("a", request_id="x" * 257),
    lambda target: target.generate("a", cache_salt=7),
    lambda target: target.generate("a", sampling=Sampling(max_tokens=-1)),
    lambda target: target.generate("a", sampling=Sampling(top_p=2)),
    lambda target: target.generate("a", sampling=Sampling(seed=2**64)),
    lambda target: target.get_adapter(None),
    lambda target: target.delete_adapter(2**64),
    lambda target: target.list_adapters(limit=-1),
    lambda target: target.pin_adapter(1, "gpu"),
    lambda target: target.pin_adapter(1, None),
    lambda target: target.upload_adapter("/no/such/folder"),
]


@pytest.mark.parametrize("call", BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_bad_arguments_are_refused_as_the_engine_refuses_them(server, remote, call):
    for target in (server.engine, remote):
        with pytest.raises(InvalidArgumentError):
            call(target)


def test_a_request_too_large_to_send_is_not_worth_retrying(remote):
    with pytest.raises(InvalidArgumentError, match="bytes"):
        remote.generate("a" * wire.MAX_REQUEST_BYTES)


def test_a_refusal_reaches_a_client_that_is_still_sending(remote, adapter_folders, tmp_path):
    (tmp_path / "adapter_config.json").write_bytes((adapter_folders[0] / "adapter_config.json").read_bytes())
    with (tmp_path / "adapter_model.safetensors").open("wb") as file:
        file.write((adapter_folders[0] / "adapter_model.safetensors").read_bytes())
        file.truncate(64 << 20)
    for _ in range(20):  # the refusal races with the client's writes
        with pytest.raises(NotFoundError, match="another"):
            remote.upload_adapter(tmp_path, model="another")


def test_cancelling_a_deadline_and_closing_each_end_the_request(server, remote):
    generation = remote.submit("Hello", sampling=ENDLESS)
    remote.stats()  # an AsyncClient's call starts only when its loop runs
    wait_for_requests(remote, running=1)
    generation.cancel()
    generation.cancel()
    with pytest.raises(RequestCancelledError):
        generation.result()
    assert_drains(remote)

    with pytest.raises(DeadlineExceededError):
        remote.generate("Hello", sampling=ENDLESS, timeout=0.1)
    with pytest.raises(DeadlineExceededError):
        list(remote.stream("Hello", sampling=ENDLESS, timeout=0.1))
    assert_drains(remote)
    assert remote.generate("Hello", sampling=exactly(1), timeout=float("inf")).usage.output_tokens == 1

    generation = remote.submit("Hello", sampling=ENDLESS)
    wait_for_requests(remote, running=1)
    remote.close()
    assert_drains(server.client)
    with pytest.raises(UnavailableError, match="closed"):
        remote.stats()


def test_leaving_a_loop_or_cancelling_a_task_ends_the_request(server):
    for _ in server.client.stream("Hello", sampling=ENDLESS):
        break
    assert_drains(server.client)

    async def leave_early():
        async with AsyncClient(server.address) as client:
            async for _ in client.stream("Hello", sampling=ENDLESS):
                break
            for call in (client.generate("Hi", sampling=ENDLESS), client.submit("Hi", sampling=ENDLESS).result_async()):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 0.1)
            await asyncio.to_thread(assert_drains, server.client)

    asyncio.run(leave_early())


@pytest.mark.parametrize("address", ["localhost", "http://localhost:1", "localhost:0", "localhost:70000", ":1", ""])
def test_an_address_is_host_and_port(address):
    with pytest.raises(InvalidArgumentError, match="HOST:PORT"):
        Client(address)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_goes_through_no_proxy(server, monkeypatch, host):
    with socket.socket() as deaf_proxy:
        deaf_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{deaf_proxy.getsockname()[1]}")
        with Client(server.address.replace("127.0.0.1", host)) as client:
            assert client.stats().models
