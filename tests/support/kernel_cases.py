"""Models, adapters and steps that any back end must compute as `ReferenceKernels` does.

rig = Rig(SomeKernels, SPECS["odd"], torch.float32)
rig.check(punica_requests(rig.spec, "skewed"))
"""

import itertools
import random
import statistics
import zlib
from array import array
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lora_cache.adapters.layout import ABSENT, Layout, LoraShape, SavedLayout, SavedRows, lay_out
from lora_cache.device import allocate_ram
from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.reference import ReferenceKernels
from lora_cache.models.experts import mixture_spec
from lora_cache.models.spec import LayerSpec, MlpSpec, ModelSpec, Module, NormSpec, RopeSpec
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits
from lora_cache.step.plan import PlacedAdapter, Span
from tests.support.packed import packed_spec, random_packed

LIMITS = BatchLimits(max_batch_size=8, max_batch_tokens=48, max_model_len=512)
PUNICA_SHAPES = ("distinct", "uniform", "skewed", "identical")
# Of logits whose standard deviation is about one. In 16 bits a back end may round every activation.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1.5e-1}
# A key or value that lies on the border of two int8 codes may round either way, which moves its request's logits by up
# to this much. That is rare, so in float32 most rows must still meet the tolerance above.
INT8_KV_TOLERANCE = 2e-2
_NAN_BYTE = 0xFF  # NaN in every dtype, at any alignment


def make_spec(
    *, hidden, heads, kv_heads, head_size, mlp, vocab, layers=2, gated=True, biased=(), rotated=None, windows=(None,),
    head_norms=False, post_norms=False, centred=False, norm_offset=0.0, fused_qkv=False, pre_norms=True,
    across_heads=False, mixtures=(None,), rope=(), **fields,
):  # fmt: skip
    """`biased` names modules ("q", "down"); `rotated` counts RoPE's frequencies; `rope` has more of its fields.

    `windows` and `mixtures` repeat over the layers. A mixture is the keywords of `mixture_spec`.
    """
    rotated = head_size // 2 if rotated is None else rotated
    frequencies = tuple((10000.0 ** -(torch.arange(rotated) / max(rotated, 1))).tolist())

    def norm(path, size=hidden, present=True):
        return NormSpec(path, size, 1e-5, norm_offset, centred) if present else None

    def head_norm(path, count):
        if across_heads:
            return replace(norm(path, count * head_size), across_heads=True)
        return norm(path, head_size, head_norms)

    def layer(index):
        def module(name, inputs, outputs):
            return Module(f"layers.{index}.{name}", inputs, outputs, has_bias=name in biased)

        widths = {"q": heads * head_size, "k": kv_heads * head_size, "v": kv_heads * head_size}
        widths = {"qkv": sum(widths.values())} if fused_qkv else widths
        window = windows[index % len(windows)]
        up = tuple(module(name, hidden, mlp) for name in (("gate", "up") if gated else ("up",)))
        up = (module("gate_up", hidden, 2 * mlp),) if gated and fused_qkv else up
        return LayerSpec(
            attention_norm=norm(f"layers.{index}.attention_norm", present=pre_norms),
            qkv=tuple(module(name, hidden, width) for name, width in widths.items()),
            query_norm=head_norm(f"layers.{index}.query_norm", heads),
            key_norm=head_norm(f"layers.{index}.key_norm", kv_heads),
            rope=RopeSpec(frequencies, 1.0 if window is None else 1.1, **dict(rope)) if rotated else None,
            window=window,
            attention_out=module("o", heads * head_size, hidden),
            attention_post_norm=norm(f"layers.{index}.attention_post_norm", present=post_norms),
            mlp_norm=norm(f"layers.{index}.mlp_norm", present=pre_norms),
            mlp=mixture_spec(f"layers.{index}.router", f"layers.{index}.experts", hidden, mlp, **mixture)
            if (mixture := mixtures[index % len(mixtures)])
            else MlpSpec(up, module("down", mlp, hidden)),
            mlp_post_norm=norm(f"layers.{index}.mlp_post_norm", present=post_norms),
        )

    defaults = {"attention_scale": head_size**-0.5, "activation": "silu", "tied_head": False, "max_positions": 512}
    return ModelSpec(
        family="test",
        checkpoint_dtype="float32",
        query_heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        gated=gated,
        embedding=Module("embedding", vocab, hidden, stored_transposed=True),
        layers=tuple(layer(index) for index in range(layers)),
        final_norm=norm("final_norm"),
        head=Module("head", hidden, vocab),
        **defaults | fields,
    )


