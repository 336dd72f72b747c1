"""The memory that a GPU can reach, and the checks on a kernel's accesses to it."""

import ctypes
import mmap
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tests.support.emulation.gpus import Fault

POISON = 0xFF  # NaN in every float type, and -1 as an index
_MOST_POISONED_BYTES = 64 << 20  # a larger allocation takes no RAM until it is touched
_MAP_NORESERVE = 0x4000

allocations = {}  # by their first address


@dataclass(eq=False, repr=False)
class Allocation:
    bytes: np.ndarray
    gpu: int | None  # None for page-locked host memory
    freed: bool = False

    def __post_init__(self):
        self.start = self.bytes.ctypes.data
        self.end = self.start + len(self.bytes)
        allocations[self.start] = self

    def require_live(self):
        if self.freed:
            raise Fault("queued work uses memory that has been freed or unlocked")

    def rows(self, dtype, count):
        """The bytes as rows of `count` values, one row for each aligned access."""
        row_bytes = dtype.itemsize * count
        return self.bytes[: len(self.bytes) // row_bytes * row_bytes].view(dtype).reshape(-1, count)


def allocate(size_bytes, gpu):
    """A spare page follows each allocation, so that a short overrun cannot land in the next one."""
    mapping = mmap.mmap(-1, size_bytes + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    allocation = Allocation(np.frombuffer(mapping, np.uint8)[:size_bytes], gpu)
    if size_bytes <= _MOST_POISONED_BYTES:
        allocation.bytes.fill(POISON)
    return allocation


def lock_pages(address, size_bytes):
    return Allocation(np.frombuffer((ctypes.c_uint8 * size_bytes).from_address(address), np.uint8), None)


def allocation_at(address):
    return next((each for each in allocations.copy().values() if each.start <= address < each.end), None)


def allocated_bytes(gpu):
    return sum(len(each.bytes) for each in allocations.copy().values() if each.gpu == gpu)


class GlobalMemory:
    """What one launch may touch, which is the allocations that its arguments point into.

    Addresses, masks and values are arrays that broadcast to [programs, threads].
    """

    def __init__(self, arguments):
        self._arguments = arguments
        self._reads, self._writes = defaultdict(list), defaultdict(list)

    @property
    def was_written(self):
        return bool(self._writes)

    def load(self, programs, addresses, mask, dtype, count):
        size = dtype.itemsize * count
        addresses, mask = np.broadcast_arrays(addresses, mask)
        values = np.zeros((*addresses.shape, count), dtype)
        for allocation, lanes, offsets in self._locate(addresses, mask, size):
            values[lanes] = allocation.rows(dtype, count)[offsets // size]
            self._reads[allocation].append((programs, addresses, lanes, size))
        return values

    def store(self, programs, addresses, mask, values):
        size = values.itemsize * values.shape[2]
        addresses, mask = (np.broadcast_to(each, values.shape[:2]) for each in (addresses, mask))
        for allocation, lanes, offsets in self._locate(addresses, mask, size):
            allocation.rows(values.dtype, values.shape[2])[offsets // size] = values[lanes]
            self._writes[allocation].append((programs, addresses, lanes, size))

    def _locate(self, addresses, mask, size):
        """For each allocation that is touched: the threads that touch it, and their offsets."""
        used = addresses[mask]
        if not len(used):
            return []
        if np.count_nonzero(used & (size - 1)):
            raise Fault(f"misaligned access of {size} bytes")
        first, last = int(used.min()), int(used.max())
        for each in self._arguments:
            if each.start <= first and last + size <= each.end:
                return [(each, mask, used - each.start)]
        masks = {each: mask & (each.start <= addresses) & (addresses <= each.end - size) for each in self._arguments}
        if sum(map(np.count_nonzero, masks.values())) < len(used):
            raise Fault("access out of bounds of every argument")
        return [(each, lanes, addresses[lanes] - each.start) for each, lanes in masks.items() if lanes.any()]

    def check_for_races(self):
        """Programs run in no order, so a byte that one writes must be touched by no other."""
        for allocation, writes in self._writes.items():
            reads = self._reads[allocation]
            unit = min(size for *_, size in writes + reads)
            written, writers = _touched(writes, unit)
            order = written.argsort()
            written, writers = written[order], writers[order]
            if ((written[1:] == written[:-1]) & (writers[1:] != writers[:-1])).any():
                raise Fault("race: two programs write the same bytes")
            for access in reads:
                read, readers = _touched([access], unit)
                nearest = written.searchsorted(read).clip(max=len(written) - 1)
                if ((written[nearest] == read) & (writers[nearest] != readers)).any():
                    raise Fault("race: a program reads bytes that another writes")


def _touched(accesses, unit):
    """The address of each `unit` bytes that the accesses cover, and the program that made each."""
    places, owners = [], []
    for *arrays, size in accesses:
        programs, addresses, mask = np.broadcast_arrays(*arrays)
        places.append((addresses[mask][:, None] + np.arange(0, size, unit)).ravel())
        owners.append(programs[mask].repeat(size // unit))
    return np.concatenate(places), np.concatenate(owners)
