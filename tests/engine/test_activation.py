"""Activated LoRA gives PEFT's output, and shares the base model's KV before its invocation."""

import json
import shutil
from itertools import product

import pytest

from lora_cache import InvalidArgumentError, Sampling
from lora_cache.adapters.activation import first_adapted_position
from server import cli
from tests.support.parity import PROMPT, TOLERANCE, assert_equal_to_peft, set_overlap, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.serving import exactly
from tests.support.tiny import VOCABULARY, make_adapter, make_model, peft_greedy, peft_prompt_logprobs

INVOCATION = [254, 255, 256]  # PROMPT has none of these
# The last occurrence starts at position 21, inside the second block.
INVOKED = [*PROMPT[:5], *INVOCATION, *PROMPT[5:18], *INVOCATION, *PROMPT[18:30]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """Three that start to act on INVOKED at position 21, at a block's edge and at its end; and a plain one."""
    configs = [
        {"alora_invocation_tokens": INVOCATION},
        {"alora_invocation_tokens": INVOKED[16:19], "lora_bias": True, "r": 4},
        {"alora_invocation_tokens": INVOKED[-1:], "target_modules": ["v_proj", "down_proj", "lm_head"]},
        {},
    ]
    return [make_adapter(tmp_path_factory.mktemp("adapter"), model, seed, **each) for seed, each in enumerate(configs)]


@pytest.fixture
def engine(model):
    with small_engine(model, "cpu") as engine:
        yield engine


def edited(adapter, folder, **fields):
    config = shutil.copytree(adapter, folder) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def generate_as_peft(engine, model, adapter, task_id, prompt, tokens=4):
    completion = engine.generate(prompt, lora_task_id=task_id, sampling=exactly(tokens))
    token_ids, logprobs = peft_greedy(model, adapter, prompt, tokens)
    assert (completion.token_ids, completion.logprobs) == (token_ids, pytest.approx(logprobs, abs=TOLERANCE))
    return completion


@pytest.mark.parametrize(
    ("kernels", "overlaps"),
    [("reference", False), ("cpu", False), ("cpu", True), pytest.param("triton", True, marks=pytest.mark.slow)],
)
def test_one_batch_with_a_plain_adapter_and_the_base(model, adapters, kernels, overlaps):
    with small_engine(model, kernels, max_batch_tokens=256 if overlaps else 24) as engine:
        set_overlap(engine, overlaps)
        assert_equal_to_peft(engine, model, adapters, prompt=INVOKED, tokens=3)


@pytest.mark.slow
def test_under_tensor_parallelism(model, adapters):
    with small_engine(model, "cpu", tensor_parallel=2) as engine:
        assert_equal_to_peft(engine, model, adapters, prompt=INVOKED)


@pytest.mark.parametrize("max_batch_tokens", [7, 256])
def test_a_scored_prompt(model, adapters, max_batch_tokens):
    prompt, sampling = INVOKED[8:], Sampling(prompt_logprobs=True, max_tokens=2, ignore_eos=True)
    with small_engine(model, "cpu", max_batch_tokens=max_batch_tokens, max_batch_size=min(128, max_batch_tokens)) as e:
        ids = [e.upload_adapter(adapter).lora_task_id for adapter in adapters]
        running = [e.submit(prompt, lora_task_id=task_id, sampling=sampling) for task_id in ids]
        for adapter, generation in zip(adapters, running, strict=True):
            expected = peft_prompt_logprobs(model, adapter, prompt)[range(len(prompt) - 1), prompt[1:]]
            completion = generation.result()
            assert completion.prompt_logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
            assert completion.token_ids == peft_greedy(model, adapter, prompt, 2)[0]


def test_kv_before_the_invocation_is_shared_every_way(engine, model, adapters):
    ids = [engine.upload_adapter(adapter).lora_task_id for adapter in adapters]

    def cached(index):
        adapter, task_id = (None, None) if index is None else (adapters[index], ids[index])
        return generate_as_peft(engine, model, adapter, task_id, INVOKED).usage.cached_prompt_tokens

    # The first adapter leaves one block of the base's, and the base leaves the next.
    assert [cached(index) for index in (0, None, 1, 2, 3, 0)] == [0, 16, 16, 32, 0, 32]


def test_the_same_tokens_are_other_kv_when_the_invocation_comes_again(engine, model, adapters):
    task_id = engine.upload_adapter(adapters[0]).lora_task_id
    generate_as_peft(engine, model, adapters[0], task_id, INVOKED)
    again = generate_as_peft(engine, model, adapters[0], task_id, [*INVOKED, *INVOCATION])
    assert again.usage.cached_prompt_tokens == 16


def test_without_the_invocation_the_base_answers_even_if_it_generates_one(engine, model, adapters, tmp_path):
    base = engine.generate(PROMPT, sampling=exactly(8))
    adapter = edited(adapters[0], tmp_path / "adapter", alora_invocation_tokens=base.token_ids[:2])
    completion = generate_as_peft(engine, model, adapter, engine.upload_adapter(adapter).lora_task_id, PROMPT, 8)
    assert (completion.logprobs, completion.usage.cached_prompt_tokens) == (base.logprobs, 32)


def test_after_preemption_eviction_and_a_restart(model, adapters, tmp_path):
    settings = {"adapter_store": tmp_path, "device_cache": "120KiB", "host_cache": "100KiB", "watermark": "0"}
    with small_engine(model, "cpu", **settings) as engine:
        uploaded = [engine.upload_adapter(adapter) for adapter in adapters]
    with small_engine(model, "cpu", **settings) as engine:
        for index in (0, 1, 3, 2, 0):
            completion = generate_as_peft(engine, model, adapters[index], uploaded[index].lora_task_id, INVOKED)
            assert completion.adapter_digest == uploaded[index].digest
        assert engine.stats().host.adapters.evictions

        prompts, options = [[first, *INVOKED[12:26]] for first in range(10, 14)], {"sampling": exactly(30)}
        running = [engine.submit(each, lora_task_id=uploaded[0].lora_task_id, **options) for each in prompts]
        for prompt, generation in zip(prompts, running, strict=True):
            expected = peft_greedy(model, adapters[0], prompt, 30)[1]
            assert generation.result().logprobs == pytest.approx(expected, abs=TOLERANCE)
        assert engine.stats().preemptions


def test_the_digest_covers_the_invocation(engine, adapters, tmp_path):
    def digest(index, tokens):
        return engine.upload_adapter(edited(adapters[3], tmp_path / str(index), alora_invocation_tokens=tokens)).digest

    plain, empty, *activated = (digest(*each) for each in enumerate((None, [], [1, 23], [12, 3])))
    assert plain == empty
    assert len({plain, *activated}) == 3


@pytest.mark.parametrize(
    ("trained", "fields", "message"),
    [
        *(({}, {"alora_invocation_tokens": each}, "token ids from 0 to 258") for each in ("<go>", 5, [True], [-1])),
        ({}, {"alora_invocation_tokens": [VOCABULARY]}, "token ids from 0 to 258"),
        ({}, {"alora_invocation_tokens": [5] * 1025}, "at most 1024"),
        ({}, {"task_type": None}, "only for CAUSAL_LM"),
        ({"use_dora": True}, {}, "so is use_dora"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, {}, "targets the embedding"),
    ],
)
def test_refusals(engine, model, tmp_path, trained, fields, message):
    adapter = make_adapter(tmp_path / "trained", model, **trained)
    with pytest.raises(InvalidArgumentError, match=message):
        engine.upload_adapter(edited(adapter, tmp_path / "edited", **{"alora_invocation_tokens": [5]} | fields))


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["norm"]},
        {"trainable_token_indices": [5]},
        {"bias": "all"},
        {"vocab_size": VOCABULARY + 1},
        {"vocab_size": VOCABULARY + 1, "alora_invocation_tokens": [VOCABULARY]},
    ],
)
def test_what_would_act_before_the_invocation_is_refused(tmp_path, options):
    model = make_model(tmp_path / "model", attention_bias=True)
    finetune = make_finetune(tmp_path / "adapter", model, **{"alora_invocation_tokens": INVOCATION} | options)
    with small_engine(model) as engine, pytest.raises(InvalidArgumentError, match="before the invocation too"):
        engine.upload_adapter(finetune.folder)


def test_the_check_command_shows_the_invocation(model, adapters, capsys):
    command = ["adapters", "check", str(adapters[0]), "--model", str(model)]
    assert cli.main(command) == 0
    assert f"from the tokens {INVOCATION}" in capsys.readouterr().out
    assert cli.main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["invocation_tokens"] == INVOCATION


def test_the_search_finds_the_last_occurrence_of_whole_tokens():
    for prompt, invocation in product(product((1, 11, 2), repeat=5), ([1], [1, 1], [11, 1], [1, 2, 1], [1] * 6)):
        starts = [start for start in range(5) if list(prompt[start : start + len(invocation)]) == invocation]
        assert first_adapted_position(prompt, invocation) == max(starts, default=None)
