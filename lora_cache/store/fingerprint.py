"""How a record says which base model its adapter belongs to."""

import hashlib
import struct

import torch

from lora_cache.models.checkpoint import Checkpoint

_SAMPLED_VALUES = 256


def model_fingerprint(checkpoint: Checkpoint) -> str:
    """Hashes both ends of each matrix. That tells a model from its fine-tunes, whatever its folder or its sharding."""
    fingerprint = hashlib.sha256()
    with checkpoint.tensors() as tensors:
        for module in checkpoint.spec.targets:
            matrix = tensors[f"{module.path}.weight"]
            values = module.inputs * module.outputs
            count = min(values, _SAMPLED_VALUES)
            fingerprint.update(struct.pack("<2Q", *matrix.shape))
            for first in (0, values - count):
                fingerprint.update(matrix.part(first, count).read(torch.float32).numpy().astype("<f4").tobytes())
    return fingerprint.hexdigest()
