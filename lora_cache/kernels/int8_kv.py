"""Defines how keys and values are stored in 8 bits. Each head of each token is int8 codes times one bfloat16 scale.

The scale is rounded before the codes are chosen, so its few bits cost no accuracy. It errs by less than one part in
255, so no code passes LARGEST_CODE. A head that is not finite gets a scale that is not finite.
"""

import torch
from torch import Tensor

LARGEST_CODE = 127
LEAST_SCALE = 1e-30  # A head of zeros must not be divided by zero.


def quantise_heads(heads: Tensor) -> tuple[Tensor, Tensor]:
    """Takes float32 [..., head size], and returns its codes and its scales, [..., 1]."""
    scales = (heads.abs().amax(-1, keepdim=True) / LARGEST_CODE).clamp(min=LEAST_SCALE).bfloat16()
    return (heads / scales).round().to(torch.int8), scales
