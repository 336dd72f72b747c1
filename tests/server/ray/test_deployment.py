"""Runs `deployment_cases.py` beside one real Ray cluster, in namespaces that end all of its processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.parity import PROMPT
from tests.support.paths import ROOT
from tests.support.saved_modules import make_finetune
from tests.support.tiny import make_adapter, peft_greedy


def has_namespaces():
    command = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "true"]
    return shutil.which("unshare") and subprocess.run(command).returncode == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not os.environ.get("CI") and not has_namespaces(), reason="needs Linux's user namespaces")
def test_a_deployment(long_model, adapter_folders, tmp_path):
    adapters = {str(folder): peft_greedy(long_model, folder, PROMPT, 3) for folder in adapter_folders[:2]}
    large = make_adapter(tmp_path / "large", long_model, r=64)
    given = {"model": long_model, "prompt": PROMPT, "adapters": adapters, "large": large}
    classifier = make_finetune(tmp_path / "classifier", long_model, labels=2)
    logits = classifier.oracle()(input_ids=torch.tensor([PROMPT])).logits[0].tolist()
    given |= {"classifier": classifier.folder, "label_logits": logits}
    (tmp_path / "given.json").write_text(json.dumps(given, default=str))
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "tests/server/ray/probes"),
        "RAY_START_FLAGS": "--num-cpus 2 --include-dashboard false",
        "LORA_CACHE_API_KEY": "key-of-the-users",
        "LORA_CACHE_ADMIN_KEY": "key-of-the-admin",
        "TEST_FOLDER": str(tmp_path),
    }
    options = ["--noconftest", "-p", "no:cacheprovider", "--durations", "0", "--basetemp", tmp_path / "cases"]
    command = [
        ROOT / "deploy/ray-local.sh",
        sys.executable,
        "-m",
        "pytest",
        *options,
        "tests/server/ray/deployment_cases.py",
    ]
    assert subprocess.run(command, cwd=ROOT, env=variables).returncode == 0
