"""Decode attention, as compiled for Llama-3-8B, loads the next keys and values while it works on these."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize("architecture", [80, 90])
def test_decode_attention_has_two_buffers_for_keys_and_for_values_and_no_spills(architecture):
    """It takes a process of its own, since the other tests switch Triton to its interpreter."""
    command = [sys.executable, "-m", "tests.kernels.triton.test_pipelining", str(architecture)]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


def check_decode_attention(architecture, int8_kv):
    import torch
    import triton

    from lora_cache.kernels.triton.attention import attend
    from tests.kernels.triton.compile_ahead import LLAMA_3_8B, AbsentGpu, describe, launches

    triton.runtime.driver.set_active(AbsentGpu(architecture))
    every = launches(replace(LLAMA_3_8B, layers=LLAMA_3_8B.layers[:1], int8_kv=int8_kv), torch.bfloat16, architecture)
    (launch,) = [each for each in every if each.kernel is attend and each.arguments[-1].decodes]
    compiled = attend.warmup(*launch.arguments, grid=(1,), **launch.options)
    block = f"{launch.arguments[-1].block_keys}x{LLAMA_3_8B.head_size}x{'i8' if int8_kv else 'bf16'}"
    keys, values = map(int, re.findall(rf"local_alloc +: \(\) -> !ttg.memdesc<(\d+)x{block}", compiled.asm["ttgir"]))
    assert keys >= 2
    assert values >= 2
    assert describe(compiled)["spilled_bytes"] == 0


if __name__ == "__main__":
    for int8_kv in (False, True):
        check_decode_attention(int(sys.argv[1]), int8_kv)
