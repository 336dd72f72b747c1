"""The kernels for quantised weights. Those of a packing are compiled when a model first uses it.

They go straight from IR to machine code, which takes a fraction of a second, and Numba's kernels call them by address.
Every argument is an int64, and the first is the address of a `records.PACKED`.

A step's weights are unpacked once, and stay in registers while all the rows go past. So unpacking costs little in a
large batch, and a row is summed in one order whatever the batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from numba.core import cgutils
from torch import Tensor

from lora_cache.kernels.cpu import records
from lora_cache.kernels.cpu.packed_arithmetic import ROUNDED_WORDS, STEP_WORDS, Arithmetic, Exact, Integers, Weights
from lora_cache.kernels.cpu.primitives import F32, I8, I32, I64, emit_prefetch, load_widened
from lora_cache.kernels.cpu.sgmv import LINE_BYTES
from lora_cache.kernels.cpu.tiles import PACE_BITS, PANEL_COLUMNS
from lora_cache.kernels.cpu.vectors import FEATURES, LANES, VECTOR, WORDS, fma, target_machine
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.spec import GROUP_UNIT, ModelSpec, Packing

# A step's weights for this many vectors of outputs fill half of the registers.
_VECTORS = 2 if LANES == 16 or "neon" in FEATURES else 1
_ROUND_ROWS = 4
LISTED_PREFETCHES = 4 if LANES == 16 else 1  # Each round of rows prefetches this many of the listed cache lines.
_AHEAD_BYTES = 4096  # The codes are prefetched this far ahead.


class PackedKernels(NamedTuple):
    """The addresses of one packing's functions, which `_Writer` describes."""

    multiply: int
    prepare_input: int
    read_row: int
    machine_code: object  # The addresses are valid while this lives.


def in_panels(matrix: PackedMatrix, allocate: Callable[[int], Tensor]) -> PackedMatrix:
    """Copies each table from [rows, columns] to [panels, columns, PANEL_COLUMNS], in zeroed bytes from `allocate`.

    The codes move as 32-bit words.
    """

    def moved(table: Tensor) -> Tensor:
        shape = -(-len(table) // PANEL_COLUMNS), table.shape[1], PANEL_COLUMNS
        panels = allocate(shape[0] * shape[1] * shape[2] * table.itemsize).view(table.dtype).view(shape)
        pack_panels(table, panels)
        return panels

    codes = moved(matrix.codes.contiguous().view(torch.int32))
    zeros = None if matrix.zeros is None else moved(matrix.zeros)
    order = None if matrix.order is None else matrix.order.contiguous()
    return PackedMatrix(matrix.packing, codes, moved(matrix.scales), zeros, order)


def pack_panels(weight: Tensor, packed: Tensor) -> None:
    """Copies a weight of [outputs, inputs] into a zeroed tensor of [panels, inputs, PANEL_COLUMNS]."""
    whole, rest = divmod(len(weight), PANEL_COLUMNS)
    packed[:whole] = weight[: whole * PANEL_COLUMNS].unflatten(0, (whole, PANEL_COLUMNS)).mT
    if rest:
        packed[whole, :, :rest] = weight[-rest:].T


def prepared_words(spec: ModelSpec, packing: Packing) -> int:
    """Returns the 32-bit words that `prepare_input` writes for a row, or zero if the input needs no preparing."""
    if spec.rounds_inputs(packing):
        return packing.columns // GROUP_UNIT * ROUNDED_WORDS
    return packing.columns if packing.gathers else 0


def packed_kernels(packing: Packing, in_integers: bool) -> PackedKernels:
    """Packings that differ only in their sizes share their functions."""
    return _compiled(replace(packing, columns=GROUP_UNIT, group_size=GROUP_UNIT), in_integers)


@cache
def _compiled(packing: Packing, in_integers: bool) -> PackedKernels:
    engine = binding.create_mcjit_compiler(write_module(packing, in_integers), target_machine())
    engine.finalize_object()
    multiply, prepare_input, read_row = map(engine.get_function_address, ("multiply", "prepare_input", "read_row"))
    return PackedKernels(multiply, prepare_input, read_row, engine)


def write_module(packing: Packing, in_integers: bool) -> Any:
    """Returns the IR of a packing's functions. They take its sizes from their record, not from `packing`."""
    module = ir.Module()
    for method in (_Writer.multiply, _Writer.prepare_input, _Writer.read_row):
        arguments = [I64] * method.__code__.co_argcount
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), method.__name__)
        builder = ir.IRBuilder(function.append_basic_block())
        record, *others = function.args
        method(_Writer(builder, (Integers if in_integers else Exact)(builder, packing), record), *others)
        builder.ret_void()
    return binding.parse_assembly(str(module))


