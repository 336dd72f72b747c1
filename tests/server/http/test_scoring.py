"""Scoring a prompt over gRPC and HTTP, compared with PEFT."""

import asyncio

import openai
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lora_cache import AsyncClient, Sampling
from lora_cache.engine import handle_of
from lora_cache.models.tokenizer import Tokenizer
from server.http.openai.logprobs import ScoredToken, for_completion
from server.http.openai.spelling import Spelling, offsets_in_decoded, offsets_in_text
from tests.support.tiny import peft_prompt_logprobs

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired its own /v1/completions.

TEXT = "<s>Two plus two is four, said the owl."
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def encode(server):
    return handle_of(server.engine).models[0].tokenizer.encode


@pytest.fixture
def oracle(long_model, adapter_folders):
    """Gives, for each token but the first, PEFT's log-probability of it and PEFT's likeliest tokens."""

    def score(token_ids, alternatives=0, adapter=adapter_folders[0]):
        table = peft_prompt_logprobs(long_model, adapter, token_ids)
        own = [row[token_id].item() for row, token_id in zip(table, token_ids[1:], strict=True)]
        tops = (row.topk(alternatives) for row in table)
        return own, [dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)) for top in tops]

    return score


def close(values):
    return pytest.approx(values, abs=1e-4)


def echo(api, prompt, **options):
    options = {"model": "tuned", "echo": True, "temperature": 0} | options
    return api.completions.create(prompt=prompt, extra_body={"ignore_eos": True, "return_token_ids": True}, **options)


def test_both_clients_score_a_prompt(api, server, encode, oracle):
    own, likeliest = oracle(encode(TEXT), 3)
    options = {"lora_task_id": 7, "sampling": Sampling(prompt_logprobs=True, top_logprobs=3, max_tokens=5)}

    async def ask():
        async with AsyncClient(server.address) as client:
            return await client.generate(TEXT, **options), await client.submit(TEXT, **options).result_async()

    first, *later = server.client.stream(TEXT, **options)
    assert not any(delta.prompt_logprobs or delta.prompt_top_logprobs for delta in later)
    blocking = server.client.generate(TEXT, **options), server.client.submit(TEXT, **options).result()
    for completion in (first, *blocking, *asyncio.run(ask())):
        assert completion.prompt_logprobs == close(own)
        assert completion.prompt_top_logprobs == [close(each) for each in likeliest]

    (only,) = server.client.stream(TEXT, lora_task_id=7, sampling=Sampling(prompt_logprobs=True, prompt_only=True))
    assert (only.token_ids, only.finish_reason, only.prompt_logprobs) == ([], "length", close(own))


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_echo_scores_the_prompt_and_then_the_answer(api, base, encode, oracle, adapter_folders, max_tokens):
    for model, adapter in (("tuned", adapter_folders[0]), (base, None)):
        for prompt in (TEXT, encode(TEXT)):
            reply = echo(api, prompt, model=model, logprobs=2, max_tokens=max_tokens)
            (choice,) = reply.choices
            assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", max_tokens)
            plain = echo(api, prompt, model=model, echo=False, logprobs=0, max_tokens=max_tokens).choices[0]
            assert choice.text == TEXT + plain.text

            own, likeliest = oracle(encode(TEXT) + choice.token_ids, 2, adapter)
            logprobs = choice.logprobs
            assert logprobs.tokens == ["<s>", *TEXT[3:], *plain.logprobs.tokens]
            in_answer = [len(TEXT) + offset for offset in plain.logprobs.text_offset]
            assert logprobs.text_offset == [0, *range(3, len(TEXT)), *in_answer]
            assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
            assert logprobs.token_logprobs[1:] == close(own)
            for index, expected in enumerate(likeliest, 1):
                top = logprobs.top_logprobs[index]
                assert list(top.values())[:2] == close(list(expected.values()))
                assert top[logprobs.tokens[index]] == logprobs.token_logprobs[index]


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("as_ids", [False, True])
def test_every_choice_echoes_its_own_prompt_streamed_or_not(api, encode, oracle, max_tokens, as_ids):
    texts = ["a", "né 🙂!", "x" * 300]
    prompts = [encode(text) for text in texts] if as_ids else texts
    options = {"n": 2, "logprobs": 1, "max_tokens": max_tokens, "temperature": 1, "seed": 4}
    whole = echo(api, prompts, **options)
    *events, last = echo(api, prompts, stream=True, stream_options={"include_usage": True}, **options)
    assert (whole.usage.completion_tokens, last.usage.completion_tokens) == (6 * max_tokens,) * 2
    assert whole.choices[2].logprobs.text_offset[:9] == [0, 1, 1, 2, 3, 3, 3, 3, 4]
    assert len(whole.choices) == 6
    for choice in whole.choices:
        text = texts[choice.index // 2]
        assert choice.text.startswith(text)
        assert choice.logprobs.token_logprobs[1:] == close(oracle(encode(text) + choice.token_ids)[0])
        pieces = [piece for event in events for piece in event.choices if piece.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert pieces[-1].finish_reason == "length"
        for name in ("tokens", "token_logprobs", "text_offset"):
            streamed = [value for piece in pieces for value in getattr(piece.logprobs, name)]
            assert streamed == close(getattr(choice.logprobs, name))


def test_echo_without_logprobs_and_no_tokens_without_echo(api):
    options = {"model": "tuned", "prompt": "Hi \0", "temperature": 0, "max_tokens": 30}
    expected = "Hi \0" + api.completions.create(**options).choices[0].text
    (choice,) = api.completions.create(**options, echo=True).choices
    assert (choice.text, choice.logprobs) == (expected, None)
    assert (
        "".join(each.choices[0].text for each in api.completions.create(**options, echo=True, stream=True)) == expected
    )

    (choice,) = api.completions.create(**options | {"max_tokens": 0}).choices
    assert (choice.text, choice.finish_reason) == ("", "length")
    (choice,) = api.chat.completions.create(model="tuned", messages=CHAT, max_completion_tokens=0).choices
    assert (choice.message.content, choice.finish_reason) == ("", "length")


def assert_in_vllms_shape(positions, prompt_ids, oracle, alternatives):
    assert positions[0] is None
    for position, token_id, own, top in zip(
        positions[1:], prompt_ids[1:], *oracle(prompt_ids, alternatives), strict=True
    ):
        assert next(iter(position)) == str(token_id)
        assert {int(each): entry["logprob"] for each, entry in position.items()} == close({token_id: own} | top)
        ranks = {token_id: None} | {each: rank for rank, each in enumerate(top, 1)}
        assert {int(each): entry["rank"] for each, entry in position.items()} == ranks


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("for_prompt", "for_answer"), [(0, 3), (20, 1)])
def test_vllms_prompt_logprobs(api, encode, oracle, stream, for_prompt, for_answer):
    extra = {"prompt_logprobs": for_prompt, "return_token_ids": True, "ignore_eos": True}
    options = {"model": "tuned", "max_tokens": 3, "temperature": 0, "stream": stream, "extra_body": extra}

    reply = api.completions.create(prompt=TEXT, logprobs=for_answer, **options)
    first, *later = (each.choices[0] for each in (reply if stream else [reply]))
    assert_in_vllms_shape(first.prompt_logprobs, encode(TEXT), oracle, for_prompt)
    assert "".join(next(iter(each.values()))["decoded_token"] for each in first.prompt_logprobs[1:]) == TEXT[3:]
    assert {len(each) for each in first.logprobs.top_logprobs} == {for_answer}
    assert not any("prompt_logprobs" in each.model_extra for each in later)

    reply = api.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=for_answer, n=2, **options)
    events = list(reply) if stream else [reply]
    (first,) = [each for each in events if "prompt_logprobs" in each.model_extra]
    assert_in_vllms_shape(first.prompt_logprobs, first.choices[0].prompt_token_ids, oracle, for_prompt)
    entries = [entry for each in events for choice in each.choices for entry in choice.logprobs.content]
    assert [len(entry.top_logprobs) for entry in entries] == [for_answer] * 6


