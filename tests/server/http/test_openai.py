"""OpenAI's API, through OpenAI's client."""

import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from lora_cache import InvalidArgumentError
from lora_cache.engine import handle_of
from lora_cache.engine.handle import EngineHandle
from lora_cache.models.tokenizer import Tokenizer
from server.http.body import MAX_REQUEST_BYTES
from server.http.openai.spelling import Spelling
from tests.server.http.clients import refusal, start_post, web_client
from tests.support.serving import assert_drains, exactly, wait_for_requests, wait_until
from tests.support.tiny import EOS, peft_greedy

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired its own /v1/completions

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
WITH_IDS = {"ignore_eos": True, "return_token_ids": True}
ENDLESS = {"model": "tuned", "prompt": "Hi", "max_tokens": 10**9, "ignore_eos": True, "n": 2}


def complete(api, prompt="Hello", *, model="tuned", extra=None, **options):
    return api.completions.create(model=model, prompt=prompt, extra_body=WITH_IDS | (extra or {}), **options)


def chat(api, messages=CHAT, *, extra=None, **options):
    options = {"model": "tuned", "temperature": 0, "max_completion_tokens": 12} | options
    return api.chat.completions.create(messages=messages, extra_body=WITH_IDS | (extra or {}), **options)


def token_of(server, text):
    (token_id,) = handle_of(server.engine).models[0].tokenizer.encode(text)
    return token_id


def test_a_name_an_id_and_the_base_model_equal_peft(api, base, long_model, adapter_folders):
    prompt = [5, 80, 200, 17]
    for names, folder in ((["tuned", "7"], adapter_folders[0]), ([base], None)):
        token_ids, logprobs = peft_greedy(long_model, folder, prompt, 8)
        for name in names:
            answer = complete(api, prompt, model=name, temperature=0, max_tokens=8, logprobs=0)
            Completion.model_validate(answer.to_dict())
            (choice,) = answer.choices
            assert (answer.model, choice.token_ids, choice.finish_reason) == (name, token_ids, "length")
            assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-4)


def test_the_defaults_are_openais(api, server):
    answer = complete(api, seed=3)
    expected = server.client.generate("Hello", lora_task_id=7, sampling=exactly(16, temperature=1, seed=3))
    assert (answer.choices[0].token_ids, answer.choices[0].text) == (expected.token_ids, expected.text)
    assert answer.choices[0].logprobs is None
    # A chat has no limit of its own, where the engine's default is 256.
    unlimited = chat(
        api, max_completion_tokens=None, stop="a", logit_bias={token_of(server, "a"): 100}, extra={"min_tokens": 300}
    )
    assert (unlimited.usage.completion_tokens, unlimited.choices[0].finish_reason) == (300, "stop")


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"temperature": 0.7, "top_p": 0.5}, {"temperature": 0.7, "top_p": 0.5}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"top_k": 3.0}, {"top_k": 3}),
        ({"top_k": -1, "seed": -1}, {"seed": 2**64 - 1}),
        ({"temperature": 0, "presence_penalty": -2}, {"temperature": 0, "presence_penalty": -2}),
        ({"temperature": 0, "frequency_penalty": -2}, {"temperature": 0, "frequency_penalty": -2}),
        ({"repetition_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"logit_bias": {"40": 8}}, {"logit_bias": {40: 8}}),
    ],
)
def test_sampling_reaches_the_engine(api, server, sent, meant):
    def direct(**sampling):
        sampling = exactly(16, **{"temperature": 1, "seed": 5} | sampling)
        return server.client.generate("Hello", lora_task_id=7, sampling=sampling).token_ids

    assert complete(api, extra={"seed": 5} | sent).choices[0].token_ids == direct(**meant) != direct()


def test_each_way_to_stop(api, server):
    letter = token_of(server, "a")
    for options, text, tokens in (
        ({"logit_bias": {EOS: 100}, "extra": {"ignore_eos": False}}, "", 1),
        ({"logit_bias": {letter: 100}, "stop": ["b", "aaa"]}, "", 3),
        ({"logit_bias": {letter: 100}, "extra": {"stop_token_ids": [letter]}}, "", 1),
    ):
        answer = complete(api, **options)
        (choice,) = answer.choices
        assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == (text, "stop", tokens)


