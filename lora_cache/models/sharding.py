"""Works out what each device holds of a model under tensor parallelism.

Column-parallel modules (q, k, v, gate, up and the head) split their outputs, so their adapters repeat A and split B.
Row-parallel modules (attention out, down and the embedding) split their inputs, so their adapters split A and repeat B.
There, the adapter's partial sum is added to the base model's before the all-reduce.

In both cases an adapter's shard is an ordinary adapter of the model's shard, so LoRA needs no extra communication.

Each expert is split as a dense MLP is. Every device holds the whole router, and so chooses the same experts.
"""

from dataclasses import replace
from functools import lru_cache

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.spec import (
    GROUP_UNIT,
    Cut,
    LayerSpec,
    MixtureSpec,
    MlpSpec,
    ModelSpec,
    Module,
    NormSpec,
    Shard,
    Stack,
    held_as_floats,
)


def shard_spec(spec: ModelSpec, devices: int, rank: int = 0) -> ModelSpec:
    """Returns the spec of the shard that one device holds. The shapes are the same for every rank."""
    if devices == 1:
        return spec
    if devices not in (workable := workable_device_counts(spec)):
        raise InvalidArgumentError(
            f"--tensor-parallel {devices} does not divide this model, which has {spec.query_heads} query heads, "
            f"{spec.kv_heads} KV heads and an MLP {min(_mlp_widths(spec)):,} wide. "
            f"The values that work: {', '.join(map(str, workable))}."
        )
    return _shard_spec(spec, Shard(rank, devices, spec.vocab_size))


@lru_cache(maxsize=128)
def _shard_spec(spec: ModelSpec, shard: Shard) -> ModelSpec:
    def share(units: int, unit: int = 1) -> range:
        """Returns this rank's range of the units. With fewer units than devices, neighbouring ranks share a unit."""
        first = shard.rank * units // shard.devices
        return range(first * unit, (first + max(1, units // shard.devices)) * unit)

    def cut(module: Module, inputs: range, outputs: tuple[range, ...], adds_biases: bool) -> Module:
        part = Cut(module, inputs, outputs, adds_biases)
        return replace(module, inputs=len(inputs), outputs=sum(map(len, outputs)), row_order=None, cut=part)

    def split_inputs(module: Module, inputs: range) -> Module:
        part = cut(module, inputs, (range(module.outputs),), adds_biases=shard.rank == 0)
        return replace(part, packing=module.packing and module.packing.of_inputs(len(inputs)))

    def split_outputs(module: Module, *outputs: range) -> Module:
        return cut(module, range(module.inputs), outputs, adds_biases=True)

    def split_stack(stack: Stack, counts: tuple[int, ...], unit: int) -> Stack:
        """Splits q, k and v, or gate and up, whether they are separate or fused. `counts` has each one's units."""
        shares = [share(count, unit) for count in counts]
        if len(stack) == len(counts):
            return tuple(map(split_outputs, stack, shares))
        starts = (sum(counts[:index]) * unit for index in range(len(counts)))
        fused = (range(start + each.start, start + each.stop) for start, each in zip(starts, shares, strict=True))
        return (split_outputs(stack[0], *fused),)

    def shard_mlp(mlp: MlpSpec) -> MlpSpec:
        width = mlp.down.inputs
        halves = (width,) * (1 + spec.gated)
        fused_up = mlp.fused_up and split_stack((mlp.fused_up,), halves, 1)[0]
        return MlpSpec(split_stack(mlp.up, halves, 1), split_inputs(mlp.down, share(width)), fused_up)

    def shard_norm(norm: NormSpec | None, heads: int) -> NormSpec | None:
        return replace(norm, first=share(heads, spec.head_size).start) if norm and norm.across_heads else norm

    def shard_layer(layer: LayerSpec) -> LayerSpec:
        layer = layer.with_mlps(shard_mlp)
        if isinstance(mixture := layer.mlp, MixtureSpec):
            router = split_outputs(mixture.router, range(mixture.router.outputs))
            layer = replace(layer, mlp=replace(mixture, router=router))
        return replace(
            layer,
            query_norm=shard_norm(layer.query_norm, spec.query_heads),
            key_norm=shard_norm(layer.key_norm, spec.kv_heads),
            qkv=split_stack(layer.qkv, (spec.query_heads, spec.kv_heads, spec.kv_heads), spec.head_size),
            attention_out=split_inputs(layer.attention_out, share(spec.query_heads, spec.head_size)),
        )

    layers = tuple(map(shard_layer, spec.layers))
    parts = (each for layer in layers for each in layer.modules)
    unpacked = [each.path for each in parts if each.cut and each.cut.whole.packing and not each.packing]
    reason = f"each device's share of their inputs is not a multiple of {GROUP_UNIT}"
    return replace(
        spec,
        warnings=spec.warnings + held_as_floats(unpacked, reason),
        shard=shard,
        query_heads=len(share(spec.query_heads)),
        kv_heads=len(share(spec.kv_heads)),
        # Only one device's embedding counts for each token, so every device keeps the biases.
        embedding=cut(spec.embedding, shard.tokens, (range(spec.hidden_size),), adds_biases=True),
        layers=layers,
        head=split_outputs(spec.head, shard.tokens),
    )


def _mlp_widths(spec: ModelSpec) -> set[int]:
    return {layer.mlps[0].down.inputs for layer in spec.layers}


def workable_device_counts(spec: ModelSpec) -> list[int]:
    widths = {spec.query_heads, *_mlp_widths(spec)}
    return [
        devices
        for devices in range(1, spec.query_heads + 1)
        if all(width % devices == 0 for width in widths) and 0 in (spec.kv_heads % devices, devices % spec.kv_heads)
    ]