def test_a_reply_may_not_repeat_its_prompt_without_limit(api):
    with pytest.raises(openai.BadRequestError, match="3,000,000 prompt tokens and alternatives") as caught:
        echo(api, "x" * 600, n=256, logprobs=20)
    assert caught.value.param == "echo"


def saved(backend, folder):
    backend.add_special_tokens(["<s>", "</s>"])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(folder)


def test_offsets_when_the_tokenizer_adds_tokens_and_a_space_and_normalises(tmp_path):
    pieces = ["<s>", "</s>", "▁café", "▁au", "▁lait"]
    backend = Backend(models.WordLevel({piece: index for index, piece in enumerate(pieces)}))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer, text = saved(backend, tmp_path), "cafe\N{COMBINING ACUTE ACCENT} au lait"
    assert tokenizer.encode(text) == [0, 2, 3, 4, 1]
    assert offsets_in_text(tokenizer, text) == [0, 0, 5, 8, 13]
    for token_ids, decoded, offsets in (([2, 3, 4], "café au lait", [0, 4, 7]), ([0, 2, 3], "<s> café au", [0, 3, 8])):
        assert tokenizer.decode(token_ids, skip_special_tokens=False) == decoded
        assert offsets_in_decoded(Spelling(tokenizer), token_ids) == offsets


def test_offsets_include_the_spaces_that_a_tokenizer_trims_from_its_spans(tmp_path):
    backend = Backend(models.WordLevel({"one": 0, "Ġtwo": 1, "Ġthree": 2}))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    assert offsets_in_text(saved(backend, tmp_path), "one two three") == [0, 3, 7]


@pytest.mark.parametrize(
    ("chosen", "keys"),
    [(0, ["A", "B", "C", "D", "token_id:4"]), (4, ["token_id:0", "B", "C", "D", "A"]), (1, [*"ABCD", "token_id:4"])],
)
def test_alternatives_with_the_same_text_each_keep_their_value(tmp_path, chosen, keys):
    pieces = ["A", "B", "C", "D", "<0x41>"]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    likeliest = {token_id: -1.0 - token_id for token_id in range(5)}
    shown = for_completion(Spelling(Tokenizer(tmp_path)), [ScoredToken(chosen, likeliest[chosen], likeliest)], [0])
    assert list(shown["top_logprobs"][0].items()) == list(zip(keys, likeliest.values(), strict=True))
    assert shown["top_logprobs"][0][shown["tokens"][0]] == likeliest[chosen]
