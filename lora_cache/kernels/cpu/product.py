"""The first half of a linear layer: the base matmul, with the adapters' products spread among its tasks.

The matmul is bound by arithmetic, and the adapters are bound by memory. So each task's inner loop prefetches the next
task's weights and a share of the next adapter. The two costs then overlap instead of adding up.
"""

from lora_cache.kernels.cpu.packed import LISTED_PREFETCHES, ROUND_ROWS
from lora_cache.kernels.cpu.primitives import Pointer, address_of, call_address, floats, integers, kernel, stored
from lora_cache.kernels.cpu.records import LOOK_UP, Record
from lora_cache.kernels.cpu.sgmv import (
    LISTED_TOGETHER,
    SGMV_SCRATCH_BYTES,
    apply_adapter,
    list_adapter_lines,
    list_lines,
)
from lora_cache.kernels.cpu.tiles import (
    PACE_BITS,
    PANEL_COLUMNS,
    PANEL_ROWS,
    ROUND_PREFETCHES,
    UNROLL,
    WIDE,
    multiply_panels,
)
from lora_cache.step.batch import SEGMENT_COLUMNS

_ROW_BLOCK_VALUES = 1 << 16  # This many values of x should stay in the L2 cache while the weight panels stream past.
_MAX_LISTED_LINES = 8192
PRODUCT_SCRATCH_BYTES = SGMV_SCRATCH_BYTES + 8 * (_MAX_LISTED_LINES + max(LISTED_TOGETHER, LISTED_PREFETCHES))


@kernel
def _task_grid(phase: Record, rows: int) -> tuple[int, int, int]:
    """Returns the number of panels in a task, of tasks across the outputs, and of blocks of rows."""
    width = WIDE if rows == 1 else 1
    block_rows = max(8 * PANEL_ROWS, _ROW_BLOCK_VALUES // phase.prepared.stride)
    return width, -(-phase.linear.outputs // (width * PANEL_COLUMNS)), -(-rows // block_rows)


@kernel
def product_tasks(phase: Record, rows: int) -> int:
    if phase.kind == LOOK_UP:
        return rows
    _, across, blocks = _task_grid(phase, rows)
    return across * blocks


@kernel
def _lead(step: Record, rows: Record) -> int:
    """Returns how many adapter tiles run with the first task, before anything has been prefetched for them.

    With none, the last tile follows the last task. That would leave the other threads idle, unless each has as many.
    """
    return 1 if rows.tile_count % step.threads else 0


@kernel
def _multiply(phase: Record, step: Record, rows: Record, task: int, tasks: int, arena: Pointer, lines: Pointer) -> None:
    depth, source, product = phase.linear.inputs, phase.source, phase.product
    width, across, blocks = _task_grid(phase, rows.count)
    block, panel = task // across, task % across * width
    weights = stored(phase.linear.weight, arena) + panel * depth * PANEL_COLUMNS
    # The rows are divided evenly among the tiles, and the tiles among the blocks, because a short tile is slow.
    all_tiles = -(-rows.count // PANEL_ROWS)
    first_tile, end_tile = all_tiles * block // blocks, all_tiles * (block + 1) // blocks

    tiles = end_tile - first_tile
    rounds = depth // UNROLL * tiles
    limit = min(_MAX_LISTED_LINES, rounds * ROUND_PREFETCHES)
    following = weights + width * depth * PANEL_COLUMNS
    count = list_lines(lines, 0, limit, address_of(following), address_of(following + depth * PANEL_COLUMNS))
    start = task * rows.tile_count + _lead(step, rows) * tasks
    count = list_adapter_lines(phase, step, rows, arena, start, start + rows.tile_count, tasks, lines, count, limit)
    for slot in range(count, count + ROUND_PREFETCHES):
        lines[slot] = address_of(lines)
    # The prefetches are spread evenly. A burst would fill the processor's queue of cache misses, and stall the loads.
    pace = (count << PACE_BITS) // max(1, rounds)

    for tile in range(first_tile, end_tile):
        row, end_row = rows.count * tile // all_tiles, rows.count * (tile + 1) // all_tiles
        x = floats(source.address) + row * source.stride
        y = floats(product.address) + (row * product.stride + panel * PANEL_COLUMNS)
        upcoming = lines + count * (tile - first_tile) // tiles
        multiply_panels(end_row - row, width, depth, x, source.stride, weights, y, product.stride, upcoming, pace)


@kernel
def _multiply_packed(
    phase: Record, step: Record, rows: Record, task: int, tasks: int, arena: Pointer, lines: Pointer
) -> None:  # fmt: skip
    width, across, blocks = _task_grid(phase, rows.count)
    block, first_panel = task // across, task % across * width
    # A block has whole rounds of rows, because the rows that are left over are slower.
    rounds = -(-rows.count // ROUND_ROWS)
    row, end_row = rounds * block // blocks * ROUND_ROWS, min(rows.count, rounds * (block + 1) // blocks * ROUND_ROWS)
    start = task * rows.tile_count + _lead(step, rows) * tasks
    count = list_adapter_lines(
        phase, step, rows, arena, start, start + rows.tile_count, tasks, lines, 0, _MAX_LISTED_LINES
    )
    for slot in range(count, count + LISTED_PREFETCHES):
        lines[slot] = address_of(lines)
    source, product = phase.prepared, phase.product
    x = floats(source.address) + row * source.stride
    for panel in range(first_panel, min(first_panel + width, -(-phase.linear.outputs // PANEL_COLUMNS))):
        y = floats(product.address) + (row * product.stride + panel * PANEL_COLUMNS)
        call_address(
            phase.packed.multiply, phase.linear.weight, panel, end_row - row, address_of(x), source.stride,
            address_of(y), product.stride, address_of(lines), count,
        )  # fmt: skip


@kernel
def _look_up(phase: Record, step: Record, row: int, arena: Pointer) -> None:
    """Reads a token's embedding. The matrix is packed in panels like any other, so that a tied head can share it."""
    token, size = integers(step.token_ids)[row], phase.linear.outputs
    panel, column = divmod(token, PANEL_COLUMNS)
    values = stored(phase.linear.weight, arena) + (panel * size * PANEL_COLUMNS + column)
    y = floats(phase.product.address) + row * phase.product.stride
    if phase.packed.read_row:
        call_address(phase.packed.read_row, phase.linear.weight, token, address_of(y))
    else:
        for k in range(size):
            y[k] = values[k * PANEL_COLUMNS]


@kernel
def run_product(phase: Record, step: Record, rows: Record, task: int, tasks: int, arena: Pointer, scratch: int) -> None:
    if phase.kind == LOOK_UP:
        _look_up(phase, step, task, arena)
    elif phase.packed.multiply:
        _multiply_packed(phase, step, rows, task, tasks, arena, integers(scratch + SGMV_SCRATCH_BYTES))
    else:
        _multiply(phase, step, rows, task, tasks, arena, integers(scratch + SGMV_SCRATCH_BYTES))
    # Each adapter tile runs right after the task that prefetched the last of its weights.
    lead = _lead(step, rows)
    first = task * rows.tile_count // tasks + lead if task else 0
    for tile in range(first, min(rows.tile_count, (task + 1) * rows.tile_count // tasks + lead)):
        apply_adapter(phase, step, integers(rows.tiles) + tile * SEGMENT_COLUMNS, arena, floats(scratch))
