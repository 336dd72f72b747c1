"""The kernel interface on Triton and cuBLAS."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from lora_cache.device import explain_out_of_memory, on_device, upload
from lora_cache.errors import InvalidArgumentError, LoraCacheError
from lora_cache.kernels.interface import Attention, Kernels, Linear, Mixture, Norm
from lora_cache.kernels.triton import workspace
from lora_cache.kernels.triton.attention import attend, merge
from lora_cache.kernels.triton.configs import Configs, padded
from lora_cache.kernels.triton.expand import ExpandConfig, expand, expand_heads
from lora_cache.kernels.triton.language import INTERPRETED
from lora_cache.kernels.triton.launch_table import LaunchSettings, launch_settings
from lora_cache.kernels.triton.mixture import MixtureOperations, in_one_tensor, pair_blocks
from lora_cache.kernels.triton.norm import add_and_normalise
from lora_cache.kernels.triton.packed_products import PackedProducts
from lora_cache.kernels.triton.program import Launch, Operation, Rows, beside, capture, register_share, run_eagerly
from lora_cache.kernels.triton.sgmv import shrink
from lora_cache.kernels.triton.tables import (
    HEADER_ENTRIES,
    MAX_KEY_SPLITS,
    SAVED_EMBEDDINGS,
    TOKEN_IDS,
    StepShape,
    StepTables,
    Tiler,
    max_partial_rows,
    some_rows,
)
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.spec import ModelSpec, RopeSpec
from lora_cache.step.batch import Batch
from lora_cache.step.limits import BatchLimits

_NORM_BLOCK_VALUES = 1024
_INTERPRETER_PROCESSORS = 2
# Attention's and merge's programs stride over their work, so these two only concern speed.
_USUAL_PROMPTS, _MERGED_ROWS_AT_ONCE = 8, 32
_USUAL_HEAD_BYTES = 256


class TritonKernels(Kernels[Rows]):
    """The forward pass is called once, and each operation only notes its launches. A step uploads its tables and
    replays those, as a CUDA graph. The interpreter pads steps to the graphs' shapes as a GPU does.
    """

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        limits: BatchLimits,
        arena: Tensor,
        *,
        settings: LaunchSettings | None = None,
        graphs: bool = True,
    ) -> None:
        super().__init__(spec, dtype, limits, arena)
        if arena.device.type == ("cuda" if INTERPRETED else "cpu"):
            raise InvalidArgumentError(
                f"--kernels triton on {self.device} needs TRITON_INTERPRET to be {'unset' if INTERPRETED else '1'} "
                "when the process starts."
            )
        processors, capability = _INTERPRETER_PROCESSORS, (0, 0)
        if arena.is_cuda:
            gpu = torch.cuda.get_device_properties(self.device)
            processors, capability = gpu.multi_processor_count, (gpu.major, gpu.minor)
            _check_gpu(gpu.name, capability, dtype)
        self._settings = settings = settings or launch_settings(capability)
        self._configs = Configs(spec, dtype.itemsize, settings)
        self._processors = processors
        self._launch = partial(Launch, early=settings.launches_early)
        tile_tokens = self._configs.attention_tokens(decodes=True), self._configs.attention_tokens(decodes=False)
        self.tiler = Tiler(spec, limits, settings, processors, *tile_tokens, dtype.itemsize)
        self._graph_shapes = workspace.graph_shapes(limits) if graphs else []
        self._arena_values = arena[: len(arena) - len(arena) % dtype.itemsize].view(dtype)
        self._rotations: dict[RopeSpec, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        self._packed = PackedProducts(dtype, settings, processors, self._buffers)
        self._graphs: dict[StepShape, torch.cuda.CUDAGraph] = {}
        self._has_run_saved_modules = False
        self.operations: list[Operation] = []

    @classmethod
    def workspace_bytes(cls, spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits) -> int:
        return workspace.workspace_bytes(spec, dtype, limits)

    def load_matrix(self, weight: Tensor) -> Tensor:
        return weight.contiguous().to(self.device)  # in this order, so that no passing copy is on the GPU

    def load_packed(self, matrix: PackedMatrix) -> PackedMatrix:
        return self._packed.reordered(matrix).to(self.device)

    def load_experts(self, count: int, linears: Iterator[Linear]) -> tuple[Linear, ...]:
        experts = in_one_tensor(count, linears)
        torch.cuda.empty_cache()  # A smaller matrix that was cut from an expert's passing copy would hold all of it.
        return experts

    def prepare(self, forward: Callable[[], Rows]) -> None:
        needed = self.workspace_bytes(self.spec, self.dtype, self.limits)
        with on_device(self.device), explain_out_of_memory(self.device, "the workspace", needed):
            self.record(forward)
            # Tables of zeros are a step with no work: every kernel compiles, and none touches the arena.
            counts = {fewest for each in self.spec.mixtures for _, fewest, _ in pair_blocks(each, self._settings)}
            for count in sorted(counts.union(self._packed.row_counts if self.spec.weight_format else (1,))):
                rows, outputs = min(count, self.limits.max_batch_tokens), min(count, self.limits.max_output_rows)
                run_eagerly(self.operations, StepShape(rows, min(rows, outputs), prefills=True, adapters=True))
            if self.arena.is_cuda:
                self._graphs = capture(self.operations, self._graph_shapes)
                # Torch keeps this block and cuts later tensors from it. Without it, each larger batch would take new
                # memory to sample in, and none would go back.
                self.arena.new_empty(workspace.serving_bytes(self.spec, self.limits))
                torch.cuda.synchronize()

    def record(self, forward: Callable[[], Rows]) -> None:
        """Makes the buffers and fills `operations`, without running any."""
        for name, (count, dtype) in workspace.buffer_sizes(self.spec, self.dtype, self.limits).items():
            self._buffers[name] = torch.zeros(count, dtype=dtype, device=self.device)
        forward()

    def run(self, batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
        step, rows = self.tiler.tile(batch), len(batch.token_ids)
        # Only ranks above 512 outgrow the buffers, or many adapters that treat each expert differently. Halves of a
        # step are steps too, as in chunked prefill.
        if step.partial_rows > max_partial_rows(self.limits) or len(step.tables) > len(self._buffers["tables"]):
            if rows == 1:
                raise LoraCacheError("a step's tables outgrow the limits that the kernels were prepared for")
            logits, states = [], []
            for half in (some_rows(batch, 0, rows // 2), some_rows(batch, rows // 2, rows)):
                logits.append(self.run(half, last_tokens).clone())
                states.append(self.final_states()[: len(half.output_rows)].clone())
            torch.cat(states, out=self.final_states()[: len(batch.output_rows)])
            return torch.cat(logits, out=self.logits(batch))
        _check_alignment(batch, self.spec.alignment_values * self.dtype.itemsize)
        with on_device(self.device):
            shape = self.stage(step)
            self._finish_token_ids(step, batch, last_tokens)
            if shape in self._graphs:
                self._graphs[shape].replay()
            else:
                run_eagerly(self.operations, shape)
        return self.logits(batch)

    def stage(self, step: StepTables) -> StepShape:
        """Makes the step's one upload. Returns the shape to run the operations with."""
        upload(step.tables, self._buffers["tables"][: len(step.tables)])
        return next((shape for shape in self._graph_shapes if shape.covers(step.shape)), step.shape)

    def _finish_token_ids(self, step: StepTables, batch: Batch, last_tokens: Tensor | None) -> None:
        """Fills in the last step's tokens, finds saved embeddings and cuts the ids to a shard's, all on the device."""
        token_ids = self._buffers["tables"][int(step.tables[TOKEN_IDS.value]) :][: step.shape.rows]
        if last_tokens is not None:
            torch.where(token_ids < 0, last_tokens.take(token_ids.clamp(max=-1)), token_ids, out=token_ids)
        if step.tables[SAVED_EMBEDDINGS.value + 1]:
            offsets = self._buffers["tables"][int(step.tables[SAVED_EMBEDDINGS.value]) :]
            self.saved.find_embeddings(batch, token_ids, offsets)
            self._has_run_saved_modules = True
        if self._has_run_saved_modules and last_tokens is not None:
            # A row whose logits were not finite may have drawn another adapter's added token. Its result is dropped.
            token_ids.clamp_(max=self.spec.whole_vocab_size - 1)
        if shard := self.spec.shard:
            foreign = torch.ne(
                token_ids // shard.vocab_size, shard.rank, out=self._buffers["foreign_rows"][: len(token_ids)]
            )
            token_ids.sub_(shard.tokens.start).masked_fill_(foreign, 0)

    def logits(self, batch: Batch) -> Tensor:
        """Returns the rows of the buffer in which the operations leave this batch's logits."""
        return self._rows("logits", self.spec.vocab_size).values[: len(batch.output_rows)]

    def widened(self, logits: Tensor, columns: int) -> Tensor:
        wide = self._rows("logits", columns).values[: len(logits)]
        wide[:, : logits.shape[1]].copy_(logits.clone())  # The clone takes memory that sampling has not yet needed.
        return wide

    def final_states(self) -> Tensor:
        return self._rows("normalised", self.spec.hidden_size).values

    def close(self) -> None:
        if self.arena.is_cuda:
            torch.cuda.synchronize(self.device)
        self._graphs, self.operations = {}, []
        self._buffers.clear()

    def embed(self, embedding: Linear, position_embedding: Tensor | None) -> Rows:
        hidden = self._rows("hidden", self.spec.hidden_size)
        config = self._configs.expand(embedding)._replace(looks_up=True, multiplier=self.spec.embedding_multiplier)
        self.operations.append(self._shrink(hidden, embedding, None))
        positions = None if position_embedding is None else position_embedding.contiguous()
        base = embedding.weight
        if embedding.packed:
            base, config = (
                self._rows("base", embedding.outputs).values,
                config._replace(looks_up=False, is_looked_up=True),
            )
            self.operations.append(self._packed.look_up(embedding.packed, base))
        self._expand(embedding, base, hidden, config, positions)
        if self.spec.shard:
            foreign = self._buffers["foreign_rows"][:, None]
            self.operations.append(lambda shape: hidden.values[: shape.rows].masked_fill_(foreign[: shape.rows], 0))
            self._sum_over_devices(hidden)
        return hidden

    def normalise(self, hidden: Rows, norm: Norm | None) -> Rows:
        return self._add_and_normalise(hidden, norm, None, None)

    def project_qkv(self, x: Rows, linear: Linear, attention: Attention) -> Rows:
        spec, rope, config = self.spec, attention.rope, self._configs.heads(linear, attention)
        if rope is not None and rope not in self._rotations:
            self._rotations[rope] = workspace.rotation_table(rope, self.limits.max_model_len).to(self.device)
        queries = self._rows("queries", spec.query_heads * spec.head_size)
        base = self._multiply(x, linear)
        common = *self._sgmv_arguments(x, linear), base, linear.bias, queries.values, attention.layer
        heads, squares = spec.query_heads + spec.kv_heads, None
        if any(norm and norm.spec.across_heads for norm in (attention.query_norm, attention.key_norm)):
            squares, no_norms = self._rows("squares", heads).values, 2 * self._configs.norm_arguments(None)
            self._add_expand(
                expand_heads, x, heads, (*common, None, squares, *no_norms, config._replace(only_squares=True))
            )
            if spec.shard:
                self._sum_over_devices(Rows(squares))
        arguments = (
            *(*common, rope and self._rotations[rope], squares),
            *self._configs.norm_arguments(attention.query_norm, spec.query_heads),
            *(*self._configs.norm_arguments(attention.key_norm, spec.kv_heads), config),
        )
        self._add_expand(expand_heads, x, heads + spec.kv_heads, arguments)
        return queries

    def attend(self, queries: Rows, attention: Attention) -> Rows:
        spec, tables = self.spec, self._buffers["tables"]
        out = self._rows("attended", queries.values.shape[1])
        results = out.values, self._buffers["split_sums"], self._buffers["split_weights"]
        window = min(attention.window or self.limits.max_model_len, self.limits.max_model_len)
        arguments = tables, self._arena_values, queries.values, *results, attention.layer, window
        prefill, decode = self._configs.attention(decodes=False), self._configs.attention(decodes=True)
        settings, wanted_tiles = self._settings, self.tiler.wanted_attention_tiles

        def prefill_grid(shape: StepShape) -> tuple[int]:
            tiles = max(shape.rows // self.tiler.prefill_tokens + _USUAL_PROMPTS, wanted_tiles)
            return (tiles * spec.kv_heads * shape.prefills,)

        def decode_grid(shape: StepShape) -> tuple[int]:
            requests = min(shape.rows, self.limits.max_batch_size)
            return (min(requests + wanted_tiles, requests * MAX_KEY_SPLITS.value) * spec.kv_heads,)

        def merge_grid(shape: StepShape) -> tuple[int, int]:
            return min(shape.rows, _MERGED_ROWS_AT_ONCE), spec.query_heads

        # Without a stated limit, ptxas may spill a few registers to fit one more program. Wide heads need them all.
        programs = settings.attention_programs if spec.head_size * self.dtype.itemsize <= _USUAL_HEAD_BYTES else 1
        decode_registers = register_share(programs, settings.decode_warps)
        merging = decode._replace(block_keys=0, stages=0)  # merge uses neither, so they need not recompile it
        self.operations += [
            self._launch(attend, prefill_grid, (*arguments, prefill), settings.prefill_warps),
            self._launch(attend, decode_grid, (*arguments, decode), settings.decode_warps, decode_registers),
            self._launch(merge, merge_grid, (tables, *results, merging)),
        ]
        return out

    def project_up(self, x: Rows, linear: Linear) -> Rows:
        out = self._rows("activated", linear.outputs // (2 if self.spec.gated else 1), x.is_output)
        config = self._configs.expand(linear)._replace(activation=self.spec.activation, gated=self.spec.gated)
        return self._expand(linear, self._multiply(x, linear), out, config)

    def project_residual(
        self, x: Rows, linear: Linear, post_norm: Norm | None, hidden: Rows, norm: Norm | None
    ) -> Rows:
        base, config = self._multiply(x, linear), self._configs.expand(linear)
        if post_norm is None and not self.spec.shard:
            config = config._replace(multiplier=self.spec.residual_multiplier, accumulates=True)
            return self.normalise(self._expand(linear, base, hidden, config), norm)
        update = self._expand(linear, base, self._rows("update", linear.outputs, x.is_output), config)
        return self._add_update(update, post_norm, hidden, norm)

    def mix_experts(self, x: Rows, mixture: Mixture, post_norm: Norm | None, hidden: Rows, norm: Norm | None) -> Rows:
        update = self._rows("update", self.spec.hidden_size, x.is_output)
        operations = MixtureOperations(mixture, x, self._configs, self._packed, self._arena_values)
        self.operations += operations.all(self._shrink(x, mixture.router, x.values), update.values)
        return self._add_update(update, post_norm, hidden, norm)

    def keep_outputs(self, attended: Rows, hidden: Rows) -> tuple[Rows, Rows]:
        def gather(source: Tensor, name: str) -> Rows:
            out, numbers = self._rows(name, source.shape[1], is_output=True), self._buffers["tables"][HEADER_ENTRIES:]
            self.operations.append(
                lambda shape: torch.index_select(
                    source, 0, numbers[: shape.output_rows], out=out.values[: shape.output_rows]
                )
            )
            return out

        return gather(attended.values, "output_attended"), gather(hidden.values, "output_hidden")

    def project_logits(self, x: Rows, linear: Linear) -> Rows:
        spec = self.spec
        config = self._configs.expand(linear)._replace(multiplier=spec.logit_multiplier, softcap=spec.logit_softcap)
        return self._expand(
            linear, self._multiply(x, linear), self._rows("logits", linear.outputs, x.is_output), config
        )

    def _rows(self, buffer: str, width: int, is_output: bool = False) -> Rows:
        values = self._buffers[buffer]
        return Rows(values[: len(values) - len(values) % width].view(-1, width), is_output)

    def _sum_over_devices(self, rows: Rows) -> None:
        """A graph sums its padding too, which nothing reads. Equal GPUs pad a step alike."""
        self.operations.append(lambda shape: self.all_reduce(rows.values[: rows.count_in(shape)]))

    def _add_update(self, update: Rows, post_norm: Norm | None, hidden: Rows, norm: Norm | None) -> Rows:
        if self.spec.shard:
            self._sum_over_devices(update)
        return self._add_and_normalise(hidden, norm, update.values, post_norm)

    def _sgmv_arguments(self, rows: Rows, linear: Linear) -> tuple[object, ...]:
        tables, partials = self._buffers["tables"], self._buffers["partials"]
        return tables, self._arena_values, partials, rows.part, linear.first_target, linear.inputs

    def _add_expand(self, kernel: object, rows: Rows, work_per_row: int, arguments: tuple[object, ...]) -> None:
        programs, warps = self._settings.expand_programs, self._settings.expand_warps
        most = self._processors * programs * self._settings.expand_waves

        def grid(shape: StepShape) -> tuple[int]:
            return (min(rows.count_in(shape) * work_per_row, most),)

        self.operations.append(self._launch(kernel, grid, arguments, warps, register_share(programs, warps)))

    def _shrink(self, rows: Rows, linear: Linear, x: Tensor | None) -> Launch:
        programs, warps = self._settings.shrink_programs, self._settings.shrink_warps
        arguments = *self._sgmv_arguments(rows, linear), x, self._configs.shrink(linear)
        most = self._processors * programs

        def grid(shape: StepShape) -> tuple[int]:
            return (most if shape.adapters and rows.count_in(shape) else 0,)

        return self._launch(shrink, grid, arguments, warps, register_share(programs, warps))

    def _multiply(self, x: Rows, linear: Linear) -> Tensor:
        """Wx, with shrink beside it."""
        base = self._rows("base", linear.outputs).values

        def plain(shape: StepShape) -> None:
            rows = x.count_in(shape)
            torch.mm(x.values[:rows], linear.weight.T, out=base[:rows])

        matmul = self._packed.product(linear.packed, x.values, x.part, x.count_in, base) if linear.packed else plain
        self.operations += beside(matmul, self._shrink(x, linear, x.values), self._settings)
        return base

    def _expand(
        self, linear: Linear, base: Tensor, out: Rows, config: ExpandConfig, position_embedding: Tensor | None = None
    ) -> Rows:
        width = out.values.shape[1]
        arguments = *self._sgmv_arguments(out, linear), base, linear.bias, position_embedding, out.values, width, config
        blocks = -(-width // config.tile_columns)
        self._add_expand(expand, out, blocks, arguments)
        return out

    def _add_and_normalise(
        self, hidden: Rows, norm: Norm | None, update: Tensor | None, update_norm: Norm | None
    ) -> Rows:
        out = self._rows("normalised", self.spec.hidden_size, hidden.is_output)
        columns = padded(self.spec.hidden_size)
        rows = max(_NORM_BLOCK_VALUES // columns, 1)
        arguments = (
            *(self._buffers["tables"], self._arena_values, hidden.part, hidden.values, out.values),
            *(*self._configs.norm_arguments(norm), update, *self._configs.norm_arguments(update_norm)),
            *(self.spec.residual_multiplier, rows, columns),
        )
        warps = min(max(columns // 512, 4), 16)
        self.operations.append(
            self._launch(add_and_normalise, lambda shape: (-(-out.count_in(shape) // rows),), arguments, warps)
        )
        return out


def _check_gpu(name: str, capability: tuple[int, int], dtype: torch.dtype) -> None:
    if capability < (8, 0):
        raise InvalidArgumentError(
            f"{name} has compute capability {capability[0]}.{capability[1]}, and the Triton kernels need 8.0. "
            "Use --device cpu."
        )
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        raise InvalidArgumentError(
            "this process lets torch multiply float32 as TF32, which would change the answers. "
            'Set torch.backends.cuda.matmul.fp32_precision = "ieee", or serve a 16-bit dtype.'
        )
    if dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise InvalidArgumentError(
            "this process lets torch add float16 products in float16, which would change the answers. "
            "Set torch.backends.cuda.matmul.allow_fp16_accumulation = False, or serve another dtype."
        )


def _check_alignment(batch: Batch, alignment_bytes: int) -> None:
    """Compiled kernels round a misaligned offset down, and would read the wrong values in silence."""
    for offsets in (batch.piece_offsets, batch.block_offsets):
        if (offsets & (alignment_bytes - 1)).any():
            raise LoraCacheError(f"a step has an offset in the arena that is not a multiple of {alignment_bytes} bytes")
