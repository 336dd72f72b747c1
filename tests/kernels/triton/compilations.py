"""Runs `compile_ahead` in two processes of its own, where the interpreter is off."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

from tests.support.packed import PACKINGS
from tests.support.paths import ROOT

# The most shared memory that one program may have, from the CUDA programming guide.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
TUNED = [
    f"{model}:{dtype}:{architecture}"
    for dtype in ("float16", "bfloat16")
    for architecture in SHARED_BYTES
    for model in ("llama-3-8b", "qwen2.5-0.5b")
]
OTHERS = ["every-feature:float32:89", "gpt2:float16:89"]
# Packings that differ only in a table's values compile alike.
PACKED = [f"{name}:bfloat16:90" for name in PACKINGS if name != "fp4"]
PACKED += [f"{name}:float16:80" for name in ("int4", "int8", "nf4", "e4m3", "int4-zeros")]
INT8_KV = ["int8-kv:bfloat16:90", "int8-kv:float16:80"]
RARE_FEATURES = ["rare-features:bfloat16:90"]
MIXTURES = ["qwen3-30b-a3b:bfloat16:90", "qwen3-30b-a3b:float16:80"]
# The experts unpack their weights as the other matrices do, so these are only the packings that take most registers.
PACKED_EXPERTS = ["experts-int4:bfloat16:90", "experts-int4-gathered:float16:80", "experts-int8-zeros:bfloat16:90"]
MIXTURE_KERNELS = {
    *("route", "choose_experts", "group_pairs", "multiply_experts", "activate", "combine"),
    *("find_runs", "shrink_experts", "expand_experts"),
}
_VARIANTS = PACKED + INT8_KV + MIXTURES + PACKED_EXPERTS + RARE_FEATURES


class Compilations(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        # The two models share their SGMV kernels, so each half has both.
        halves = TUNED[:6] + OTHERS[:1] + _VARIANTS[::2], TUNED[6:] + OTHERS[1:] + _VARIANTS[1::2]
        self._running = [self._start(cases) for cases in halves]

    def _start(self, cases):
        command = [sys.executable, "-m", "tests.kernels.triton.compile_ahead", *cases]
        root, variables = ROOT, os.environ | {"TRITON_INTERPRET": "0"}
        output, errors = (self.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))  # noqa: SIM115
        process = self.enter_context(subprocess.Popen(command, cwd=root, env=variables, stdout=output, stderr=errors))
        self.callback(process.kill)
        return process, output, errors

    def kernels_by_case(self):
        kernels = []
        for process, output, errors in self._running:
            process.wait()
            output.seek(0)
            errors.seek(0)
            assert process.returncode == 0, errors.read()
            kernels += map(json.loads, output)
        return {case: [kernel for kernel in kernels if kernel["case"] == case] for case in TUNED + OTHERS + _VARIANTS}
