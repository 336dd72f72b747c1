"""lora-cache: a base model, and thousands of LoRA adapters. The names in `__all__` are the whole Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

from lora_cache import errors
from lora_cache.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    InvalidArgumentError,
    LoraCacheError,
    NotFoundError,
    PermissionDeniedError,
    RequestCancelledError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
)
from lora_cache.messages import (
    Adapter,
    Bottleneck,
    CacheStats,
    Chat,
    Classification,
    Completion,
    FinishReason,
    OutputFormat,
    Sampling,
    Tier,
    ToolCall,
    Usage,
    Version,
)
from lora_cache.security import Tls

if TYPE_CHECKING:
    from lora_cache.client.asynchronous import AsyncClient
    from lora_cache.client.blocking import Client
    from lora_cache.engine.engine import Engine
    from lora_cache.store.carry_over import carry_over_adapters

__all__ = [
    "Adapter",
    "AlreadyExistsError",
    "AsyncClient",
    "Bottleneck",
    "CacheStats",
    "Chat",
    "Classification",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "Engine",
    "FinishReason",
    "InvalidArgumentError",
    "LoraCacheError",
    "NotFoundError",
    "OutputFormat",
    "PermissionDeniedError",
    "RequestCancelledError",
    "ResourceExhaustedError",
    "Sampling",
    "Tier",
    "Tls",
    "ToolCall",
    "UnauthenticatedError",
    "UnavailableError",
    "Usage",
    "Version",
    "carry_over_adapters",
]

# These are imported on first use, so that a client never imports torch and an engine never imports gRPC.
_LAZY_MODULES = {
    "AsyncClient": "client.asynchronous",
    "Client": "client.blocking",
    "Engine": "engine.engine",
    "carry_over_adapters": "store.carry_over",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
        except ModuleNotFoundError as error:
            if name == "Engine":
                error.msg = errors.missing_dependency(error)
            raise
