"""The two ways to multiply quantised weights, as LLVM IR: exactly in float32, or in 8-bit integers.

Both read weights as vectors of 32-bit words. Each lane is one output, and its word holds the codes of consecutive
inputs. Both work in steps: a step unpacks STEP_WORDS vectors of weights, and multiplies each by one word of the input.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from lora_cache.kernels.cpu.primitives import F32, I8, I16, I32, call_llvm
from lora_cache.kernels.cpu.vectors import FEATURES, LANES, VECTOR, WORDS, broadcast, constant, fma, reduce_lanes
from lora_cache.models.formats.packed import code_values
from lora_cache.models.spec import GROUP_UNIT, Packing

STEP_WORDS = 8
# GROUP_UNIT rounded inputs take this many words: their codes, their scale, and the sum that `Integers.round` describes.
ROUNDED_WORDS = STEP_WORDS + 2
BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_HAS_X86_BYTES = ("avx512bw" if LANES == 16 else "avx2") in FEATURES
_HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
_SUMS_IN_SHORTS = _HAS_X86_BYTES and not _HAS_VNNI


class Weights(NamedTuple):
    """One step's weights for one vector of outputs."""

    unpacked: list[Any]
    scales: Any
    zeros: Any


class Arithmetic(ABC):
    step_inputs: int  # A step covers this many inputs,
    input_words: int  # which take this many words in a row of x.

    def __init__(self, builder: Any, packing: Packing) -> None:
        self.builder, self.packing = builder, packing

    @abstractmethod
    def unpack(self, words: list[Any], zeros: Any) -> list[Any]:
        """Turns one step's words into STEP_WORDS vectors of weights, without their scale."""

    @abstractmethod
    def multiply(self, rows: list[Any], weights: list[Weights]) -> list[tuple[Any, Any]]:
        """Returns a step's sum and its scale, for each row of x and within that for each vector of outputs.

        The sums advance together, so that none waits for its own last instruction.
        """

    def _input(self, x: Any, word: int, kind: Any) -> Any:
        place = self.builder.bitcast(self.builder.gep(x, [I32(word)]), kind.as_pointer())
        return broadcast(self.builder, self.builder.load(place, align=4))


class Exact(Arithmetic):
    step_inputs = input_words = STEP_WORDS

    def unpack(self, words: list[Any], zeros: Any) -> list[Any]:
        shifts = range(0, 32, self.packing.bits)
        values = [self._value(word, shift) for word in words for shift in shifts]
        return values if zeros is None else [self.builder.fsub(value, zeros) for value in values]

    def multiply(self, rows: list[Any], weights: list[Weights]) -> list[tuple[Any, Any]]:
        def factors(word: int) -> Iterator[tuple[Any, Any]]:
            return product([self._input(x, word, F32) for x in rows], [each.unpacked[word] for each in weights])

        sums = [self.builder.fmul(*pair) for pair in factors(0)]
        for word in range(1, STEP_WORDS):
            sums = [fma(self.builder, *pair, total) for pair, total in zip(factors(word), sums, strict=True)]
        return [(total, each.scales) for total, (_, each) in zip(sums, product(rows, weights), strict=True)]

    def _value(self, word: Any, shift: int) -> Any:
        """Returns the value of the code that is `shift` bits into each word."""
        builder, bits = self.builder, self.packing.bits
        code = builder.lshr(word, constant(WORDS, shift))
        if self.packing.table == "e4m3":
            return _from_e4m3(builder, code)
        if bits == 4 and (self.packing.table or LANES == 16):
            return _look_up_floats(builder, code_values(self.packing), code)
        if self.packing.has_zeros:
            return builder.sitofp(builder.and_(code, constant(WORDS, (1 << bits) - 1)), VECTOR)
        # Flipping a code's top bit makes it a signed number, which two shifts isolate.
        signed = builder.xor(word, constant(WORDS, 0x88888888 if bits == 4 else 0x80808080))
        highest = builder.shl(signed, constant(WORDS, 32 - bits - shift))
        return builder.sitofp(builder.ashr(highest, constant(WORDS, 32 - bits)), VECTOR)


