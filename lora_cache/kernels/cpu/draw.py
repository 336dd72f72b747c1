"""Draws a token as `sampling.host.reference_draw` does, in a few vectorised passes and with no sort."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros

from lora_cache.kernels.cpu.primitives import F32, I32, I64, Pointer, call_llvm, f32, floats, instruction, kernel
from lora_cache.kernels.cpu.program import compile_cached, sources_digest
from lora_cache.kernels.cpu.vectors import LANES, reduce_lanes
from lora_cache.sampling.host import Draw, Row

_BLOCK = 1024  # Weights are summed in float32 within a block, and in float64 between blocks.
_AT_ONCE = 4 * LANES  # so that four chains of operations overlap
_LEAST_POWER = -100  # A weight below this power of two is zero, since denormal numbers are slow.
_ABOVE_ONE = 0x3F800001  # the bits of the first float32 that no weight reaches
_FEW_WEIGHTS = 2000  # Gathering this many costs about as much as one more pass over the row.


def _spread(builder: Any, lanes: int, value: Any) -> Any:
    """Writes a vector that has a number, or a float32 in a register, in every lane."""
    empty = ir.VectorType(F32, lanes)(None)
    first = builder.insert_element(empty, value if isinstance(value, ir.Value) else F32(value), I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def _emit_sum(builder: Any, values: Any, count: Any, term: Callable[..., Any]) -> Any:
    """Writes a sum of `term(place, loaded, spread)`, over vectors and then over the values left, one at a time."""
    whole, sums = builder.and_(count, I64(-_AT_ONCE)), []
    for lanes, start, end in ((_AT_ONCE, I64(0), whole), (1, whole, count)):
        kind, spread = ir.VectorType(F32, lanes), partial(_spread, builder, lanes)
        total = cgutils.alloca_once_value(builder, kind(None))
        with cgutils.for_range_slice(builder, start, end, I64(lanes)) as (first, _):
            place = builder.bitcast(builder.gep(values, [first]), kind.as_pointer())
            builder.store(builder.fadd(builder.load(total), term(place, builder.load(place, align=4), spread)), total)
        sums.append(reduce_lanes(builder, builder.load(total), builder.fadd))
    return builder.fadd(*sums)


@instruction
def _weigh(*_: Any) -> Any:
    """Replaces logits with 2^((logit - peak) * scale), or with zero below `least`. Returns the sum."""

    def emit(builder: Any, values: Any, count: Any, peak: Any, scale: Any, least: Any) -> Any:
        def weight(place: Any, logits: Any, spread: Any) -> Any:
            kind, words = logits.type, ir.VectorType(I32, logits.type.count)
            power = builder.fmul(builder.fsub(logits, spread(peak)), spread(scale))
            whole = call_llvm(builder, f"llvm.rint.v{kind.count}f32", kind, power)
            part, series = builder.fsub(power, whole), spread(math.log(2) ** 6 / 720)
            for degree in reversed(range(6)):
                coefficient = spread(math.log(2) ** degree / math.factorial(degree))
                series = call_llvm(builder, f"llvm.fmuladd.v{kind.count}f32", kind, series, part, coefficient)
            exponent = builder.shl(builder.fptosi(whole, words), words([23] * kind.count))
            weights = builder.bitcast(builder.add(builder.bitcast(series, words), exponent), kind)
            in_range = builder.fcmp_ordered(">", power, spread(_LEAST_POWER))
            kept = builder.and_(in_range, builder.fcmp_ordered(">=", logits, spread(least)))
            weights = builder.select(kept, weights, kind(None))
            builder.store(weights, place, align=4)
            return weights

        return _emit_sum(builder, values, count, weight)

    return types.float32, emit


@instruction
def _mass_from(*_: Any) -> Any:
    """Returns the sum of the weights from `floor` up."""

    def emit(builder: Any, values: Any, count: Any, floor: Any) -> Any:
        def kept(_: Any, weights: Any, spread: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">=", weights, spread(floor)), weights, weights.type(None))

        return _emit_sum(builder, values, count, kept)

    return types.float32, emit


@instruction
def _lanes_between(*_: Any) -> Any:
    """Returns a bit for each of _AT_ONCE values, which is set if low <= value < high."""

    def emit(builder: Any, values: Any, low: Any, high: Any) -> Any:
        vector = builder.load(builder.bitcast(values, ir.VectorType(F32, _AT_ONCE).as_pointer()), align=4)
        above = builder.fcmp_ordered(">=", vector, _spread(builder, _AT_ONCE, low))
        below = builder.fcmp_ordered("<", vector, _spread(builder, _AT_ONCE, high))
        return builder.zext(builder.bitcast(builder.and_(above, below), ir.IntType(_AT_ONCE)), I64)

    return types.int64, emit


@kernel
def _from_bits(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@kernel
def _narrow(
    weights: Pointer, count: int, low: int, high: int, mass: float, wanted: float, few: int
) -> tuple[int, int, float]:
    """Bisects the bits of the highest floor that keeps `wanted` of `mass`, and returns them as a range [low, high).

    It stops early once fewer than `few` weights can lie in that range. It also returns the mass from `high` up.
    """
    above = 0.0
    while high - low > 1 and (not few or mass - above >= few * _from_bits(low)):
        middle, heavier = (low + high) // 2, 0.0
        for first in range(0, count, _BLOCK):
            heavier += _mass_from(weights + first, min(count - first, _BLOCK), _from_bits(middle))
        if heavier >= wanted:
            low, mass = middle, heavier
        else:
            high, above = middle, heavier
    return low, high, above


@kernel
def _gather(weights: Pointer, count: int, low: np.float32, high: np.float32, target: Pointer) -> int:
    found, whole = 0, count - count % _AT_ONCE
    for first in range(0, whole, _AT_ONCE):
        lanes = _lanes_between(weights + first, low, high)
        while lanes:
            target[found] = weights[first + trailing_zeros(lanes)]
            found, lanes = found + 1, lanes & (lanes - 1)
    for index in range(whole, count):
        if low <= weights[index] < high:
            target[found] = weights[index]
            found += 1
    return found


@kernel
def _nucleus_floor(weights: Pointer, count: int, mass: float, top_p: float, scratch: Pointer) -> Any:
    """Returns the least weight among the heaviest that hold `top_p` of the mass."""
    # The weights below this one cannot add up to the rest of the mass.
    least = np.int64(f32(0.5 * (1 - top_p) * mass / count).view(np.int32))
    wanted = top_p * mass
    low, high, above = _narrow(weights, count, int(least), _ABOVE_ONE, mass, wanted, _FEW_WEIGHTS)
    found = _gather(weights, count, _from_bits(low), _from_bits(high), scratch)
    return _from_bits(_narrow(scratch, found, low, high, mass, wanted - above, 0)[0])


@kernel
def _pick(weights: Pointer, count: int, floor: np.float32, uniform: float, masses: Pointer) -> int:
    """Returns the first kept token at which the running sum passes `uniform` of the whole, or else the last one."""
    target = 0.0
    for first in range(0, count, _BLOCK):
        masses[first // _BLOCK] = mass = _mass_from(weights + first, min(count - first, _BLOCK), floor)
        target += mass
    target *= uniform
    chosen, passed, before = 0, 0.0, 0.0
    for first in range(0, count, _BLOCK):
        if passed <= target and masses[first // _BLOCK] > 0:
            chosen, before, passed = first, passed, passed + masses[first // _BLOCK]
    for index in range(chosen, min(chosen + _BLOCK, count)):
        if weights[index] >= floor and weights[index] > 0:
            chosen, before = index, before + weights[index]
            if before > target:
                break
    return chosen


@cache
def compiled_draw() -> Draw:
    digest = sources_digest()

    def draw(
        row: Row,
        scratch: Row,
        peak: float,
        temperature: float,
        least: float,
        top_p: float,
        min_p: float,
        uniform: float,
    ) -> int:
        _ = digest  # A closure's variables are part of its key in Numba's cache.
        weights, spare, count, mass = floats(row.ctypes.data), floats(scratch.ctypes.data), len(row), 0.0
        scale = f32(1 / (temperature * math.log(2)))
        for first in range(0, count, _BLOCK):
            mass += _weigh(weights + first, min(count - first, _BLOCK), f32(peak), scale, f32(least))
        floor = _nucleus_floor(weights, count, mass, top_p, spare) if 0 < top_p < 1 else f32(0)
        return _pick(weights, count, max(floor, f32(min_p)), uniform, spare)

    # With a signature it compiles now, and takes ints as floats without compiling again.
    compiled = compile_cached(draw, f"int64(float32[::1], float32[::1]{', float64' * 6})")
    return lambda row, *settings: compiled(row, np.empty_like(row), *settings)
