"""What every kernel is written with, and the only place where compiled and interpreted kernels differ."""

import dataclasses
import operator

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from lora_cache.kernels.triton.tables import CONSTANTS_DIGEST

INTERPRETED = bool(triton.knobs.runtime.interpret)

# For `tl.reduce`. `tl.sum` and `tl.max` fail in the interpreter if torch imported Triton before it was switched on.
SUM = tl.standard._sum_combine
MAX = tl.standard._elementwise_max
MIN = tl.standard._elementwise_min

if INTERPRETED:
    from triton.runtime.interpreter import interpreter_builder

    # It spends 40% of its time on overflow checks whose results it then ignores.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    def inline(function):
        """A function that kernels call. Triton's own wrapper would add a millisecond to each call."""
        return function

    def loop(*bounds, **hints):
        """Triton 3.6 cannot count to a scalar under numpy 2.4."""
        return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))

    def dot(left, right, total):
        """The interpreter would multiply bfloat16 as integers."""
        return tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")

    def narrow(values, dtype):
        """The interpreter would truncate to bfloat16, where a GPU rounds to the nearest even."""
        if dtype != tl.bfloat16:
            return values.to(dtype)
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), bits)
        return (rounded >> 16).to(tl.uint16).to(dtype, bitcast=True)

    def convert(values, dtype):
        """Converts values that `dtype` holds exactly. The interpreter can make bfloat16 only from float32."""
        return values if values.dtype == dtype else narrow(values.to(tl.float32), dtype)

    def aligned(offsets, multiple):
        if (offsets.handle.data % operator.index(multiple)).any():
            raise ValueError(f"{offsets} was promised to be a multiple of {multiple}")
        return offsets

    def as_table(values: NDArray[np.float32]) -> str:
        return values.tobytes().hex()

    def look_up(table, codes):
        """The interpreter has no warps."""
        found = tl.full(codes.shape, 0.0, tl.float32)
        found.handle.data = np.frombuffer(bytes.fromhex(table), np.float32)[codes.handle.data & 15]
        return found

    def masked_or(values, mask, bits):
        return values & mask | bits

    def follow_earlier_kernels():
        """The interpreter runs one kernel at a time."""

else:
    inline = triton.jit
    loop = tl.range

    @inline
    def dot(left, right, total):
        """The precision only concerns float32, which would otherwise be cut to TF32."""
        return tl.dot(left, right, total, input_precision="ieee")

    @inline
    def narrow(values, dtype: tl.constexpr):
        return values.to(dtype)

    convert = narrow

    @inline
    def aligned(offsets, multiple: tl.constexpr):
        """The one alignment hint. Arithmetic, since `tl.multiple_of` is lost on a function's arguments."""
        return offsets // multiple * multiple

    def as_table(values: NDArray[np.float32]) -> str:
        """Takes 16 float32 values, and returns PTX that gives each thread of a warp one of them."""
        choices = (
            f"setp.eq.u32 own, lane, {code}; @own mov.b32 $0, {bits};"
            for code, bits in enumerate(values.view(np.uint32))
        )
        start = ".reg .b32 lane; .reg .pred own; mov.u32 lane, %laneid; and.b32 lane, lane, 15;"
        return f"{{ {start} {' '.join(choices)} }}"

    @inline
    def look_up(table: tl.constexpr, codes):
        """Gives table[codes & 15], from the register of the thread that the code's low five bits name."""
        # Triton must take this for a function of the codes, to lay it out as they are. LLVM sees that it is zero.
        held = tl.inline_asm_elementwise(table, "=r,r", [codes << 1 & 1], tl.float32, is_pure=True, pack=1)
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return tl.inline_asm_elementwise(shuffle, "=r,r,r", [held, codes], tl.float32, is_pure=True, pack=1)

    @inline
    def masked_or(values, mask: tl.constexpr, bits: tl.constexpr):
        """Gives values & mask | bits in one instruction, where the compiler would take two."""
        operands = [values, tl.full(values.shape, mask, tl.int32), tl.full(values.shape, bits, tl.int32)]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)

    @inline
    def follow_earlier_kernels():
        """Waits for the kernels before this one, and lets the next be set up. A kernel must begin with this call.

        It is CUDA's programmatic dependent launch, and does nothing unless the launch asks for it.
        """
        if tl.target_info.cuda_capability_geq(9, 0):
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()


@inline
def in_arena(arena, byte_offsets, value_offsets, alignment: tl.constexpr):
    """Pointers to values, from the pool's byte offsets."""
    return arena + aligned(byte_offsets // (arena.dtype.element_ty.primitive_bitwidth // 8) + value_offsets, alignment)


@inline
def load_float(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@inline
def load_int(pointer):
    """A table entry that is not a byte offset. 32 bits take half the registers."""
    CONSTANTS_DIGEST  # noqa: B018 (naming it puts it in the kernel's cache key)
    return tl.load(pointer).to(tl.int32)


@inline
def optional_items(tables, entry, rows, live):
    """Loads each row's item from the list whose header entries are at `entry`. An empty list gives -1."""
    return tl.load(tables + load_int(entry) + rows, mask=live & (rows < load_int(entry + 1)), other=-1)


@inline
def or_saved(values, arena, byte_offsets, columns, inside, alignment: tl.constexpr):
    """Replaces each row of values whose offset is not negative with the vector at that offset of the arena."""
    saved = byte_offsets >= 0
    vectors = in_arena(arena, tl.maximum(byte_offsets, 0), 0, alignment)
    return tl.where(saved, load_float(vectors + columns, saved & inside), values)


@inline
def store(pointers, values, mask):
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask=mask)


@inline
def ceil_div(count, divisor):
    return (count + divisor - 1) // divisor


@inline
def softcap(values, cap: tl.constexpr):
    """cap * tanh(values / cap)."""
    if cap is not None:
        values = cap - (2 * cap) / (tl.exp(values * (2 / cap)) + 1)
    return values
