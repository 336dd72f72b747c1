"""The kernels for quantised weights. Those of a packing are compiled when a model first uses it.

They go straight from IR to machine code, which takes a fraction of a second, and Numba's kernels call them by address.
Every argument is an int64, and the first is the address of a `records.PACKED`.

For one row, the weights are unpacked in registers. For several, each step's weights are unpacked once, and all the rows
go past them. Either way a row is summed in the same order, so its result does not depend on the batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from numba.core import cgutils
from torch import Tensor

from lora_cache.kernels.cpu import records
from lora_cache.kernels.cpu.packed_arithmetic import Arithmetic, Exact, Integers, Weights, rounded_words
from lora_cache.kernels.cpu.primitives import F32, I8, I32, I64, call_llvm, emit_prefetch, load_widened
from lora_cache.kernels.cpu.sgmv import LINE_BYTES
from lora_cache.kernels.cpu.tiles import PACE_BITS, PANEL_COLUMNS
from lora_cache.kernels.cpu.vectors import LANES, VECTOR, WORDS, fma, target_machine
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.spec import GROUP_UNIT, ModelSpec, Packing

_COLUMNS = range(0, PANEL_COLUMNS, LANES)  # These are the first outputs of a panel's vectors.
ROUND_ROWS = 4  # This many rows share each load of a weight.
LISTED_PREFETCHES = PANEL_COLUMNS // 4  # Each round of rows prefetches this many of the listed cache lines.
_PASS_ROWS = 32 * ROUND_ROWS  # One pass over a panel takes at most this many rows.
_SPARE_REGISTERS = 16 if LANES == 16 else 0  # The sums of a round leave this many vectors free.
# The codes, the scales and the inputs are prefetched this far ahead.
_AHEAD_BYTES, _AHEAD_GROUPS, _AHEAD_STEPS = 2048, 16, 2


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
        return packing.columns // GROUP_UNIT * rounded_words(packing)
    return packing.columns if packing.gathers else 0


def packed_kernels(packing: Packing, in_integers: bool) -> PackedKernels:
    """Packings that differ only in their number of groups share their functions."""
    return _compiled(replace(packing, columns=packing.group_size), in_integers)


@cache
def _compiled(packing: Packing, in_integers: bool) -> PackedKernels:
    engine = binding.create_mcjit_compiler(write_module(packing, in_integers), target_machine())
    engine.finalize_object()
    multiply, prepare_input, read_row = map(engine.get_function_address, ("multiply", "prepare_input", "read_row"))
    return PackedKernels(multiply, prepare_input, read_row, engine)


def write_module(packing: Packing, in_integers: bool) -> Any:
    """Returns the IR of a packing's functions. They take the number of groups from their record."""
    module = ir.Module()
    for method in (_Writer.multiply, _Writer.prepare_input, _Writer.read_row):
        arguments = [I64] * method.__code__.co_argcount
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), method.__name__)
        builder = ir.IRBuilder(function.append_basic_block())
        record, *others = function.args
        method(_Writer(builder, (Integers if in_integers else Exact)(builder, packing), record), *others)
        builder.ret_void()
    parsed, passes = binding.parse_assembly(str(module)), binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # This moves variables to registers. Other passes would only reorder the sums.
    passes.run(parsed, binding.create_pass_builder(target_machine(), binding.create_pipeline_tuning_options()))
    return parsed


