"""These tests run on the GPU if there is one, and otherwise in the interpreter."""

from functools import partial

import torch

from lora_cache.kernels.backends import backend_class
from tests.support.kernel_cases import LIMITS, Rig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TritonKernels = backend_class("triton")


def triton_rig(spec, dtype=torch.float32, limits=LIMITS, *, settings=None, graphs=True, **options):
    return Rig(partial(TritonKernels, settings=settings, graphs=graphs), spec, dtype, limits, device=DEVICE, **options)


def device_sampler(rows, columns):
    from lora_cache.kernels.triton.sampler import DeviceSampler  # only now that the interpreter is on or off

    return DeviceSampler(torch.empty(0, device=DEVICE).device, rows, columns)
