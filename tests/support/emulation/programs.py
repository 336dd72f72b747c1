"""Executes a kernel's programs in numpy.

A register is an array that broadcasts to [programs, threads], so one numpy call executes an instruction for many
programs. They run in lockstep until they branch differently, and then go on as separate groups.
"""

import copy
import math
from functools import cache

import numpy as np
from ml_dtypes import bfloat16

from tests.support.emulation.gpus import Fault
from tests.support.emulation.memory import POISON, GlobalMemory

WARP = 32
UNSIGNED = {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
DTYPES = {
    **{f"{letter}{bits}": dtype for letter in "bu" for bits, dtype in UNSIGNED.items()},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in UNSIGNED},
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "bf16": np.dtype(bfloat16),
    "pred": np.dtype(bool),
}
_ALL = np.ones((1, 1), bool)
_RESIDENT_PROGRAMS = 512


def run_kernel(kernel, grid, shared_bytes, arguments, allocations, rng):
    """Runs the whole grid, in an order that `rng` chooses. Returns whether the kernel wrote anything."""
    memory, order = GlobalMemory(allocations), rng.sample(range(math.prod(grid)), math.prod(grid))
    groups = [
        Programs(kernel, grid, order[first : first + _RESIDENT_PROGRAMS], shared_bytes, arguments, memory)
        for first in range(0, len(order), _RESIDENT_PROGRAMS)
    ]
    try:
        with np.errstate(all="ignore"):
            while groups:
                groups += groups.pop(rng.randrange(len(groups))).run()
        memory.check_for_races()
    except Fault as fault:
        raise Fault(f"{kernel.name}: {fault}") from None
    return memory.was_written


