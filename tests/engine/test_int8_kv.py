"""`--kv-dtype int8`, against PEFT with a cache that rounds keys and values in the same way."""

import statistics

import pytest
import torch
from peft import PeftModel
from transformers import DynamicCache

from lora_cache import InvalidArgumentError, LoraCacheError, Sampling
from tests.support.parity import PROMPT, small_engine
from tests.support.serving import exactly
from tests.support.tiny import load_model, make_adapter, make_model

TOKEN_BYTES = 2 * 2 * 2 * (16 + 2)  # The tiny model has two layers, and two KV heads of 16 values.


class RoundingCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        def rounded(heads):
            scales = (heads.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
            return (heads / scales).round() * scales

        return super().update(rounded(keys), rounded(values), *arguments, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("kernels", "ranks"), [("reference", 1), ("cpu", 1), ("cpu", 2)])
@torch.no_grad()
def test_it_equals_peft_with_a_rounding_cache(model, tmp_path, kernels, ranks):
    adapter = make_adapter(tmp_path, model, use_dora=True)
    oracle = PeftModel.from_pretrained(load_model(model), str(adapter)).eval()
    # There are several prompts because a value on the border of two codes may round either way, and spoil one.
    prompts = [PROMPT[first : first + 20] for first in range(7)]
    errors, effects = [], []
    with small_engine(model, kernels, kv_dtype="int8", tensor_parallel=ranks) as engine:
        assert engine.stats().models[0].kv_bytes_per_token == TOKEN_BYTES // ranks
        task_id, sampling = engine.upload_adapter(adapter).lora_task_id, Sampling(max_tokens=1, prompt_logprobs=True)
        for prompt in prompts:
            served = torch.tensor(engine.generate(prompt, lora_task_id=task_id, sampling=sampling).prompt_logprobs)
            for cache, differences in ((RoundingCache(), errors), (DynamicCache(), effects)):
                logprobs = oracle(input_ids=torch.tensor([prompt]), cache=cache).logits[0].log_softmax(-1)
                differences.append((served - logprobs[range(19), prompt[1:]]).abs().max().item())
    assert statistics.median(errors) < 1e-4
    assert min(effects) > 1e-3


def test_blocks_keep_their_scales_through_the_host_tier(model):
    with small_engine(model, "cpu", kv_dtype="int8", device_cache="64tokens") as engine:
        assert engine.stats().device.capacity_bytes == 64 * TOKEN_BYTES
        first = engine.generate(PROMPT, sampling=exactly(4))
        engine.generate([7] * 60, sampling=exactly(2))
        again, host = engine.generate(PROMPT, sampling=exactly(4)), engine.stats().host
    assert host.kv_blocks.hits == 2
    assert host.kv_bytes == host.kv_blocks.resident * 16 * TOKEN_BYTES
    assert again.logprobs == first.logprobs
    assert first.system_fingerprint.endswith("-kv8")


@pytest.mark.parametrize("kernels", ["reference", "cpu", "triton"])
def test_a_head_of_zeros_is_served_and_one_that_is_not_finite_fails(tmp_path, kernels):
    def with_values(name, value):
        folder = make_model(tmp_path / name, num_hidden_layers=1)
        changed = load_model(folder)
        changed.model.layers[0].self_attn.v_proj.weight.data[: 16 if value == 0 else 1] = value
        changed.save_pretrained(folder)
        return folder

    zeros, overflowing = with_values("zeros", 0), with_values("overflowing", torch.finfo().max)
    with small_engine([zeros, overflowing], kernels, kv_dtype="int8") as engine:
        assert len(engine.generate(PROMPT[:3], sampling=exactly(1)).token_ids) == 1
        with pytest.raises(LoraCacheError, match="finite"):
            engine.generate(PROMPT[:3], model=str(overflowing), sampling=exactly(1))


def test_another_kv_dtype_is_refused(model):
    with pytest.raises(InvalidArgumentError, match="--kv-dtype must be one of auto, int8, not 'fp8'"):
        small_engine(model, kv_dtype="fp8")
