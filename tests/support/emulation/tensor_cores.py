"""What the tensor cores' PTX instructions do. `p` is always a `Programs`.

A warp holds a matrix as tiles of 8 rows, one tile in a register. Lane 4 * row + i has the i-th 32 bits of that row.
"""

import numpy as np

from tests.support.emulation.gpus import Fault
from tests.support.emulation.programs import DTYPES, WARP
from tests.support.emulation.ptx import instruction

_WARP_GROUP = 4 * WARP
_SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}


@instruction(r"(?P<direction>ld|st)matrix\.sync\.aligned\.m8n8\.x[124](?P<transposed>\.trans)?\.shared(?:::cta)?\.b16")
def move_tiles(p, first, second, *, direction, transposed):
    """Lanes 8 * n to 8 * n + 7 give the addresses of the rows of tile n in shared memory."""
    if not p.mask.all():
        raise Fault("only some threads reach a collective instruction")
    names, address = (first, second) if direction == "ld" else (second, first)
    programs, tiles = p.shape[0], len(names)
    addresses = p.full(p.address(address, "shared")).reshape(programs, -1, WARP)[..., : 8 * tiles]
    memory, rows = p.shared(addresses.reshape(programs, -1), True, DTYPES["b16"], 8)
    if direction == "ld":
        values = memory.take(rows, axis=0).reshape(-1, tiles, 8, 8)
        values = np.ascontiguousarray(values.swapaxes(2, 3)) if transposed else values
        p.write_vector(names, values.view(np.uint32).swapaxes(0, 1).reshape(tiles, *p.shape).transpose(1, 2, 0), "b32")
    else:
        values = p.read_vector(names, "b32").reshape(-1, WARP, tiles).swapaxes(1, 2)
        values = np.ascontiguousarray(values).view(np.uint16).reshape(-1, tiles, 8, 8)
        memory[rows.ravel()] = (values.swapaxes(2, 3) if transposed else values).reshape(-1, 8)


@instruction(r"mma\.sync\.aligned\.m16n8k(?:8|16)\.row\.col\.(?P<total>f32)\.(?P<kind>b?f16)\.(?P=kind)\.f32")
@instruction(r"mma\.sync\.aligned\.m16n8k32\.row\.col(?:\.satfinite)?\.(?P<total>s32)\.(?P<kind>s8)\.s8\.s32")
def multiply_in_a_warp(p, out, a, b, addend, *, total, kind):
    product = _from_registers(p, a, kind, 16) @ _from_registers(p, b, kind, 8).swapaxes(1, 2)
    p.write_vector(out, _to_registers(p, product).astype(DTYPES[total]) + p.read_vector(addend, total), total)


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k16\.f32\.(?P<kind>b?f16)\.(?P=kind)")
def multiply_in_four_warps(p, out, a, b, accumulates, a_sign, b_sign, *transposed, columns, kind):
    """B is in shared memory, and A is there or in registers. Each warp gets 16 rows of the result."""
    if isinstance(a, list):
        left = _from_registers(p, a, kind, 16).reshape(-1, 64, 16)
    else:
        left = _from_shared(p, a, kind, 64, int(transposed[0]))
    right = _from_shared(p, b, kind, int(columns), int(transposed[-1]))
    product = _to_registers(p, (int(a_sign) * int(b_sign) * left @ right.swapaxes(1, 2)).reshape(-1, 16, int(columns)))
    before = np.where(p.read(accumulates, "pred")[..., None], p.read_vector(out, "f32"), 0)
    p.write_vector(out, product + before, "f32")


def _from_registers(p, names, kind, rows):
    """[warp, row, column]. The registers go down the rows first."""
    down, across = rows // 8, len(names) * 8 // rows
    values = p.read_vector(names, "b32").view(DTYPES[kind]).astype(np.float32)
    tiles = values.reshape(-1, 8, 4, across, down, 4 // DTYPES[kind].itemsize)
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(len(tiles), rows, -1)


def _to_registers(p, result):
    """From [warp, 16, columns]. Of each 8 columns, a lane has two in an upper row, and then two in a lower row."""
    return result.reshape(len(result), 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(*p.shape, -1)


def _from_shared(p, name, kind, rows, transposed):
    """[warp group, row, 16 columns], from a matrix descriptor: a start, two strides and a swizzle."""
    descriptor = p.full(p.read(name, "s64"))[:, ::_WARP_GROUP, None, None]
    start, leading, stride = ((descriptor >> first_bit & 0x3FFF) << 4 for first_bit in (0, 16, 32))
    width = _SWIZZLE_BYTES.get(int(descriptor.flat[0]) >> 62 & 3)
    if width is None or (descriptor >> 49 & 7).any():
        raise Fault("unknown kind of matrix descriptor, with no swizzle or with a base offset")
    row, column = np.ogrid[:rows, :16]
    if transposed:
        line, byte = divmod(2 * row, width)
        addresses = start + line * leading + column // 8 * stride + column % 8 * width + byte
    else:
        addresses = start + row // 8 * stride + row % 8 * width + 2 * column
    addresses ^= addresses >> 3 & (width - 16)  # the number of the 128-byte line permutes its 16-byte parts
    memory, places = p.shared(addresses.reshape(p.shape[0], -1), True, DTYPES[kind], 1)
    return memory.take(places).astype(np.float32).reshape(-1, rows, 16)
