"""Writes LLVM IR for vectors of the processor's own width, and for the softmax that uses them."""

import math
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from lora_cache.kernels.cpu.primitives import F32, I8, I16, I32, I64, call_llvm, instruction, load_widened

# These describe the processor that Numba compiles for.
_FEATURE_LIST = config.CPU_FEATURES if config.CPU_FEATURES is not None else binding.get_host_cpu_features().flatten()
FEATURES = frozenset(feature[1:] for feature in _FEATURE_LIST.split(",") if feature.startswith("+"))
LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4  # of float32
VECTOR, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def target_machine() -> Any:
    """Returns LLVM's code generator for that processor, for IR that does not go through Numba."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target, cpu = (
        binding.Target.from_triple(binding.get_process_triple()),
        config.CPU_NAME or binding.get_host_cpu_name(),
    )
    return target.create_target_machine(cpu, _FEATURE_LIST, opt=3, jit=True)


def constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count if isinstance(kind, ir.VectorType) else value)


def broadcast(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, WORDS(None))


def load_shuffled(builder: Any, pointer: Any) -> Any:
    """Loads LANES values as float32, as `load_widened` does.

    With AVX2, a load can put the same bfloat16 values in both halves of a register. One shuffle of its bytes then
    widens them, in one instruction instead of two.
    """
    if pointer.type.pointee != I16 or LANES != 8 or "avx2" not in FEATURES:
        return load_widened(builder, pointer, LANES)
    half = builder.load(builder.bitcast(pointer, ir.VectorType(I64, 2).as_pointer()), align=2)
    both, kind = builder.shuffle_vector(half, half, ir.VectorType(I32, 4)([0, 1, 0, 1])), ir.VectorType(I8, 32)
    picks = kind([byte for lane in range(LANES) for byte in (-1, -1, 2 * lane, 2 * lane + 1)])  # -1 gives a zero
    return builder.bitcast(
        call_llvm(builder, "llvm.x86.avx2.pshuf.b", kind, builder.bitcast(both, kind), picks), VECTOR
    )


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{f'v{LANES}' if a.type == VECTOR else ''}f32", a.type, a, b, c)


def reduce_lanes(builder: Any, vector: Any, combine: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        picks = [ir.VectorType(I32, half)(list(range(first, first + half))) for first in (0, half)]
        vector = combine(*(builder.shuffle_vector(vector, vector, pick) for pick in picks))
    return builder.extract_element(vector, I32(0))


def _emit_exp(builder: Any, x: Any) -> Any:
    """Writes the IR of e^x, with x clamped to [-60, 88].

    Below -60, later products would be denormal, which is slow on some processors.
    """
    words = WORDS if x.type == VECTOR else I32

    def real(value: float) -> Any:
        return constant(x.type, value)

    x = builder.select(builder.fcmp_ordered("<", x, real(-60)), real(-60), x)
    x = builder.select(builder.fcmp_ordered(">", x, real(88)), real(88), x)
    # Adding 1.5 * 2^23 rounds x / ln 2 to an integer n, and leaves it in the low bits.
    shifted = fma(builder, x, real(1 / math.log(2)), real(1.5 * 2**23))
    n = builder.fsub(shifted, real(1.5 * 2**23))
    ln2_high = 355 / 512  # The product of n and this part of ln 2 is exact.
    remainder = fma(builder, n, real(ln2_high - math.log(2)), fma(builder, n, real(-ln2_high), x))
    series = real(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(builder, series, remainder, real(coefficient))
    power = builder.add(builder.shl(builder.bitcast(shifted, words), constant(words, 23)), constant(words, 127 << 23))
    return builder.fmul(series, builder.bitcast(power, x.type))


@instruction
def exp(x: Any) -> Any:
    """Computes e^x in float32, to about three units in the last place, with arithmetic that a loop can vectorise."""
    assert x == types.float32
    return types.float32, _emit_exp


@instruction
def softmax_weights(*_: Any) -> Any:
    """Replaces scores[start:end] with exp(score - peak) within [seen_start, seen_end), and with zero outside it.

    The new peak is the larger of the given `peak` and the largest score in that range. The result is the new peak and
    the sum of the weights. `start` must be a multiple of LANES, so that a score's lane depends only on its position,
    and the sum is always taken in the same order.
    """

    def emit(builder: Any, scores: Any, start: Any, end: Any, seen_start: Any, seen_end: Any, peak: Any) -> Any:
        low, high = (broadcast(builder, builder.trunc(bound, I32)) for bound in (seen_start, seen_end))

        def larger(a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", a, b), a, b)

        def fold(initial: Any, combine: Any, value_of: Any) -> Any:
            result = cgutils.alloca_once_value(builder, initial)
            with cgutils.for_range_slice(builder, start, end, I64(LANES)) as (first, _):
                keys = builder.add(broadcast(builder, builder.trunc(first, I32)), WORDS(list(range(LANES))))
                seen = builder.and_(builder.icmp_signed(">=", keys, low), builder.icmp_signed("<", keys, high))
                builder.store(combine(value_of(builder.gep(scores, [first]), seen), builder.load(result)), result)
            return reduce_lanes(builder, builder.load(result), combine)

        def score(place: Any, seen: Any) -> Any:
            return builder.select(seen, load_widened(builder, place, LANES), constant(VECTOR, -math.inf))

        def weight(place: Any, seen: Any) -> Any:
            shifted = builder.fsub(load_widened(builder, place, LANES), broadcast(builder, peak))
            weights = builder.select(seen, _emit_exp(builder, shifted), VECTOR(None))
            builder.store(weights, builder.bitcast(place, VECTOR.as_pointer()), align=4)
            return weights

        peak = fold(broadcast(builder, peak), larger, score)
        return cgutils.pack_array(builder, [peak, fold(VECTOR(None), builder.fadd, weight)])

    return types.UniTuple(types.float32, 2), emit
