"""Checks the application's `args` from Serve's config file. They are `serve`'s flags, by the same names."""

import json
import os
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from lora_cache.adapter_sources.locations import check_url
from lora_cache.catalog.history import MAX_KEPT_VERSIONS
from lora_cache.errors import InvalidArgumentError
from lora_cache.settings import (
    DEFAULT_REFRESH_SECONDS,
    DEFAULT_TIMEOUT_SECONDS,
    MAX_SOURCE_SECONDS,
    MAX_SPECULATE,
    Settings,
)
from lora_cache.units import parse_size
from server.commands.options import DEFAULT_HOST, DEFAULT_PORT
from server.fronts import is_only_loopback

_Port = Annotated[int, Field(ge=1, le=65535)]
_Text = Annotated[str, Field(min_length=1)]

_SIZES = ("device_cache", "device_memory", "host_cache", "watermark")
_COUNTS = ("tensor_parallel", "max_model_len", "max_batch_size", "max_batch_tokens", "max_waiting_requests")
_SOURCE_SECONDS = ("adapter_source_refresh", "adapter_source_timeout")
_NUMBERS = (
    *_COUNTS,
    *_SOURCE_SECONDS,
    "port",
    "http_port",
    "http_keep_alive",
    "grace_seconds",
    "keep_versions",
    "speculate",
)

# These flags of `serve` are refused here, each with advice on what to do instead.
_REFUSED = {
    "api_key": "Ray stores and shows its config, so set LORA_CACHE_API_KEY where each node starts Ray",
    "admin_key": "Ray stores and shows its config, so set LORA_CACHE_ADMIN_KEY where each node starts Ray",
    "adapter": "upload it once with `lora-cache adapters upload`, and the store keeps it",
}


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    model: _Text | Annotated[list[_Text], Field(min_length=1)]
    adapter_store: _Text
    keep_versions: Annotated[int, Field(ge=0, le=MAX_KEPT_VERSIONS)] = 0
    adapter_source: _Text | list[_Text] | None = None
    adapter_source_refresh: Annotated[int, Field(ge=0, le=MAX_SOURCE_SECONDS)] = DEFAULT_REFRESH_SECONDS
    adapter_source_timeout: Annotated[int, Field(ge=1, le=MAX_SOURCE_SECONDS)] = DEFAULT_TIMEOUT_SECONDS
    # The choices are repeated here, because the engine's own check would come after Ray has stopped the running
    # replicas.
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Literal["int8", "int4", "nf4"] | None = None
    activations: Literal["auto", "exact", "int8"] = "auto"
    kv_dtype: Literal["auto", "int8"] = "auto"
    kernels: Literal["auto", "cpu", "triton", "reference"] = "auto"
    speculate: Annotated[int, Field(ge=0, le=MAX_SPECULATE)] = 0
    adapter_root: _Text | None = None
    tenants: _Text | None = None
    host: _Text = DEFAULT_HOST
    port: _Port = DEFAULT_PORT
    http_port: _Port | Literal["off"] = 8000
    allow_unauthenticated: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    public_metrics: bool = False
    http_keep_alive: Annotated[int, Field(ge=1, le=86_400)] = 75
    exclude_input_in_output: bool = False
    grace_seconds: Annotated[int, Field(ge=0, le=86_400)] = 25
    log_level: Literal["info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    @property
    def engine_settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Settings)}


def parse_config(args: dict[str, Any]) -> Config:
    """Checks the args before Ray stops anything that is running.

    The error for an unknown key does not show its value, which could be a secret.
    """
    known = [field.name for field in fields(Config)]
    for name in args:
        if name not in known:
            advice = _REFUSED.get(name, f"the keys are {', '.join(sorted(known))}")
            raise InvalidArgumentError(f"args may not have {name!r:.80}: {advice}")
    values = {name: _normalised(name, value) for name, value in args.items()}
    try:
        config = TypeAdapter(Config).validate_json(json.dumps(values, default=str), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidArgumentError(f"args.{first['loc'][0]}: {first['msg'].lower()}") from None
    if not os.path.isabs(config.adapter_store):
        raise InvalidArgumentError("args.adapter_store must be an absolute path, to one folder that every node mounts")
    for source in [config.adapter_source] if isinstance(config.adapter_source, str) else config.adapter_source or ():
        if not (check_url(source) or os.path.isabs(source)):
            raise InvalidArgumentError("args.adapter_source takes URLs, and absolute paths that every node mounts")
    if config.tenants is not None and not os.path.isabs(config.tenants):
        raise InvalidArgumentError("args.tenants must be an absolute path, to a file that every node has")
    if config.tenants and config.public_metrics:
        raise InvalidArgumentError("args.public_metrics cannot go with tenants: it would show each of them the others")
    if config.device not in ("auto", "cpu", "cuda", "cuda:0"):
        raise InvalidArgumentError("args.device must be auto, cpu or cuda: Ray picks each replica's GPUs")
    for name in _COUNTS:
        if (count := getattr(config, name)) is not None and count < 1:
            raise InvalidArgumentError(f"args.{name} must be at least 1")
    for name in _SIZES:
        if (size := getattr(config, name)) is not None:
            # This checks only how it is written.
            parse_size(size, f"args.{name}", token_bytes=1, whole_bytes=lambda: 1)
    return config


def _normalised(name: str, value: object) -> object:
    """Undoes what templates and YAML do to a value.

    Templates quote numbers, and so does `serve run server.ray:build_app port=1`. YAML reads a bare `off` as false.
    """
    if name in _NUMBERS and isinstance(value, str) and re.fullmatch("[0-9]{1,20}", value):
        return int(value)
    if name in _SIZES and isinstance(value, float):
        return str(value)
    if name in ("device", "dtype", "quantize", "activations", "kv_dtype", "kernels") and isinstance(value, str):
        return value.strip().lower().removeprefix("torch.")
    return "off" if name == "http_port" and value is False else value


def access_flags(config: Config, host: str) -> dict[str, Any]:
    """Returns the access flags, with the keys read from this process's environment.

    An empty variable is passed on to be refused, because it usually means that a secret failed to load.
    """
    keys = {name: os.environ.get(f"LORA_CACHE_{name.upper()}") for name in ("api_key", "admin_key")}
    # The error that `serve` gives says to set --api-key, which would lead people to put a key in the config file.
    if keys["api_key"] is None and not (config.tenants or config.allow_unauthenticated or is_only_loopback(host)):
        raise InvalidArgumentError(
            f"{host} is not loopback, and this node has no key, so anyone who reaches it could use the server: "
            "set LORA_CACHE_API_KEY where each node starts Ray, or `allow_unauthenticated: true` in args"
        )
    return keys | {"tenants": config.tenants, "allow_unauthenticated": config.allow_unauthenticated}
