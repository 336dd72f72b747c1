"""Choosing tokens from logits: each request's state, and the host sampler."""
