"""Reads the fields of adapter_config.json that decide an adapter's output, and refuses the unsupported ones."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from lora_cache.adapters.patterns import match_patterns
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import Fields, parse_object, quoted

CONFIG_FILE = "adapter_config.json"
MAX_CONFIG_BYTES = 1 << 20
MAX_RANK = 8192
# The tables below have every field that PEFT has had, up to this version.
NEWEST_KNOWN_PEFT = (0, 22, 0)
MERGE_INSTEAD = "merge the adapter into the base model (merge_and_unload) and serve that"

READ_FIELDS = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "lora_bias"),
    *("ensure_weight_tying", "init_lora_weights", "peft_type", "task_type", "base_model_name_or_path"),
    *("modules_to_save", "trainable_token_indices"),
    *("alora_invocation_tokens", "target_parameters"),
}
HARMLESS_FIELDS = {
    # The tensors already show the effect of these fields.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    # These fields matter only in training, or to a feature that another field turns on.
    *("lora_dropout", "inference_mode", "merge_weights", "runtime_config", "velora_config", "monteclora_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("qalora_group_size", "megatron_core", "auto_mapping", "revision", "peft_version"),
}
REFUSED_FIELDS = {
    "use_bdlora": f"makes the matrices block-diagonal; {MERGE_INSTEAD}",
    "use_qalora": "pools the inputs of a quantised model; train a plain LoRA",
    "kasa_config": f"alters the base weights; {MERGE_INSTEAD}",
    "arrow_config": "routes each token among several adapters; upload them one by one",
    "layer_replication": (
        "adds layers to the model; save a base model that has its own copy of each repeated layer, serve that, "
        "and remove this field"
    ),
    "megatron_config": "splits the matrices among devices; export the adapter for the transformers model",
    "enable_lora": f"adapts parts of a fused matrix, as PEFT did before 0.3; with that version, {MERGE_INSTEAD}",
}
PLAIN_INITS = ("gaussian", "orthogonal", "eva", "mica", "nora")
CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
MLX_REFUSAL = (
    "this is an MLX adapter, whose scale and matrices are not PEFT's, so renaming its keys gives wrong output; "
    "fuse it into its model with mlx_lm.fuse, or train it with PEFT"
)


def parse_config(data: bytes) -> Fields:
    if len(data) > MAX_CONFIG_BYTES:
        raise InvalidArgumentError(f"{CONFIG_FILE} is over the limit of {MAX_CONFIG_BYTES} bytes")
    return Fields(parse_object(data, CONFIG_FILE), CONFIG_FILE)


@dataclass(frozen=True)
class Scaling:
    rank: int
    scale: float


class PeftConfig:
    def __init__(self, fields: Fields) -> None:
        _refuse_unsupported(fields)
        self._fields = fields
        self.use_dora, self.lora_bias = fields.flag("use_dora"), fields.flag("lora_bias")
        self.ensure_weight_tying = fields.flag("ensure_weight_tying")
        self.task_type = fields.get("task_type")
        self.modules_to_save = _names(fields, "modules_to_save", "module")
        self._target_parameters = tuple(f".{name}" for name in _names(fields, "target_parameters", "parameter"))
        self.peft_version = _peft_version(fields)
        # Every release from 0.20 writes this field, but keeps the `peft_version` of a config that it has loaded.
        self.is_from_peft_0_20 = "velora_config" in fields.values
        self.is_peft_release = "dev" not in str(fields.get("peft_version"))
        if self.use_dora and self.lora_bias:
            raise InvalidArgumentError(f"{CONFIG_FILE} sets both use_dora and lora_bias, which PEFT does not define")

    def targets_parameter(self, name: str) -> bool:
        """Says whether PEFT adapts this parameter itself. Its patterns then match that name, and not the module's."""
        return f".{name}".endswith(self._target_parameters)

    def scalings(self, paths: Sequence[str]) -> list[Scaling]:
        """Returns the rank and the scale of the module at each path."""
        fields = self._fields
        rank, alpha = fields.count("r", 8, most=MAX_RANK), fields.number("lora_alpha", 8, above=-math.inf)
        ranks, alphas = fields.section("rank_pattern"), fields.section("alpha_pattern")
        rank_patterns = {key: ranks.count(key, most=MAX_RANK) for key in ranks.values}
        alpha_patterns = {key: alphas.number(key, above=-math.inf) for key in alphas.values}
        exponent = 0.5 if fields.flag("use_rslora") else 1.0
        matched_ranks = match_patterns(rank_patterns, paths, rank, ranks.what)
        matched_alphas = match_patterns(alpha_patterns, paths, alpha, alphas.what)
        return [Scaling(r, a / r**exponent) for r, a in zip(matched_ranks, matched_alphas, strict=True)]

    def trainable_tokens(self, path: str, *, is_embedding: bool) -> list[int]:
        """Returns the tokens whose rows of this module were trained. A plain list of them means the embedding's."""
        given = self._fields.get("trainable_token_indices") or []
        lists = given if isinstance(given, dict) else {path: given}
        for tokens in lists.values():
            if not isinstance(tokens, list) or not all(type(token) is int and token >= 0 for token in tokens):
                raise self._fields.wrong("trainable_token_indices", "a list of token ids, or one for each module")
        if not is_embedding and lists is not given:
            return []
        return next((tokens for name, tokens in lists.items() if path.endswith(name)), [])

    def warnings(self, model_name: str, *, is_classifier: bool) -> list[str]:
        """Returns warnings about unknown fields, the task type and the base model's name.

        Good adapters often have these fields wrong, so they are no reason to refuse one.
        """
        found = []
        if unknown := _set_fields(self._fields):
            found.append(f"{CONFIG_FILE} has fields that are not PEFT's, which PEFT ignores too: {quoted(unknown)}")
        if (task := self._fields.get("task_type", "CAUSAL_LM")) != "CAUSAL_LM" and not is_classifier:
            found.append(f"task_type is {quoted(task)}, not CAUSAL_LM")
        base = self._fields.get("base_model_name_or_path")
        if base and PurePath(str(base)).name.lower() != PurePath(model_name).name.lower():
            found.append(f"base_model_name_or_path is {quoted(base)}, but the model is {quoted(model_name)}")
        return found


