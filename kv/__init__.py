"""The two-tier pool and the paged KV cache on it.

This package only computes with integers: it never uses torch, gRPC or a clock.
"""
