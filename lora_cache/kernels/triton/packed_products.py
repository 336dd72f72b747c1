"""Loads quantised matrices, and lists the operations that use them. The kernels are in packed.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lora_cache.kernels.triton.language import as_table
from lora_cache.kernels.triton.launch_table import LaunchSettings
from lora_cache.kernels.triton.packed import MAX_SPLITS, RUN_WORDS, PackedConfig, add_splits, multiply, unpack
from lora_cache.kernels.triton.program import ALL_REGISTERS, Launch, Operation, Series
from lora_cache.kernels.triton.tables import StepShape
from lora_cache.models.formats.packed import PackedMatrix, code_values
from lora_cache.models.spec import GROUP_UNIT, Packing

_FEW_ROWS, _MANY_ROWS = 16, 64  # `multiply` is compiled for blocks of these many rows
_MOST_COLUMNS = 128  # in a block of many rows, which has few registers to spare
_LEAST_SPLIT_BLOCKS = 2  # of columns, so that a program has one to load while it works on another
_UNPACKED_OUTPUTS, _UNPACKED_COLUMNS = 32, 128
_ADDED_OUTPUTS = 1024


@dataclass(frozen=True)
class PackedProducts:
    dtype: torch.dtype
    settings: LaunchSettings
    processors: int
    buffers: dict[str, Tensor]

    @property
    def row_counts(self) -> tuple[int, ...]:
        """Steps of these sizes launch every kernel between them."""
        return 1, _FEW_ROWS + 1, self.settings.in_place_rows + 1

    def reordered(self, matrix: PackedMatrix) -> PackedMatrix:
        """Returns the matrix in the order that packed.py describes."""
        words, dealt_bytes = RUN_WORDS.value, self._dealt(matrix.packing) * matrix.packing.bits // 8
        runs = matrix.codes.reshape(len(matrix.codes), -1, 4 // dealt_bytes, words, dealt_bytes)
        codes = runs.permute(1, 0, 3, 2, 4).contiguous().view(-1, len(runs), 4 * words).view(torch.int32)
        zeros = None if matrix.zeros is None else matrix.zeros.T.contiguous()
        return PackedMatrix(matrix.packing, codes, matrix.scales.T.contiguous(), zeros, matrix.order)

    def look_up(self, matrix: PackedMatrix, out: Tensor) -> Launch:
        """Writes the row of each of a step's tokens."""
        return self._unpack(matrix, 0, self.buffers["tables"], out, lambda shape: shape.rows)

    def product(
        self, matrix: PackedMatrix, x: Tensor, part: int, count_in: Callable[[StepShape], int], out: Tensor
    ) -> Series:
        """out = x W^T. Every step has the same operations, and those that are for other sizes do nothing."""
        operations: list[Operation] = []
        if (order := matrix.order) is not None:
            source, x = x, _as_rows(self.buffers["gathered"], len(order))
            operations.append(
                lambda shape: torch.index_select(source[: count_in(shape)], 1, order, out=x[: count_in(shape)])
            )

        def between(fewest: int, most: float) -> Callable[[StepShape], int]:
            return lambda shape: count_in(shape) if fewest <= count_in(shape) <= most else 0

        most = self.settings.in_place_rows
        operations += self._in_place(matrix, x, part, between(1, min(_FEW_ROWS, most)), out, _FEW_ROWS)
        operations += self._in_place(matrix, x, part, between(_FEW_ROWS + 1, most), out, _MANY_ROWS)
        return Series((*operations, *self._through_cublas(matrix, x, between(most + 1, math.inf), out)))

    def _in_place(
        self, matrix: PackedMatrix, x: Tensor, part: int, count_in: Callable[[StepShape], int], out: Tensor, rows: int
    ) -> list[Launch]:
        settings, packing, outputs = self.settings, matrix.packing, out.shape[1]
        columns = settings.packed_columns if rows == _FEW_ROWS else min(settings.packed_columns, _MOST_COLUMNS)
        if self.dtype == torch.float32:  # Without tensor cores, a thread holds whole rows of both operands.
            columns = GROUP_UNIT
        config = self.config(packing, settings.packed_outputs, columns)
        config = config._replace(block_rows=rows, stages=settings.packed_stages)
        tables, partials = self.buffers["tables"], self.buffers["unpacked"].view(torch.float32)

        def grid(shape: StepShape) -> tuple[int, int, int]:
            """The columns are split just enough to fill the GPU."""
            count = count_in(shape)
            row_blocks, output_blocks = -(-count // rows), -(-outputs // config.block_outputs)
            wanted = self.processors * settings.packed_programs // max(row_blocks * output_blocks, 1)
            room = len(partials) // max(count * outputs, 1)
            splits = min(wanted, room, packing.columns // (_LEAST_SPLIT_BLOCKS * columns), MAX_SPLITS.value)
            return row_blocks, output_blocks, max(splits, 1)

        def adding_grid(shape: StepShape) -> tuple[int, int, int]:
            splits = grid(shape)[2]
            return count_in(shape) * (splits > 1), -(-outputs // (_ADDED_OUTPUTS * splits)), splits

        arguments = *_matrix_arguments(matrix), tables, part, x, out, partials, config
        return [
            Launch(multiply, grid, arguments, settings.packed_warps, ALL_REGISTERS, settings.launches_early),
            self._launch(add_splits, adding_grid, (tables, part, partials, out, outputs, _ADDED_OUTPUTS)),
        ]

    def _through_cublas(
        self, matrix: PackedMatrix, x: Tensor, count_in: Callable[[StepShape], int], out: Tensor
    ) -> list[Operation]:
        """Unpacks as many outputs at a time as the buffer holds."""
        unpacked = _as_rows(self.buffers["unpacked"].view(self.dtype), matrix.packing.columns)
        most = len(unpacked) // _UNPACKED_OUTPUTS * _UNPACKED_OUTPUTS

        def lines(count: int, shape: StepShape) -> int:
            return count if count_in(shape) else 0

        def matmul(weights: Tensor, target: Tensor, shape: StepShape) -> None:
            if rows := count_in(shape):
                torch.mm(x[:rows], weights.T, out=target[:rows])

        operations: list[Operation] = []
        for first in range(0, out.shape[1], most):
            target = out[:, first : first + most]
            weights = unpacked[: target.shape[1]]
            operations.append(self._unpack(matrix, first, None, weights, partial(lines, len(weights))))
            operations.append(partial(matmul, weights, target))
        return operations

    def _unpack(
        self, matrix: PackedMatrix, first: int, tables: Tensor | None, out: Tensor, lines: Callable[[StepShape], int]
    ) -> Launch:
        config = self.config(matrix.packing, _UNPACKED_OUTPUTS, _UNPACKED_COLUMNS)

        def grid(shape: StepShape) -> tuple[int, int]:
            return -(-lines(shape) // _UNPACKED_OUTPUTS), -(-matrix.packing.columns // _UNPACKED_COLUMNS)

        return self._launch(unpack, grid, (*_matrix_arguments(matrix), first, tables, out, config))

    def _launch(
        self, kernel: object, grid: Callable[[StepShape], tuple[int, ...]], arguments: tuple[object, ...]
    ) -> Launch:
        return Launch(kernel, grid, arguments, early=self.settings.launches_early)

    def config(self, packing: Packing, outputs: int, columns: int) -> PackedConfig:
        return PackedConfig(
            bits=packing.bits,
            dealt=self._dealt(packing),
            table=as_table(code_values(packing)) if packing.table and packing.bits == 4 else None,
            is_e4m3=packing.table == "e4m3",
            group_size=packing.group_size,
            scale_columns=math.gcd(packing.group_size, columns),
            block_outputs=outputs,
            block_columns=columns,
        )

    def _dealt(self, packing: Packing) -> int:
        """Returns how many consecutive columns Triton gives to one thread. A wrong guess costs only speed.

        It is two for sm_90's tensor cores. For the others it is four, or eight if a kernel loads single bytes.
        """
        if self.settings.has_warp_groups:
            return 2
        return min(8 if packing.has_zeros else 4, 32 // packing.bits)


def _matrix_arguments(matrix: PackedMatrix) -> tuple[object, ...]:
    return matrix.codes, matrix.scales, matrix.zeros, matrix.scales.shape[1], matrix.packing.columns


def _as_rows(values: Tensor, width: int) -> Tensor:
    return values[: len(values) - len(values) % width].view(-1, width)
