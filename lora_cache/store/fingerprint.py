"""How a record says which base model its adapter belongs to."""

import hashlib
import math
import struct

import torch

from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.formats.base import QuantisedTensor, stored

_SAMPLED_VALUES = 256


def model_fingerprint(checkpoint: Checkpoint) -> str:
    """Hashes both ends of each matrix. That tells a model from its fine-tunes, whatever its folder or its sharding.

    It hashes what is saved, so --quantize does not change it, while a quantised checkpoint has one of its own.
    """
    fingerprint = hashlib.sha256()
    with checkpoint.tensors() as tensors:
        for module in checkpoint.spec.modules:
            matrix = stored(tensors, f"{module.path}.weight")
            saved = matrix.source if isinstance(matrix, QuantisedTensor) else matrix
            values = math.prod(saved.shape)
            count = min(values, _SAMPLED_VALUES)
            fingerprint.update(struct.pack("<2Q", *matrix.shape))
            for end in (saved.part(0, count), saved.part(values - count, count)):
                sample = end.read(torch.float32).numpy().astype("<f4") if saved is matrix else end.read_bits()
                fingerprint.update(sample.tobytes())
    return fingerprint.hexdigest()