SPECS = {
    "plain": make_spec(hidden=64, heads=4, kv_heads=2, head_size=16, mlp=96, vocab=128),
    # Nothing is aligned, and q/k/v and gate/up are each one module, as in Phi-3.
    "odd": make_spec(hidden=37, heads=3, kv_heads=1, head_size=10, mlp=75, vocab=101, fused_qkv=True, tied_head=True),
    "every_feature": make_spec(
        hidden=48, heads=4, kv_heads=2, head_size=24, mlp=80, vocab=136, rotated=8, windows=(7, None), head_norms=True,
        biased=("q", "k", "v", "o", "gate", "up", "down"), post_norms=True, norm_offset=1.0, activation="gelu_tanh",
        attention_scale=0.3, attention_softcap=4.0, logit_softcap=3.0, embedding_multiplier=48**0.5, tied_head=True,
    ),
    "gpt2": make_spec(
        hidden=32, heads=2, kv_heads=2, head_size=16, mlp=128, vocab=99, gated=False, biased=("qkv", "o", "up", "down"),
        rotated=0, centred=True, fused_qkv=True, activation="gelu_tanh", tied_head=True,
        position_embedding=Module("positions", 512, 32, stored_transposed=True),
    ),
    # It has only norms after its blocks, as in OLMo, Granite's multipliers, longrope, and queries that grow.
    "rare_features": make_spec(
        hidden=40, heads=4, kv_heads=2, head_size=12, mlp=56, vocab=104, rotated=4, pre_norms=False, post_norms=True,
        across_heads=True, residual_multiplier=0.6, logit_multiplier=0.7, embedding_multiplier=3.0,
        rope={"original_length": 8, "long_frequencies": (0.5, 0.04, 0.003, 0.0002), "query_growth": 0.3},
    ),
}  # fmt: skip
MIXTURE_SPECS = {
    "experts": make_spec(
        hidden=64, heads=4, kv_heads=2, head_size=16, mlp=32, vocab=128, residual_multiplier=0.8,
        mixtures=({"count": 8, "active": 2, "renormalised": True},),
    ),
    # Nothing is aligned, and a dense layer lies between the two that have experts.
    "odd_experts": make_spec(
        hidden=37, heads=3, kv_heads=1, head_size=10, mlp=21, vocab=101, layers=3, post_norms=True,
        mixtures=({"count": 5, "active": 3, "renormalised": False}, None),
    ),
}  # fmt: skip


LLAMA_3_8B = make_spec(hidden=4096, heads=32, kv_heads=8, head_size=128, mlp=14336, vocab=128256, layers=32)
QWEN_2_5_0_5B = make_spec(
    hidden=896, heads=14, kv_heads=2, head_size=64, mlp=4864, vocab=151936, layers=24, biased=("q", "k", "v"),
    tied_head=True,
)  # fmt: skip
QWEN_3_30B_A3B = make_spec(
    hidden=2048, heads=32, kv_heads=4, head_size=128, mlp=768, vocab=151936, layers=48, head_norms=True,
    mixtures=({"count": 128, "active": 8, "renormalised": True},),
)  # fmt: skip


def with_packed_experts(spec, packing):
    """Only the MLPs are packed, so that the model's other kernels stay as they are."""
    pairs = zip(spec.layers, packed_spec(spec, packing).layers, strict=True)
    return replace(spec, weight_format=packing, layers=tuple(replace(old, mlp=new.mlp) for old, new in pairs))


