"""The whole engine where copies really run beside the steps, and what it leaves behind."""

import pytest
import torch

from lora_cache import Sampling
from lora_cache.engine import handle_of
from tests.support.parity import PROMPT, TOLERANCE, small_engine
from tests.support.tiny import make_adapter, make_model, peft_greedy

TOKENS = 12


def test_adapters_and_kv_that_churn_through_a_small_tier(tmp_path):
    model = make_model(tmp_path / "model")
    adapters = [make_adapter(tmp_path / str(seed), model, seed, r=3 + 2 * seed) for seed in range(6)]
    expected = [peft_greedy(model, adapter, PROMPT, TOKENS) for adapter in adapters]
    sampling = Sampling(max_tokens=TOKENS, ignore_eos=True, logprobs=True)
    with small_engine(model, "triton", device_cache="256KiB", max_model_len=64) as engine:
        uploads = [engine.upload_adapter(adapter) for adapter in adapters]
        assert sum(each.size_bytes for each in uploads) > handle_of(engine).memory.device_cache_bytes
        running = [engine.submit(PROMPT, lora_task_id=each.lora_task_id, sampling=sampling) for each in uploads * 4]
        for generation, (token_ids, logprobs) in zip(running, expected * 4, strict=True):
            completion = generation.result()
            assert completion.token_ids == token_ids
            assert completion.logprobs == pytest.approx(logprobs, abs=TOLERANCE)


def test_closing_gives_the_memory_back(tmp_path, gpu):
    before_bytes = torch.cuda.memory_reserved(gpu)
    with small_engine(make_model(tmp_path), "triton", device_cache="1GiB") as engine:
        engine.generate(PROMPT, sampling=Sampling(max_tokens=2))
    assert torch.cuda.memory_reserved(gpu) < before_bytes + (256 << 20)
