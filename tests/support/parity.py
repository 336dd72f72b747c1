"""Compares an engine with transformers + PEFT."""

import pytest

from lora_cache import Engine, Sampling
from tests.support.tiny import peft_greedy

TOLERANCE = 1e-3
# Longer than the tiny models' windows, than a KV block, and than `small_engine` takes in one step.
PROMPT = [3 + (index * index * 7 + index) % 250 for index in range(37)]


def small_engine(model, kernels="reference", **settings):
    sizes = {"device_cache": "16MiB", "host_cache": "16MiB", "max_batch_tokens": 24, "max_batch_size": 16}
    device = "auto" if kernels == "triton" else "cpu"  # with a GPU at hand, Triton does not interpret
    return Engine(model, device=device, dtype="float32", kernels=kernels, **sizes | settings)


def set_overlap(engine, overlaps):
    """A GPU overlaps its steps and a CPU does not, but every back end must be right either way."""
    engine._loop._executor.overlaps = overlaps


def assert_equal_to_peft(engine, model, adapters, *, uploads=None, prompt=PROMPT, tokens=5):
    """Runs the base model and the adapters together. `uploads` are the same adapters in another form."""
    ids = [engine.upload_adapter(source).lora_task_id for source in uploads or adapters]
    expected = [peft_greedy(model, adapter, prompt, tokens) for adapter in (None, *adapters)]
    sampling = Sampling(max_tokens=tokens, ignore_eos=True, logprobs=True)
    running = [engine.submit(prompt, lora_task_id=task_id, sampling=sampling) for task_id in (None, *ids)]
    for adapter, generation, (token_ids, logprobs) in zip((None, *adapters), running, expected, strict=True):
        completion = generation.result()
        assert completion.token_ids == token_ids, adapter
        assert completion.logprobs == pytest.approx(logprobs, abs=TOLERANCE), adapter
        if adapter is not None:
            assert logprobs != pytest.approx(expected[0][1], abs=20 * TOLERANCE), f"{adapter} changes nothing"
