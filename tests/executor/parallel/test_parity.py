"""Several ranks give PEFT's answers, and one rank's."""

from dataclasses import replace

import pytest

from lora_cache import Engine, Tier
from tests.executor.parallel.models import BORDER_PROMPT, Case
from tests.support.parity import PROMPT, TOLERANCE, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.serving import REAL_MODEL, assert_drains, exactly
from tests.support.tiny import FAMILY_CONFIGS, make_adapter

FAMILIES = [*FAMILY_CONFIGS, "internlm2"]


@pytest.fixture(scope="module")
def two_ranks(case_of):
    with small_engine([case_of(family).model for family in FAMILIES], "cpu", tensor_parallel=2) as engine:
        yield engine


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_on_two_ranks(two_ranks, case_of, family):
    case_of(family).assert_equal_to_peft(two_ranks)


@pytest.mark.parametrize("family", ["olmo2", "olmo3"])
def test_saved_norms_that_span_the_heads_of_both_ranks(two_ranks, case_of, tmp_path, family):
    model = case_of(family).model
    norms = make_finetune(tmp_path, model, modules_to_save=["q_norm", "k_norm", "post_feedforward_layernorm"])
    Case(model, [norms.folder]).assert_equal_to_peft(two_ranks)


def test_an_adapter_adds_no_collective(two_ranks, case_of, monkeypatch):
    case, kernels, shapes = case_of(FAMILIES[0]), two_ranks._loop._executor.local.kernels[0], []
    all_reduce = kernels.all_reduce
    monkeypatch.setattr(kernels, "all_reduce", lambda rows: (shapes.append(tuple(rows.shape)), all_reduce(rows)))
    adapter = two_ranks.upload_adapter(case.adapters[0], model=str(case.model))
    for task_id in (None, adapter.lora_task_id):
        two_ranks.generate(PROMPT[:7], model=str(case.model), lora_task_id=task_id, sampling=exactly(1))
    # The embedding, and two for each layer. The last layer goes on with the sampled row alone.
    assert shapes == 2 * [(7, 64), (7, 64), (7, 64), (1, 64), (1, 64)]


def test_four_ranks_repeat_kv_heads_and_sum_alike_in_any_batch(case_of):
    cases = [case_of(family) for family in ("llama", "phi3", "internlm2", "gpt2", "olmo2")]
    with small_engine([case.model for case in cases], "cpu", tensor_parallel=4) as engine:
        for case in cases:
            case.assert_equal_to_peft(engine)
        options = {"model": str(cases[0].model), "sampling": exactly(4)}
        alone = engine.generate(PROMPT, cache_salt="alone", **options)
        together = [engine.submit(PROMPT, cache_salt=str(index), **options) for index in range(3)]
        assert [each.result().logprobs for each in together] == [alone.logprobs] * 3


@pytest.mark.parametrize(
    ("kernels", "families"), [("reference", ["gpt2", "gemma2", "olmo2", "olmo3"]), ("triton", ["gpt2"])]
)
def test_the_other_back_ends(case_of, kernels, families):
    cases = [case_of(family) for family in families]
    with small_engine([case.model for case in cases], kernels, tensor_parallel=2, max_batch_tokens=64) as engine:
        for case in cases:
            case.assert_equal_to_peft(engine)


def assert_same_answers(completions, expected):
    for completion, alone in zip(completions, expected, strict=True):
        assert completion.token_ids == alone.token_ids
        assert completion.logprobs == pytest.approx(alone.logprobs, abs=TOLERANCE)


def test_a_store_outlasts_a_change_of_ranks_and_churns_through_small_tiers(case_of, tmp_path):
    model, store = case_of("llama").model, tmp_path / "store"
    folders = [make_adapter(tmp_path / str(seed), model, seed, r=2 + seed, use_dora=seed % 2) for seed in range(6)]

    def answers(engine):
        running = [engine.submit(BORDER_PROMPT, lora_task_id=index, sampling=exactly(40)) for index in range(6)]
        return [each.result() for each in running]

    with small_engine(model, "cpu", adapter_store=store) as engine:
        whole = [engine.upload_adapter(folder, lora_task_id=index) for index, folder in enumerate(folders)]
        expected = answers(engine)
        engine.delete_adapter(5)

    sizes = {"device_cache": "144KiB", "host_cache": "2MiB", "max_model_len": 128}
    with small_engine(model, "cpu", adapter_store=store, tensor_parallel=2, **sizes) as engine:
        engine.upload_adapter(folders[5], lora_task_id=5)
        listed = engine.list_adapters()
        assert [each.digest for each in listed] == [each.digest for each in whole]
        assert all(
            one.size_bytes / 2 < each.size_bytes < one.size_bytes for each, one in zip(listed, whole, strict=True)
        )
        engine.pin_adapter(1, Tier.DEVICE)
        for _ in range(2):  # the second time, the prompts' KV comes back from the host tier
            assert_same_answers(answers(engine), expected)
        assert [each.size_bytes for each in engine.list_adapters()] == [each.size_bytes for each in listed]
        stats = engine.stats()
        assert stats.preemptions and stats.device.adapters.evictions and stats.host.kv_blocks.hits
        assert Tier.DEVICE in engine.get_adapter(1).tiers
        engine.unpin_adapter(1)
        assert_drains(engine)

    with small_engine(model, "cpu", adapter_store=store) as engine:
        assert engine.get_adapter(5) == replace(whole[5], tiers=(Tier.DISK,))


@pytest.mark.slow
def test_three_ranks_of_the_real_model_equal_one(tmp_path):
    adapters = [
        make_adapter(tmp_path / "plain", REAL_MODEL, r=4, lora_alpha=4, target_modules=["q_proj", "v_proj", "lm_head"]),
        make_adapter(tmp_path / "dora", REAL_MODEL, 1, r=4, lora_alpha=4, use_dora=True),
    ]

    def answers(ranks):
        sizes = {"device_cache": "64MiB", "host_cache": "64MiB", "max_model_len": 128}
        with Engine(REAL_MODEL, device="cpu", dtype="float32", tensor_parallel=ranks, **sizes) as engine:
            ids = [engine.upload_adapter(adapter).lora_task_id for adapter in adapters]
            prompt = [{"role": "user", "content": "Why is the sea salty?"}]
            running = [engine.submit(prompt, lora_task_id=task_id, sampling=exactly(8)) for task_id in (None, *ids)]
            return [each.result() for each in running]

    expected = answers(1)
    assert_same_answers(answers(3), expected)
    assert all(each.logprobs != pytest.approx(expected[0].logprobs, abs=0.05) for each in expected[1:])
