"""The two ways to multiply quantised weights, as LLVM IR: exactly in float32, or in 8-bit integers.

Both read weights as vectors of 32-bit words. Each lane is one output, and its word holds the codes of consecutive
inputs. Both work in steps: a step unpacks a few vectors of weights, and multiplies each by one word of the input.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from lora_cache.kernels.cpu.packed_tables import BYTES, HAS_X86_BYTES, SHORTS, from_e4m3, look_up_bytes, look_up_floats
from lora_cache.kernels.cpu.primitives import F32, I8, I16, I32, call_llvm
from lora_cache.kernels.cpu.vectors import FEATURES, LANES, VECTOR, WORDS, broadcast, constant, fma, reduce_lanes
from lora_cache.models.formats.packed import code_values
from lora_cache.models.spec import GROUP_UNIT, Packing

_HAS_VNNI = HAS_X86_BYTES and ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
_MULTIPLIES_PAIRS = HAS_X86_BYTES and not _HAS_VNNI


class Weights(NamedTuple):
    """One step's weights for one vector of outputs."""

    unpacked: Callable[[int], Any]  # This writes the IR for one of the step's vectors.
    scales: Any
    zeros: Any


class Arithmetic(ABC):
    step_inputs: int  # A step covers this many inputs,
    input_words: int  # which take this many words in a row of x.
    step_vectors: int  # Their weights unpack to this many vectors, and each multiplies one of those words.

    def __init__(self, builder: Any, packing: Packing) -> None:
        self.builder, self.packing = builder, packing
        self.code_words = self.step_inputs * packing.bits // 32

    @abstractmethod
    def unpack(self, word: Any, part: int, zeros: Any) -> Any:
        """Returns one of the vectors of weights that a vector of words holds, without their scale."""

    @abstractmethod
    def multiply(self, rows: list[Any], weights: list[Weights]) -> Iterator[tuple[Any, Any]]:
        """Yields a step's sum and its scale, for each row of x and within that for each vector of outputs."""

    def _factors(self, rows: list[Any], weights: list[Weights], index: int, kind: Any) -> Iterator[tuple[Any, Any]]:
        """Yields the next two factors of each sum. The sums advance together, so that none waits for itself."""
        vectors = [each.unpacked(index) for each in weights]
        for x in rows:
            yield from product([self._input(x, index, kind)], vectors)

    def _input(self, x: Any, word: int, kind: Any) -> Any:
        place = self.builder.bitcast(self.builder.gep(x, [I32(word)]), kind.as_pointer())
        return broadcast(self.builder, self.builder.load(place, align=4))


