"""Every release must open version_1/store. Never change that folder: a new format gets a new one beside it.

Its model and adapters are seeded random numbers, and expected.json holds PEFT's output for them.
"""

import hashlib
import json
import shutil
import struct
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from lora_cache import NotFoundError
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.store.fingerprint import model_fingerprint
from tests.store.rig import open_engine
from tests.support.parity import TOLERANCE
from tests.support.serving import exactly
from tests.support.tiny import FAMILY_CONFIGS, make_model

KEPT = Path(__file__).with_name("version_1")


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_the_first_releases_store_still_opens(folder, kernels):
    expected = json.loads((KEPT / "expected.json").read_text())
    with open_engine(KEPT / "model", shutil.copytree(KEPT / "store", folder), kernels=kernels) as engine:
        for listed, adapter in zip(engine.list_adapters(), expected["adapters"], strict=True):
            for field in ("lora_task_id", "name", "pinned_in", "max_rank"):
                assert getattr(listed, field) == adapter[field]
            assert listed.size_bytes == 4 * adapter["values"]
            completion = engine.generate(expected["prompt"], lora_task_id=listed.lora_task_id, sampling=exactly(4))
            assert completion.token_ids == adapter["token_ids"]
            assert completion.logprobs == pytest.approx(adapter["logprobs"], abs=TOLERANCE)
        with pytest.raises(NotFoundError, match="another base model"):
            engine.get_adapter(9)
        any_adapter = min((KEPT / "store" / "weights").iterdir())
        assert engine.upload_adapter(any_adapter).lora_task_id == 1_000_000_041  # the one before was deleted


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_a_models_fingerprint_never_changes(tmp_path, family):
    """Or its stored adapters would become another model's. This follows docs/store.md, not the model's spec."""
    saved = load_file(make_model(tmp_path, family) / "model.safetensors")
    embedding = "transformer.wte" if family == "gpt2" else "model.embed_tokens"
    layers = "transformer.h" if family == "gpt2" else "model.layers"
    attention = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
    modules = {
        "gpt2": "attn.c_attn attn.c_proj mlp.c_fc mlp.c_proj",
        "phi3": "self_attn.qkv_proj self_attn.o_proj mlp.gate_up_proj mlp.down_proj",
    }.get(family, f"{attention} mlp.gate_proj mlp.up_proj mlp.down_proj")
    paths = [f"{layers}.{layer}.{module}" for layer in range(2) for module in modules.split()]
    expected = hashlib.sha256()
    for path in (embedding, *paths, "lm_head" if "lm_head.weight" in saved else embedding):
        values = (matrix := saved[f"{path}.weight"]).ravel().astype("<f4")
        expected.update(struct.pack("<2Q", *matrix.shape) + values[:256].tobytes() + values[-256:].tobytes())
    assert model_fingerprint(Checkpoint(str(tmp_path))) == expected.hexdigest()
