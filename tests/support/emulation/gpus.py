"""The GPUs that the emulation offers, and the error that they raise."""

from typing import NamedTuple


class Fault(Exception):
    """Something that would crash a real GPU, or let it compute wrong values."""


class Gpu(NamedTuple):
    """The fields are named as in `torch.cuda.get_device_properties`."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    total_memory: int
    shared_memory_per_block_optin: int


_H100 = Gpu("Emulated H100", 9, 0, 132, 80 << 30, 227 << 10)
GPUS = (_H100, _H100, Gpu("Emulated A100", 8, 0, 108, 40 << 30, 163 << 10))
H100, SECOND_H100, A100 = (f"cuda:{index}" for index in range(len(GPUS)))
