"""Runs a recorded forward pass. Each thread makes one call for a step, which runs no Python and holds no GIL."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numpy.typing import NDArray

from lora_cache.kernels.cpu.attention import run_attention
from lora_cache.kernels.cpu.epilogues import finish_row
from lora_cache.kernels.cpu.experts import PHASE_BYTES, group_at, group_pairs, group_phase, group_slots, group_tasks
from lora_cache.kernels.cpu.primitives import (
    Pointer,
    codes,
    fetch_and_add,
    integers,
    kernel,
    load_shared,
    stored,
    yield_core,
)
from lora_cache.kernels.cpu.product import product_tasks, run_product
from lora_cache.kernels.cpu.records import ATTEND, GROUP, LOOK_UP, PRODUCT, SAVED_HEAD, Record
from lora_cache.kernels.cpu.sgmv import multiply_saved_rows, saved_head_tasks

COUNTER_STRIDE = 8  # Each counter gets its own cache line.
_SPINS_BEFORE_YIELDING = 20_000

RunPhases = Callable[[NDArray[Any], NDArray[Any], NDArray[Any], int, NDArray[Any]], None]


def sources_digest() -> str:
    """Hashes every source file that the kernels inline.

    Numba's cache notices a change only in the file of the cached function itself.
    """
    package = Path(__file__).parents[2]
    shared = ("adapters/layout.py", "kernels/int8_kv.py", "models/spec.py", "step/batch.py", "step/limits.py")
    files = [*sorted(Path(__file__).parent.glob("*.py")), *(package / name for name in shared)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def compile_cached(function: Callable[..., Any], *signature: str, nogil: bool = False) -> Any:
    """Compiles a function that Python calls, and keeps the result on disk."""
    options = {"nogil": nogil, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(*signature, cache=True, **options)(function)
    except RuntimeError:  # Numba has no folder that it may write to, so every start compiles.
        return numba.njit(*signature, **options)(function)


@kernel
def _count_tasks(phase: Record, step: Record, rows: Record) -> int:
    if phase.kind == PRODUCT or phase.kind == LOOK_UP:
        return product_tasks(phase, rows.count)
    if phase.kind == SAVED_HEAD:
        return saved_head_tasks(phase)
    if phase.kind == GROUP:
        return int(min(1, rows.count))
    return int(step.span_tile_count * step.kv_heads if phase.kind == ATTEND else rows.count)


@kernel
def _run_task(phase: Record, step: Record, rows: Record, task: int, tasks: int, arena: Pointer, scratch: int) -> None:
    first, end = task, task + 1
    if phase.expert_weights:  # The task is a share of one group's own tasks.
        shares = group_tasks(phase, step, rows)
        rows, share = group_at(step, task // shares), task % shares
        if not rows.count:
            return
        phase = group_phase(phase, rows, scratch + step.scratch_bytes - PHASE_BYTES)
        tasks = _count_tasks(phase, step, rows)
        first, end = tasks * share // shares, tasks * (share + 1) // shares
    for own in range(first, end):
        if phase.kind == PRODUCT or phase.kind == LOOK_UP:
            run_product(phase, step, rows, own, tasks, arena, scratch)
        elif phase.kind == ATTEND and step.int8_kv:
            run_attention(phase, step, own, codes(step.arena), scratch)
        elif phase.kind == ATTEND:
            run_attention(phase, step, own, arena, scratch)
        elif phase.kind == SAVED_HEAD:
            multiply_saved_rows(phase, rows.count, own, arena, scratch)
        elif phase.kind == GROUP:
            group_pairs(phase, step, rows)
        else:
            finish_row(phase, step, rows, own, arena)


@cache
def phase_runner() -> RunPhases:
    digest = sources_digest()

    def run_phases(phases: Any, steps: Any, counters: Any, thread: int, marker: Any) -> None:
        """Runs one thread's part of a step.

        In each phase, the thread starts on its own share of the tasks and then helps with the other shares. A phase
        ends when all its tasks have, whichever thread ran them, so a late or absent thread delays nothing.

        `counters` is a zeroed array of [phases, threads + 1, COUNTER_STRIDE]. For each phase it counts the tasks taken
        from each share, and then the tasks finished.
        """
        _ = digest  # A closure's variables are part of its key in Numba's cache.
        step = steps[0]
        arena, threads, scratch = stored(step.arena, marker), step.threads, step.scratch + thread * step.scratch_bytes
        for index in range(len(phases)):
            phase = phases[index]
            rows = step.outputs if phase.is_output else step.all
            if phase.expert_weights:
                tasks = group_slots(phase, rows) * group_tasks(phase, step, rows)
            else:
                tasks = _count_tasks(phase, step, rows)
            taken = integers(counters.ctypes.data) + index * (threads + 1) * COUNTER_STRIDE
            finished, own_tasks = taken + threads * COUNTER_STRIDE, 0
            for turn in range(threads):
                share = (thread + turn) % threads
                first, end = tasks * share // threads, tasks * (share + 1) // threads
                counter = taken + share * COUNTER_STRIDE
                while first + load_shared(counter) < end:
                    task = first + fetch_and_add(counter, 1)
                    if task >= end:
                        break
                    _run_task(phase, step, rows, task, tasks, arena, scratch)
                    own_tasks += 1
            if own_tasks:
                fetch_and_add(finished, own_tasks)
            spins = 0
            while load_shared(finished) < tasks:
                spins += 1
                if spins > _SPINS_BEFORE_YIELDING:
                    yield_core()  # The thread that has the last task may be waiting for a core.

    return cast(RunPhases, compile_cached(run_phases, nogil=True))