class _Writer:
    """Writes one function. Strides count 32-bit words."""

    def __init__(self, builder: Any, arithmetic: Arithmetic, record: Any) -> None:
        self._builder, self._arithmetic, self._packing = builder, arithmetic, arithmetic.packing

        def field(name: str) -> Any:
            return builder.load(
                builder.inttoptr(builder.add(record, I64(records.PACKED.fields[name][1])), I64.as_pointer())
            )

        scale_type = ir.HalfType() if self._packing.scale_dtype == "float16" else F32
        self._codes, self._order = (builder.inttoptr(field(name), I32.as_pointer()) for name in ("codes", "order"))
        self._scales = builder.inttoptr(field("scales"), scale_type.as_pointer())
        self._zeros = builder.inttoptr(field("zeros"), I8.as_pointer())
        self._groups, self._group_size = field("groups"), field("group_size")

    def multiply(
        self, panel: Any, rows: Any, x: Any, x_stride: Any, y: Any, y_stride: Any, lines: Any, count: Any
    ) -> None:
        """y[:rows, :PANEL_COLUMNS] = x[:rows] @ panel.

        Meanwhile it prefetches the `count` addresses at `lines`, evenly. LISTED_PREFETCHES more must follow them.
        """
        builder, arithmetic = self._builder, self._arithmetic
        x, y = (builder.inttoptr(address, F32.as_pointer()) for address in (x, y))
        lines = builder.inttoptr(lines, I8.as_pointer().as_pointer())
        with cgutils.for_range(builder, rows) as row:
            for first in range(0, PANEL_COLUMNS, LANES):
                builder.store(VECTOR(None), self._vector_at(self._row(y, y_stride, row.index), first), align=4)

        rounds = builder.udiv(rows, I64(_ROUND_ROWS))
        passes = range(0, PANEL_COLUMNS, _VECTORS * LANES)
        steps = builder.mul(self._groups, builder.udiv(self._group_size, I64(arithmetic.step_inputs)))
        all_rounds = builder.add(builder.mul(builder.mul(steps, rounds), I64(len(passes))), I64(1))
        pace = builder.udiv(builder.shl(count, I64(PACE_BITS)), all_rounds)
        progress = cgutils.alloca_once_value(builder, I64(0))

        def prefetch_listed() -> None:
            done = builder.load(progress)
            upcoming = builder.gep(lines, [builder.lshr(done, I64(PACE_BITS))])
            for line in range(LISTED_PREFETCHES):
                emit_prefetch(builder, builder.load(builder.gep(upcoming, [I64(line)])))
            builder.store(builder.add(done, pace), progress)

        def add(rows: list[Any], inputs: Any, columns: range, weights: list[Weights]) -> None:
            terms = arithmetic.multiply([self._row(inputs, x_stride, row) for row in rows], weights)
            for (row, column), (total, factor) in zip(product(rows, columns), terms, strict=True):
                place = self._vector_at(self._row(y, y_stride, row), column)
                builder.store(fma(builder, total, factor, builder.load(place, align=4)), place, align=4)

        for step, group, codes in self._steps(panel, arithmetic):
            self._prefetch_weights(group, codes)
            inputs = builder.gep(x, [builder.mul(step, I64(arithmetic.input_words))])
            for first in passes:
                columns = range(first, first + _VECTORS * LANES, LANES)
                weights = [self._load(arithmetic, group, codes, column) for column in columns]
                with cgutils.for_range(builder, rounds) as loop:
                    prefetch_listed()
                    row = builder.mul(loop.index, I64(_ROUND_ROWS))
                    add([builder.add(row, I64(each)) for each in range(_ROUND_ROWS)], inputs, columns, weights)
                with cgutils.for_range(builder, rows, start=builder.mul(rounds, I64(_ROUND_ROWS))) as loop:
                    add([loop.index], inputs, columns, weights)

    def prepare_input(self, x: Any, target: Any) -> None:
        """Writes one row of x as `multiply` reads it: in the order of the matrix's columns, and rounded if need be."""
        builder, arithmetic, unit = self._builder, self._arithmetic, ir.VectorType(F32, GROUP_UNIT)
        x, target = (builder.inttoptr(address, F32.as_pointer()) for address in (x, target))
        with cgutils.for_range(
            builder, builder.udiv(builder.mul(self._groups, self._group_size), I64(GROUP_UNIT))
        ) as loop:
            first = builder.mul(loop.index, I64(GROUP_UNIT))
            if self._packing.gathers:
                values = unit(None)
                for lane in range(GROUP_UNIT):
                    source = builder.load(builder.gep(self._order, [builder.add(first, I64(lane))]))
                    values = builder.insert_element(values, builder.load(builder.gep(x, [source])), I32(lane))
            else:
                values = load_widened(builder, builder.gep(x, [first]), GROUP_UNIT)
            if isinstance(arithmetic, Integers):
                arithmetic.round(values, builder.gep(target, [builder.mul(loop.index, I64(ROUNDED_WORDS))]))
            else:
                builder.store(values, builder.bitcast(builder.gep(target, [first]), unit.as_pointer()), align=4)

    def read_row(self, row: Any, y: Any) -> None:
        """y[:columns] = W[row]"""
        builder, exact = self._builder, Exact(self._builder, self._packing)
        panel, column = builder.udiv(row, I64(PANEL_COLUMNS)), builder.urem(row, I64(PANEL_COLUMNS))
        y = builder.inttoptr(y, F32.as_pointer())
        for step, group, codes in self._steps(panel, exact):
            # The row is the first lane. The others may read past the panel, and are discarded.
            weights, scales, _ = self._load(exact, builder.add(group, column), builder.gep(codes, [column]), 0)
            for index, weight in enumerate(weights):
                place = builder.gep(y, [builder.add(builder.mul(step, I64(STEP_WORDS)), I64(index))])
                builder.store(builder.extract_element(builder.fmul(weight, scales), I32(0)), place)

    def _steps(self, panel: Any, arithmetic: Arithmetic) -> Iterator[tuple[Any, Any, Any]]:
        """Writes a loop over a panel, and yields once inside it: the step, its scales' offset, and its codes."""
        builder = self._builder
        group_steps = builder.udiv(self._group_size, I64(arithmetic.step_inputs))
        first_group = builder.mul(panel, self._groups)
        step_words = I64(self._step_words(arithmetic) * PANEL_COLUMNS)
        codes = builder.gep(self._codes, [builder.mul(builder.mul(first_group, group_steps), step_words)])
        with cgutils.for_range(builder, self._groups) as groups, cgutils.for_range(builder, group_steps) as steps:
            step = builder.add(builder.mul(groups.index, group_steps), steps.index)
            group = builder.mul(builder.add(first_group, groups.index), I64(PANEL_COLUMNS))
            yield step, group, builder.gep(codes, [builder.mul(step, step_words)])

    def _step_words(self, arithmetic: Arithmetic) -> int:
        return arithmetic.step_inputs * self._packing.bits // 32

    def _load(self, arithmetic: Arithmetic, group: Any, codes: Any, column: int) -> Weights:
        """Returns one step's weights, scales and zero points, for a vector of the panel's outputs."""
        builder, place, zeros = self._builder, self._builder.add(group, I64(column)), None
        if self._packing.has_zeros:
            stored = builder.bitcast(builder.gep(self._zeros, [place]), ir.VectorType(I8, LANES).as_pointer())
            zeros = builder.uitofp(builder.load(stored, align=1), VECTOR)
        places = (
            builder.gep(codes, [I64(word * PANEL_COLUMNS + column)]) for word in range(self._step_words(arithmetic))
        )
        words = [builder.load(builder.bitcast(each, WORDS.as_pointer()), align=4) for each in places]
        scales = load_widened(builder, builder.gep(self._scales, [place]), LANES)
        return Weights(arithmetic.unpack(words, zeros), scales, zeros)

    def _prefetch_weights(self, group: Any, codes: Any) -> None:
        builder, step_bytes = self._builder, 4 * self._step_words(self._arithmetic) * PANEL_COLUMNS
        for line in range(0, step_bytes, LINE_BYTES):
            emit_prefetch(builder, builder.gep(codes, [I64((_AHEAD_BYTES + line) // 4)]))
        later_group = builder.add(group, I64(8 * PANEL_COLUMNS))
        emit_prefetch(builder, builder.gep(self._scales, [later_group]))

    def _row(self, base: Any, stride: Any, row: Any) -> Any:
        return self._builder.gep(base, [self._builder.mul(row, stride)])

    def _vector_at(self, row: Any, column: int) -> Any:
        return self._builder.bitcast(self._builder.gep(row, [I64(column)]), VECTOR.as_pointer())
