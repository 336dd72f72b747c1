"""The log-probabilities of a prompt's own tokens, against PEFT."""

from dataclasses import replace

import pytest
import torch

from lora_cache import InvalidArgumentError, Sampling
from tests.support.parity import PROMPT, TOLERANCE, set_overlap, small_engine
from tests.support.tiny import make_adapter, make_model, peft_greedy, peft_prompt_logprobs

SCORED = Sampling(max_tokens=2, ignore_eos=True, prompt_logprobs=True, top_logprobs=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), model, target_modules=["q_proj", "down_proj", "lm_head"])


def assert_scores_equal_peft(completion, model, adapter, prompt):
    expected = peft_prompt_logprobs(model, adapter, prompt)
    own = expected.gather(1, torch.tensor(prompt[1:])[:, None]).flatten()
    assert completion.prompt_logprobs == pytest.approx(own.tolist(), abs=TOLERANCE)
    for likeliest, row in zip(completion.prompt_top_logprobs, expected, strict=True):
        assert list(likeliest.values()) == pytest.approx(row.topk(3).values.tolist(), abs=TOLERANCE)
        assert list(likeliest.values()) == pytest.approx(row[list(likeliest)].tolist(), abs=TOLERANCE)


@pytest.mark.parametrize(("kernels", "ranks"), [("reference", 1), ("cpu", 1), ("triton", 1), ("cpu", 2)])
def test_across_chunks_in_a_mixed_batch_and_after_a_prefix_hit(model, adapter, kernels, ranks):
    with small_engine(model, kernels, tensor_parallel=ranks, max_batch_size=4) as engine:
        engine.upload_adapter(adapter, lora_task_id=1)
        plain = replace(SCORED, prompt_logprobs=False)
        engine.generate(PROMPT, lora_task_id=1, sampling=plain)
        set_overlap(engine, kernels != "reference")
        requests = [(1, plain), (1, SCORED), (None, SCORED)]
        running = [engine.submit(PROMPT, lora_task_id=task_id, sampling=sampling) for task_id, sampling in requests]
        unscored, scored, base = (generation.result() for generation in running)
    assert (unscored.usage.cached_prompt_tokens, unscored.prompt_logprobs) == (32, [])
    assert_scores_equal_peft(scored, model, adapter, PROMPT)
    assert_scores_equal_peft(base, model, None, PROMPT)
    assert scored.token_ids == unscored.token_ids == peft_greedy(model, adapter, PROMPT, 2)[0]


def test_a_long_prompt_gets_no_more_logits_at_once_than_the_workspace_holds(model):
    prompt, rows = (PROMPT * 14)[:512], []
    with small_engine(model, "reference", max_batch_size=2, max_batch_tokens=512) as engine:
        kernels = engine._loop._executor.kernels[0]
        run = kernels.run
        kernels.run = lambda batch, *rest: rows.append(len(batch.output_rows)) or run(batch, *rest)
        completion = engine.generate(prompt, sampling=Sampling(prompt_logprobs=True, prompt_only=True, top_logprobs=3))
        assert set(rows) == {kernels.limits.max_output_rows} == {32}
    assert_scores_equal_peft(completion, model, None, prompt)
    assert (completion.token_ids, completion.finish_reason, completion.usage.output_tokens) == ([], "length", 0)


def test_a_stream_has_the_scores_in_its_first_piece_alone(model):
    with small_engine(model, "cpu") as engine:
        first, *rest = engine.stream(PROMPT, sampling=replace(SCORED, max_tokens=200, top_logprobs=0))
        assert (len(first.prompt_logprobs), first.prompt_top_logprobs) == (len(PROMPT) - 1, [])
        assert not any(piece.prompt_logprobs for piece in rest)
        assert engine.generate(PROMPT[:1], sampling=SCORED).prompt_logprobs == []
        with pytest.raises(InvalidArgumentError, match="prompt_only generates nothing"):
            engine.generate(PROMPT, sampling=replace(SCORED, prompt_only=True))


def test_a_prompt_that_is_not_answered_may_fill_the_models_length(model):
    sampling = Sampling(prompt_logprobs=True, prompt_only=True)
    with small_engine(model, "cpu", max_model_len=32) as engine:
        assert len(engine.generate(PROMPT[:32], sampling=sampling).prompt_logprobs) == 31
        with pytest.raises(InvalidArgumentError, match="has 33 tokens; the limit is 32"):
            engine.generate(PROMPT[:33], sampling=sampling)
        with pytest.raises(InvalidArgumentError, match="no room for an answer"):
            engine.generate(PROMPT[:32])


def test_vllms_count_of_alternatives_is_refused_and_not_ignored():
    with pytest.raises(InvalidArgumentError, match="top_logprobs gives the number"):
        Sampling(prompt_logprobs=5)
