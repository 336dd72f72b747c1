"""With longrope, a sequence past the original length has other KV at every position, as in transformers' `generate`."""

from dataclasses import replace

import pytest
import torch

from lora_cache import OutputFormat, Sampling
from tests.support.parity import PROMPT, TOLERANCE, set_overlap, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.serving import assert_drains, exactly
from tests.support.tiny import load_model, make_adapter, make_model, peft_greedy, peft_prompt_logprobs

SWITCH = 40
TOKENS = [*PROMPT, *reversed(PROMPT)]
SHORT = TOKENS[: SWITCH - 3]  # Its answer's fourth token is the last that the short frequencies give.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has partial RoPE, as Phi-4-mini does."""
    factors = {"short_factor": [1.0, 1.0, 1.1, 1.2, 1.5, 2.0], "long_factor": [1.2, 2.0, 3.0, 5.0, 9.0, 20.0]}
    rope = {"rope_scaling": {"type": "longrope", **factors}, "original_max_position_embeddings": SWITCH}
    return make_model(tmp_path_factory.mktemp("model"), "phi3", sliding_window=None, partial_rotary_factor=0.75, **rope)


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), model)


@pytest.fixture
def engine(model):
    with small_engine(model, "cpu") as engine:
        yield engine


def assert_greedy(completion, model, adapter, prompt):
    token_ids, logprobs = peft_greedy(model, adapter, prompt, len(completion.token_ids))
    assert (completion.token_ids, completion.logprobs) == (token_ids, pytest.approx(logprobs, abs=TOLERANCE))


def assert_logprobs_of_whole_passes(completion, oracle, prompt):
    """Holds a sampled answer to two passes without a cache: one over its first SWITCH tokens, and one over all."""
    sequence = prompt + completion.token_ids
    assert len(sequence) > SWITCH + 1
    with torch.no_grad():
        short, long = (oracle(input_ids=torch.tensor([each])).logits[0] for each in (sequence[:SWITCH], sequence[:-1]))
    rows = torch.cat([short, long[SWITCH:]])[len(prompt) - 1 :].log_softmax(-1)
    expected = rows[range(len(rows)), completion.token_ids].tolist()
    assert completion.logprobs == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("kernels", "overlaps", "ranks"), [("reference", False, 1), ("cpu", False, 1), ("cpu", True, 1), ("cpu", True, 2)]
)
def test_short_crossing_and_long_requests_in_one_batch(model, adapter, kernels, overlaps, ranks):
    with small_engine(model, kernels, tensor_parallel=ranks) as engine:
        set_overlap(engine, overlaps)
        task_id = engine.upload_adapter(adapter).lora_task_id
        cases = [(length, each) for length in (20, SWITCH - 3, SWITCH, SWITCH + 1, 60) for each in (None, adapter)]
        running = [
            engine.submit(TOKENS[:length], lora_task_id=each and task_id, sampling=exactly(7)) for length, each in cases
        ]
        for (length, each), generation in zip(cases, running, strict=True):
            assert_greedy(generation.result(), model, each, TOKENS[:length])
        assert engine.stats().preemptions == 0
        assert_drains(engine)


@pytest.mark.parametrize("tier", ["device", "host"])
def test_cached_blocks_serve_only_their_own_side_of_the_switch(model, tier):
    def cached_tokens(prompt, tokens):
        if tier == "host":  # This takes every block of the device tier.
            engine.generate([9] * 120, cache_salt=str(next(salts)), sampling=exactly(1))
        completion = engine.generate(prompt, sampling=exactly(tokens))
        assert_greedy(completion, model, None, prompt)
        assert (completion.usage.prompt_tokens, completion.usage.output_tokens) == (len(prompt), tokens)
        return completion.usage.cached_prompt_tokens

    salts = iter(range(100))
    with small_engine(model, "cpu", device_cache="64KiB", max_model_len=128) as engine:
        assert [cached_tokens(SHORT, 2), cached_tokens(TOKENS[:45], 2)] == [0, 0]
        assert [cached_tokens(SHORT, 2), cached_tokens(TOKENS[:45], 2), cached_tokens(SHORT, 7)] == [32, 32, 32]
        other = TOKENS[5 : SWITCH + 2]  # A request that crosses leaves blocks of both kinds.
        assert [cached_tokens(other, 7), cached_tokens(other, 2), cached_tokens(TOKENS[5:55], 2)] == [0, 32, 32]
        assert bool(engine.stats().host.kv_blocks.hits) == (tier == "host")


