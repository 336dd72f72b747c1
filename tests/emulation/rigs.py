"""The compiled kernels on a stand-in GPU, beside the reference on the CPU."""

from functools import partial

import torch

from lora_cache.kernels.reference import ReferenceKernels
from lora_cache.kernels.triton.backend import TritonKernels
from tests.support.emulation.gpus import H100
from tests.support.kernel_cases import LIMITS, SPECS, Rig

# Each model shape, dtype and GPU takes over ten seconds to compile, so tests share this one where they can.
PLAIN = SPECS["plain"]


class EmulatedRig(Rig):
    def __init__(self, spec=PLAIN, dtype=torch.bfloat16, limits=LIMITS, *, backend=TritonKernels, **options):
        backend = partial(backend, graphs=options.pop("graphs", True), settings=options.pop("settings", None))
        super().__init__(backend, spec, dtype, limits, **{"device": H100} | options)

    def _load(self, backend, device, arena_bytes):
        return super()._load(backend, "cpu" if backend is ReferenceKernels else device, arena_bytes)

    def compare(self, logits, batch, label="step"):
        super().compare(logits.cpu(), batch, label)