class Integers(Arithmetic):
    """Multiplies weights by inputs that `round` has turned into 8-bit integers. A step's sum is exact.

    A byte of an unpacked weight holds its value plus `_offset`, because x86 multiplies unsigned bytes by signed ones.
    """

    step_inputs, input_words = GROUP_UNIT, ROUNDED_WORDS

    def __init__(self, builder: Any, packing: Packing) -> None:
        super().__init__(builder, packing)
        values = code_values(packing).astype(np.int64)
        self._is_signed = packing.bits == 8 and not _HAS_VNNI
        self._offset = -int(values.min()) - 128 * self._is_signed
        self._table = values + self._offset
        # `_dot` takes this many words at once. In 16 bits, that is as many as cannot overflow.
        self._run = (2**15 - 1) // (2 * 127 * int(np.abs(self._table).max())) if _SUMS_IN_SHORTS else 1

    def round(self, x: Any, target: Any) -> None:
        """Rounds GROUP_UNIT inputs, as `rounded_inputs` in reference.py does, and stores ROUNDED_WORDS words.

        The last word is the sum of the codes. Without zero points, it is instead what cancels the weights' offset.
        """
        builder, size = self.builder, GROUP_UNIT
        words = ir.VectorType(I32, size)

        def larger(a: Any, b: Any) -> Any:
            return builder.select(builder.icmp_signed(">", a, b), a, b)

        # Compared as integers, NaN is the largest magnitude. So it becomes the scale, and reaches every output.
        magnitudes = builder.and_(builder.bitcast(x, words), words([0x7FFFFFFF] * size))
        peak = builder.bitcast(larger(reduce_lanes(builder, magnitudes, larger), I32(_bits_of(1e-30))), F32)
        inverse = builder.insert_element(x.type(None), builder.fdiv(F32(127), peak), I32(0))
        scaled = builder.fmul(x, builder.shuffle_vector(inverse, inverse, words(None)))
        # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
        shifted = builder.bitcast(builder.fadd(scaled, x.type([1.5 * 2**23] * size)), words)
        codes = builder.sub(shifted, words([_bits_of(1.5 * 2**23)] * size))
        total = reduce_lanes(builder, codes, builder.add)
        codes = builder.trunc(codes, ir.VectorType(I8, size))
        if self.packing.bits == 4:  # A word's low nibbles are its even inputs, and its high nibbles the odd ones.
            order = [first + each for first in range(0, size, 8) for each in (0, 2, 4, 6, 1, 3, 5, 7)]
            codes = builder.shuffle_vector(codes, codes, words(order))
        last = builder.sitofp(total, F32) if self.packing.has_zeros else builder.mul(total, I32(-self._offset))
        for word, value in ((0, codes), (STEP_WORDS, builder.fdiv(peak, F32(127))), (STEP_WORDS + 1, last)):
            builder.store(value, builder.bitcast(builder.gep(target, [I32(word)]), value.type.as_pointer()), align=4)

    def unpack(self, words: list[Any], zeros: Any) -> list[Any]:
        builder = self.builder
        if self.packing.bits == 8:
            return [builder.xor(word, constant(WORDS, 0x80808080)) for word in words] if self._is_signed else words
        nibbles = [each for word in words for each in (word, builder.lshr(word, constant(WORDS, 4)))]
        if self.packing.table:
            return [_look_up_bytes(builder, self._table, each) for each in nibbles]
        return [builder.and_(each, constant(WORDS, 0x0F0F0F0F)) for each in nibbles]

    def multiply(self, rows: list[Any], weights: list[Weights]) -> list[tuple[Any, Any]]:
        builder, has_zeros = self.builder, self.packing.has_zeros
        starts = [self._input(x, STEP_WORDS + 1, I32) if self._offset and not has_zeros else WORDS(None) for x in rows]
        sums = [start for start in starts for _ in weights]
        for first in range(0, STEP_WORDS, self._run):
            words = slice(first, first + self._run)
            inputs = [[self._input(x, word, I32) for word in range(STEP_WORDS)[words]] for x in rows]
            factors = product(inputs, [each.unpacked[words] for each in weights])
            sums = [self._dot(total, *pair) for total, pair in zip(sums, factors, strict=True)]
        terms = []
        for (x, each), total in zip(product(rows, weights), sums, strict=True):
            total = builder.sitofp(total, VECTOR)
            if has_zeros:  # These are integers below 2^24, so float32 holds them exactly.
                shift = builder.fsub(constant(VECTOR, -self._offset), each.zeros)
                total = fma(builder, shift, self._input(x, STEP_WORDS + 1, F32), total)
            terms.append((total, builder.fmul(each.scales, self._input(x, STEP_WORDS, F32))))
        return terms

    def _dot(self, total: Any, inputs: list[Any], weights: list[Any]) -> Any:
        """Adds to each lane of `total` the products of that lane's bytes in `inputs` and in `weights`."""
        builder = self.builder
        if _SUMS_IN_SHORTS:
            shorts = reduce(builder.add, map(self._multiply_pairs, inputs, weights))
            name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
            return builder.add(total, call_llvm(builder, name, WORDS, shorts, SHORTS([1] * SHORTS.count)))
        (value,), (weight,) = inputs, weights
        if _HAS_VNNI:
            return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, weight, value)
        if "dotprod" in FEATURES:
            both = builder.bitcast(weight, BYTES), builder.bitcast(value, BYTES)
            return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, total, *both)
        for shift in range(0, 32, 8):
            highest = (builder.shl(each, constant(WORDS, shift)) for each in (weight, value))
            total = builder.add(total, builder.mul(*(builder.ashr(each, constant(WORDS, 24)) for each in highest)))
        return total

    def _multiply_pairs(self, value: Any, weight: Any) -> Any:
        """Returns the sum of each two adjacent products, in 16 bits."""
        builder = self.builder
        value, weight = builder.bitcast(value, BYTES), builder.bitcast(weight, BYTES)
        if self._is_signed:  # The weight's sign moves to the input, because a pair of full bytes could overflow.
            if LANES == 16:
                value = builder.select(builder.icmp_signed("<", weight, BYTES(None)), builder.neg(value), value)
            else:
                value = call_llvm(builder, "llvm.x86.avx2.psign.b", BYTES, value, weight)
            weight = call_llvm(builder, f"llvm.abs.v{BYTES.count}i8", BYTES, weight, ir.IntType(1)(0))
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        return call_llvm(builder, name, SHORTS, weight, value)


