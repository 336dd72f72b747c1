"""Routes rows to experts, and gathers the experts' results.

A row and one of its chosen experts are a *pair*. Pairs are sorted by expert, and those of one expert are a *group*. A
group is a small batch of its own, with its own adapter tiles, so an expert runs on the same kernels as a dense MLP.
"""

from typing import Any

import numpy as np

from lora_cache.kernels.cpu.primitives import Pointer, address_of, f32, floats, instruction, integers, kernel
from lora_cache.kernels.cpu.records import PHASE, PRODUCT, ROW_SET, Record
from lora_cache.kernels.cpu.sgmv import LORA_TILE_ROWS
from lora_cache.kernels.cpu.tiles import PANEL_COLUMNS, WIDE
from lora_cache.kernels.cpu.vectors import exp
from lora_cache.models.spec import EXPERT_TARGETS, ModelSpec
from lora_cache.step.batch import FIRST_PIECE, FIRST_ROW, ROW_COUNT, SEGMENT_COLUMNS

PHASE_BYTES, _ROW_SET_BYTES = PHASE.itemsize, ROW_SET.itemsize
_LOWEST = f32(-np.inf)


def routing_bytes(spec: ModelSpec, rows: int) -> dict[str, int]:
    """Returns the size of each table of `records.ROUTING`, for a step of this many rows."""
    pairs = rows * max((mixture.active for mixture in spec.mixtures), default=0)
    experts = max((len(mixture.experts) for mixture in spec.mixtures), default=0)
    for_each_pair = {"choices": 8, "weights": 4, "places": 8, "tiles": 8 * SEGMENT_COLUMNS, "row_tiles": 8}
    return {name: size * pairs for name, size in for_each_pair.items()} | {
        "groups": _ROW_SET_BYTES * experts,
        "ends": 8 * experts,
    }


@instruction
def _record_at(_: Any, like: Any) -> Any:
    """Takes an address and a record, and returns the record of the same type that lies at that address."""
    return like, lambda builder, address, record: builder.inttoptr(address, record.type)


@kernel
def route_row(phase: Record, step: Record, row: int, logits: Pointer) -> None:
    """Chooses a row's experts, best first, and gives each its weight. If a logit is NaN, so are all the weights."""
    count, active = phase.mixture.experts, phase.mixture.active
    choices, weights = integers(step.routing.choices) + row * active, floats(step.routing.weights) + row * active
    peak, total, chosen_total = _LOWEST, f32(0), f32(0)
    for expert in range(count):
        peak = max(peak, logits[expert])
    for expert in range(count):
        total += exp(logits[expert] - peak)
    for choice in range(active):
        best = 0
        for expert in range(1, count):
            if logits[expert] > logits[best]:
                best = expert
        choices[choice], weights[choice], logits[best] = best, exp(logits[best] - peak) / total, _LOWEST
        chosen_total += weights[choice]
    if phase.mixture.renormalised:
        for choice in range(active):
            weights[choice] /= chosen_total


@kernel
def group_slots(phase: Record, rows: Record) -> int:
    """Returns the most groups that there can be.

    The number of a phase's tasks must not depend on the routing, which a late thread might find overwritten.
    """
    return int(min(phase.mixture.experts, rows.count * phase.mixture.active))