def test_batches_and_n_keep_their_order_streamed_or_not(api):
    prompts, options = ["One", "Another", "x" * 3000], {"seed": 1, "n": 2, "max_tokens": 6}
    whole = complete(api, prompts, **options)
    assert [choice.index for choice in whole.choices] == list(range(6))
    token_ids = [choice.token_ids for choice in whole.choices]
    assert token_ids[::2] == [complete(api, each, seed=1, max_tokens=6).choices[0].token_ids for each in prompts]
    assert len(set(map(tuple, token_ids))) == 6
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (3010, 36, 3046)

    as_ids = [choice.prompt_token_ids for choice in whole.choices[::2]]
    *chunks, last = complete(api, as_ids, stream=True, stream_options={"include_usage": True}, **options)
    for expected in whole.choices:
        pieces = [choice for chunk in chunks for choice in chunk.choices if choice.index == expected.index]
        assert "".join(piece.text for piece in pieces) == expected.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], 3046)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_plain_events_carry_the_whole_text_and_nothing_else_changes(api, server):
    awkward = {token_of(server, character): 100 for character in 'a"\\\0\n'}
    options = {"model": "tuned", "max_tokens": 200, "n": 2, "seed": 1, "logit_bias": awkward}
    whole = api.chat.completions.create(messages=CHAT, **options)
    events = list(api.chat.completions.create(messages=CHAT, stream=True, **options))
    assert len({(event.id, event.object, event.model) for event in events}) == 1
    for choice in whole.choices:
        pieces = [piece for event in events for piece in event.choices if piece.index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_usage_counts_cached_tokens_within_a_salt(api):
    def cached(salt):
        return complete(api, "y" * 100, extra={"cache_salt": salt}).usage.prompt_tokens_details.cached_tokens

    assert [cached("first"), cached("first"), cached("second")] == [0, 96, 0]


def test_a_chat_with_logprobs_streamed_or_not(api, server):
    expected = server.client.generate(CHAT, lora_task_id=7, sampling=exactly(12, top_logprobs=3))
    whole = chat(api, logprobs=True, top_logprobs=3)
    ChatCompletion.model_validate(whole.to_dict())
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == expected.text
    for entry, likeliest in zip(entries, expected.top_logprobs, strict=True):
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(sorted(likeliest.values())[::-1])
        assert entry.top_logprobs[0].token == entry.token

    options = {"model": "tuned", "messages": CHAT, "temperature": 0, "max_tokens": 12, "logprobs": True}
    usage = {"continuous_usage_stats": True}
    with api.chat.completions.stream(**options, top_logprobs=3, stream_options=usage, extra_body=WITH_IDS) as stream:
        chunks = [ChatCompletionChunk.model_validate(each.chunk.to_dict()) for each in stream if each.type == "chunk"]
        (joined,) = stream.current_completion_snapshot.choices
    assert (joined.message.role, joined.message.content) == ("assistant", expected.text)
    assert [entry.bytes for entry in joined.logprobs.content] == [entry.bytes for entry in entries]
    assert chunks[0].usage.completion_tokens == len(chunks[0].choices[0].token_ids)
    assert chunks[-1].usage.completion_tokens == 12


def test_a_completions_logprobs_tell_partial_characters_apart(api, server):
    logprobs = complete(api, seed=2, logprobs=20, max_tokens=30).choices[0].logprobs
    for token, logprob, likeliest in zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
        assert likeliest[token] == logprob
        assert len(likeliest) in (20, 21)
    assert any(token.startswith("bytes:\\x") for token in logprobs.tokens)

    only_ascii = {token_of(server, letter): 100 for letter in "abc "} | {EOS: 100}
    (choice,) = complete(api, seed=2, logprobs=0, max_tokens=30, logit_bias=only_ascii).choices
    assert "</s>" in choice.logprobs.tokens
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token == "</s>" or choice.text[offset] == token


def test_tokens_are_spelled_with_their_spaces_and_bytes(server, tmp_path):
    text = "".join(map(chr, range(0x180))) + "€🙂"
    spelling = Spelling(handle_of(server.engine).models[0].tokenizer)
    assert (
        b"".join(spelling.token(each).utf8 for each in handle_of(server.engine).models[0].tokenizer.encode(text))
        == text.encode()
    )

    pieces = ["▁the", "re", "▁", "<0xE2>", "<0x0A>", "\N{REPLACEMENT CHARACTER}"]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    spelling = Spelling(Tokenizer(tmp_path))
    assert [spelling.token(each).utf8 for each in range(6)] == [b" the", b"re", b" ", b"\xe2", b"\n", b"\xef\xbf\xbd"]


def test_messages_as_clients_send_them(api):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    answer = chat(api).choices[0].message
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}, answer.model_dump()]
    meant = [CHAT[0], {"role": "user", "content": "Hel\nlo"}, {"role": "assistant", "content": answer.content}]
    assert chat(api, sent).choices[0].prompt_token_ids == chat(api, meant).choices[0].prompt_token_ids


def test_nulls_and_defaults_of_what_is_not_supported_are_fine(api):
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "store": False, "audio": None}
    assert chat(api, user="me", stop=None, n=1, **neutral).choices == chat(api).choices
    assert complete(api, seed=0, best_of=1, echo=False, suffix=None).choices == complete(api, seed=0).choices


