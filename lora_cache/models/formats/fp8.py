"""Checkpoints whose `quant_method` is "fp8", as DeepSeek, Qwen, transformers and AutoFP8 save them."""

import math

from lora_cache.models.formats import published
from lora_cache.models.formats.base import Codes, Matrix, Tensors, WeightFormat
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import Packing

_USUAL_TILE = (128, 128)


class Fp8(WeightFormat):
    """E4M3 values with a scale for each tile, or one for the whole matrix."""

    name, marker, warnings = "FP8", "weight_scale_inv", (published.WEIGHTS_ONLY,)

    def __init__(self, config: Fields) -> None:
        published.choice(config, "fmt", "e4m3", "e4m3")
        published.choice(config, "scale_fmt", "float", "float")
        published.refuse_set(config, "modules_to_convert", "kv_cache_scheme")
        # Without the field, only the weights show whether there are tiles, so the packing leaves room for them.
        self._tile = published.tile(config, "weight_block_size") if config.get("weight_block_size") else _USUAL_TILE
        self._skipped = published.ModuleList(config, "modules_to_not_convert", "ignored_layers")

    def packing(self, matrix: Matrix) -> Packing | None:
        if matrix.role != "layer" or matrix.transposed or matrix in self._skipped:
            return None
        return Packing(bits=8, columns=matrix.columns, group_size=self._tile[1], table="e4m3")

    def holds(self, tensors: Tensors, matrix: Matrix) -> bool:
        return super().holds(tensors, matrix) or f"{matrix.path}.weight_scale" in tensors

    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        # Despite its name, the "inverse" scale multiplies too.
        name = f"{matrix.path}.{self.marker if super().holds(tensors, matrix) else 'weight_scale'}"
        tile = (matrix.rows, matrix.columns) if math.prod(tensors[name].shape) == 1 else self._tile
        packing = Packing(bits=8, columns=matrix.columns, group_size=tile[1], table="e4m3")
        scales = published.read_tiled_scales(tensors, name, matrix, tile)
        return Codes(packing, published.read_e4m3(tensors, matrix), scales)
