"""The fast CPU kernels, written in Numba with explicit vectors. Weights may be 16-bit, and arithmetic is float32."""