class Programs:
    """Programs that are at the same instruction."""

    def __init__(self, kernel, grid, numbers, shared_bytes, arguments, memory):
        self.kernel, self.memory, self.shared_bytes = kernel, memory, shared_bytes
        self.numbers = np.array(numbers)[:, None]
        threads = np.arange(kernel.threads)[None, :]
        special = {"%tid.x": threads, "%laneid": threads % WARP, "global_smem": [[0]]}
        for axis, size, index in zip("xyz", grid, np.unravel_index(self.numbers, grid), strict=True):
            special |= {f"%nctaid.{axis}": [[size]], f"%ctaid.{axis}": index}
        self.registers = {name: np.array(value, np.uint32) for name, value in special.items()}
        self.registers |= {name: np.array([[bits]], np.uint64) for name, bits in arguments.items()}
        self.mask = _ALL  # the threads that execute the present instruction
        self._next, self._shared, self._successors = 0, None, None
        # When the threads of one program part ways, some wait at a later instruction for the others to catch up.
        self._active, self._waiting = _ALL, {}

    @property
    def shape(self):
        return len(self.numbers), self.kernel.threads

    def run(self):
        """Runs until the programs end or part ways. Returns the groups that they part into."""
        while self._successors is None:
            if self._waiting:
                self._reconverge()
            guard, execute, operands, text = self.kernel.instructions[self._next]
            self._next += 1
            self.mask = self._active
            if guard:
                chosen = ~self.read(guard[1:], "pred") if guard[0] == "!" else self.read(guard, "pred")
                self.mask = chosen if self._active is _ALL else chosen & self._active
                if not (count := np.count_nonzero(self.mask)):
                    continue
                if count == self.mask.size:
                    self.mask = _ALL
            try:
                execute(self, *operands)
            except Fault as fault:
                raise Fault(f"{fault} in {text}") from None
        return self._successors

    def jump(self, target):
        """Sends the threads of `mask` to that instruction. The one past the last ends them."""
        taken = np.broadcast_to(self.mask, self.shape)
        if self.mask is _ALL:
            self._next = target
        elif self._active is _ALL and (taken == taken[:, :1]).all():
            self._successors = [self._some(taken[:, 0], target), self._some(~taken[:, 0], self._next)]
            self._successors = [group for group in self._successors if group._successors is None]
        else:
            self._wait(target, self.mask)
            self._active = self._active & ~self.mask
            self._reconverge()
        if self._next == len(self.kernel.instructions):
            self._successors = self._successors or []

    def _some(self, chosen, target):
        group = copy.copy(self)
        group.numbers, group._next = self.numbers[chosen], target
        group._successors = [] if target == len(self.kernel.instructions) else None
        group.registers = {name: each[chosen] if len(each) > 1 else each for name, each in self.registers.items()}
        group._shared = None if self._shared is None else self._shared[chosen]
        return group

    def _wait(self, target, threads):
        if threads.any():
            self._waiting[target] = self._waiting.get(target, False) | threads

    def _reconverge(self):
        """The threads that are furthest behind go next."""
        self._wait(self._next, self._active)
        self._next = min(self._waiting)
        self._active = self._waiting.pop(self._next)
        if not self._waiting:
            self._active = _ALL

    def require_whole_programs(self):
        if (self.full(self.mask) != self.mask[:, :1]).any():
            raise Fault("only some of a program's threads reach a collective instruction")

    def read(self, name, kind):
        """A register or a literal. A pair of 16-bit floats gets a last axis of two."""
        value = self.registers.get(name)
        if value is None:
            value = _literal("-1" if name in self.kernel.register_bits else name, kind)
        if kind[-2:] == "x2":
            return value[..., None].view(DTYPES[kind[:-2]])
        dtype = DTYPES[kind]
        return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)

    def write(self, name, value, kind):
        if kind[-2:] == "x2":
            value = np.ascontiguousarray(value, DTYPES[kind[:-2]]).view(np.uint32)[..., 0]
        else:
            value, bits = value.astype(DTYPES[kind], copy=False), UNSIGNED[self.kernel.register_bits[name]]
            value = value.view(bits) if value.itemsize == bits.itemsize else value.astype(bits)
        if self.mask is not _ALL:
            value = np.where(self.mask, value, self.read(name, f"b{8 * value.itemsize}"))
        self.registers[name] = value

    def read_vector(self, names, kind):
        """[programs, threads, registers]."""
        values = np.empty((*self.shape, len(names)), DTYPES[kind])
        for index, name in enumerate(names):
            values[..., index] = self.read(name, kind)
        return values

    def write_vector(self, names, values, kind):
        for index, name in enumerate(names):
            if name != "_":
                self.write(name, values[..., index], kind)

    def full(self, value):
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    def address(self, operand, space):
        return self.read(operand.base, "s64" if space == "global" else "s32") + operand.offset

    def shared(self, addresses, mask, dtype, count):
        """Shared memory as rows of `count` values, and the row for each address. Masked threads get some valid row."""
        size = dtype.itemsize * count
        if mask is not _ALL:
            addresses = np.where(mask, addresses, 0)
        if np.count_nonzero(addresses & (size - 1)):
            raise Fault(f"misaligned access of {size} bytes to shared memory")
        if addresses.min() < 0 or addresses.max() + size > self.shared_bytes:
            raise Fault("access out of bounds of shared memory")
        if self._shared is None:
            self._shared = np.full((len(self.numbers), self.shared_bytes + -self.shared_bytes % 16), POISON, np.uint8)
        starts = np.arange(0, self._shared.size, self._shared.shape[1])[:, None]
        return self._shared.view(dtype).reshape(-1, count), (starts + addresses) // size


@cache
def _literal(text, kind):
    size = 4 if kind[-2:] == "x2" else DTYPES[kind].itemsize
    try:
        if "." in text:
            return np.array([[float(text)]], DTYPES[kind])
        number = int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)
    except ValueError:
        raise Fault(f"unknown operand {text}") from None
    return np.array([[number != 0 if kind == "pred" else number % (1 << 8 * size)]], UNSIGNED[8 * size])
