"""Checkpoints of the compressed-tensors library, which LLM Compressor writes."""

import re

import numpy as np
from numpy.typing import NDArray

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.formats import published
from lora_cache.models.formats.base import Codes, Matrix, Tensors, WeightFormat
from lora_cache.models.formats.published import choice, read_integers, unpacked, words_for
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import Packing

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _Scheme:
    """One of the config's groups: how the modules that it targets are quantised."""

    def __init__(self, group: Fields, config: Fields) -> None:
        self.is_packed = choice(group if group.get("format") else config, "format", None, *_FORMATS) == _FORMATS[0]
        weights = group.section("weights")
        self.is_float = choice(weights, "type", "int", "int", "float") == "float"
        self.bits = int(choice(weights, "num_bits", "8", *(("8",) if self.is_float else ("4", "8"))))
        self.has_zeros = weights.get("symmetric") is not None and not weights.flag("symmetric")
        if self.is_float and self.has_zeros:
            raise published.unsupported(weights, "symmetric", "true for floats")
        self.gathers = weights.get("actorder") in (True, "group", "dynamic")
        self._tile: tuple[int | None, int | None] = (None, None)  # None stands for all the rows, or all the columns.
        implied = "group" if weights.get("group_size") else "tensor"
        match choice(weights, "strategy", implied, "tensor", "channel", "group", "block"):
            case "channel":
                self._tile = 1, None
            case "group":
                self._tile = 1, published.group_size(weights)
            case "block":
                self._tile = published.tile(weights, "block_structure")

    def tile(self, matrix: Matrix) -> tuple[int, int]:
        return self._tile[0] or matrix.rows, self._tile[1] or matrix.columns

    def packing(self, matrix: Matrix) -> Packing:
        size = self.tile(matrix)[1]
        return Packing(
            bits=self.bits,
            columns=matrix.columns,
            group_size=size,
            table="e4m3" if self.is_float else None,
            has_zeros=self.has_zeros,
            gathers=self.gathers and size < matrix.columns and matrix.role != "embedding",
        )


class CompressedTensors(WeightFormat):
    """Integers of 4 or 8 bits, or E4M3, with a scale for each tensor, row, group or tile."""

    marker = "weight_scale"

    def __init__(self, config: Fields) -> None:
        published.refuse_set(config, "transform_config", "kv_cache_scheme")
        if config.section("sparsity_config").get("format", "dense") != "dense":
            raise published.unsupported(config, "sparsity_config", "dense weights")
        sections = config.section("config_groups")
        groups = [group for group in map(sections.section, sections.values) if group.get("weights")]
        if not groups:
            raise published.unsupported(config, "config_groups", "groups that quantise weights")
        self._schemes: dict[str, _Scheme] = {}
        for group in groups:
            self._schemes |= dict.fromkeys(published.strings(group, "targets"), _Scheme(group, config))
        self._ignored = published.strings(config, "ignore")
        regexes = (each for each in (*self._schemes, *self._ignored) if each.startswith("re:"))
        self._regexes: dict[str, re.Pattern[str]] = {each: published.pattern(each[3:], config) for each in regexes}
        kinds = {"FP8" if each.is_float else f"int{each.bits}" for each in self._schemes.values()}
        self.name = f"compressed-tensors {' and '.join(sorted(kinds))}"
        if any(group.get("input_activations") or group.get("output_activations") for group in groups):
            self.warnings = (published.WEIGHTS_ONLY,)

    def _targets_of(self, matrix: Matrix) -> list[str]:
        """Returns the config's ways to name a module, in their order of precedence: path, regex and class."""
        matching = (key for key, regex in self._regexes.items() if any(map(regex.match, matrix.saved_names)))
        kind = "Embedding" if matrix.role == "embedding" else "Conv1D" if matrix.transposed else "Linear"
        return [*matrix.saved_names, *sorted(matching), kind]

    def _scheme(self, matrix: Matrix) -> _Scheme | None:
        return next(filter(None, map(self._schemes.get, self._targets_of(matrix))), None)

    def packing(self, matrix: Matrix) -> Packing | None:
        scheme, is_ignored = self._scheme(matrix), any(each in self._ignored for each in self._targets_of(matrix))
        return None if scheme is None or is_ignored or matrix.transposed else scheme.packing(matrix)

    def codes_name(self, tensors: Tensors, matrix: Matrix) -> str:
        return name if (name := f"{matrix.path}.weight_packed") in tensors else f"{matrix.path}.weight"

    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        path, rows, columns = matrix[:3]
        if (scheme := self._scheme(matrix)) is None:
            raise InvalidArgumentError(f"{path} is quantised, but none of config_groups in config.json targets it")
        packing, bits = scheme.packing(matrix), scheme.bits
        if scheme.is_float:
            codes = published.read_e4m3(tensors, matrix)
        elif scheme.is_packed:
            words = read_integers(tensors, f"{path}.weight_packed", "I32", rows, words_for(columns, bits))
            codes = unpacked(words, bits)[:, :columns]
        else:
            codes = published.read_signed(tensors, f"{path}.weight", bits, rows, columns)
        scales = published.read_tiled_scales(tensors, f"{path}.weight_scale", matrix, scheme.tile(matrix))
        zeros = _read_zeros(tensors, matrix, scheme, scales.shape[1]) if scheme.has_zeros else None
        order = published.read_column_groups(tensors, f"{path}.weight_g_idx", matrix, packing.group_size)
        if order is not None and not packing.gathers:
            raise InvalidArgumentError(
                f"{path}.weight_g_idx reorders the columns: set actorder to group in config.json"
            )
        return Codes(packing, codes, scales, zeros, order)


def _read_zeros(tensors: Tensors, matrix: Matrix, scheme: _Scheme, groups: int) -> NDArray[np.uint8]:
    name, tile_rows = f"{matrix.path}.weight_zero_point", scheme.tile(matrix)[0]
    if name in tensors and tensors[name].dtype == "I32":  # They are packed down each column.
        words = read_integers(tensors, name, "I32", words_for(matrix.rows, scheme.bits), groups)
        return unpacked(words.T, scheme.bits).T[: matrix.rows]
    shape = tensors[f"{matrix.path}.weight_scale"].shape
    zeros = published.read_signed(tensors, name, scheme.bits, *shape).reshape(-1, groups)
    return zeros[np.arange(matrix.rows) // tile_rows]