@pytest.mark.parametrize(
    ("call", "sent", "param"),
    [
        (chat, {"echo": True}, "echo"),
        (complete, {"echo": 1}, "echo"),
        (complete, {"prompt_logprobs": -1}, "prompt_logprobs"),
        (chat, {"prompt_logprobs": 21}, "prompt_logprobs"),
        (complete, {"max_tokens": 0, "min_tokens": 1}, "min_tokens"),
        (complete, {"best_of": 3}, "best_of"),
        (complete, {"suffix": "x"}, "suffix"),
        (complete, {"length_penalty": 2}, "length_penalty"),
        (complete, {"temprature": 0}, "temprature"),
        (complete, {"messages": CHAT}, "messages"),
        (complete, {"stream_options": {"more": True}}, "stream_options.more"),
        (complete, {"model": None}, "model"),
        (complete, {"model": 7}, "model"),
        (complete, {"max_tokens": -1}, "max_tokens"),
        (complete, {"max_tokens": True}, "max_tokens"),
        (complete, {"temperature": "1"}, "temperature"),
        (complete, {"temperature": 10**400}, "temperature"),
        (complete, {"stream": "false"}, "stream"),
        (complete, {"logprobs": 21}, "logprobs"),
        (complete, {"logit_bias": {"a": 1}}, "logit_bias"),
        (complete, {"logit_bias": {"1": 10**400}}, "logit_bias"),
        (complete, {"n": 257}, "n"),
        (complete, {"n": 2, "prompt": ["a"] * 129}, "prompt"),
        (complete, {"prompt": CHAT}, "prompt"),
        (complete, {"prompt": ["a", 1]}, "prompt"),
        (chat, {"functions": [{"name": "wave"}]}, "functions"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": [*CHAT * 1000, {"content": "Hi"}]}, "messages[2000].role"),
        (chat, {"messages": ["Hi"]}, "messages[0]"),
        (chat, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (chat, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_a_refusal_names_its_parameter(api, call, sent, param):
    with pytest.raises(openai.BadRequestError) as caught:
        call(api, extra=sent)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert param.removesuffix(".type") in caught.value.body["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff{}", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"model": "7", "prompt": "a", "temperature": NaN}', "temperature"),
        (b'{"model": "7", "prompt": "a", "top_p": 1e999}', "top_p"),
        (b'{"model": "7", "prompt": "\\ud800"}', "surrogate"),
        (b'{"model": "7", "prompt": "a", "stop": [1]}', "stop string"),
        (b'{"model": "7", "prompt": "a", "stop_token_ids": [[1]]}', "stop_token_ids"),
        (b'{"model": "7", "prompt": []}', "empty"),
        (b'{"model": "18446744073709551616", "prompt": "a"}', "lora_task_id"),
        # The first prompt is under way by then, and must not be left running.
        (b'{"model": "7", "prompt": [[1], [259]], "max_tokens": 99999, "ignore_eos": true}', "token id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bodies(api, server, body, cause):
    with web_client(server) as web:
        status, message = refusal(web.post("/v1/completions", content=body))
    assert status == 400
    assert cause in message


def test_bodies_are_bounded(server, monkeypatch):
    with start_post(server, "/v1/completions", b"", length=10**12) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    with web_client(server) as web:
        unannounced = (b" " * 2**20 for _ in range(MAX_REQUEST_BYTES // 2**20 + 1))
        assert refusal(web.post("/v1/completions", content=unannounced))[0] == 413
        assert refusal(web.post("/v1/completions", content=b"[" + b"[]," * 10**6))[0] == 413
    monkeypatch.setattr("server.limits.BODY_SECONDS", 0.05)
    with start_post(server, "/v1/completions", b"{", length=100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["8", "other", "", "tuned"])
def test_an_unknown_model_is_never_the_base_model(api, server, model, stream):
    server.client.delete_adapter(7)
    with pytest.raises(openai.NotFoundError, match="was deleted" if model == "tuned" else "adapter") as caught:
        complete(api, model=model, stream=stream)
    assert caught.value.code == "model_not_found"


def test_models(api, server, base, adapter_folders, monkeypatch):
    monkeypatch.setattr("server.http.openai.routes.MAX_PAGE_SIZE", 2)
    for task_id, name in ((2**64 - 1, ""), (8, "team/ü #1"), (9, "")):
        server.client.upload_adapter(adapter_folders[1], lora_task_id=task_id, name=name)
    with pytest.raises(InvalidArgumentError, match="names the base model"):
        server.client.upload_adapter(adapter_folders[1], name=base)
    listed = list(api.models.list())
    assert [model.id for model in listed] == [base, "tuned", "team/ü #1", "9", str(2**64 - 1)]
    assert [model.parent for model in listed] == [None] + [base] * 4
    assert [api.models.retrieve(model.id) for model in listed] == listed
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("other")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(api, server, stream):
    with start_post(server, "/v1/completions", json.dumps(ENDLESS | {"stream": stream}).encode()):
        wait_for_requests(server.client, running=2)
    assert_drains(server.client)
    wait_until(lambda: server.context.calls == 0)


def test_a_reader_that_never_reads_holds_nobody_up(api, server):
    with start_post(server, "/v1/completions", json.dumps(ENDLESS | {"stream": True, "logprobs": 20}).encode()):
        wait_for_requests(server.client, running=2)
        assert complete(api, max_tokens=300).usage.completion_tokens == 300


def test_a_failure_in_mid_stream_is_an_error_event(api, server, monkeypatch):
    jobs, submit = [], EngineHandle.submit_jobs
    monkeypatch.setattr(EngineHandle, "submit_jobs", lambda handle, new: jobs.extend(new) or submit(handle, new))
    stream = complete(api, max_tokens=10**9, n=2, stream=True)
    next(stream)
    jobs[1].generation.cancel()
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)
