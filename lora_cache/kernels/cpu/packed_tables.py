"""Writes LLVM IR that turns vectors of codes into the values that a packing's table gives them."""

from typing import Any

import numpy as np
from llvmlite import ir

from lora_cache.kernels.cpu.primitives import F32, I8, I16, I32, call_llvm
from lora_cache.kernels.cpu.vectors import FEATURES, LANES, VECTOR, WORDS, constant

BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
HAS_X86_BYTES = ("avx512bw" if LANES == 16 else "avx2") in FEATURES


def from_e4m3(builder: Any, code: Any) -> Any:
    """Widens the 8-bit float in the low byte of each word, without making a denormal, which would be slow."""
    magnitude = builder.and_(code, constant(WORDS, 0x7F))
    normal = builder.add(builder.shl(magnitude, constant(WORDS, 20)), constant(WORDS, (127 - 7) << 23))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(magnitude, VECTOR), constant(VECTOR, 2.0**-9)), WORDS)
    value = builder.select(builder.icmp_signed("<", magnitude, constant(WORDS, 8)), tiny, normal)
    sign = builder.and_(builder.shl(code, constant(WORDS, 24)), constant(WORDS, 1 << 31))
    return builder.bitcast(builder.or_(value, sign), VECTOR)


def look_up_floats(builder: Any, table: Any, word: Any, nibble: int) -> Any:
    """Returns table[index] for one nibble of each word."""
    if LANES == 8 and HAS_X86_BYTES:
        return _look_up_planes(builder, table, word, nibble)
    indices = builder.lshr(word, constant(WORDS, 4 * nibble))
    parts = [VECTOR(part.tolist()) for part in table.reshape(-1, LANES)]
    if LANES == 16:
        return call_llvm(builder, "llvm.x86.avx512.permvar.sf.512", VECTOR, parts[0], indices)
    indices = builder.and_(indices, constant(WORDS, 15))
    if "neon" in FEATURES:
        places = builder.add(builder.mul(indices, constant(WORDS, 0x04040404)), constant(WORDS, 0x03020100))
        arguments = (builder.bitcast(each, BYTES) for each in (*parts, places))
        return builder.bitcast(call_llvm(builder, "llvm.aarch64.neon.tbl4.v16i8", BYTES, *arguments), VECTOR)
    return _look_up_lanes(builder, ir.VectorType(F32, 16)(table.tolist()), indices)


def _look_up_planes(builder: Any, table: Any, word: Any, nibble: int) -> Any:
    """This is `look_up_floats` for AVX2, whose permutes of floats are slow.

    It looks up each byte of the floats by itself, for half of the nibbles at once. LLVM shares that work among them.
    """
    byte, half = divmod(nibble, 2)

    def interleaved(a: Any, b: Any, kind: Any, is_high: int) -> Any:
        places = np.arange(2 * kind.count).reshape(2, 2, 2, -1)[:, :, is_high].transpose(1, 2, 0)
        picks = ir.VectorType(I32, kind.count)(places.ravel().tolist())
        return builder.shuffle_vector(builder.bitcast(a, kind), builder.bitcast(b, kind), picks)

    # Interleaving the planes transposes each four words' bytes, so they are transposed beforehand too.
    transposed = ir.VectorType(I32, 32)(np.arange(32).reshape(2, 4, 4).swapaxes(1, 2).ravel().tolist())
    word = builder.bitcast(word, BYTES)
    word = builder.bitcast(builder.shuffle_vector(word, word, transposed), WORDS)
    indices = builder.lshr(word, constant(WORDS, 4 * half))
    planes = [look_up_bytes(builder, plane, indices) for plane in table.view(np.int8).reshape(16, 4).T]
    low, high = (interleaved(a, b, BYTES, byte // 2) for a, b in (planes[:2], planes[2:]))
    return builder.bitcast(interleaved(low, high, SHORTS, byte % 2), VECTOR)


def look_up_bytes(builder: Any, table: Any, indices: Any) -> Any:
    """Returns table[index] for the low four bits of each byte."""
    entries = BYTES(np.resize(table, BYTES.count).tolist())
    if LANES == 16 and "avx512vbmi" in FEATURES:  # This reads six bits, and the table repeats, so it needs no mask.
        name = "llvm.x86.avx512.permvar.qi.512"
    else:
        indices = builder.and_(indices, constant(WORDS, 0x0F0F0F0F))
        if HAS_X86_BYTES:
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
