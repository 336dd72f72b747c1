"""Launching a step before the last one's tokens are known changes no answer."""

from dataclasses import replace

import pytest
import torch

from lora_cache import InvalidArgumentError, RequestCancelledError, Sampling
from tests.support.parity import PROMPT, TOLERANCE, assert_equal_to_peft, set_overlap, small_engine
from tests.support.serving import ENDLESS, assert_drains
from tests.support.tiny import make_adapter, make_model, make_peft_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("adapter"), model, seed, r=rank) for seed, rank in enumerate((2, 5))]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kernels", ["reference", "cpu", "triton"])
def test_tokens_fed_back_on_the_device_give_pefts_output(model, adapters, kernels, ranks):
    if kernels == "triton" and 0 < torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    with small_engine(model, kernels, tensor_parallel=ranks, max_batch_size=4) as engine:
        set_overlap(engine, True)
        assert_equal_to_peft(engine, model, adapters, prompt=PROMPT[:6], tokens=4)


def test_stops_seeds_penalties_and_preemption_give_the_same_answers(model, adapters):
    def answers(engine, samplings):
        running = [
            engine.submit(PROMPT[index : 20 + index], lora_task_id=(None, 0, 1)[index % 3], sampling=sampling)
            for index, sampling in enumerate(samplings)
        ]
        results = [generation.result() for generation in running]
        assert_drains(engine)
        return [replace(each, usage=each.usage.output_tokens) for each in results]

    penalised = Sampling(
        max_tokens=60,
        ignore_eos=True,
        temperature=1,
        top_p=0.9,
        repetition_penalty=1.5,
        frequency_penalty=1,
        logprobs=True,
    )
    with small_engine(model, "cpu", device_cache="160KiB", max_model_len=128) as engine:
        for task_id, adapter in enumerate(adapters):
            engine.upload_adapter(adapter, lora_task_id=task_id)
        samplings = [replace(penalised, seed=seed) for seed in range(9)]
        whole = answers(engine, samplings)
        samplings[1] = replace(samplings[1], stop_token_ids=[whole[1].token_ids[12]])
        samplings[2] = replace(samplings[2], stop=[whole[2].text[20:23]])
        samplings[3] = replace(samplings[3], stop_token_ids=whole[3].token_ids, min_tokens=7)
        samplings[4] = replace(samplings[4], max_tokens=1)
        samplings[5] = replace(samplings[5], prompt_logprobs=True)
        expected, preemptions = answers(engine, samplings), engine.stats().preemptions
        assert [each.finish_reason for each in expected[:5]] == ["length", "stop", "stop", "stop", "length"]
        set_overlap(engine, True)
        assert answers(engine, samplings) == expected
        assert engine.stats().preemptions > preemptions


def test_a_request_that_is_cancelled_or_overflows_spoils_no_other(model, tmp_path):
    broken = make_peft_model(model)
    for name, parameter in broken.named_parameters():
        if "lora_" in name:
            parameter.data *= 1e25
    broken.save_pretrained(tmp_path)
    sampling = Sampling(max_tokens=40, ignore_eos=True, logprobs=True)
    with small_engine(model, "cpu") as engine:
        engine.upload_adapter(tmp_path, lora_task_id=1)
        expected = engine.generate(PROMPT, sampling=sampling)
        set_overlap(engine, True)
        cancelled, failing = engine.submit(PROMPT, sampling=ENDLESS), engine.submit(PROMPT, lora_task_id=1)
        sound, pieces = engine.submit(PROMPT, sampling=sampling), iter(cancelled)
        next(pieces)
        cancelled.cancel()
        with pytest.raises(RequestCancelledError):
            list(pieces)
        with pytest.raises(InvalidArgumentError, match="not finite"):
            failing.result()
        assert sound.result().logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)
        assert_drains(engine)