class Exact(Arithmetic):
    step_inputs = input_words = step_vectors = 16

    def unpack(self, word: Any, part: int, zeros: Any) -> Any:
        value = self._value(word, part * self.packing.bits)
        return value if zeros is None else self.builder.fsub(value, zeros)

    def multiply(self, rows: list[Any], weights: list[Weights]) -> Iterator[tuple[Any, Any]]:
        sums = [self.builder.fmul(*pair) for pair in self._factors(rows, weights, 0, F32)]
        for index in range(1, self.step_vectors):
            factors = self._factors(rows, weights, index, F32)
            sums = [fma(self.builder, *pair, total) for pair, total in zip(factors, sums, strict=True)]
        return zip(sums, [each.scales for each in weights] * len(rows), strict=True)

    def _value(self, word: Any, shift: int) -> Any:
        """Returns the value of the code that is `shift` bits into each word."""
        builder, bits = self.builder, self.packing.bits
        code = builder.lshr(word, constant(WORDS, shift))
        if self.packing.table == "e4m3":
            return from_e4m3(builder, code)
        if bits == 4 and (self.packing.table or LANES == 16):
            return look_up_floats(builder, code_values(self.packing), word, shift // 4)
        if self.packing.has_zeros:
            return builder.sitofp(builder.and_(code, constant(WORDS, (1 << bits) - 1)), VECTOR)
        # Flipping a code's top bit makes it a signed number, which two shifts isolate.
        signed = builder.xor(word, constant(WORDS, 0x88888888 if bits == 4 else 0x80808080))
        highest = builder.shl(signed, constant(WORDS, 32 - bits - shift))
        return builder.sitofp(builder.ashr(highest, constant(WORDS, 32 - bits)), VECTOR)


def rounded_words(packing: Packing) -> int:
    """Returns the words that GROUP_UNIT rounded inputs take: their codes, their scale, and a word for each run."""
    return GROUP_UNIT // (2 if _widens(packing) else 4) + 1 + _runs(packing)


def _runs(packing: Packing) -> int:
    """Returns the number of parts in which a step is summed. With the wider values of a table, 16 bits hold half."""
    return 2 if _MULTIPLIES_PAIRS and packing.table else 1


def _widens(packing: Packing) -> bool:
    """Says whether both factors are widened to 16 bits.

    Without VNNI, x86 sums the products of bytes in 16 bits. That holds a step of 4-bit weights, but not of 8-bit ones.
    """
    return _MULTIPLIES_PAIRS and packing.bits == 8


class Integers(Arithmetic):
    """Multiplies weights by inputs that `round` has turned into 8-bit integers. A step's sum is exact.

    An unpacked weight is its value plus `_offset`, because on x86 one factor must be unsigned. Each run of products
    starts from a number that cancels this. So a 16-bit sum may wrap around on the way, but it ends in range.
    """

    step_inputs = GROUP_UNIT

    def __init__(self, builder: Any, packing: Packing) -> None:
        super().__init__(builder, packing)
        self.input_words = rounded_words(packing)
        self.step_vectors = self.input_words - 1 - _runs(packing)
        self._sum_type = SHORTS if _MULTIPLIES_PAIRS and not _widens(packing) else WORDS
        self._is_signed = packing.bits == 8 and not HAS_X86_BYTES
        self._offset = -int(code_values(packing).min()) - 128 * self._is_signed

    def round(self, x: Any, target: Any) -> None:
        """Rounds GROUP_UNIT inputs, as `rounded_inputs` in reference.py does, and stores `input_words` words.

        The last words are the runs' starts. With zero points, there is instead the sum of the codes, as a float.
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
        order: Any = np.arange(size)
        if self.step_vectors > self.code_words:  # A word unpacks to its even inputs, and then to its odd ones.
            order = order.reshape(self.code_words, -1, 2).swapaxes(1, 2)

        def picked(places: Any) -> Any:
            return builder.shuffle_vector(codes, codes, ir.VectorType(I32, places.size)(places.ravel().tolist()))

        def start(places: Any) -> Any:
            return builder.mul(reduce_lanes(builder, picked(places), builder.add), I32(-self._offset))

        if self.packing.has_zeros:
            starts = [builder.sitofp(reduce_lanes(builder, codes, builder.add), F32)]
        elif self._sum_type == SHORTS:  # Each half of a word has a sum of its own.
            runs = order.reshape(_runs(self.packing), -1, 2, 2)
            starts = [builder.trunc(start(run[:, half]), I16) for run in runs for half in range(2)]
        else:
            starts = [start(order)]
        narrow = builder.trunc(picked(order), ir.VectorType(I16 if _widens(self.packing) else I8, size))
        for value in (narrow, builder.fdiv(peak, F32(127)), *starts):
            place = builder.bitcast(target, value.type.as_pointer())
            builder.store(value, place, align=2)
            target = builder.gep(place, [I32(1)])

    def unpack(self, word: Any, part: int, zeros: Any) -> Any:
        builder = self.builder
        if _widens(self.packing):
            shorts = builder.bitcast(word, SHORTS)
            return builder.lshr(shorts, constant(SHORTS, 8)) if part else builder.and_(shorts, constant(SHORTS, 255))
        if self.packing.bits == 8:
            return builder.xor(word, constant(WORDS, 0x80808080)) if self._is_signed else word
        nibbles = builder.lshr(word, constant(WORDS, 4 * part))
        if self.packing.table:
            return look_up_bytes(builder, code_values(self.packing).astype(int) + self._offset, nibbles)
        return builder.and_(nibbles, constant(WORDS, 0x0F0F0F0F))

    def multiply(self, rows: list[Any], weights: list[Weights]) -> Iterator[tuple[Any, Any]]:
        builder = self.builder
        sums = zip(*(self._run(rows, weights, run) for run in range(_runs(self.packing))), strict=True)
        for x in rows:
            scale = self._input(x, self.step_vectors, F32)
            for each in weights:
                total = builder.sitofp(reduce(builder.add, next(sums)), VECTOR)
                if self.packing.has_zeros:  # These are integers below 2^24, so float32 holds them exactly.
                    shift = builder.fsub(constant(VECTOR, -self._offset), each.zeros)
                    total = fma(builder, shift, self._input(x, self.step_vectors + 1, F32), total)
                yield total, builder.fmul(each.scales, scale)

    def _run(self, rows: list[Any], weights: list[Weights], run: int) -> list[Any]:
        """Returns the 32-bit sum of one run, for each row and vector of outputs."""
        builder, length, sums = self.builder, self.step_vectors // _runs(self.packing), []
        for x in rows:
            start = WORDS(None) if self.packing.has_zeros else self._input(x, self.step_vectors + 1 + run, I32)
            sums += [builder.bitcast(start, self._sum_type)] * len(weights)
        for index in range(run * length, (run + 1) * length):
            factors = self._factors(rows, weights, index, I32)
            sums = [self._dot(total, *pair) for total, pair in zip(sums, factors, strict=True)]
        return [_multiply_shorts(builder, each, constant(SHORTS, 1)) if each.type == SHORTS else each for each in sums]

    def _dot(self, total: Any, value: Any, weight: Any) -> Any:
        """Adds to each lane of `total` the products of that lane's inputs and weights."""
        builder = self.builder
        if _MULTIPLIES_PAIRS:
            multiply = _multiply_shorts if _widens(self.packing) else _multiply_bytes
            total = builder.add(total, multiply(builder, weight, value))
            # This empty assembly keeps LLVM from reordering the sum, which would spill registers.
            return builder.asm(ir.FunctionType(total.type, [total.type]), "", "=v,0", [total], side_effect=False)
        if _HAS_VNNI:
            return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, weight, value)
        if "dotprod" in FEATURES:
            both = builder.bitcast(weight, BYTES), builder.bitcast(value, BYTES)
            return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, total, *both)
        for shift in range(0, 32, 8):
            highest = (builder.shl(each, constant(WORDS, shift)) for each in (weight, value))
            total = builder.add(total, builder.mul(*(builder.ashr(each, constant(WORDS, 24)) for each in highest)))
        return total


def _multiply_bytes(builder: Any, unsigned: Any, signed: Any) -> Any:
    """Returns the sum of each two adjacent products, in 16 bits."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    return call_llvm(builder, name, SHORTS, builder.bitcast(unsigned, BYTES), builder.bitcast(signed, BYTES))


def _multiply_shorts(builder: Any, a: Any, b: Any) -> Any:
    """Returns the sum of each two adjacent products, in 32 bits."""
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return call_llvm(builder, name, WORDS, builder.bitcast(a, SHORTS), builder.bitcast(b, SHORTS))


def _bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))
