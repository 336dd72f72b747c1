"""The CPU back end. It records the forward pass once, as a list of phases, and replays that for every step."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_cache.adapters.layout import MAX_ADDED_TOKENS
from lora_cache.device import allocate_ram
from lora_cache.kernels.collectives import gathering_bytes, summing_bytes, with_own_tokens
from lora_cache.kernels.cpu import records
from lora_cache.kernels.cpu.attention import span_tile_tokens
from lora_cache.kernels.cpu.packed import in_panels, pack_panels, packed_kernels, prepared_words
from lora_cache.kernels.cpu.primitives import MARKERS
from lora_cache.kernels.cpu.program import COUNTER_STRIDE, phase_runner
from lora_cache.kernels.cpu.records import filled
from lora_cache.kernels.cpu.rotations import Rotations
from lora_cache.kernels.cpu.sgmv import LORA_TILE_ROWS
from lora_cache.kernels.cpu.tiles import PANEL_COLUMNS, WIDE
from lora_cache.kernels.cpu.workspace import buffer_bytes, padding_bytes, round_up, scratch_bytes, stride
from lora_cache.kernels.interface import Attention, Kernels, Linear, Mixture, Norm, with_known_tokens
from lora_cache.kernels.saved import SAVED_HEAD_BYTES, has_saved_modules, saved_norm_tables
from lora_cache.machine import usable_cores
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.spec import ModelSpec, RopeSpec
from lora_cache.step.batch import FIRST_BLOCK, FIRST_POSITION, FIRST_ROW, ROW_COUNT, Batch, Table
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits

logger = logging.getLogger("lora_cache")

MAX_THREADS = 64
_SAMPLING_BYTES_PER_TOKEN_ID = 48
_SLAB_BYTES = 64 << 20

Inbox = queue.SimpleQueue[tuple[NDArray[Any], ...] | None]


class Rows(NamedTuple):
    address: int
    stride: int
    is_output: bool


class Sum(NamedTuple):
    """Where the recording is cut, so that Python can add up rows over the devices."""

    after_phases: int
    values: Tensor
    is_output: bool
    is_embedding: bool


class CpuKernels(Kernels[Rows]):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits, arena: Tensor) -> None:
        super().__init__(spec, dtype, limits, arena)
        self._threads = min(max(1, usable_cores() // spec.devices), MAX_THREADS)
        self._buffers = {name: allocate_ram(size) for name, size in buffer_bytes(spec, limits).items()}
        self._scratch = allocate_ram(self._threads * scratch_bytes(spec))
        self._marker = np.zeros(0, MARKERS[str(dtype).removeprefix("torch.")])
        self._rotations: dict[RopeSpec, Rotations] = {}
        self._recorded: list[NDArray[Any]] = []
        self._slab = allocate_ram(0)  # what is left of the memory that small matrices share
        self._sums: list[Sum] = []
        self._kept_alive: list[object] = []  # all that the phases point to
        self._workers: dict[threading.Thread, Inbox] = {}

    @classmethod
    def workspace_bytes(cls, spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits) -> int:
        rotations = 4 * 4 * limits.max_batch_tokens * spec.head_size
        tables = limits.max_spans * (8 * -(-limits.max_model_len // BLOCK_TOKENS) + 64)
        sampling = _SAMPLING_BYTES_PER_TOKEN_ID * (spec.whole_vocab_size + MAX_ADDED_TOKENS)
        # Scratch for the most threads, so that the figure is the same on every machine.
        scratch = MAX_THREADS * scratch_bytes(spec) + SAVED_HEAD_BYTES
        collectives = gathering_bytes(spec, limits) + summing_bytes(spec, limits)
        buffers = sum(buffer_bytes(spec, limits).values()) + padding_bytes(spec, dtype.itemsize)
        return buffers + rotations + tables + sampling + scratch + collectives

    def load_matrix(self, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape
        panels = round_up(outputs, WIDE * PANEL_COLUMNS) // PANEL_COLUMNS
        memory = self._allocate_weights(panels * inputs * PANEL_COLUMNS * self.dtype.itemsize)
        packed = memory.view(self.dtype).view(panels, inputs, PANEL_COLUMNS)
        pack_panels(weight, packed)
        return packed

    def load_packed(self, matrix: PackedMatrix) -> PackedMatrix:
        return in_panels(matrix, self._allocate_weights)

    def prepare(self, forward: Callable[[], Rows]) -> None:
        forward()
        self._logits = self._view("product", self.spec.vocab_size)
        self._phases = np.concatenate(self._recorded)
        spec = self.spec
        self._constants = filled(
            records.STEP,
            arena=self.arena.data_ptr(),
            query_heads=spec.query_heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            int8_kv=spec.int8_kv,
            gated=spec.gated,
            gelu=spec.activation == "gelu_tanh",
            devices=spec.devices,
            threads=self._threads,
            scratch=self._scratch.data_ptr(),
            scratch_bytes=scratch_bytes(spec),
            attention_scale=spec.attention_scale,
            attention_softcap=spec.attention_softcap or 0,
            logit_softcap=spec.logit_softcap or 0,
            embedding_multiplier=spec.embedding_multiplier,
            residual_multiplier=spec.residual_multiplier,
            logit_multiplier=spec.logit_multiplier,
            routing=tuple(self._buffers[name].data_ptr() for name in records.ROUTING.names or ()),
        )
        logger.info("Preparing the CPU kernels. The first start for each dtype compiles them")
        self._run_phases = phase_runner()
        self._launch(self._phases, self._constants)  # no rows: this compiles, or loads Numba's cache
        for thread in range(1, self._threads):
            inbox = Inbox()
            worker = threading.Thread(target=self._work, args=(thread, inbox), name="lora-cache kernels", daemon=True)
            worker.start()
            self._workers[worker] = inbox

    def run(self, batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
        batch = with_known_tokens(batch, last_tokens)
        saved_tables: list[Table] = []
        if has_saved_modules(batch):
            batch, embeddings = self.saved.with_embeddings(batch)
            offsets, starts = saved_norm_tables(batch, self.dtype.itemsize)
            saved_tables = [embeddings, offsets, starts, starts[batch.output_rows]]
        if self.spec.shard:
            batch, foreign_rows = with_own_tokens(batch, self.spec.shard)
        rows, spans = len(batch.token_ids), batch.spans
        for rotations in self._rotations.values():
            rotations.fill(batch)
        first_blocks = spans[:, FIRST_BLOCK].repeat(spans[:, ROW_COUNT])
        group = self.spec.query_heads // self.spec.kv_heads
        span_tiles = _cut(spans, span_tile_tokens(group), FIRST_ROW, FIRST_POSITION)
        tables: list[NDArray[Any]] = []

        def address(table: NDArray[Any]) -> int:
            tables.append(table)  # alive until the step is over
            return int(table.ctypes.data)

        def row_set(count: int, segments: Table, norm_starts: int) -> tuple[int, ...]:
            tiles, row_tiles = _cut(segments, LORA_TILE_ROWS, FIRST_ROW), np.full(count, -1, np.int64)
            for index, (first_row, tile_rows) in enumerate(tiles[:, [FIRST_ROW, ROW_COUNT]].tolist()):
                row_tiles[first_row : first_row + tile_rows] = index
            return count, address(tiles), len(tiles), address(row_tiles), norm_starts, 0, 0  # It is no group.

        saved_embeddings, norm_offsets, all_starts, output_starts = list(map(address, saved_tables)) or (0, 0, 0, 0)
        layouts = [(address(layout.modules), address(layout.scales)) for layout in batch.layouts]
        step = filled(
            self._constants,
            token_ids=address(batch.token_ids),
            positions=address(batch.positions),
            row_blocks=address(batch.block_offsets[first_blocks + batch.positions // BLOCK_TOKENS]),
            block_offsets=address(batch.block_offsets),
            piece_offsets=address(batch.piece_offsets),
            layouts=address(np.array(layouts, np.int64)),
            output_rows=address(batch.output_rows),
            span_tiles=address(span_tiles),
            span_tile_count=len(span_tiles),
            norm_offsets=norm_offsets,
            saved_embeddings=saved_embeddings,
            all=row_set(rows, batch.segments, all_starts),
            outputs=row_set(len(batch.output_rows), batch.output_segments, output_starts),
        )
        done = 0
        for after_phases, values, is_output, is_embedding in self._sums:
            self._launch(self._phases[done:after_phases], step)
            if is_embedding:
                values.numpy()[:rows][foreign_rows] = 0
            self.all_reduce(values[: len(batch.output_rows) if is_output else rows])
            done = after_phases
        self._launch(self._phases[done:], step)
        return self._logits[: len(batch.output_rows)]

    def multiply_saved(self, x: Tensor, weight: Tensor) -> Tensor:
        """Torch would do, except that its sums depend on the number of rows."""
        (outputs, inputs), y = weight.shape, torch.empty(len(x), len(weight), dtype=torch.float32)
        buffers = {"source": (x.data_ptr(), x.stride(0)), "target": (y.data_ptr(), outputs)}
        linear = {"weight": weight.data_ptr(), "inputs": inputs, "outputs": outputs}
        phase = filled(records.PHASE, kind=records.SAVED_HEAD, linear=linear, **buffers)
        self._launch(phase, filled(self._constants, all={"count": len(x)}))
        return y

    def widened(self, logits: Tensor, columns: int) -> Tensor:
        wide = self._view("delta", columns)[: len(logits)]  # The forward pass has no more use for this buffer.
        wide.numpy()[:, : logits.shape[1]] = logits.numpy()
        return wide

    def final_states(self) -> Tensor:
        return self._view("normed", self.spec.hidden_size)

    def close(self) -> None:
        for worker, inbox in self._workers.items():
            inbox.put(None)
            worker.join()  # or it might free tensors while the interpreter exits, which aborts the process

    def embed(self, embedding: Linear, position_embedding: Tensor | None) -> Rows:
        hidden = self._rows("hidden", self.spec.hidden_size, is_output=False)
        positions = self._address(None if position_embedding is None else position_embedding.contiguous())
        self._linear(records.FINISH_EMBED, None, embedding, target=hidden[:2], position_embedding=positions)
        self._record_sum("hidden", self.spec.hidden_size, is_output=False, is_embedding=True)
        return hidden

    def normalise(self, hidden: Rows, norm: Norm | None) -> Rows:
        normed = self._rows("normed", self.spec.hidden_size, hidden.is_output)
        self._record(
            records.NORMALISE, hidden.is_output, hidden=hidden[:2], second_norm=self._norm(norm), target=normed[:2]
        )
        return normed

    def project_qkv(self, x: Rows, linear: Linear, attention: Attention) -> Rows:
        fields: dict[str, Any] = {"layer": attention.layer}
        fields |= {"first_norm": self._norm(attention.query_norm), "second_norm": self._norm(attention.key_norm)}
        if (rope := attention.rope) is not None:
            rotations = self._rotations.setdefault(rope, Rotations(rope, self.limits.max_batch_tokens))
            fields |= {"rotations": rotations.table.ctypes.data, "rotated": len(rope.inverse_frequencies)}
        if not (attention.query_norm and attention.query_norm.spec.across_heads):
            return self._linear(records.FINISH_QKV, x, linear, **fields)
        squares = self._rows("squares", 2, is_output=False)
        heads = self._linear(records.FINISH_SQUARES, x, linear, target=squares[:2])
        self._record_sum("squares", 2, is_output=False)
        self._record(records.FINISH_QKV, False, source=squares[:2], product=heads[:2], **fields)
        return heads

    def attend(self, queries: Rows, attention: Attention) -> Rows:
        attended = self._rows("attended", self.spec.query_heads * self.spec.head_size, is_output=False)
        window = attention.window or 0
        self._record(
            records.ATTEND, False, source=queries[:2], target=attended[:2], layer=attention.layer, window=window
        )
        return attended

    def project_up(self, x: Rows, linear: Linear) -> Rows:
        activated = self._rows("activated", linear.outputs // (1 + self.spec.gated), x.is_output)
        self._linear(records.FINISH_UP, x, linear, target=activated[:2])
        return activated

    def project_residual(
        self, x: Rows, linear: Linear, post_norm: Norm | None, hidden: Rows, norm: Norm | None
    ) -> Rows:
        if self.spec.shard:
            self._linear(records.FINISH_PARTIAL, x, linear)
            return self._add_residual("product", post_norm, hidden, norm)
        self._linear(records.FINISH_RESIDUAL, x, linear, **self._residual_fields(post_norm, hidden, norm))
        return self._rows("normed", self.spec.hidden_size, x.is_output)

    def mix_experts(self, x: Rows, mixture: Mixture, post_norm: Norm | None, hidden: Rows, norm: Norm | None) -> Rows:
        size, spec = self.spec.hidden_size, mixture.spec
        routing = len(spec.experts), spec.active, spec.renormalised, size
        paired = self._rows("paired", size, x.is_output)
        activated = self._rows("activated", mixture.down[0].inputs, x.is_output)

        def by_group(finish: int, source: Rows, linears: tuple[Linear, ...], **fields: Any) -> Rows:
            weights = self._address(torch.tensor(list(map(self._weight, linears))))
            experts = {"mixture": routing, "expert_weights": weights}
            return self._linear(finish, source, linears[0], experts=experts, **fields)

        self._linear(records.FINISH_ROUTER, x, mixture.router, mixture=routing)
        self._record(records.GROUP, x.is_output, mixture=routing)
        self._record(records.SCATTER, x.is_output, mixture=routing, source=x[:2], target=paired[:2])
        by_group(records.FINISH_UP, paired, mixture.up, target=activated[:2])
        outputs = by_group(records.FINISH_PARTIAL, activated, mixture.down)
        # The experts have read their inputs, so that buffer can take the sums.
        self._record(records.MIX, x.is_output, mixture=routing, source=outputs[:2], target=paired[:2])
        return self._add_residual("paired", post_norm, hidden, norm)

    def keep_outputs(self, attended: Rows, hidden: Rows) -> tuple[Rows, Rows]:
        def keep(source: Rows, name: str) -> Rows:
            kept = Rows(self._buffers[name].data_ptr(), source.stride, is_output=True)
            self._record(records.KEEP_OUTPUTS, True, source=source[:2], target=kept[:2])
            return kept

        return keep(attended, "output_attended"), keep(hidden, "output_hidden")

    def project_logits(self, x: Rows, linear: Linear) -> Rows:
        return self._linear(records.FINISH_LOGITS, x, linear)

    def _add_residual(self, buffer: str, post_norm: Norm | None, hidden: Rows, norm: Norm | None) -> Rows:
        """Records the end of a block whose update lies in `buffer`, complete except for the sum over the devices."""
        size, is_output = self.spec.hidden_size, hidden.is_output
        self._record_sum(buffer, size, is_output)
        update, fields = self._rows(buffer, size, is_output), self._residual_fields(post_norm, hidden, norm)
        self._record(records.FINISH_RESIDUAL, is_output, linear={"outputs": size}, product=update[:2], **fields)
        return self._rows("normed", size, is_output)

    def _residual_fields(self, post_norm: Norm | None, hidden: Rows, norm: Norm | None) -> dict[str, Any]:
        norms = {"first_norm": self._norm(post_norm), "second_norm": self._norm(norm)}
        normed = self._rows("normed", self.spec.hidden_size, hidden.is_output)
        return {"hidden": hidden[:2], "target": normed[:2], **norms}

    def _linear(
        self, finish: int, x: Rows | None, linear: Linear, *, experts: dict[str, Any] | None = None, **fields: Any
    ) -> Rows:
        """Records the product, or without `x` the look-up, and then the phase that finishes it.

        With `experts`, the fields that make a phase run for each group, `linear` stands for every expert's.
        """
        is_output, weight, widths = x is not None and x.is_output, self._weight(linear), linear.widths
        if experts and len(widths) > 1:
            widths += (linear.outputs,)  # This is the target that spans the gate and the up projection.
        product, delta = self._rows("product", linear.outputs, is_output), self._rows("delta", sum(widths), is_output)
        common = dict(experts or {})
        if matrix := linear.packed:
            common["packed"] = packed_kernels(matrix.packing, self.spec.rounds_inputs(matrix.packing))[:3]
        modules = linear.first_target, len(widths), self._address(torch.tensor(widths))
        record = weight, self._address(linear.bias), linear.inputs, linear.outputs, *modules
        shared = {"linear": record, "product": product[:2], "delta": delta[:2], **common}
        if x is None:
            self._record(records.LOOK_UP, is_output, **shared)
        else:
            prepared = x
            if matrix and (words := prepared_words(self.spec, matrix.packing)):
                prepared = self._rows("prepared", words, is_output)
                buffers = {"source": x[:2], "target": prepared[:2]}
                self._record(records.PREPARE_INPUT, is_output, linear={"weight": weight}, **buffers, **common)
            self._record(records.PRODUCT, is_output, source=x[:2], prepared=prepared[:2], **shared)
        self._record(finish, is_output, **shared, **fields)
        return product

    def _weight(self, linear: Linear) -> int:
        """Returns the address that is the `weight` of a `records.LINEAR`."""
        if not (matrix := linear.packed):
            return self._address(linear.weight)
        tables = {name: self._address(getattr(matrix, name)) for name in ("codes", "scales", "zeros", "order")}
        record = filled(records.PACKED, groups=matrix.packing.groups, **tables)
        self._kept_alive.append(record)
        return int(record.ctypes.data)

    def _allocate_weights(self, size_bytes: int) -> Tensor:
        """Cuts zeroed bytes from a slab. A small matrix that had a mapping of its own would get no huge pages."""
        if len(self._slab) < size_bytes:
            self._slab = allocate_ram(max(size_bytes, _SLAB_BYTES))
        taken, self._slab = self._slab[:size_bytes], self._slab[round_up(size_bytes, 64) :]
        return taken

    def _record(self, kind: int, is_output: bool, **fields: Any) -> None:
        self._recorded.append(filled(records.PHASE, kind=kind, is_output=is_output, **fields))

    def _record_sum(self, buffer: str, columns: int, is_output: bool, *, is_embedding: bool = False) -> None:
        if self.spec.shard:
            self._sums.append(Sum(len(self._recorded), self._view(buffer, columns), is_output, is_embedding))

    def _view(self, buffer: str, columns: int) -> Tensor:
        return self._buffers[buffer].view(torch.float32).unfold(0, columns, stride(columns))

    def _rows(self, buffer: str, columns: int, is_output: bool) -> Rows:
        return Rows(self._buffers[buffer].data_ptr(), stride(columns), is_output)

    def _norm(self, norm: Norm | None) -> dict[str, float]:
        if norm is None:
            return {"size": self.spec.hidden_size}  # A row is still copied, at this size.
        fields = {name: getattr(norm.spec, name) for name in ("size", "first", "epsilon", "weight_offset")}
        return fields | {"weight": self._address(norm.weight), "bias": self._address(norm.bias), "index": norm.index}

    def _address(self, tensor: Tensor | None) -> int:
        self._kept_alive.append(tensor)
        return 0 if tensor is None else tensor.data_ptr()

    def _launch(self, phases: NDArray[Any], step: NDArray[Any]) -> None:
        # Each step has its own counters, so a thread that wakes after it is over finds no task left in them.
        counters = np.zeros((len(phases), self._threads + 1, COUNTER_STRIDE), np.int64)
        for inbox in self._workers.values():
            inbox.put((phases, step, counters))
        self._run_phases(phases, step, counters, 0, self._marker)

    def _work(self, thread: int, inbox: Inbox) -> None:
        while (work := inbox.get()) is not None:
            phases, step, counters = work
            self._run_phases(phases, step, counters, thread, self._marker)


def _cut(ranges: Table, most_rows: int, *advancing_columns: int) -> Table:
    """Spans or segments, cut into tiles of at most `most_rows` rows."""
    if ranges[:, ROW_COUNT].max(initial=0) <= most_rows:
        return ranges
    counts = -(-ranges[:, ROW_COUNT] // most_rows)
    tiles = ranges.repeat(counts, axis=0)
    skipped = (np.arange(len(tiles)) - (counts.cumsum() - counts).repeat(counts)) * most_rows
    tiles[:, advancing_columns] += skipped[:, None]
    tiles[:, ROW_COUNT] = np.minimum(tiles[:, ROW_COUNT] - skipped, most_rows)
    return tiles
