"""GPTQ and AWQ, which both pack a transposed matrix into 32-bit words, with a zero point for each group."""

import re

import numpy as np

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.formats import published
from lora_cache.models.formats.base import Codes, Matrix, Tensors, WeightFormat
from lora_cache.models.formats.published import choice, read_floats, read_integers, unpacked, words_for
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import Packing

RESCALED = (
    "AWQ usually rescales the channels between modules. An adapter that was trained on this checkpoint is exact, but "
    "one that was trained on the original model then sees other inputs, so its answers drift."
)
# An AWQ word holds its eight outputs in the order 0, 2, 4, 6, 1, 3, 5, 7. This is the place of each.
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


class _Transposed(WeightFormat):
    marker = "qweight"

    def codes_name(self, tensors: Tensors, matrix: Matrix) -> str:
        return f"{matrix.path}.qweight"


class Gptq(_Transposed):
    """As AutoGPTQ, GPTQModel, Optimum and AutoRound save it."""

    def __init__(self, config: Fields) -> None:
        published.refuse_set(config, "is_marlin_format", "adapter")
        choice(config, "pack_dtype", "int32", "int32")
        version = "checkpoint_format" if config.get("checkpoint_format") else "format"
        self._zeros_are_lowered = choice(config, version, "gptq", "gptq", "gptq_v2") == "gptq"
        self._config, self._has_head = config, config.flag("lm_head")
        self.name = f"GPTQ int{self._packing(config, 1).bits}"
        # The first regex that matches a module leaves it out, if it begins with "-:", or else changes its settings.
        dynamic = config.section("dynamic")
        self._exceptions = [
            (
                published.pattern(key[2:] if key.startswith(("+:", "-:")) else key, dynamic),
                None if key.startswith("-:") else Fields(config.values | dynamic.section(key).values, dynamic.what),
            )
            for key in dynamic.values
        ]
        stages = config.get("modules_in_block_to_quantize", [])
        if not isinstance(stages, list) or not all(isinstance(stage, list) for stage in stages):
            raise config.wrong("modules_in_block_to_quantize", "a list of lists of names")
        self._endings = tuple(f".{name}" for stage in stages for name in stage) or ("",)

    def packing(self, matrix: Matrix) -> Packing | None:
        settings = self._settings(matrix)
        in_a_stage = any(name.endswith(self._endings) for name in matrix.saved_names)
        is_listed = in_a_stage if matrix.role == "layer" else self._has_head
        return (
            self._packing(settings, matrix.columns) if settings and is_listed and matrix.role != "embedding" else None
        )

    def _settings(self, matrix: Matrix) -> Fields | None:
        matches = (settings for regex, settings in self._exceptions if any(map(regex.match, matrix.saved_names)))
        return next(matches, self._config)

    @staticmethod
    def _packing(settings: Fields, columns: int) -> Packing:
        bits, size = int(choice(settings, "bits", None, "4", "8")), published.group_size(settings, 128) or columns
        gathers = settings.flag("desc_act") and not settings.flag("static_groups") and size < columns
        has_zeros = settings.get("sym") is not None and not settings.flag("sym")
        return Packing(bits=bits, columns=columns, group_size=size, has_zeros=has_zeros, gathers=gathers)

    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        path, rows, columns = matrix[:3]
        packing = self._packing(self._settings(matrix) or self._config, columns)
        bits, groups = packing.bits, -(-columns // packing.group_size)
        codes = unpacked(read_integers(tensors, f"{path}.qweight", "I32", words_for(columns, bits), rows).T, bits)
        words = read_integers(tensors, f"{path}.qzeros", "I32", groups, words_for(rows, bits))
        if self._zeros_are_lowered:  # Adding to whole words also undoes the borrow that a zero point of 0 caused.
            words += 0x11111111 if bits == 4 else 0x01010101
        zeros = unpacked(words, bits)[:, :rows].T
        if not packing.has_zeros and (zeros != 1 << bits - 1).any():
            raise InvalidArgumentError(
                f"{path}.qzeros is not symmetric: check sym and checkpoint_format in config.json"
            )
        order = published.read_column_groups(tensors, f"{path}.g_idx", matrix, packing.group_size)
        if order is not None and not packing.gathers:
            raise InvalidArgumentError(f"{path}.g_idx reorders the columns: set desc_act to true in config.json")
        scales = read_floats(tensors, f"{path}.scales", groups, rows).T
        return Codes(packing, codes[:, :columns], scales, zeros if packing.has_zeros else None, order)


class Awq(_Transposed):
    """The "gemm" version, as AutoAWQ and AutoRound save it."""

    name, warnings = "AWQ int4", (RESCALED,)

    def __init__(self, config: Fields) -> None:
        choice(config, "bits", "4", "4")
        choice(config, "version" if config.get("version") else "format", "gemm", "gemm")
        if str(config.get("backend")).lower() == "llm-awq":
            raise published.unsupported(config, "backend", "autoawq")
        self._group_size = published.group_size(config, 128)
        self._skipped = published.ModuleList(config, "modules_to_not_convert")
        self._skipped_parts = tuple(filter(None, published.strings(config, "modules_to_not_convert")))

    def packing(self, matrix: Matrix) -> Packing | None:
        # AutoAWQ also skips a module if an entry is anywhere in its name within the layer, as "down" is.
        name = re.split(r"\.\d+\.", matrix.path)[-1]
        is_skipped = matrix in self._skipped or any(part in name for part in self._skipped_parts)
        return self._packing(matrix) if matrix.role == "layer" and not is_skipped else None

    def _packing(self, matrix: Matrix) -> Packing:
        return Packing(bits=4, columns=matrix.columns, group_size=self._group_size or matrix.columns, has_zeros=True)

    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        (path, rows, columns), packing = matrix[:3], self._packing(matrix)
        groups, outputs = -(-columns // packing.group_size), np.arange(rows)
        places = outputs // 8 * 8 + _AWQ_PLACES[outputs % 8]
        codes, zeros = (
            unpacked(read_integers(tensors, f"{path}.{key}", "I32", count, words_for(rows, 4)), 4).T[places]
            for key, count in (("qweight", columns), ("qzeros", groups))
        )
        return Codes(packing, codes, read_floats(tensors, f"{path}.scales", groups, rows).T, zeros)
