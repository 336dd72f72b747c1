"""The kernels as compiled for real GPUs, with those GPUs' grids, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lora_cache import LoraCacheError
from lora_cache.adapters.config import MAX_RANK
from lora_cache.kernels.interface import Kernels
from lora_cache.models.sharding import shard_spec
from tests.emulation.rigs import PLAIN, EmulatedRig
from tests.support.emulation.gpus import A100, H100
from tests.support.kernel_cases import (
    LIMITS,
    PUNICA_SHAPES,
    SPECS,
    RandomAdapter,
    Request,
    feature_requests,
    make_spec,
    plain_layout,
    punica_requests,
    saved_requests,
    varied_layout,
)

# Only sizes that the kernels get at run time differ from Llama-3-8B's, so they compile to the same code.
LLAMA_KERNELS = make_spec(hidden=4096, heads=32, kv_heads=8, head_size=128, mlp=640, vocab=384, layers=1)


def test_punica_shapes_with_mixed_ranks_replay_the_same_graphs():
    rig = EmulatedRig()
    for shape in PUNICA_SHAPES:
        rig.check(punica_requests(PLAIN, shape, decode_steps=1))


def test_every_feature_in_float16_at_offsets_past_32_bits():
    spec = SPECS["every_feature"]
    requests = [request._replace(decode_steps=1) for request in feature_requests(spec, ranks=(1, 3, 18))]
    EmulatedRig(spec, torch.float16, graphs=False, first_byte=2**32).check(requests)


def test_saved_modules_with_tokens_that_only_the_device_knows():
    spec = SPECS["every_feature"]
    rig = EmulatedRig(spec, torch.float16, graphs=False, first_byte=2**32)
    first, second = rig.place(saved_requests(spec))
    rig.compare(rig.kernels.with_saved_heads(rig.kernels.run(first), first), first)
    # The base model's row stands for one that failed, and drew a token of the adapter in the next row.
    second.token_ids[:2] = spec.vocab_size - 1, spec.vocab_size + 30
    drawn = torch.tensor([spec.vocab_size + 39, *second.token_ids[1:]], device=H100)
    overlapped = replace(second, token_ids=np.arange(-len(drawn), 0))
    rig.compare(rig.kernels.with_saved_heads(rig.kernels.run(overlapped, drawn), overlapped), second)


def test_the_rare_features_on_the_second_of_two_devices(monkeypatch):
    """The other device stands as one whose values are all half of this one's."""
    monkeypatch.setattr(Kernels, "all_reduce", staticmethod(lambda rows: rows.mul_(1.5)), raising=False)
    whole = SPECS["rare_features"]
    spec = shard_spec(replace(whole, layers=whole.layers[:1]), 2, rank=1)
    rig = EmulatedRig(spec, torch.float16, graphs=False)
    for batch in rig.place([Request(RandomAdapter(varied_layout(spec, (2, 5))), 18, 1), Request(None, 11, 1)]):
        batch.token_ids[:] += spec.shard.tokens.start  # or the other device would have their embeddings
        rig.compare(rig.kernels.run(batch), batch)


def test_unaligned_sizes_in_float32():
    adapter = RandomAdapter(varied_layout(SPECS["odd"], ranks=(2, 18)))
    EmulatedRig(SPECS["odd"], torch.float32, graphs=False).check([Request(adapter, 18, 1), Request(None, 1, 1)])


@pytest.mark.parametrize("gpu", [H100, A100], ids=["sm_90", "sm_80"])
def test_the_kernels_of_llama_3_8b(gpu):
    plain, varied = plain_layout(LLAMA_KERNELS, 19), varied_layout(LLAMA_KERNELS, (4, 16))
    rig = EmulatedRig(LLAMA_KERNELS, device=gpu, graphs=False, arena_bytes=32 << 20)
    rig.check([Request(RandomAdapter(plain), 35, 1), Request(RandomAdapter(varied), 1, 1), Request(None, 2, 1)])


def test_a_context_long_enough_to_be_split_and_merged():
    limits = replace(LIMITS, max_batch_tokens=512, max_model_len=1024)
    EmulatedRig(limits=limits, graphs=False).check([Request(None, 516, 1), Request(None, 3, 1)])


def test_a_step_whose_ranks_outgrow_the_buffers_runs_in_parts():
    rig = EmulatedRig(limits=replace(LIMITS, max_batch_tokens=16), graphs=False)
    huge, small = (RandomAdapter(plain_layout(PLAIN, rank, names=("down",))) for rank in (650, 2))
    rig.check([Request(small, 2, 0), Request(huge, 13, 0), Request(None, 1, 0)])


def test_a_rank_that_no_upload_may_have_is_refused():
    rig = EmulatedRig(limits=replace(LIMITS, max_batch_tokens=1), graphs=False, arena_bytes=16 << 20)
    (batch,) = rig.place([Request(RandomAdapter(plain_layout(PLAIN, MAX_RANK + 1, names=("k",))), 1, 0)])
    with pytest.raises(LoraCacheError, match="outgrow"):
        rig.kernels.run(batch)
