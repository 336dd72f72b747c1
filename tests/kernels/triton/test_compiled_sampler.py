"""The sampler's kernels and the copy kernel, compiled for real GPUs. They are the same for every model and dtype."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.slow
def test_they_fit_and_do_not_spill():
    """It takes a process of its own, since the other tests switch Triton to its interpreter."""
    command = [sys.executable, "-m", "tests.kernels.triton.test_compiled_sampler"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


def check(architecture):
    import torch
    import triton

    from lora_cache.cuda_copy import queue_copy
    from lora_cache.kernels.triton import sampler
    from lora_cache.kernels.triton.launch_table import launch_settings
    from tests.kernels.triton.compilations import SHARED_BYTES
    from tests.kernels.triton.compile_ahead import AbsentGpu, describe

    triton.runtime.driver.set_active(AbsentGpu(architecture))
    kernels, run = [], triton.JITFunction.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            triton.JITFunction, "run", lambda *args, **options: kernels.append(run(*args, **options | {"warmup": True}))
        )
        patch.setattr(torch.cuda, "current_device", lambda: architecture)
        patch.setattr(sampler.DeviceChoices, "wait", lambda choices: None)
        sampler.DeviceSampler(torch.device("cpu"), 1, 128256, launch_settings(divmod(architecture, 10)))
        queue_copy(torch.zeros(1), torch.zeros(1))
    assert [each.name for each in kernels] == ["fill_planes", "set_marks", "choose", "report_logprobs", "copy_words"]
    for kernel in map(describe, kernels):
        print(architecture, kernel)
        assert kernel["spilled_bytes"] == kernel["atomics"] == 0
        assert kernel["shared_bytes"] <= SHARED_BYTES[architecture]


if __name__ == "__main__":
    for each in (80, 89, 90):
        check(each)