@pytest.mark.parametrize("length", [SWITCH, SWITCH + 1])
def test_a_prompt_is_scored_by_its_own_length(engine, model, length):
    prompt = TOKENS[:length]
    completion = engine.generate(prompt, sampling=exactly(3, prompt_logprobs=True))
    expected = peft_prompt_logprobs(model, None, prompt)[range(length - 1), prompt[1:]].tolist()
    assert completion.prompt_logprobs == pytest.approx(expected, abs=TOLERANCE)
    assert_greedy(completion, model, None, prompt)


def test_a_classifier_reads_a_prompt_by_its_length(engine, model, tmp_path):
    classifier = make_finetune(tmp_path, model, labels=3)
    task_id, oracle = engine.upload_adapter(tmp_path).lora_task_id, classifier.oracle()
    for prompt in (TOKENS[:SWITCH], TOKENS[: SWITCH + 1]):
        expected = oracle(input_ids=torch.tensor([prompt])).logits[0].tolist()
        assert engine.classify(prompt, lora_task_id=task_id).logits == pytest.approx(expected, abs=TOLERANCE)


def test_an_activated_adapter_starts_at_the_same_token_in_the_long_run(engine, model, tmp_path):
    """PEFT's `generate` is no oracle here: it counts the start from the input's end, and the long run's is longer."""
    activated = make_finetune(tmp_path, model, alora_invocation_tokens=SHORT[20:23])
    completion = engine.generate(SHORT, lora_task_id=engine.upload_adapter(tmp_path).lora_task_id, sampling=exactly(7))
    assert_logprobs_of_whole_passes(completion, activated.oracle(), SHORT)


def test_choices_that_start_after_the_first_has_crossed(model):
    with small_engine(model, "cpu", max_batch_size=1) as engine:
        choices = engine.generate(SHORT, n=3, sampling=exactly(7, temperature=1.0, seed=1))
    assert len({tuple(each.token_ids) for each in choices}) == 3
    for choice in choices:
        assert_logprobs_of_whole_passes(choice, load_model(model), SHORT)


def test_drafts_overlap_and_preemption_change_no_answer(model):
    plain = Sampling(max_tokens=50, allowed_token_ids=(7, 8, 9), temperature=0.3, logprobs=True)
    samplings = [replace(plain, seed=seed, frequency_penalty=0.05 * (seed % 2)) for seed in range(7)]
    samplings.append(Sampling(max_tokens=50, logprobs=True, output_format=OutputFormat(regex="(ab){5}[cd]{30}e")))
    prompts = [TOKENS[index : 2 * index + 14] for index in range(len(samplings))]

    def answers(overlaps, **settings):
        with small_engine(model, "cpu", max_model_len=128, **settings) as engine:
            set_overlap(engine, overlaps)
            running = [engine.submit(prompt, sampling=each) for prompt, each in zip(prompts, samplings, strict=True)]
            return [generation.result() for generation in running], engine.stats()

    expected, _ = answers(False)
    for prompt, completion in zip(prompts, expected, strict=True):
        assert_logprobs_of_whole_passes(completion, load_model(model), prompt)
    assert len(expected[-1].text) == 41 and expected[-1].text.endswith("e")
    for overlaps in (False, True):
        completions, stats = answers(overlaps, speculate=6, device_cache="128KiB")
        assert stats.preemptions and stats.accepted_draft_tokens
        assert [(each.token_ids, each.logprobs) for each in completions] == [
            (each.token_ids, each.logprobs) for each in expected
        ]
