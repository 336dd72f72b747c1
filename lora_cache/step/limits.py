"""The bounds that a back end sizes its buffers for."""

from dataclasses import dataclass

BLOCK_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    max_batch_size: int
    max_batch_tokens: int
    max_model_len: int
