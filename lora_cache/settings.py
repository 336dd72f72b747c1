"""The settings that `serve`, `plan` and `Engine` share."""

from collections.abc import Sequence
from dataclasses import dataclass

# A size is a number of bytes, or text such as "100MiB", "10000tokens" or "45%".
Size = int | str

# These are for --adapter-source-refresh and --adapter-source-timeout.
DEFAULT_REFRESH_SECONDS, DEFAULT_TIMEOUT_SECONDS, MAX_SOURCE_SECONDS = 10, 60, 86_400

MAX_SPECULATE = 32


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings as the user gave them, still unchecked. `None` means the default for the device."""

    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    activations: str = "auto"
    kv_dtype: str = "auto"
    kernels: str = "auto"
    tensor_parallel: int = 1
    device_cache: Size | None = None
    device_memory: Size | None = None
    host_cache: Size | None = None
    watermark: Size = "1%"
    max_model_len: int | None = None
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    speculate: int = 0
    max_waiting_requests: int = 4096
    chat_template: str | None = None  # the path of a Jinja file
    served_model_name: str | Sequence[str] | None = None  # one for each model, in order