def _names(fields: Fields, field: str, kind: str) -> tuple[str, ...]:
    names = fields.get(field) or []
    if not isinstance(names, list) or not all(name and isinstance(name, str) for name in names):
        raise fields.wrong(field, f"a list of {kind} names")
    return tuple(names)


def _set_fields(fields: Fields) -> list[str]:
    """Returns the fields that are set, except those that are read or harmless."""
    return [
        name
        for name, value in fields.values.items()
        if not (value is None or value is False or value in ("", [], {}) or name in READ_FIELDS | HARMLESS_FIELDS)
    ]


def _peft_version(fields: Fields) -> tuple[int, ...] | None:
    version = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(fields.get("peft_version")))
    return tuple(map(int, version.groups())) if version else None


def _knows_peft_version(fields: Fields) -> bool:
    """Says whether a known version of PEFT wrote the config. Any unknown field is then a trainer's own note."""
    version = _peft_version(fields)
    return version is not None and version <= NEWEST_KNOWN_PEFT


def _refuse_unsupported(fields: Fields) -> None:
    if "lora_parameters" in fields.values or "lora_layers" in fields.values:
        raise InvalidArgumentError(MLX_REFUSAL)
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise InvalidArgumentError(
            f"peft_type {quoted(kind)} is not supported, only LORA; if PEFT can, {MERGE_INSTEAD}"
        )
    for name in _set_fields(fields):
        value = fields.values[name]
        if name in REFUSED_FIELDS:
            raise InvalidArgumentError(f"{name} ({quoted(value)}) is not supported: it {REFUSED_FIELDS[name]}")
        if not _knows_peft_version(fields):
            raise InvalidArgumentError(
                f"{CONFIG_FILE} sets the unknown field {quoted(name)} to {quoted(value)}; "
                "remove it if it does not change the adapter's output"
            )
    init = fields.get("init_lora_weights", True)
    if isinstance(init, bool) or str(init).lower() in PLAIN_INITS:
        return
    if str(init).lower().startswith(CONVERTIBLE_INITS):
        problem = "alters the base weights; save it with path_initial_model_for_weight_conversion to get a plain LoRA"
    elif str(init).lower() == "loftq":
        problem = f"alters the base weights; {MERGE_INSTEAD}"
    else:
        problem = "is unknown; set it to true if it left the base weights as they were"
    raise InvalidArgumentError(f"init_lora_weights {quoted(init)} {problem}")