def _bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _from_e4m3(builder: Any, code: Any) -> Any:
    """Widens the 8-bit float in the low byte of each word, without making a denormal, which would be slow."""
    magnitude = builder.and_(code, constant(WORDS, 0x7F))
    normal = builder.add(builder.shl(magnitude, constant(WORDS, 20)), constant(WORDS, (127 - 7) << 23))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(magnitude, VECTOR), constant(VECTOR, 2.0**-9)), WORDS)
    value = builder.select(builder.icmp_signed("<", magnitude, constant(WORDS, 8)), tiny, normal)
    sign = builder.and_(builder.shl(code, constant(WORDS, 24)), constant(WORDS, 1 << 31))
    return builder.bitcast(builder.or_(value, sign), VECTOR)


def _look_up_floats(builder: Any, table: Any, indices: Any) -> Any:
    """Returns table[index] for the low four bits of each word."""
    parts = [VECTOR(part.tolist()) for part in table.reshape(-1, LANES)]
    if LANES == 16:
        return call_llvm(builder, "llvm.x86.avx512.permvar.sf.512", VECTOR, parts[0], indices)
    if "avx2" in FEATURES:
        low, high = (call_llvm(builder, "llvm.x86.avx2.permps", VECTOR, part, indices) for part in parts)
        is_high = builder.icmp_signed("<", builder.shl(indices, constant(WORDS, 28)), WORDS(None))
        return builder.select(is_high, high, low)
    indices = builder.and_(indices, constant(WORDS, 15))
    if "neon" in FEATURES:
        places = builder.add(builder.mul(indices, constant(WORDS, 0x04040404)), constant(WORDS, 0x03020100))
        arguments = (builder.bitcast(each, BYTES) for each in (*parts, places))
        return builder.bitcast(call_llvm(builder, "llvm.aarch64.neon.tbl4.v16i8", BYTES, *arguments), VECTOR)
    return _look_up_lanes(builder, ir.VectorType(F32, 16)(table.tolist()), indices)


def _look_up_bytes(builder: Any, table: Any, indices: Any) -> Any:
    """Returns table[index] for the low four bits of each byte."""
    entries = BYTES(np.resize(table, BYTES.count).tolist())
    if LANES == 16 and "avx512vbmi" in FEATURES:  # This reads six bits, and the table repeats, so it needs no mask.
        name = "llvm.x86.avx512.permvar.qi.512"
    else:
        indices = builder.and_(indices, constant(WORDS, 0x0F0F0F0F))
        if _HAS_X86_BYTES:
            name = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"
        elif "neon" in FEATURES:
            name = "llvm.aarch64.neon.tbl1.v16i8"
        else:
            return builder.bitcast(_look_up_lanes(builder, entries, builder.bitcast(indices, BYTES)), WORDS)
    return builder.bitcast(call_llvm(builder, name, BYTES, entries, builder.bitcast(indices, BYTES)), WORDS)


def _look_up_lanes(builder: Any, table: Any, indices: Any) -> Any:
    result = ir.VectorType(table.type.element, indices.type.count)(None)
    for lane in map(I32, range(indices.type.count)):
        entry = builder.extract_element(table, builder.extract_element(indices, lane))
        result = builder.insert_element(result, entry, lane)
    return result
