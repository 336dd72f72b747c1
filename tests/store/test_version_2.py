"""Every release must open version_2/store. Never change that folder: a new format gets a new one beside it.

The operator and two tenants each have an adapter with the id 7 and the name "sql", and a template of its own. Their
base is version_1's model. The tokens in expected.json are those of PEFT and transformers.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.store.rig import open_engine
from tests.support.parity import TOLERANCE
from tests.support.serving import exactly

KEPT = Path(__file__).with_name("version_2")


def test_a_version_2_store_still_opens(folder, tmp_path):
    expected = json.loads((KEPT / "expected.json").read_text())
    (tenants := tmp_path / "tenants.toml").write_text('[tenants.acme]\nkeys = ["a"]\n[tenants.bolt]\nkeys = ["b"]\n')
    model = KEPT.with_name("version_1") / "model"
    with open_engine(model, shutil.copytree(KEPT / "store", folder), tenants=tenants) as engine:
        for adapter in expected["adapters"]:
            view = engine.as_tenant(adapter["owner"])
            assert view.get_adapter(7).name == "sql"
            generation = view.submit(expected["messages"], lora_task_id=7, sampling=exactly(4))
            completion = generation.result()
            assert (generation.prompt_ids, completion.token_ids) == (adapter["prompt_ids"], adapter["token_ids"])
            assert completion.logprobs == pytest.approx(adapter["logprobs"], abs=TOLERANCE)
            assert completion.adapter_digest == adapter["digest"]
