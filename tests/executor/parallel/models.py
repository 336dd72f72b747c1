"""Tiny models that between them have every way of being cut, each with adapters of every form."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from lora_cache import Sampling
from tests.models.test_parity import as_internlm2
from tests.support.parity import PROMPT, TOLERANCE
from tests.support.tiny import FAMILY_CONFIGS, VOCABULARY, make_adapter, make_model, peft_greedy

TOKENS = 3
# It has the first and the last token, and those on both sides of each border between two or four shards.
BORDER_PROMPT = [*PROMPT[:21], 0, 64, 65, 128, 129, 130, 193, 194, 195, VOCABULARY - 1]
EVERYWHERE = r".*(proj|c_attn|c_fc|embed_tokens|wte|lm_head)"
FORMS = {
    "dora": {"use_dora": True, "target_modules": EVERYWHERE, "r": 3, "rank_pattern": {r"1\..*(o|down|c)_proj": 18}},
    "bias": {"lora_bias": True, "target_modules": r".*(proj|c_attn|c_fc|lm_head)", "exclude_modules": ["up_proj"]},
}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"num_key_value_heads": 1},
    "olmo3": {"num_key_value_heads": 1},
    "qwen2": {"tie_word_embeddings": True},
}


@dataclass
class Case:
    model: Path
    adapters: list[Path]
    oracle: "Case | None" = None  # the same weights, in a form that transformers loads

    @cached_property
    def expected(self):
        case = self.oracle or self
        return [peft_greedy(case.model, adapter, BORDER_PROMPT, TOKENS) for adapter in (None, *case.adapters)]

    def assert_equal_to_peft(self, engine):
        ids = [engine.upload_adapter(adapter, model=str(self.model)).lora_task_id for adapter in self.adapters]
        options = {"model": str(self.model), "sampling": Sampling(max_tokens=TOKENS, ignore_eos=True, logprobs=True)}
        running = [engine.submit(BORDER_PROMPT, lora_task_id=task_id, **options) for task_id in (None, *ids)]
        for generation, (token_ids, logprobs) in zip(running, self.expected, strict=True):
            completion = generation.result()
            assert completion.token_ids == token_ids
            assert completion.logprobs == pytest.approx(logprobs, abs=TOLERANCE)
        for _, logprobs in self.expected[1:]:
            assert logprobs != pytest.approx(self.expected[0][1], abs=20 * TOLERANCE), "an adapter changes nothing"


def make_case(folder, family):
    if family == "internlm2":
        return _as_internlm2(folder)
    model = make_model(folder / "model", family, **CONFIGS.get(family, {}))
    return Case(model, [make_adapter(folder / name, model, seed, **FORMS[name]) for seed, name in enumerate(FORMS)])


def _as_internlm2(folder):
    llama, file = make_model(folder / "llama", attention_bias=True), "adapter_model.safetensors"
    model = as_internlm2(llama, folder / "model", "model.safetensors")
    fields = {"model_type": "internlm2", "vocab_size": VOCABULARY, "bias": True}
    (model / "config.json").write_text(json.dumps(FAMILY_CONFIGS["llama"] | fields))
    adapter = make_adapter(folder / "dora", llama, use_dora=True)
    tensors = load_file(adapter / file)
    for name in [name for name in tensors if "lora_A" in name]:  # one fused module has one A
        tensors[name] = tensors[name.replace("k_proj", "q_proj").replace("v_proj", "q_proj")].clone()
    save_file(tensors, adapter / file)
    return Case(model, [as_internlm2(adapter, folder / "fused", file)], oracle=Case(llama, [adapter]))
