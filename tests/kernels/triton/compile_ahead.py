"""Compiles what a server would launch, for GPUs that are not here, and prints a line of JSON about each kernel.

    python -m tests.kernels.triton.compile_ahead llama-3-8b:bfloat16:90 qwen2.5-0.5b:float16:80

It needs a process of its own, since the other tests switch Triton to its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.triton.backend import TritonKernels
from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.moves import copy_runs
from lora_cache.kernels.triton.program import Launch, flattened
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.sharding import shard_spec
from lora_cache.step.limits import BatchLimits
from tests.kernels.triton.compilations import MIXTURE_KERNELS
from tests.support.kernel_cases import LLAMA_3_8B, QWEN_2_5_0_5B, QWEN_3_30B_A3B, SPECS, make_spec
from tests.support.packed import PACKINGS, packed_spec

MODELS = {
    "llama-3-8b": LLAMA_3_8B,
    "qwen2.5-0.5b": QWEN_2_5_0_5B,
    # Between them, these two take every branch that the first two compile away. The first has Gemma's wide heads.
    "every-feature": make_spec(
        hidden=2304, heads=8, kv_heads=4, head_size=256, mlp=9216, vocab=256000, rotated=96, windows=(512, None),
        head_norms=True, post_norms=True, fused_qkv=True, activation="gelu_tanh", attention_softcap=50.0,
        logit_softcap=30.0,
    ),
    "gpt2": shard_spec(SPECS["gpt2"], 2),
}  # fmt: skip
# Only the kernels that a format changes are compiled for it. They get the sizes of a matrix at run time.
_SMALL = make_spec(hidden=256, heads=2, kv_heads=1, head_size=128, mlp=256, vocab=256, layers=1)
VARIANTS = {name: (packed_spec(_SMALL, name), {"multiply", "add_splits", "unpack"}) for name in PACKINGS}
VARIANTS["int8-kv"] = replace(LLAMA_3_8B, int8_kv=True), {"attend", "expand_heads"}
# This is a shard of OLMo 2 7B's shape, with the other rare features as well.
_RARE = make_spec(
    hidden=4096, heads=32, kv_heads=32, head_size=128, mlp=11008, vocab=100352, layers=1, pre_norms=False,
    post_norms=True, across_heads=True, residual_multiplier=0.5,
    rope={"original_length": 2048, "long_frequencies": (0.5,) * 64, "query_growth": 0.1},
)  # fmt: skip
VARIANTS["rare-features"] = shard_spec(_RARE, 2, 1), {"expand_heads", "add_and_normalise"}
VARIANTS["qwen3-30b-a3b"] = replace(QWEN_3_30B_A3B, layers=QWEN_3_30B_A3B.layers[:1]), MIXTURE_KERNELS
_SMALL_MIXTURE = make_spec(
    hidden=256, heads=2, kv_heads=1, head_size=128, mlp=256, vocab=256, layers=1,
    mixtures=({"count": 8, "active": 2, "renormalised": True},),
)  # fmt: skip
VARIANTS |= {
    f"experts-{name}": (packed_spec(_SMALL_MIXTURE, name), {"multiply_experts", "gather_inputs"}) for name in PACKINGS
}
LIMITS = BatchLimits(max_batch_size=256, max_batch_tokens=8192, max_model_len=4096)


@dataclass
class AbsentGpu:
    """Enough of a driver for Triton to specialise and compile a launch exactly as it would before running it."""

    architecture: int

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def absent(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def absent_packed(spec, module):
    """Stacks are joined on the CPU, so these tensors are there."""
    packing, rows = module.packing, module.inputs if module.path == spec.embedding.path else module.outputs
    codes = torch.empty(rows, packing.columns * packing.bits // 8, dtype=torch.uint8)
    scales = torch.empty(rows, packing.groups, dtype=getattr(torch, packing.scale_dtype))
    zeros = torch.empty(scales.shape, dtype=torch.uint8) if packing.has_zeros else None
    return PackedMatrix(packing, codes, scales, zeros, torch.arange(packing.columns).int() if packing.gathers else None)


def launches(spec, dtype, architecture):
    arena = torch.empty(1 << 36, dtype=torch.uint8, device="meta")
    kernels = TritonKernels(spec, dtype, LIMITS, arena, settings=launch_settings(divmod(architecture, 10)))
    kernels.record(Decoder(kernels, lambda name, shape: absent(shape, dtype), partial(absent_packed, spec)).forward)
    operations = flattened(kernels.operations)
    move = Launch(copy_runs, None, (arena, arena, arena.view(torch.int64)))
    return [*(each for each in operations if isinstance(each, Launch)), move]


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    used = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}
    ptx = compiled.asm["ptx"]
    loads = [
        int(lanes or 1) * int(bits) // 8
        for lanes, bits in re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.\w(\d+)\s", ptx)
    ]
    loads += [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*,\s*(\w+)", ptx)]
    return {
        "kernel": compiled.name,
        "registers": used["REG"],
        "spilled_bytes": used["STACK"] + used["LOCAL"],
        "shared_bytes": compiled.metadata.shared + used["SHARED"],
        "loads_by_bytes": {size: loads.count(size) for size in sorted(set(loads))},
        "tensor_core_instructions": len(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)", ptx)),
        "stages_operands": bool(re.search(r"local_alloc %|local_store", compiled.asm["ttgir"])),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "uses_tf32": ".tf32" in ptx,
    }


def compile_model(spec, dtype, architecture, only=None):
    """A description of each distinct kernel, or of those named in `only`."""
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    distinct = {}
    for launch in launches(replace(spec, layers=spec.layers[:3]), dtype, architecture):
        if only is None or launch.kernel.__name__ in only:
            compiled = launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.options)
            distinct[compiled.hash] = compiled
    return [describe(compiled) for compiled in distinct.values()]


if __name__ == "__main__":
    for case in sys.argv[1:]:
        model, dtype, architecture = case.split(":")
        spec, only = VARIANTS.get(model) or (MODELS[model], None)
        for kernel in compile_model(spec, getattr(torch, dtype), int(architecture), only):
            print(json.dumps({"case": case} | kernel), flush=True)