class _Writer:
    """Writes one function. Strides count 32-bit words."""

    def __init__(self, builder: Any, arithmetic: Arithmetic, record: Any) -> None:
        self._builder, self._arithmetic, self._packing = builder, arithmetic, arithmetic.packing

        def field(name: str) -> Any:
            assert records.PACKED.fields is not None
            return builder.load(self._pointer(builder.add(record, I64(records.PACKED.fields[name][1])), I64))

        scale_type = ir.HalfType() if self._packing.scale_dtype == "float16" else F32
        self._codes, self._order = self._pointer(field("codes"), I32), self._pointer(field("order"), I32)
        self._scales, self._zeros = self._pointer(field("scales"), scale_type), self._pointer(field("zeros"), I8)
        self._groups = field("groups")

    def multiply(
        self, panel: Any, rows: Any, x: Any, x_stride: Any, y: Any, y_stride: Any, lines: Any, count: Any
    ) -> None:
        """y[:rows, :PANEL_COLUMNS] = x[:rows] @ panel.

        With several rows, it meanwhile prefetches the `count` addresses at `lines`. LISTED_PREFETCHES more must follow.
        """
        builder, x, y = self._builder, self._pointer(x, F32), self._pointer(y, F32)
        with builder.if_else(builder.icmp_signed("==", rows, I64(1))) as (one_row, several_rows):
            with one_row:
                self._multiply_row(panel, x, y)
            with several_rows:
                self._multiply_rows(panel, rows, x, x_stride, y, y_stride, lines, count)

    def prepare_input(self, x: Any, target: Any) -> None:
        """Writes one row of x as `multiply` reads it: in the order of the matrix's columns, and rounded if need be."""
        builder, arithmetic, unit = self._builder, self._arithmetic, ir.VectorType(F32, GROUP_UNIT)
        x, target = self._pointer(x, F32), self._pointer(target, F32)
        with cgutils.for_range(builder, self._count(GROUP_UNIT)) as loop:
            first = builder.mul(loop.index, I64(GROUP_UNIT))
            if self._packing.gathers:
                values = unit(None)
                for lane in range(GROUP_UNIT):
                    source = builder.load(builder.gep(self._order, [builder.add(first, I64(lane))]))
                    values = builder.insert_element(values, builder.load(builder.gep(x, [source])), I32(lane))
            else:
                values = load_widened(builder, builder.gep(x, [first]), GROUP_UNIT)
            if isinstance(arithmetic, Integers):
                arithmetic.round(values, self._at(target, I64(arithmetic.input_words), loop.index))
            else:
                builder.store(values, builder.bitcast(builder.gep(target, [first]), unit.as_pointer()), align=4)

    def read_row(self, row: Any, y: Any) -> None:
        """y[:columns] = W[row]"""
        builder, exact = self._builder, Exact(self._builder, self._packing)
        panel, column = builder.udiv(row, I64(PANEL_COLUMNS)), builder.urem(row, I64(PANEL_COLUMNS))
        for step, group, codes in self._steps(panel, exact):
            # The row is the first lane. The others may read past the panel, and are discarded.
            weights, scales, _ = self._load(exact, builder.add(group, column), builder.gep(codes, [column]), 0)
            target = self._at(self._pointer(y, F32), I64(exact.step_inputs), step)
            for index in range(exact.step_inputs):
                value = builder.extract_element(builder.fmul(weights(index), scales), I32(0))
                builder.store(value, builder.gep(target, [I64(index)]))

    def _multiply_row(self, panel: Any, x: Any, y: Any) -> None:
        builder = self._builder
        totals = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in _COLUMNS]
        for inputs, weights in self._weights_by_step(panel, x):
            self._add(totals, [inputs], weights)
        for total, place in zip(totals, self._vectors(y), strict=True):
            builder.store(builder.load(total), place, align=4)

    def _multiply_rows(
        self, panel: Any, rows: Any, x: Any, x_stride: Any, y: Any, y_stride: Any, lines: Any, count: Any
    ) -> None:
        builder, lines, input_words = self._builder, self._pointer(lines, I8.as_pointer()), self._arithmetic.input_words
        # The sums lie side by side on the stack. In y, each row's would be on a page of its own.
        totals = builder.bitcast(cgutils.alloca_once(builder, VECTOR, _PASS_ROWS * len(_COLUMNS)), F32.as_pointer())
        all_rounds = builder.mul(self._count(self._arithmetic.step_inputs), builder.udiv(rows, I64(ROUND_ROWS)))
        pace = builder.udiv(builder.shl(count, I64(PACE_BITS)), builder.add(all_rounds, I64(1)))
        progress = cgutils.alloca_once_value(builder, I64(0))

        def prefetch_listed() -> None:
            with builder.if_then(builder.icmp_signed("!=", count, I64(0))):
                upcoming = builder.gep(lines, [builder.lshr(builder.load(progress), I64(PACE_BITS))])
                for line in range(LISTED_PREFETCHES):
                    emit_prefetch(builder, builder.load(builder.gep(upcoming, [I64(line)])))
                builder.store(builder.add(builder.load(progress), pace), progress)

        def totals_of(row: Any) -> list[Any]:
            return self._vectors(self._at(totals, I64(PANEL_COLUMNS), row))

        def add(first_row: Any, size: int, inputs: Any, weights: list[Weights]) -> None:
            rows = [builder.add(first_row, I64(each)) for each in range(size)]
            row_inputs = [self._at(inputs, x_stride, row) for row in rows]
            for each in row_inputs:  # The processor's own prefetcher cannot follow this many rows.
                emit_prefetch(builder, builder.gep(each, [I64(_AHEAD_STEPS * input_words)]), level=1)
            self._add([place for row in rows for place in totals_of(row)], row_inputs, weights)

        with cgutils.for_range_slice(builder, I64(0), rows, I64(_PASS_ROWS)) as (first, _):
            size = call_llvm(builder, "llvm.smin.i64", I64, builder.sub(rows, first), I64(_PASS_ROWS))
            rounds = builder.udiv(size, I64(ROUND_ROWS))
            with cgutils.for_range(builder, size) as row:
                for total in totals_of(row.index):
                    builder.store(VECTOR(None), total)
            for inputs, packed in self._weights_by_step(panel, self._at(x, x_stride, first)):
                weights = list(map(self._staged, packed))
                with cgutils.for_range(builder, rounds) as loop:
                    prefetch_listed()
                    add(builder.mul(loop.index, I64(ROUND_ROWS)), ROUND_ROWS, inputs, weights)
                with cgutils.for_range(builder, size, start=builder.mul(rounds, I64(ROUND_ROWS))) as loop:
                    add(loop.index, 1, inputs, weights)
            with cgutils.for_range(builder, size) as row:
                places = self._vectors(self._at(y, y_stride, builder.add(first, row.index)))
                for total, place in zip(totals_of(row.index), places, strict=True):
                    builder.store(builder.load(total), place, align=4)

    def _add(self, places: list[Any], rows: list[Any], weights: list[Weights]) -> None:
        """Adds one step's products to the vectors at `places`."""
        builder = self._builder
        for place, (total, factor) in zip(places, self._arithmetic.multiply(rows, weights), strict=True):
            builder.store(fma(builder, total, factor, builder.load(place, align=4)), place, align=4)

    def _staged(self, weights: Weights) -> Weights:
        """Unpacks a step's weights once for several rows. They go to the stack if the sums need the registers."""
        builder, places, indexes = self._builder, [], range(self._arithmetic.step_vectors)
        if len(indexes) * len(_COLUMNS) <= _SPARE_REGISTERS:
            return weights._replace(unpacked=list(map(weights.unpacked, indexes)).__getitem__)
        for index in indexes:
            vector = weights.unpacked(index)
            # Going through an integer keeps LLVM from moving the vector back to a register.
            places.append(self._pointer(builder.ptrtoint(cgutils.alloca_once(builder, vector.type), I64), vector.type))
            builder.store(vector, places[-1])
        return weights._replace(unpacked=lambda index: builder.load(places[index]))

    def _weights_by_step(self, panel: Any, x: Any) -> Iterator[tuple[Any, list[Weights]]]:
        """Writes a loop over a panel, and yields once inside it: the step's inputs in x, and its weights."""
        builder, arithmetic = self._builder, self._arithmetic
        for step, group, codes in self._steps(panel, arithmetic):
            for line in range(0, 4 * arithmetic.code_words * PANEL_COLUMNS, LINE_BYTES):
                emit_prefetch(builder, builder.gep(codes, [I64((_AHEAD_BYTES + line) // 4)]), level=1)
            emit_prefetch(builder, builder.gep(self._scales, [builder.add(group, I64(_AHEAD_GROUPS * PANEL_COLUMNS))]))
            weights = [self._load(arithmetic, group, codes, column) for column in _COLUMNS]
            yield self._at(x, I64(arithmetic.input_words), step), weights

    def _steps(self, panel: Any, arithmetic: Arithmetic) -> Iterator[tuple[Any, Any, Any]]:
        """Writes a loop over a panel, and yields once inside it: the step, its scales' offset, and its codes."""
        builder, steps = self._builder, self._count(arithmetic.step_inputs)
        step_words, first_group = I64(arithmetic.code_words * PANEL_COLUMNS), builder.mul(panel, self._groups)
        codes = self._at(self._codes, step_words, builder.mul(panel, steps))
        with cgutils.for_range(builder, steps) as loop:
            group = builder.udiv(loop.index, I64(self._packing.group_size // arithmetic.step_inputs))
            offset = builder.mul(builder.add(first_group, group), I64(PANEL_COLUMNS))
            yield loop.index, offset, self._at(codes, step_words, loop.index)

    def _load(self, arithmetic: Arithmetic, group: Any, codes: Any, column: int) -> Weights:
        """Returns one step's weights, scales and zero points, for a vector of the panel's outputs."""
        builder, place, zeros = self._builder, self._builder.add(group, I64(column)), None
        if self._packing.has_zeros:
            stored = builder.bitcast(builder.gep(self._zeros, [place]), ir.VectorType(I8, LANES).as_pointer())
            zeros = builder.uitofp(builder.load(stored, align=1), VECTOR)

        @cache
        def words(word: int) -> Any:
            pointer = builder.gep(codes, [I64(word * PANEL_COLUMNS + column)])
            return builder.load(builder.bitcast(pointer, WORDS.as_pointer()), align=4)

        def unpacked(index: int) -> Any:
            word, part = divmod(index, arithmetic.step_vectors // arithmetic.code_words)
            return arithmetic.unpack(words(word), part, zeros)

        return Weights(unpacked, load_widened(builder, builder.gep(self._scales, [place]), LANES), zeros)

    def _count(self, inputs: int) -> Any:
        """Returns how many runs of this many inputs a row has."""
        return self._builder.mul(self._groups, I64(self._packing.group_size // inputs))

    def _pointer(self, address: Any, kind: Any) -> Any:
        return self._builder.inttoptr(address, kind.as_pointer())

    def _at(self, base: Any, stride: Any, index: Any) -> Any:
        return self._builder.gep(base, [self._builder.mul(index, stride)])

    def _vectors(self, row: Any) -> list[Any]:
        return [self._builder.bitcast(self._builder.gep(row, [I64(each)]), VECTOR.as_pointer()) for each in _COLUMNS]
