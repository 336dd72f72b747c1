"""What the back ends share under tensor parallelism."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_cache.adapters.layout import MAX_ADDED_TOKENS
from lora_cache.models.spec import ModelSpec, Shard
from lora_cache.step.batch import Batch
from lora_cache.step.limits import BatchLimits

# Replaces float32 rows with their sum over the devices. Every device must make the same calls, with the same shapes.
AllReduce = Callable[[Tensor], None]


def with_own_tokens(batch: Batch, shard: Shard) -> tuple[Batch, NDArray[np.bool_]]:
    """The batch with ids into the shard's part of the embedding, and the rows whose tokens another device looks up."""
    foreign = batch.token_ids // shard.vocab_size != shard.rank
    return replace(batch, token_ids=np.where(foreign, 0, batch.token_ids - shard.tokens.start)), foreign


def gathering_bytes(spec: ModelSpec, limits: BatchLimits) -> int:
    """A device's logits as they are sent, every device's as they arrive, and those side by side."""
    columns = spec.vocab_size * (1 + 2 * spec.devices) + MAX_ADDED_TOKENS
    return 4 * limits.max_output_rows * columns if spec.shard else 0


def summing_bytes(spec: ModelSpec, limits: BatchLimits) -> int:
    """On CPUs: the rows that a device sends to each of the others, and those that it gets."""
    return 4 * limits.max_batch_tokens * spec.hidden_size * 2 * spec.devices if spec.shard else 0
