"""Batched moves against moving one run after another."""

import random

import pytest
import torch

from kv.transfers import Run
from lora_cache.device import allocate_ram
from lora_cache.kernels.triton.moves import Mover, _waves
from tests.support.triton_rig import DEVICE


def assert_moves_in_order(moves, size_bytes, scratch_bytes, first_byte=0):
    total = first_byte + size_bytes
    arena = allocate_ram(total) if DEVICE == "cpu" else torch.empty(total, dtype=torch.uint8, device=DEVICE)
    expected = bytearray(random.Random(0).randbytes(size_bytes))
    arena[first_byte:] = torch.frombuffer(expected, dtype=torch.uint8)
    Mover(arena, scratch_bytes).move([Run(first_byte + source, first_byte + to, size) for source, to, size in moves])
    for source, target, size in moves:
        expected[target : target + size] = expected[source : source + size]
    assert arena[first_byte:].cpu().numpy().tobytes() == expected


@pytest.mark.parametrize("unit", [1, 16])
@pytest.mark.parametrize("seed", range(3))
def test_moves_that_overlap_themselves_and_each_other(seed, unit):
    rng = random.Random(seed)
    moves = [[unit * rng.randrange(top) for top in (300, 300, 100)] for _ in range(12)]
    moves += [(0, unit, 399 * unit), (2 * unit, 0, 398 * unit)]
    assert_moves_in_order(moves, 400 * unit, scratch_bytes=160 * unit)


def test_long_moves_past_32_bits():
    assert_moves_in_order([(0, 50_000, 40_000), (90_001, 3, 9_000)], 100_000, 1 << 16, first_byte=2**32)


def test_entries_that_slide_together_share_a_wave():
    moves = [Run(64 + 48 * index, 32 * index, 32) for index in range(100)]
    assert list(_waves(moves, 1 << 20)) == [moves]


def test_moves_to_the_same_bytes_share_no_wave():
    """They would race on a GPU, though the interpreter makes them in order."""
    first, second = Run(0, 100, 32), Run(40, 131, 32)
    assert list(_waves([first, second], 1 << 20)) == [[first], [second]]
