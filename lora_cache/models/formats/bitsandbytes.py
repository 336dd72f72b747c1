"""Checkpoints that transformers saved from a model that bitsandbytes had quantised."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.formats import published
from lora_cache.models.formats.base import Codes, Matrix, Tensors, WeightFormat
from lora_cache.models.formats.packed import code_values
from lora_cache.models.formats.published import read_floats
from lora_cache.models.json_file import Fields, parse_object
from lora_cache.models.spec import Packing
from lora_cache.models.tensor_file import DTYPES

BLOCK = 64  # Transformers always quantises this many values at a time, so its config does not say so.


def from_config(config: Fields) -> WeightFormat:
    if config.flag("load_in_4bit") == config.flag("load_in_8bit"):
        raise InvalidArgumentError(f"{config.what} must set exactly one of load_in_4bit and load_in_8bit")
    return Bitsandbytes4Bit(config) if config.flag("load_in_4bit") else Bitsandbytes8Bit(config)


class _Bitsandbytes(WeightFormat):
    def __init__(self, config: Fields) -> None:
        self._skipped = published.ModuleList(config, "llm_int8_skip_modules")
        self._skips_head = config.get("llm_int8_skip_modules") is None  # A list replaces this default.
        # Bitsandbytes leaves fused experts alone. Granite's have always been fused, and all are from transformers 5.
        is_early = re.match(r"[0-4]\.", str(config.get("transformers_version", "4.")))
        self._skips_experts = not is_early or config.get("model_type") == "granitemoe"

    def _quantises(self, matrix: Matrix) -> bool:
        is_linear = matrix.role == "layer" or (matrix.role == "head" and not self._skips_head)
        return is_linear and matrix not in self._skipped and not (self._skips_experts and matrix.mixture_part)


class Bitsandbytes4Bit(_Bitsandbytes):
    """NF4 or FP4, with a scale for each block of the flattened matrix. Double quantisation is undone at load."""

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        self._is_nf4 = published.choice(config, "bnb_4bit_quant_type", "fp4", "nf4", "fp4") == "nf4"
        kind = "nf4" if self._is_nf4 else "fp4"
        self.name, self.marker = f"bitsandbytes {kind.upper()}", f"weight.quant_state.bitsandbytes__{kind}"

    def packing(self, matrix: Matrix) -> Packing | None:
        return self._packing(matrix, BLOCK) if self._quantises(matrix) else None

    def _packing(self, matrix: Matrix, block: int) -> Packing:
        return Packing(bits=4, columns=matrix.columns, group_size=block, table="nf4" if self._is_nf4 else "fp4")

    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        name, values = f"{matrix.path}.weight", matrix.rows * matrix.columns
        what = f"{matrix.path}.{self.marker}"
        state = Fields(parse_object(_read_bytes(tensors, what).tobytes(), what), what)
        if state.get("shape") != (shape := [matrix.rows, matrix.columns]):
            raise state.wrong("shape", f"{shape}, as config.json implies")
        if (block := state.count("blocksize")) % BLOCK:
            raise published.unsupported(state, "blocksize", f"multiples of {BLOCK}")
        packing = self._packing(matrix, block)
        if not np.allclose(read_floats(tensors, f"{name}.quant_map", 16), code_values(packing), rtol=0, atol=1e-4):
            raise InvalidArgumentError(f"{name}.quant_map is not the table of {self.name}")
        octets = _read_bytes(tensors, name, -(-values // 2))
        codes = published.unpacked(octets << 4 | octets >> 4, 4)[:values]  # Its first code is in a byte's high half.
        return Codes.of_flattened(packing, codes.reshape(shape), _scales(tensors, name, state, -(-values // block)))


def _scales(tensors: Tensors, name: str, state: Fields, count: int) -> NDArray[np.float32]:
    if state.get("nested_blocksize") is None:
        return read_floats(tensors, f"{name}.absmax", count)
    block, offset = state.count("nested_blocksize"), state.number("nested_offset", above=-math.inf)
    levels = read_floats(tensors, f"{name}.nested_quant_map", 256)[_read_bytes(tensors, f"{name}.absmax", count)]
    outer = read_floats(tensors, f"{name}.nested_absmax", -(-count // block))[np.arange(count) // block]
    return levels * outer + np.float32(offset)


def _read_bytes(tensors: Tensors, name: str, count: int | None = None) -> NDArray[np.uint8]:
    """Reads a tensor's bytes. For FSDP's sake, bitsandbytes may save them as floats."""
    tensor = tensors.get(name)
    if tensor is None or tensor.dtype not in DTYPES:
        raise InvalidArgumentError(f"the model's weights lack the bytes of {name}, which its config.json implies")
    octets = tensor.read_bits().reshape(-1).view(np.uint8)
    if count not in (None, len(octets)):
        raise InvalidArgumentError(f"{name} has {len(octets):,} bytes, but config.json implies {count:,}")
    return octets


class Bitsandbytes8Bit(_Bitsandbytes):
    """LLM.int8(), which saves each row's largest magnitude."""

    name, marker, warnings = "bitsandbytes int8", "SCB", (published.WEIGHTS_ONLY,)

    def __init__(self, config: Fields) -> None:
        super().__init__(config)
        published.refuse_set(config, "llm_int8_has_fp16_weight")

    def packing(self, matrix: Matrix) -> Packing | None:
        return self._packing(matrix) if self._quantises(matrix) else None

    def _packing(self, matrix: Matrix) -> Packing:
        return Packing(bits=8, columns=matrix.columns, group_size=matrix.columns)

    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        if (order := f"{matrix.path}.weight_format") in tensors and _read_bytes(tensors, order).any():
            raise InvalidArgumentError(f"{order} says that the matrix is in a GPU's tiles: save the model again")
        codes = published.read_signed(tensors, f"{matrix.path}.weight", 8, matrix.rows, matrix.columns)
        largest = read_floats(tensors, f"{matrix.path}.SCB", matrix.rows)
        return Codes(self._packing(matrix), codes, largest[:, None] / np.float32(127))
