"""A forward pass as a list of operations that are given nothing but the step's shape, and its CUDA graphs."""

import contextlib
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_cache.kernels.triton.language import INTERPRETED
from lora_cache.kernels.triton.launch_table import LaunchSettings
from lora_cache.kernels.triton.tables import ALL_ROWS_PART, OUTPUT_PART, StepShape

logger = logging.getLogger("lora_cache")

Operation = Callable[[StepShape], object]

ALL_REGISTERS = 255  # of a thread. Without a stated limit, ptxas may spill a few to fit one more program.
_WARP_THREADS, _PROCESSOR_REGISTERS = 32, 65536

# The interpreter keeps its state in globals, which two engines would share.
_ONE_AT_A_TIME = threading.Lock() if INTERPRETED else contextlib.nullcontext()


class Rows(NamedTuple):
    values: Tensor  # as many rows as a step can have
    is_output: bool = False

    def count_in(self, shape: StepShape) -> int:
        return shape.output_rows if self.is_output else shape.rows

    @property
    def part(self) -> int:
        return OUTPUT_PART if self.is_output else ALL_ROWS_PART


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: Callable[[StepShape], tuple[int, ...]]
    arguments: tuple[object, ...]
    warps: int = 4
    max_registers: int | None = None
    early: bool = False

    @cached_property
    def options(self) -> dict[str, object]:
        return {
            "num_warps": self.warps,
            "num_stages": 1,  # a loop that wants more says so
            "maxnreg": self.max_registers,
            "launch_pdl": self.early,
            "enable_fp_fusion": True,
        }

    def __call__(self, shape: StepShape) -> None:
        grid = self.grid(shape)
        if all(grid):
            self.kernel[grid](*self.arguments, **self.options)


@dataclass(frozen=True)
class Series:
    """Several operations that count as one."""

    operations: tuple[Operation, ...]

    def __call__(self, shape: StepShape) -> None:
        for operation in self.operations:
            operation(shape)


@dataclass(frozen=True)
class Beside:
    """Two operations that may run at once. They do in a graph, where forking costs the host nothing."""

    main: Operation
    side: Operation

    def __call__(self, shape: StepShape) -> None:
        self.main(shape)
        self.side(shape)


def beside(matmul: Operation, shrink: Operation, settings: LaunchSettings) -> list[Operation]:
    return [Beside(matmul, shrink)] if settings.shrinks_beside else [shrink, matmul]


def register_share(programs: int, warps: int) -> int:
    """SGMV's programs stride over the work, so they must all fit a multiprocessor: late ones would double the time."""
    return min(_PROCESSOR_REGISTERS // (programs * warps * _WARP_THREADS) // 8 * 8, ALL_REGISTERS)  # in eights


def flattened(operations: Sequence[Operation]) -> Iterator[Operation]:
    for each in operations:
        if isinstance(each, Beside):
            yield from flattened((each.main, each.side))
        elif isinstance(each, Series):
            yield from flattened(each.operations)
        else:
            yield each


def launches(operations: Sequence[Operation], kernels: Sequence[object]) -> list[Launch]:
    """The launches of these kernels among the operations, in order."""
    inner = flattened(operations)
    return [each for each in inner if isinstance(each, Launch) and any(each.kernel is kernel for kernel in kernels)]


def run_eagerly(operations: Sequence[Operation], shape: StepShape) -> None:
    with _ONE_AT_A_TIME, np.errstate(all="ignore"):  # the interpreter computes masked lanes too, in numpy
        for operation in operations:
            operation(shape)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Collecting a forgotten graph or tier calls CUDA, which spoils a capture. Torch does not guard against it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_garbage_collection()
def capture(operations: Sequence[Operation], shapes: Sequence[StepShape]) -> dict[StepShape, torch.cuda.CUDAGraph]:
    """A graph for each shape, on the current device. Keep them together: destroying one can free what all use."""
    main, side = torch.cuda.Stream(), torch.cuda.Stream()
    pool = torch.cuda.graph_pool_handle()  # for cuBLAS's workspace; the operations allocate nothing
    gc.collect()  # a forgotten graph may have had the same stream, and so hold the workspace that these would use
    graphs, started = {}, time.perf_counter()
    for shape in shapes:
        run_eagerly(operations, shape)  # cuBLAS loads the kernels for a shape on first use
        graphs[shape] = torch.cuda.CUDAGraph()
        # By default, a CUDA call in any other thread of an embedding program would spoil the capture.
        with torch.cuda.graph(graphs[shape], pool, main, capture_error_mode="thread_local"):
            for operation in operations:
                if isinstance(operation, Beside):
                    side.wait_stream(main)
                    operation.main(shape)
                    with torch.cuda.stream(side):
                        operation.side(shape)
                    main.wait_stream(side)
                else:
                    operation(shape)
    logger.info("Captured %d CUDA graphs in %.1f s", len(graphs), time.perf_counter() - started)
    return graphs
