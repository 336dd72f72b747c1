"""What each PTX instruction does, apart from those of the tensor cores. `p` is always a `Programs`.

Approximate instructions are computed exactly, and subnormal numbers are never flushed to zero.
"""

import numpy as np

from tests.support.emulation.gpus import Fault
from tests.support.emulation.programs import DTYPES, WARP
from tests.support.emulation.ptx import instruction

_FLOAT = r"f32|f64|b?f16(?:x2)?"
_KIND = rf"\.(?P<kind>pred|[bus](?:8|16|32|64)|{_FLOAT})"
_INTEGER = r"\.(?P<kind>[bus](?:16|32|64))"
_PRECISION = r"(?:\.rn|\.approx|\.full)?(?:\.ftz)?"
_CACHE_HINTS = r"(?:\.nc|\.c[agsv]|\.w[bt]|\.volatile|\.L1::\w+)*"


def _divide(a, b):
    """Integers round towards zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_ELEMENTWISE = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "mul.lo": np.multiply, "div": _divide, "rem": np.fmod,
    "mad.lo": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64),
    "min": np.fmin, "max": np.fmax, "min.NaN": np.minimum, "max.NaN": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "neg": np.negative, "abs": np.abs, "copysign": lambda sign, a: np.copysign(a, sign),
    "ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh, "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
}  # fmt: skip
_COMPARISONS = {
    "eq": np.equal, "ne": lambda a, b: (a < b) | (a > b), "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "num": lambda a, b: (a == a) & (b == b), "nan": lambda a, b: (a != a) | (b != b),
}  # fmt: skip
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction(rf"(?P<name>{'|'.join(_ELEMENTWISE)}){_PRECISION}{_KIND}")
def elementwise(p, out, *operands, name, kind):
    p.write(out, _ELEMENTWISE[name](*[p.read(each, kind) for each in operands]), kind)


@instruction(rf"(?:mul|mad)\.(?P<part>wide|hi){_INTEGER}")
def multiply_in_twice_the_bits(p, out, a, b, addend="0", *, part, kind):
    bits = int(kind[1:])
    wide = f"{kind[0]}{2 * bits}"
    product = p.read(a, kind).astype(DTYPES.get(wide, object)) * p.read(b, kind).astype(DTYPES.get(wide, object))
    if part == "wide":
        p.write(out, product + p.read(addend, wide), wide)
    else:
        p.write(out, (product >> bits).astype(DTYPES[kind]) + p.read(addend, kind), kind)


@instruction(rf"mov{_KIND}")
def move(p, out, source, *, kind):
    """A list on either side is the parts of the other side, lowest first."""
    if isinstance(out, list):
        part = f"b{int(kind[1:]) // len(out)}"
        p.write_vector(out, p.read(source, kind)[..., None].view(DTYPES[part]), part)
    elif isinstance(source, list):
        p.write(out, p.read_vector(source, f"b{int(kind[1:]) // len(source)}").view(DTYPES[kind])[..., 0], kind)
    else:
        p.write(out, p.read(source, kind), kind)


@instruction(rf"cvt(?:\.rn)?(?:\.ftz)?\.(?P<to>[us]\d+|f32|f64|b?f16){_KIND}")
def convert(p, out, source, *, to, kind):
    p.write(out, p.read(source, kind), to)


@instruction(r"cvt\.rn\.(?P<to>b?f16x2)\.f32")
def convert_a_pair(p, out, high, low, *, to):
    p.write(out, p.read_vector([low, high], "f32"), to)


@instruction(rf"cvt\.(?P<rounding>r[nzmp]i)(?:\.ftz)?\.(?P<to>[us]\d+|f32|f64){_KIND}")
def round_to_a_whole_number(p, out, source, *, rounding, to, kind):
    value = _ROUNDINGS[rounding](p.read(source, kind).astype(np.float64))
    if to[0] != "f":
        limits = np.iinfo(DTYPES[to])
        whole = np.nan_to_num(value).clip(min=limits.min).astype(DTYPES[to])
        value = np.where(value >= limits.max, limits.max, whole)
    p.write(out, value, to)


@instruction(rf"setp\.(?P<name>{'|'.join(_COMPARISONS)})(?P<or_nan>u?)(?:\.ftz)?{_KIND}")
def compare(p, out, a, b, *, name, or_nan, kind):
    a, b = p.read(a, kind), p.read(b, kind)
    result = _COMPARISONS[name](a, b)
    p.write(out, result | _COMPARISONS["nan"](a, b) if or_nan else result, "pred")


@instruction(rf"selp{_KIND}")
def select(p, out, a, b, condition, *, kind):
    p.write(out, np.where(p.read(condition, "pred"), p.read(a, kind), p.read(b, kind)), kind)


@instruction(rf"sh(?P<direction>[lr]){_INTEGER}")
def shift(p, out, a, count, *, direction, kind):
    a, count = p.read(a, kind), np.minimum(p.read(count, "u32"), 64).astype(DTYPES[kind])
    p.write(out, a << count if direction == "l" else a >> count, kind)


@instruction(r"shf\.(?P<direction>[lr])\.wrap\.b32")
def funnel_shift(p, out, low, high, count, *, direction):
    both, count = p.read_vector([low, high], "b32").view(np.uint64)[..., 0], p.read(count, "u32") % 32
    p.write(out, both << count >> 32 if direction == "l" else both >> count, "b32")


@instruction(rf"bfe{_INTEGER}")
def extract_bits(p, out, a, first, count, *, kind):
    spare = int(kind[1:]) - p.read(count, kind)
    p.write(out, p.read(a, kind) << (spare - p.read(first, kind)) >> spare, kind)


@instruction(rf"bfi{_INTEGER}")
def insert_bits(p, out, field, a, first, count, *, kind):
    first = p.read(first, kind)
    mask = ((1 << p.read(count, kind)) - 1) << first
    p.write(out, p.read(a, kind) & ~mask | p.read(field, kind) << first & mask, kind)


@instruction(r"lop3\.b32")
def combine_three(p, out, a, b, c, table):
    """Bit 4a + 2b + c of the table is the result for those three bits."""
    a, b, c = (p.read(each, "b32") for each in (a, b, c))
    cases = [case for case in range(8) if int(table, 0) >> case & 1]
    terms = ((a if case & 4 else ~a) & (b if case & 2 else ~b) & (c if case & 1 else ~c) for case in cases)
    p.write(out, sum(terms, np.zeros_like(a)), "b32")


@instruction(rf"popc{_INTEGER}")
def count_ones(p, out, a, *, kind):
    p.write(out, np.bitwise_count(p.read(a, kind)), "u32")


@instruction(r"prmt\.b32")
def permute_bytes(p, out, low, high, selector):
    """Each nibble of the selector picks one of the eight bytes. Its top bit asks for that byte's sign instead."""
    nibbles = p.full(p.read(selector, "b32"))[..., None] >> np.array([0, 4, 8, 12], np.uint32)
    picked = np.take_along_axis(p.read_vector([low, high], "b32").view(np.int8), nibbles & 7, axis=2)
    p.write(out, np.ascontiguousarray(np.where(nibbles & 8, picked >> 7, picked)).view(np.uint32)[..., 0], "b32")


