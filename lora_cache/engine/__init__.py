"""`Engine`, the loop that runs its steps, and the requests under way."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the fronts import this file before the engine starts, so it must not import torch
    from lora_cache.engine.engine import Engine
    from lora_cache.engine.handle import EngineHandle


def handle_of(engine: "Engine") -> "EngineHandle":
    """Returns what the server's fronts use beside the engine's public methods."""
    return engine._handle
