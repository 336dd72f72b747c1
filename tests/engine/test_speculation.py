"""Speculation takes fewer steps, and changes no answer."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from lora_cache import Engine, InvalidArgumentError, OutputFormat, Sampling
from server import cli
from tests.server.http.test_metrics import page_when
from tests.support.parity import PROMPT, TOLERANCE, set_overlap, small_engine
from tests.support.serving import assert_drains, serving
from tests.support.tiny import make_adapter, make_model, peft_prompt_logprobs

FEW_TOKENS = (7, 8, 9)  # A random model repeats itself only if it has little to choose from.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    configs = ({"r": 2}, {"r": 5, "modules_to_save": ["lm_head"]})
    return [make_adapter(tmp_path_factory.mktemp("adapter"), model, seed, **each) for seed, each in enumerate(configs)]


def assert_some_drafts_hit_and_some_miss(engine):
    stats = engine.stats()
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert stats.draft_acceptance_rate == stats.accepted_draft_tokens / stats.draft_tokens


@pytest.mark.parametrize(
    ("kernels", "ranks"),
    [("reference", 1), ("cpu", 1), ("triton", 1), ("cpu", 2), pytest.param("triton", 2, marks=pytest.mark.slow)],
)
def test_drafts_are_verified_under_each_requests_own_adapter(model, adapters, kernels, ranks):
    if kernels == "triton" and 0 < torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    prompt, allowed = [7, 7, 7, 8, 7, 7, 8, 8, 8, 7, 8, 7], [7, 8]
    sampling = Sampling(max_tokens=8, logprobs=True, allowed_token_ids=allowed)
    with small_engine(model, kernels, tensor_parallel=ranks, max_batch_size=4, speculate=3) as engine:
        set_overlap(engine, kernels == "triton" or ranks > 1)
        ids = [None, *(engine.upload_adapter(adapter).lora_task_id for adapter in adapters)]
        running = [engine.submit(prompt, lora_task_id=task_id, sampling=sampling) for task_id in ids]
        for adapter, generation in zip((None, *adapters), running, strict=True):
            answer = generation.result()
            expected = peft_prompt_logprobs(model, adapter, prompt + answer.token_ids)[-8:, allowed].max(-1)
            assert answer.token_ids == [allowed[index] for index in expected.indices]
            assert answer.logprobs == pytest.approx(expected.values.tolist(), abs=TOLERANCE)
        assert engine.stats().accepted_draft_tokens


@pytest.mark.parametrize("overlaps", [False, True])
def test_every_answer_is_the_same_to_the_bit(model, adapters, overlaps):
    def answers(engine, samplings):
        running = [
            engine.submit(PROMPT[index : 20 + index], lora_task_id=(None, 0, 1)[index % 3], sampling=sampling)
            for index, sampling in enumerate(samplings)
        ]
        results = [generation.result() for generation in running]
        assert_drains(engine)
        return [replace(each, usage=(each.usage.prompt_tokens, each.usage.output_tokens)) for each in results]

    plain = Sampling(max_tokens=90, allowed_token_ids=FEW_TOKENS, temperature=0.7, logprobs=True, top_logprobs=2)
    samplings = [replace(plain, seed=seed) for seed in range(10)]
    settings = {"device_cache": "256KiB", "max_model_len": 128}
    with small_engine(model, "cpu", **settings) as without, small_engine(model, "cpu", speculate=6, **settings) as on:
        for engine in (without, on):
            for task_id, adapter in enumerate(adapters):
                engine.upload_adapter(adapter, lora_task_id=task_id)
        whole = answers(without, samplings)
        changes = [
            {"temperature": 0},
            {"stop": [whole[1].text[40:52]]},
            {"stop_token_ids": [8], "min_tokens": 45},
            {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.05},
            {"temperature": 0, "frequency_penalty": 0.2, "max_tokens": 33},
            {"top_p": 0.8, "top_k": 2},
            {"prompt_logprobs": True, "logit_bias": {9: 2.0}},
            {"max_tokens": 2},
        ]
        samplings[: len(changes)] = [replace(each, **change) for each, change in zip(samplings, changes, strict=False)]
        expected = answers(without, samplings)
        assert [each.finish_reason for each in expected[:4]] == ["length", "stop", "stop", "length"]
        set_overlap(on, overlaps)
        assert answers(on, samplings) == expected
        assert on.stats().preemptions
        assert_some_drafts_hit_and_some_miss(on)
        assert on.usage()[0].output_tokens == sum(len(each.token_ids) for each in expected)
        assert without.stats().draft_tokens == 0


def test_a_server_reports_its_acceptance_rate(long_model, capsys):
    with serving(long_model, speculate=4) as server:
        sampling = Sampling(max_tokens=60, allowed_token_ids=FEW_TOKENS, temperature=1, seed=0)
        assert len(server.client.generate(PROMPT, sampling=sampling).token_ids) == 60
        assert_some_drafts_hit_and_some_miss(server.client)
        stats = server.client.stats()
        page = page_when(server, lambda page: page("draft_tokens_total") == stats.draft_tokens)
        assert page("accepted_draft_tokens_total") == stats.accepted_draft_tokens
        assert stats.bottleneck == "low_concurrency" and "--speculate and --quantize" in stats.advice
        assert cli.main(["stats", "--server", server.address]) == 0
    assert f"{stats.draft_acceptance_rate:.0%} of {stats.draft_tokens} drafts accepted" in capsys.readouterr().out


def test_a_position_that_cannot_be_sampled_fails_only_an_answer_that_reaches_it(model):
    """After three sevens the format wants a stop token, which it may not have before it is complete."""
    seven, letter = AutoTokenizer.from_pretrained(model).encode("7x")
    sampling = Sampling(max_tokens=9, stop_token_ids=[letter], output_format=OutputFormat(regex="777x"))
    with small_engine(model, "reference", speculate=6) as engine:
        answer = engine.generate([seven] * 20, sampling=replace(sampling, stop=["777"]))
        assert (answer.token_ids, answer.finish_reason) == ([seven] * 3, "stop")
        assert engine.stats().accepted_draft_tokens
        with pytest.raises(InvalidArgumentError, match="allows no token here"):
            engine.generate([seven] * 20, sampling=sampling)


@pytest.mark.parametrize("value", [-1, 33, 1.5, True, "4"])
def test_a_bad_number_of_drafts_is_refused(model, value):
    with pytest.raises(InvalidArgumentError, match="--speculate must be a whole number from 0 to 32"):
        Engine(model, speculate=value)