def random_weights(spec, dtype):
    """A `ReadTensor` whose tensors depend on their names alone, and keep activations near one."""

    def read(name, shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if len(shape) == 2:
            return (values * shape[1] ** -0.5).to(dtype)
        return (0.2 * values + name.endswith("norm.weight") * (1 - spec.final_norm.weight_offset)).to(dtype)

    return read


def plain_layout(spec, rank, names=None):
    """One rank on every module of every layer, or on those called `names`."""
    paths = [each.path for each in spec.layer_modules if names is None or each.path.rsplit(".", 1)[-1] in names]
    return lay_out(spec, dict.fromkeys(paths, LoraShape(rank, 0.5)))


def fused_layout(spec, rank):
    """What PEFT's `target_parameters` gives: one LoRA of twice the rank on each expert's gate and up together."""
    experts = [expert for mixture in spec.mixtures for expert in mixture.experts]
    shapes = {each.path: LoraShape(rank, 0.5) for each in spec.modules[1:-1] if each.mixture_part != "expert"}
    shapes |= {expert.fused_up.path: LoraShape(2 * rank, 0.5) for expert in experts}
    return lay_out(spec, shapes | {expert.down.path: LoraShape(rank, 0.4) for expert in experts})


def varied_layout(spec, ranks, seed=0):
    """The embedding, the head and most other modules, with ranks, scales, DoRA gains and biases that differ."""
    rng, shapes = random.Random(seed), {}
    for module in spec.modules:
        if module in (spec.embedding, spec.head) or rng.random() < 0.8:
            shapes[module.path] = LoraShape(
                rng.choice(ranks), rng.uniform(0.2, 0.8), has_gain=rng.random() < 0.5, has_bias=rng.random() < 0.5
            )
    return lay_out(spec, shapes)


def saved_layout(spec, added_tokens=0, labels=0):
    """Two in three norm vectors, every other token's rows, a tail of rows, and biases that have no LoRA."""
    values = 0

    def place(count):
        nonlocal values
        values += count
        return values - count

    def rows(size, tail):
        listed = (size - tail) // 16 * 8
        return SavedRows(place(3 * listed), place((listed + tail) * spec.hidden_size), listed, size - tail, tail)

    vectors = [(norm.size, present) for norm in spec.norms for present in (True, norm.centred)]
    norms = tuple(place(size) if present and index % 3 else ABSENT for index, (size, present) in enumerate(vectors, 1))
    size, tail = spec.vocab_size + added_tokens, max(added_tokens, 0) + 8
    embedding, head = rows(size, tail), rows(labels, labels) if labels else rows(size, tail)
    shapes = {each.path: LoraShape(index % 3, 0.5, has_bias=True) for index, each in enumerate(spec.modules, 1)}
    return lay_out(spec, shapes, SavedLayout(values, norms, embedding, head, size, labels))


@dataclass(frozen=True, eq=False)
class RandomAdapter:
    """Requests that share this object share an adapter."""

    layout: Layout


class Request(NamedTuple):
    adapter: RandomAdapter | None
    prompt_tokens: int
    decode_steps: int = 2


def punica_requests(spec, shape, ranks=(1, 5, 16, 19, 8, 33), prompts=(5, 21, 1, 3, 9, 2), decode_steps=2):
    """Six requests spread over adapters of mixed ranks in one of Punica's ways, and one for the base model."""
    owners = {"distinct": range(6), "uniform": (0, 1, 2) * 2, "skewed": (3, 1, 3, 2, 3, 1), "identical": (3,) * 6}
    adapters = [RandomAdapter(plain_layout(spec, rank)) for rank in ranks]
    requests = [Request(adapters[owner], n, decode_steps) for owner, n in zip(owners[shape], prompts, strict=True)]
    return [*requests[:2], Request(None, 4, decode_steps), *requests[2:]]


def feature_requests(spec, ranks=(1, 3, 8, 18)):
    """Every adapter feature beside plain, partial and absent adapters. The first step samples no row."""
    varied = [RandomAdapter(varied_layout(spec, ranks, seed)) for seed in range(2)]
    return [
        Request(varied[0], LIMITS.max_batch_tokens + 5),
        Request(None, 3),
        Request(varied[1], 1),
        Request(RandomAdapter(plain_layout(spec, 4, names=("q", "v", "qkv"))), 6),
        Request(varied[0], 2),
    ]


def saved_requests(spec, decode_steps=1):
    """A larger vocabulary, a smaller one and a classifier, all with saved modules, beside requests that have none."""
    larger, smaller = (RandomAdapter(saved_layout(spec, added)) for added in (40, -24))
    adapters = None, larger, RandomAdapter(plain_layout(spec, 4)), smaller, RandomAdapter(saved_layout(spec, labels=3))
    return [Request(each, count, decode_steps) for each, count in zip(adapters, (2, 18, 1, 3, 1), strict=True)]


def expert_requests(spec):
    """Each form of LoRA on experts, beside an adapter that leaves them alone and the base model."""
    fused, high_rank = (RandomAdapter(fused_layout(spec, rank)) for rank in (3, 17))
    return [
        Request(fused, LIMITS.max_batch_tokens + 5),
        Request(None, 3),
        Request(RandomAdapter(plain_layout(spec, 5)), 9),
        Request(RandomAdapter(varied_layout(spec, (1, 3, 8, 18))), 6),
        Request(RandomAdapter(plain_layout(spec, 4, names=("q", "v"))), 2),
        Request(high_rank, 1),
        Request(fused, 2),
    ]


class Workload:
    """Requests placed at scattered offsets from `first_byte` on, and cut into steps of chunked prefill and decode."""

    def __init__(self, spec, dtype, requests, limits=LIMITS, first_byte=0, seed=0):
        self._rng = rng = random.Random(seed)
        adapters = list(dict.fromkeys(request.adapter for request in requests if request.adapter is not None))
        pieces = {adapter: _random_pieces(spec, adapter.layout, rng.getrandbits(32)) for adapter in adapters}
        block_counts = [-(-(each.prompt_tokens + each.decode_steps) // BLOCK_TOKENS) for each in requests]
        sizes = [len(piece) for piece in itertools.chain(*pieces.values())]
        sizes += [BLOCK_TOKENS * spec.kv_bytes_per_token(dtype.itemsize) // dtype.itemsize] * sum(block_counts)

        offsets, self.end_byte = [0] * len(sizes), first_byte
        for index in rng.sample(range(len(sizes)), len(sizes)):
            offsets[index] = self.end_byte + rng.randrange(4) * spec.alignment_values * dtype.itemsize
            self.end_byte = offsets[index] + sizes[index] * dtype.itemsize
        self.contents = list(zip(offsets, (each.to(dtype) for each in itertools.chain(*pieces.values())), strict=False))

        remaining = iter(offsets)

        def take(count):
            return array("q", itertools.islice(remaining, count))

        placed = {adapter: PlacedAdapter(adapter.layout, take(len(pieces[adapter]))) for adapter in adapters}
        has_longrope = any(layer.rope and layer.rope.long_frequencies for layer in spec.layers)
        spans = [
            Span(index, [], 0, take(count), placed.get(request.adapter), 0, is_long=has_longrope and index % 2 == 0)
            for index, (request, count) in enumerate(zip(requests, block_counts, strict=True))
        ]
        self.steps = list(self._schedule(spec, requests, spans, limits))

    def _schedule(self, spec, requests, spans, limits):
        computed = [0] * len(requests)
        while True:
            step, budget = [], limits.max_batch_tokens
            for index, request in enumerate(requests):
                done, prompt = computed[index], request.prompt_tokens
                count = min(budget, prompt - done if done < prompt else int(done < prompt + request.decode_steps))
                if count and len(step) < limits.max_batch_size:
                    saved = request.adapter and request.adapter.layout.saved
                    tokens = [self._rng.randrange((saved or spec).vocab_size) for _ in range(count)]
                    outputs = int(done + count >= prompt)
                    step.append(spans[index]._replace(token_ids=tokens, first_position=done, output_rows=outputs))
                    computed[index] += count
                    budget -= count
            if not step:
                return
            yield step

    def write_to(self, arena, first_byte=0):
        arena[first_byte:].fill_(_NAN_BYTE)
        assert self.end_byte <= len(arena), "give the rig a larger arena"
        for offset, values in self.contents:
            arena[offset : offset + values.nbytes] = values.view(torch.uint8)


def _random_pieces(spec, layout, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(layout.max_rank, layout.piece_values[0], generator=generator)
    for module, (rank, offset, *_) in zip(spec.targets, layout.modules.tolist(), strict=True):
        if rank:
            b_offset = offset + module.inputs
            rows[:, offset:b_offset] *= (spec.hidden_size if module is spec.embedding else module.inputs) ** -0.5
            rows[:, b_offset : b_offset + module.outputs] *= rank**-0.5
    pieces = [row[:count] for row, count in zip(rows, layout.piece_values, strict=False)]
    if (layout.modules[:, 2:] != ABSENT).any():
        pieces.append(0.2 * torch.randn(layout.piece_values[layout.max_rank], generator=generator))
    if saved := layout.saved:
        pieces.append(spec.hidden_size**-0.5 * torch.randn(saved.values, generator=generator))
        for norm, offset in zip(spec.norms, saved.norms[::2], strict=True):
            if offset != ABSENT:
                pieces[-1][offset : offset + norm.size] += 1 - norm.weight_offset
        for table in (saved.embedding, saved.head):
            tokens = 2 * torch.arange(table.listed)
            pieces[-1][table.ids_offset : table.rows_offset] = torch.cat([tokens % 256, tokens // 256, 0 * tokens])
    return pieces


class Rig:
    """A prepared back end and the reference, on the same weights. One rig serves any number of checks.

    With `first_byte`, nothing before that byte of the arena is touched, so it takes no RAM.
    """

    def __init__(self, backend, spec, dtype, limits=LIMITS, *, device="cpu", first_byte=0, arena_bytes=8 << 20):
        self.spec, self.dtype, self.limits, self.first_byte = spec, dtype, limits, first_byte
        self.kernels, self.reference = (self._load(each, device, arena_bytes) for each in (backend, ReferenceKernels))

    def _load(self, backend, device, arena_bytes):
        size = self.first_byte + arena_bytes
        arena = allocate_ram(size) if device == "cpu" else torch.empty(size, dtype=torch.uint8, device=device)
        arena[self.first_byte :].fill_(_NAN_BYTE)
        kernels = backend(self.spec, self.dtype, self.limits, arena)
        kernels.prepare(Decoder(kernels, random_weights(self.spec, self.dtype), random_packed(self.spec)).forward)
        return kernels

    def place(self, requests, seed=0):
        """Poisons both arenas, writes the adapters, and returns the steps as batches."""
        workload = Workload(self.spec, self.dtype, requests, self.limits, self.first_byte, seed)
        for kernels in (self.kernels, self.reference):
            workload.write_to(kernels.arena, self.first_byte)
        self.contents, self._row_errors = workload.contents, []
        return [build_batch(step) for step in workload.steps]

    def check(self, requests, seed=0):
        """Asserts that every step's logits equal the reference's, and that no adapter was written over."""
        for number, batch in enumerate(self.place(requests, seed)):
            self.compare(self.kernels.with_saved_heads(self.kernels.run(batch), batch), batch, f"step {number}")
        assert not self._row_errors or statistics.median(self._row_errors) <= TOLERANCES[self.dtype]
        for offset, values in self.contents:
            assert torch.equal(self.kernels.arena[offset : offset + values.nbytes].cpu(), values.view(torch.uint8))

    def compare(self, logits, batch, label="step"):
        """Runs the reference on `batch`, which must be its next step."""
        expected = self.reference.run(batch)
        assert expected.isfinite().all()
        expected = self.reference.with_saved_heads(expected, batch)
        tolerance = TOLERANCES[self.dtype]
        if self.spec.int8_kv:
            tolerance = max(tolerance, INT8_KV_TOLERANCE)
            self._row_errors += (logits - expected).nan_to_num().abs().amax(1).tolist()
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0, msg=lambda text: f"{label}: {text}")

    def close(self):
        self.kernels.close()
