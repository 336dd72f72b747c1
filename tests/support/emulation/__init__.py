"""Stand-in GPUs, on which the product's CUDA code runs unchanged. See docs/gpu-emulation.md."""
