"""What each rank holds, to the value."""

import pytest
import torch

from lora_cache.adapters import prepare
from lora_cache.adapters.shards import values_by_devices
from lora_cache.adapters.sources import open_source
from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.reference import ReferenceKernels
from lora_cache.models import tensor_file
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.sharding import shard_spec
from lora_cache.step.limits import BatchLimits
from tests.adapters.forms import load

DTYPE = torch.bfloat16


@pytest.mark.parametrize("family", ["llama", "gpt2", "internlm2"])
def test_a_rank_loads_its_planned_weights_and_no_more(case_of, family):
    checkpoint, limits = (
        Checkpoint(case_of(family).model),
        BatchLimits(max_batch_size=1, max_batch_tokens=1, max_model_len=1),
    )
    for rank in range(4):
        shard, loaded = shard_spec(checkpoint.spec, 4, rank), []
        with checkpoint.reader(DTYPE, shard) as read:

            def read_and_keep(name, shape, read=read, loaded=loaded):
                loaded.append(read(name, shape))
                assert loaded[-1].shape == shape
                return loaded[-1]

            Decoder(ReferenceKernels(shard, DTYPE, limits, torch.empty(0)), read_and_keep)
        held_bytes = sum(each.untyped_storage().nbytes() for each in loaded)
        assert held_bytes == shard_spec(checkpoint.spec, 4).weight_values * DTYPE.itemsize


def test_an_adapter_costs_its_repeated_side_and_a_share_of_the_other(case_of):
    case = case_of("llama")
    checkpoint = Checkpoint(case.model)
    for adapter in case.adapters:
        expected = 0
        for name, tensor in load(adapter)[1].items():
            is_a, splits_inputs = "_A" in name, any(each in name for each in ("o_proj", "down_proj", "embed_tokens"))
            if "lora_" in name:
                expected += tensor.chunk(2, dim=int(is_a))[0].numel() if is_a == splits_inputs else tensor.numel()
        with open_source(adapter) as files, prepare.prepare_adapter(files, checkpoint, DTYPE, 2) as prepared:
            assert prepared.description.size_bytes == expected * DTYPE.itemsize
            assert values_by_devices(checkpoint.spec, prepared.description.layout)[2] == expected


@pytest.mark.parametrize("family", ["phi3", "internlm2"])
def test_the_shards_are_the_same_however_they_are_written(case_of, family, monkeypatch):
    case = case_of(family)
    checkpoint = Checkpoint(case.model)
    with open_source(case.adapters[-1]) as files:
        with prepare.prepare_adapter(files, checkpoint, DTYPE, 4) as prepared:
            expected = bytearray(4 * prepared.description.size_bytes)
            prepared.write_to([memoryview(expected)])
        # In scraps that end inside the shards' ranges, through a file, and straight into memory that holds old bytes.
        monkeypatch.setattr(tensor_file, "BLOCK_VALUES", 56)
        monkeypatch.setattr("lora_cache.adapters.image.TILE_VALUES", 1)
        monkeypatch.setattr(prepare, "MAX_IN_MEMORY_BYTES", 0)
        staged, direct = (memoryview(bytearray(b"\xff" * len(expected))) for _ in range(2))
        with prepare.prepare_adapter(files, checkpoint, DTYPE, 4) as prepared:
            prepared.write_to([staged[:1001], staged[1001:]])
        prepare.read_adapter(files, checkpoint, DTYPE, [direct[:1001], direct[1001:]], 4)
    assert staged == direct == expected
