"""The Triton kernels against the reference, and the engine on them against PEFT."""

from dataclasses import replace

import pytest
import torch

from lora_cache.engine import handle_of
from lora_cache.kernels.triton import tables
from lora_cache.kernels.triton.launch_table import LaunchSettings
from tests.support.kernel_cases import (
    LIMITS,
    PUNICA_SHAPES,
    SPECS,
    RandomAdapter,
    Request,
    feature_requests,
    plain_layout,
    punica_requests,
    saved_layout,
    saved_requests,
    varied_layout,
)
from tests.support.triton_rig import DEVICE, triton_rig

PLAIN = SPECS["plain"]
# So that a tiny model takes several turns of every loop, and is split along its inputs and its keys.
SMALL_BLOCKS = LaunchSettings(
    shrink_programs=6,
    attention_programs=6,
    shrink_block_bytes=1024,
    vector_columns=64,
    tile_columns=32,
    prefill_lines=16,
    prefill_key_bytes=1024,
    decode_key_bytes=1024,
    min_split_keys=8,
)


@pytest.fixture(params=[True, False] if DEVICE == "cuda" else [True], ids=lambda on: "graphs" if on else "eager")
def graphs(request):
    return request.param


@pytest.mark.parametrize("shape", PUNICA_SHAPES)
def test_punica_shapes_with_mixed_ranks(shape, graphs):
    triton_rig(PLAIN, graphs=graphs).check(punica_requests(PLAIN, shape, decode_steps=1))


@pytest.mark.parametrize("name", ["odd", "every_feature", "gpt2", "rare_features"])
def test_every_feature_of_models_and_adapters(name, graphs):
    requests = [request._replace(decode_steps=1) for request in feature_requests(SPECS[name], ranks=(1, 3, 18))]
    triton_rig(SPECS[name], graphs=graphs).check(requests)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("every_feature", "float16"), ("every_feature", "bfloat16"), ("gpt2", "float16"), ("odd", "bfloat16")],
)
def test_every_feature_in_16_bits_at_offsets_past_32_bits(name, dtype, graphs):
    """Past 2^32 bytes, which is 2^31 values."""
    adapter = RandomAdapter(varied_layout(SPECS[name], ranks=(2, 7)))
    rig = triton_rig(SPECS[name], getattr(torch, dtype), graphs=graphs, first_byte=2**32)
    rig.check([Request(adapter, 18, decode_steps=1)])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("every_feature", "float32"), ("gpt2", "float16"), ("odd", "float32"), ("rare_features", "float32")],
)
def test_saved_modules(name, dtype, graphs):
    triton_rig(SPECS[name], getattr(torch, dtype), graphs=graphs, first_byte=2**32).check(saved_requests(SPECS[name]))


@pytest.mark.parametrize(("name", "dtype"), [("every_feature", "float32"), ("odd", "bfloat16"), ("plain", "float16")])
def test_int8_kv(name, dtype, graphs):
    spec = replace(SPECS[name], int8_kv=True)
    rig = triton_rig(spec, getattr(torch, dtype), graphs=graphs, first_byte=2**32)
    rig.check([Request(RandomAdapter(plain_layout(spec, 2)), 19, 1), Request(None, 1, 1), Request(None, 3, 1)])


def test_work_split_along_inputs_columns_and_keys():
    spec = SPECS["every_feature"]
    spec = replace(spec, layers=(replace(spec.layers[0], window=21), spec.layers[1]))
    adapter = RandomAdapter(varied_layout(spec, ranks=(3, 16)))
    rig = triton_rig(spec, settings=SMALL_BLOCKS, graphs=False)
    # The chunk after the first 48 tokens fills a decode tile, or needs a prefill tile.
    for prompt_tokens, kind in ((50, tables.DECODE_TILES), (58, tables.PREFILL_TILES)):
        requests = [Request(adapter, prompt_tokens, decode_steps=1), Request(None, 1, decode_steps=1)]
        step = rig.kernels.tiler.tile(rig.place(requests)[1])
        assert step.tables[kind.value + 1] > 2, "no context is split"
        rig.check(requests)


def test_a_step_whose_ranks_outgrow_the_buffers_runs_in_parts():
    spec = SPECS["rare_features"]  # Each part must keep its own long rows.
    spec, limits = replace(spec, layers=spec.layers[:1]), replace(LIMITS, max_batch_tokens=16)
    huge, small = RandomAdapter(plain_layout(spec, 650, names=("k", "down"))), RandomAdapter(saved_layout(spec, 8))
    rig = triton_rig(spec, limits=limits)
    staged, stage = [], rig.kernels.stage
    rig.kernels.stage = lambda step: staged.append(step) or stage(step)
    rig.check([Request(small, 2, decode_steps=0), Request(huge, 13, decode_steps=0), Request(None, 1, decode_steps=0)])
    assert [step.shape.rows for step in staged] == [8, 8]


def test_limits_of_one_token():
    adapter = RandomAdapter(plain_layout(PLAIN, 3))
    triton_rig(PLAIN, limits=replace(LIMITS, max_batch_tokens=1)).check([Request(adapter, 2, decode_steps=0)])


def test_a_request_that_overflows_spoils_no_other():
    rig = triton_rig(PLAIN)
    broken, sound = (RandomAdapter(plain_layout(PLAIN, 4)) for _ in range(2))
    (batch,) = rig.place([Request(broken, 3, 0), Request(sound, 3, 0), Request(None, 1, 0)])
    offset, values = rig.contents[0]
    for kernels in (rig.kernels, rig.reference):
        kernels.arena[offset : offset + values.nbytes].view(torch.float32).fill_(torch.inf)
    logits, expected = rig.kernels.run(batch), rig.reference.run(batch)
    is_sound = expected.isfinite().all(dim=1)
    assert is_sound.sum() == 2 and not logits[~is_sound].isfinite().any()
    torch.testing.assert_close(logits[is_sound], expected[is_sound], atol=1e-4, rtol=0)


def test_the_engine_equals_peft(tmp_path):
    from tests.support.parity import PROMPT, assert_equal_to_peft, small_engine
    from tests.support.tiny import make_adapter, make_model

    model = make_model(tmp_path / "model")
    adapters = [
        make_adapter(tmp_path / "plain", model, 1, r=5),
        make_adapter(tmp_path / "dora", model, 2, r=17, use_dora=True, target_modules=["q_proj", "down_proj"]),
    ]
    with small_engine(model, "triton", max_batch_size=4) as engine:
        assert handle_of(engine).memory.device.type == DEVICE
        assert_equal_to_peft(engine, model, adapters, prompt=PROMPT[:18], tokens=3)
