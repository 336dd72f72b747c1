"""Tensor parallelism: the engine's process is rank 0, and a worker process runs each other device."""