@kernel
def group_pairs(phase: Record, step: Record, rows: Record) -> None:
    """Sorts the pairs by expert, keeping the order of the rows, and describes each group and its adapter tiles."""
    routing, count, active = step.routing, phase.mixture.experts, phase.mixture.active
    choices, places, ends = integers(routing.choices), integers(routing.places), integers(routing.ends)
    row_tiles, slots = integers(routing.row_tiles), group_slots(phase, rows)
    # This is a counting sort. `ends` holds each group's size, then its start, and once it has been filled its end.
    for expert in range(count):
        ends[expert] = 0
    for pair in range(rows.count * active):
        ends[choices[pair]] += 1
    start = chosen = 0
    for expert in range(count):
        chosen += ends[expert] > 0
        start, ends[expert] = start + ends[expert], start
    for pair in range(rows.count * active):
        place = places[pair] = ends[choices[pair]]
        ends[choices[pair]], row_tiles[place] = place + 1, integers(rows.row_tiles)[pair // active]

    for slot in range(slots):
        _record_at(routing.groups + slot * _ROW_SET_BYTES, rows).count = 0
    start = filled = 0
    for expert in range(count):
        if ends[expert] > start:
            # The empty slots are spread out, so that each thread's share has as many groups.
            group = _record_at(routing.groups + filled * slots // chosen * _ROW_SET_BYTES, rows)
            group.expert, group.first_pair, group.count, group.norm_starts = expert, start, ends[expert] - start, 0
            group.tiles = address_of(integers(routing.tiles) + start * SEGMENT_COLUMNS)
            group.row_tiles = address_of(row_tiles + start)
            _tile_group(group, integers(rows.tiles))
            start, filled = ends[expert], filled + 1


@kernel
def _tile_group(group: Record, step_tiles: Pointer) -> None:
    """Makes the group's own tiles. Its `row_tiles` point into `step_tiles` at first, and into its own afterwards.

    An adapter's rows are consecutive in the step, and so also in the group.
    """
    row_tiles, tile = integers(group.row_tiles), integers(group.tiles)
    group.tile_count = 0
    for row in range(group.count):
        if row_tiles[row] < 0:
            continue
        segment = step_tiles + row_tiles[row] * SEGMENT_COLUMNS
        if not (group.tile_count and tile[FIRST_PIECE] == segment[FIRST_PIECE] and tile[ROW_COUNT] < LORA_TILE_ROWS):
            tile = integers(group.tiles) + group.tile_count * SEGMENT_COLUMNS
            group.tile_count += 1
            for column in range(SEGMENT_COLUMNS):
                tile[column] = segment[column]
            tile[FIRST_ROW], tile[ROW_COUNT] = row, 0
        tile[ROW_COUNT] += 1
        row_tiles[row] = group.tile_count - 1


@kernel
def scatter_row(phase: Record, step: Record, row: int) -> None:
    """Copies a row of the source to the place of each of its pairs in the target."""
    source = floats(phase.source.address) + row * phase.source.stride
    for pair in range(row * phase.mixture.active, (row + 1) * phase.mixture.active):
        target = floats(phase.target.address) + integers(step.routing.places)[pair] * phase.target.stride
        for column in range(phase.mixture.hidden):
            target[column] = source[column]


@kernel
def mix_row(phase: Record, step: Record, row: int) -> None:
    """Writes the weighted sum of a row's pairs, which is added in the order of the row's choices."""
    target = floats(phase.target.address) + row * phase.target.stride
    for column in range(phase.mixture.hidden):
        target[column] = f32(0)
    for pair in range(row * phase.mixture.active, (row + 1) * phase.mixture.active):
        source = floats(phase.source.address) + integers(step.routing.places)[pair] * phase.source.stride
        weight = floats(step.routing.weights)[pair]
        for column in range(phase.mixture.hidden):
            target[column] += weight * source[column]


@kernel
def group_tasks(phase: Record, step: Record, rows: Record) -> int:
    """Returns the number of tasks among which each group's work is divided."""
    if phase.kind == PRODUCT:
        return int(-(-phase.linear.outputs // (WIDE * PANEL_COLUMNS)))
    return int(min(rows.count, step.threads))


@kernel
def group_at(step: Record, slot: int) -> Record:
    return _record_at(step.routing.groups + slot * _ROW_SET_BYTES, step.all)


@kernel
def group_phase(phase: Record, group: Record, scratch: int) -> Record:
    """Writes a copy of the phase at the address `scratch`, with the weights and the rows of one group."""
    for word in range(PHASE_BYTES // 8):
        integers(scratch)[word] = integers(address_of(phase))[word]
    own = _record_at(scratch, phase)
    own.linear.weight = integers(phase.expert_weights)[group.expert]
    own.linear.first_target += EXPERT_TARGETS * group.expert
    for buffer in (own.source, own.prepared, own.target, own.product, own.delta):
        buffer.address += 4 * group.first_pair * buffer.stride
    return own
