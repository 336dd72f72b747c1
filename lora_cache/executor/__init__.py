"""The part of the engine that touches real memory: the weights, the tiers and the kernels."""