@instruction(r"shfl\.sync\.(?P<mode>bfly|idx|up|down)\.b32")
def shuffle(p, out, a, b, clamp, members, *, mode):
    if int(clamp, 0) != (0 if mode == "up" else WARP - 1):
        raise Fault("unknown kind of shuffle, over part of a warp")
    threads = np.arange(p.kernel.threads)[None, :]
    lanes, b = threads % WARP, p.read(b, "s32") % WARP
    sources = {"bfly": lanes ^ b, "idx": b, "up": lanes - b, "down": lanes + b}[mode]
    sources = np.where((sources >= 0) & (sources < WARP), threads - lanes + sources, threads)
    p.write(out, np.take_along_axis(p.full(p.read(a, "b32")), sources, axis=1), "b32")


@instruction(rf"redux\.sync\.(?P<name>add|min|max|and|or|xor){_INTEGER}")
def reduce_over_a_warp(p, out, a, members, *, name, kind):
    warps = p.full(p.read(a, kind)).reshape(p.shape[0], -1, WARP)
    p.write(out, _ELEMENTWISE[name].reduce(warps, axis=2).repeat(WARP, axis=1), kind)


@instruction(rf"ld\.param{_KIND}")
def load_parameter(p, out, address, *, kind):
    p.write(out, p.read(address.base, f"b{8 * DTYPES[kind].itemsize}").view(DTYPES[kind]), kind)


@instruction(rf"ld{_CACHE_HINTS}\.(?P<space>global|shared)(?:::cta)?{_CACHE_HINTS}(?:\.v[24])?{_KIND}")
def load(p, out, address, *, space, kind):
    names, addresses = out if isinstance(out, list) else [out], p.address(address, space)
    if space == "global":
        values = p.memory.load(p.numbers, addresses, p.mask, DTYPES[kind], len(names))
    else:
        memory, rows = p.shared(addresses, p.mask, DTYPES[kind], len(names))
        values = memory.take(rows, axis=0)
    p.write_vector(names, values, kind)


@instruction(rf"st{_CACHE_HINTS}\.(?P<space>global|shared)(?:::cta)?{_CACHE_HINTS}(?:\.v[24])?{_KIND}")
def store(p, address, source, *, space, kind):
    values = p.read_vector(source if isinstance(source, list) else [source], kind)
    if space == "global":
        p.memory.store(p.numbers, p.address(address, space), p.mask, values)
    else:
        _store_shared(p, address, values)


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def copy_to_shared(p, target, source, size, source_size=None):
    """The copy is made at once. A source size of zero fills the target with zeros."""
    wanted, size = p.read(source_size or size, "u32"), int(size, 0)
    if np.count_nonzero(wanted % size):
        raise Fault("unknown kind of copy, of part of a vector")
    values = p.memory.load(p.numbers, p.address(source, "global"), p.mask & (wanted > 0), DTYPES["b32"], size // 4)
    _store_shared(p, target, np.broadcast_to(values, (*p.shape, size // 4)))


def _store_shared(p, address, values):
    memory, rows = p.shared(p.address(address, "shared"), p.mask, values.dtype, values.shape[2])
    mask = p.full(p.mask)
    memory[p.full(rows)[mask]] = values[mask]


@instruction(r"bra(?:\.uni)?")
def branch(p, label):
    p.jump(p.kernel.labels[label])


@instruction(r"ret")
def end(p):
    p.jump(len(p.kernel.instructions))


@instruction(r"bar(?:rier)?\.sync")
def barrier(p, number):
    p.require_whole_programs()


@instruction(r"bar\.warp\.sync|cp\.async\.(?:commit|wait)_group|fence\.proxy\.async(?:\.shared::cta)?")
@instruction(r"wgmma\.(?:fence|commit_group|wait_group)\.sync\.aligned|griddepcontrol\.(?:wait|launch_dependents)")
def wait(p, *operands):
    """There is nothing to wait for: a program's threads run in lockstep, and each instruction finishes at once."""
