"""Models and adapters that older releases of transformers and PEFT really wrote, against those releases' own output."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from lora_cache import InvalidArgumentError, Sampling
from tests.support.parity import PROMPT, TOLERANCE, small_engine
from tests.support.tiny import MIXTURE_CONFIGS, VOCABULARY, make_tokenizer, on_experts

pytestmark = pytest.mark.slow

TRANSFORMERS_4 = ("transformers==4.57.6", "huggingface_hub==0.36.0", "tokenizers==0.22.1")
CONFIGS = {family: config | {"vocab_size": VOCABULARY} for family, config in MIXTURE_CONFIGS.items()}
CONFIGS["qwen3_moe"]["num_experts"] = CONFIGS["qwen3_moe"].pop("num_local_experts")
ONLY_SQUARE = {"target_modules": [], "target_parameters": ["gate_up_proj"], "r": 3}


def saved_by(packages, folder, adapters):
    """The packages are installed once, beside the environment's own."""
    path = []
    for package in packages:
        path.append(Path(sys.prefix, package.replace("==", "-")))
        if not path[-1].exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", path[-1], package]
            subprocess.run(install, check=True)
    work = {"prompt": PROMPT, "families": {family: (CONFIGS[family], each) for family, each in adapters.items()}}
    command = [sys.executable, "-P", Path(__file__).with_name("older_libraries.py"), folder, json.dumps(work)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}, check=True)
    for family in adapters:
        make_tokenizer(folder / family)


def assert_served_as_trained(model, names, **settings):
    with small_engine(model, "cpu", **settings) as engine:
        uploaded = {name: engine.upload_adapter(model / name) for name in names}
        sampling = Sampling(max_tokens=1, prompt_logprobs=True)
        running = {
            name: engine.submit(PROMPT, lora_task_id=uploaded[name].lora_task_id, sampling=sampling) for name in names
        }
        base = engine.generate(PROMPT, sampling=sampling).prompt_logprobs
        for name in names:
            expected = json.loads((model / f"{name}.json").read_text())
            assert running[name].result().prompt_logprobs == pytest.approx(expected, abs=TOLERANCE), name
            assert expected != pytest.approx(base, abs=20 * TOLERANCE), f"{name} changes nothing"
    return uploaded


def test_transformers_4_which_had_a_module_for_each_expert(tmp_path):
    uneven = {
        "target_modules": r".*(experts\.[014]\.(up_proj|w3)|experts\.[15]\.(down_proj|w2)|\.gate)",
        "rank_pattern": {r"experts\.1\..*": 2, "gate": 3},
        "alpha_pattern": {r"experts\.4\..*": 30},
    }
    by_expert = {
        "all-linear": {"target_modules": "all-linear", "r": 3, "use_rslora": True},
        "dora": {"target_modules": "all-linear", "r": 2, "use_dora": True},
        "uneven": uneven | {"lora_bias": True},
    }
    granite = {
        "experts": {
            "target_modules": ["q_proj", "router.layer"],
            "target_parameters": ["input_linear.weight", "output_linear.weight"],
            "alpha_pattern": {"input_linear.weight": 20},
            "r": 3,
        },
        "only-square": ONLY_SQUARE | {"target_parameters": ["input_linear.weight"]},
    }
    adapters = {"qwen3_moe": by_expert, "mixtral": by_expert, "granitemoe": granite}
    saved_by((*TRANSFORMERS_4, "peft==0.18.1"), tmp_path, adapters)
    for family, names in adapters.items():
        for name, adapter in assert_served_as_trained(tmp_path / family, names).items():
            tensors = load_file(tmp_path / family / name / "adapter_model.safetensors")
            assert adapter.size_bytes == sum(each.nbytes for each in tensors.values())
    assert_served_as_trained(tmp_path / "mixtral", by_expert, tensor_parallel=2)

    # Versions before 0.18 wrote the same tensors, and no peft_version.
    config_file = tmp_path / "granitemoe/only-square/adapter_config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"peft_version": None}))
    with small_engine(tmp_path / "granitemoe") as engine, pytest.raises(InvalidArgumentError, match="Set peft_version"):
        engine.upload_adapter(config_file.parent)


@pytest.mark.parametrize("version", ["0.19.0", "0.19.1"])
def test_the_last_release_that_swapped_inputs_and_outputs_and_the_next(tmp_path, version):
    adapters = {family: {"everywhere": on_experts(family)} for family in MIXTURE_CONFIGS}
    adapters["granitemoe"]["only-square"] = ONLY_SQUARE
    saved_by([f"peft=={version}"], tmp_path, adapters)
    for family, names in adapters.items():
        assert_served_as_trained(tmp_path / family, names)
