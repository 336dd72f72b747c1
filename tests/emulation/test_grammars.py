"""Output formats on the CUDA path, where the device samples and the steps overlap."""

import re

from lora_cache import Engine, OutputFormat, Sampling
from tests.support.emulation.gpus import H100


def test_the_device_samples_under_each_requests_own_masks(model, machine):
    patterns = ["(ab){3}[0-9]", "[x-z]{3}"]
    samplings = [
        Sampling(output_format=OutputFormat(regex=pattern), temperature=index, seed=0)
        for index, pattern in enumerate(patterns)
    ]
    sizes = {"device_cache": "104KiB", "host_cache": "1MiB", "max_model_len": 64, "max_batch_size": 4}
    with Engine(model, device=H100, dtype="bfloat16", max_batch_tokens=64, speculate=2, **sizes) as engine:
        running = [engine.submit("abababab", sampling=each) for each in (*samplings, Sampling(max_tokens=3))]
        *held, free = (generation.result().text for generation in running)
    assert all(map(re.fullmatch, patterns, held))
    assert not any(re.match(pattern, free) for pattern in patterns)
