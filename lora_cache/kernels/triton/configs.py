"""Each kernel's compile-time constants, from the model's shapes and the launch settings."""

import math
from dataclasses import dataclass

from lora_cache.kernels.interface import Attention, Linear, Norm
from lora_cache.kernels.triton.attention import AttentionConfig
from lora_cache.kernels.triton.expand import ExpandConfig, HeadsConfig
from lora_cache.kernels.triton.launch_table import LaunchSettings
from lora_cache.kernels.triton.norm import NormConfig
from lora_cache.kernels.triton.routing import MixtureConfig
from lora_cache.kernels.triton.sgmv import ShrinkConfig
from lora_cache.kernels.triton.tables import RANK_BLOCK
from lora_cache.models.spec import MixtureSpec, ModelSpec, RopeSpec

_LEAST_DOT_SIZE = 16
_USUAL_HEAD_BYTES = 256
_MAX_ATTENTION_BLOCK = {2: 128, 4: 64}  # lines or keys, by the bytes of a value; float32 has no tensor cores to fill


def padded(size: int) -> int:
    """To a power of two that `tl.dot` accepts."""
    return max(1 << (size - 1).bit_length(), _LEAST_DOT_SIZE)


@dataclass(frozen=True)
class Configs:
    spec: ModelSpec
    itemsize: int
    settings: LaunchSettings

    @property
    def kv_alignment(self) -> int:
        """The number of stored values that divides the offset of every key and value."""
        alignment = self.spec.alignment_values
        return math.gcd(alignment * self.itemsize, self.spec.head_size, 16) if self.spec.int8_kv else alignment

    def norm_arguments(self, norm: Norm | None, heads: int = 0) -> tuple[object, ...]:
        """A norm of the queries or the keys also takes their number of heads on this device."""
        if norm is None:
            return None, None, 0, NormConfig(self.spec.hidden_size)
        config = NormConfig(norm.spec.size, norm.spec.epsilon, norm.spec.weight_offset, self.spec.alignment_values)
        if norm.spec.across_heads:  # A head that several devices hold counts once for each.
            size = heads * self.spec.head_size * self.spec.devices
            config = config._replace(size=size, across_heads=True, first=norm.spec.first)
        return norm.weight, norm.bias, norm.index, config

    def shrink(self, linear: Linear) -> ShrinkConfig:
        settings, lanes = self.settings, padded(len(linear.widths) * RANK_BLOCK.value)
        values = settings.shrink_block_bytes // self.itemsize
        return ShrinkConfig(
            alignment=self.spec.alignment_values,
            modules=len(linear.widths),
            tile_lanes=lanes,
            tile_rows=settings.tile_rows,
            vector_inputs=padded(values // RANK_BLOCK.value),
            tile_inputs=padded(values // max(lanes, settings.tile_rows)),
            stages=settings.shrink_stages,
        )

    def expand(self, linear: Linear) -> ExpandConfig:
        settings, modules = self.settings, len(linear.widths)
        return ExpandConfig(
            self.spec.alignment_values, modules, settings.tile_rows, settings.vector_columns, settings.tile_columns
        )

    def mixture(self, mixture: MixtureSpec) -> MixtureConfig:
        return MixtureConfig(
            alignment=self.spec.alignment_values,
            experts=len(mixture.experts),
            padded_experts=padded(len(mixture.experts)),
            active=mixture.active,
            renormalised=mixture.renormalised,
            activation=self.spec.activation,
            tile_rows=self.settings.tile_rows,
            block_inputs=padded(self.settings.shrink_block_bytes // self.itemsize // RANK_BLOCK.value),
            stages=self.settings.shrink_stages,
        )

    def heads(self, linear: Linear, attention: Attention) -> HeadsConfig:
        spec, settings, padded_size = self.spec, self.settings, padded(self.spec.head_size)
        rope = attention.rope or RopeSpec(())
        return HeadsConfig(
            alignment=spec.alignment_values,
            modules=len(linear.widths),
            tile_rows=settings.tile_rows,
            vector_heads=max(settings.vector_columns // padded_size, 1),
            tile_heads=max(settings.tile_columns // padded_size, 1),
            query_heads=spec.query_heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            padded_head_size=padded_size,
            frequencies=len(rope.inverse_frequencies),
            int8_kv=spec.int8_kv,
            kv_alignment=self.kv_alignment,
            has_long_rows=bool(rope.long_frequencies),
            query_growth=rope.query_growth,
            original_length=rope.original_length,
            padded_heads=padded(spec.query_heads),
        )

    def attention(self, decodes: bool) -> AttentionConfig:
        spec, settings = self.spec, self.settings
        head_bytes = padded(spec.head_size) * self.itemsize
        most = _MAX_ATTENTION_BLOCK[self.itemsize]
        lines = 1 if decodes else min(settings.prefill_lines // max(head_bytes // _USUAL_HEAD_BYTES, 1), most)
        key_bytes = settings.decode_key_bytes if decodes else settings.prefill_key_bytes
        if spec.int8_kv and not decodes:  # The scales and the widened codes take registers too.
            key_bytes //= 2
        return AttentionConfig(
            alignment=spec.alignment_values,
            query_heads=spec.query_heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            padded_head_size=padded(spec.head_size),
            scale=spec.attention_scale,
            softcap=spec.attention_softcap,
            lines=padded(max(lines, spec.query_heads // spec.kv_heads)),
            block_keys=padded(min(key_bytes // head_bytes, most)),
            stages=settings.decode_stages if decodes else settings.prefill_stages,
            decodes=decodes,
            int8_kv=spec.int8_kv,
            kv_alignment=self.kv_alignment,
        )

    def attention_tokens(self, decodes: bool) -> int:
        """The most tokens that an attention tile holds."""
        return self.attention(decodes).lines // (self.spec.query_heads // self.spec.kv_heads)
