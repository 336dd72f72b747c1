"""Compares mixtures in 16 bits, where rounding may break a near tie between two experts either way.

A row that takes another expert has other logits altogether. So the kernels note their choices, and the reference checks
that each is the best to within the dtype's tolerance and then makes it too. The logits must meet the usual tolerance.
"""

import torch

from tests.support.kernel_cases import TOLERANCES


def noting_choices(backend):
    """Returns a subclass of the Triton kernels that keeps each mixture's choices, under its router's target."""

    class NotingKernels(backend):
        def record(self, forward):
            self.choices = {}
            super().record(forward)

        def mix_experts(self, x, mixture, *others):
            result, chosen = super().mix_experts(x, mixture, *others), self._buffers["chosen"]
            noted = torch.zeros_like(chosen)
            self.choices[mixture.router.first_target] = noted, mixture.spec.active
            self.operations.append(lambda shape: noted.copy_(chosen))
            return result

    return NotingKernels


def following_choices(rig):
    """Makes the rig's reference follow the choices that its kernels have noted. No step may run in parts."""
    multiply = rig.reference._linear

    def multiply_and_follow(x, linear):
        y = multiply(x, linear)
        if linear.first_target not in rig.kernels.choices:
            return y
        noted, active = rig.kernels.choices[linear.first_target]
        chosen = noted[: len(y) * active].to(y.device).view(len(y), active).long()
        is_chosen = torch.zeros_like(y, dtype=torch.bool).scatter_(1, chosen, True)
        assert (is_chosen.sum(1) == active).all(), "a row has chosen an expert twice"
        least = y.gather(1, chosen).amin(1, keepdim=True)
        assert (is_chosen | (y <= least + TOLERANCES[rig.dtype])).all(), "a row has passed over a better expert"
        return torch.where(is_chosen, y, y.minimum(least - 1e-5))

    rig.reference._linear = multiply_and_follow
    return rig
