"""Each family against transformers + PEFT, past its window and across chunked prefill."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Gemma3Config, Gemma3ForConditionalGeneration, GranitePreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification

from tests.support.parity import PROMPT, TOLERANCE, assert_equal_to_peft, small_engine
from tests.support.tiny import FAMILY_CONFIGS, load_model, make_adapter, make_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "head_dim": 24}),
    "llama-llama3": ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "llama-yarn": (
        "llama",
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    ),
    "gemma3-scaled": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "phi3-partial-rope": ("phi3", {"partial_rotary_factor": 0.75}),
    "smollm3-biases": ("smollm3", {"attention_bias": True, "mlp_bias": True, "no_rope_layers": [0, 1]}),
    "granite-biases-tied": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "olmo2-biases": ("olmo2", {"attention_bias": True, "num_key_value_heads": 4}),
    "ministral3-window": ("ministral3", {"sliding_window": 12}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "n_inner": 80, "tie_word_embeddings": False}),
}


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_family(tmp_path, family, kernels):
    model = make_model(tmp_path / "model", family)
    everywhere = r".*(proj|c_attn|c_fc|embed_tokens|wte|lm_head)"
    adapters = [
        make_adapter(tmp_path / "plain", model, r=3, target_modules=everywhere),
        make_adapter(tmp_path / "dora", model, seed=1, use_dora=True, target_modules=everywhere),
    ]
    with small_engine(model, kernels) as engine:
        assert_equal_to_peft(engine, model, adapters)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, variant):
    family, config = VARIANTS[variant]
    model = make_model(tmp_path / "model", family, **config)
    with small_engine(model) as engine:
        assert_equal_to_peft(engine, model, [make_adapter(tmp_path / "adapter", model, lora_bias=True)])


def test_gemma3_with_vision(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = make_model(tmp_path / "text", "gemma3_text")
    config = Gemma3Config(text_config=AutoConfig.from_pretrained(text).to_dict(), vision_config=vision)
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(load_model(text).model.state_dict())
    model = shutil.copytree(text, tmp_path / "model")
    whole.save_pretrained(model)
    # These names are in the vision tower too.
    options = {"target_modules": ["q_proj", "v_proj", "down_proj", "embed_tokens"], "use_dora": True}
    adapter = make_adapter(tmp_path / "adapter", model, alpha_pattern={r"language_model\.layers\.1\..*": 40}, **options)
    tensors = load_file(adapter / "adapter_model.safetensors")
    assert any("vision_tower" in name for name in tensors)
    older_config = json.loads((adapter / "adapter_config.json").read_text())
    older_config["alpha_pattern"] = {r"language_model\.model\.layers\.1\..*": 40}
    older = {name.replace("model.language_model.", "language_model.model."): each for name, each in tensors.items()}
    with small_engine(model) as engine:
        assert_equal_to_peft(engine, model, [adapter, adapter], uploads=[adapter, (older_config, older)])


def test_distilgpt2_on_its_real_weights(tmp_path):
    model = "distilbert/distilgpt2"
    with small_engine(model, "cpu", device_cache="64MiB") as engine:
        assert_equal_to_peft(engine, model, [make_adapter(tmp_path, model, lora_alpha=4)], tokens=8)


INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn.o_proj": "attention.wo",
    "self_attn.q_proj": "attention.wqkv",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def as_internlm2(source, folder, file):
    """A copy in which each of the two KV heads has its query heads, then its key, then its value."""
    llama, tensors = load_file(source / file), {}
    for name, tensor in llama.items():
        if "k_proj" in name or "v_proj" in name:
            continue
        if "q_proj" in name and "lora_A" not in name:
            q, k, v = (llama[name.replace("q_proj", each)].chunk(2) for each in ("q_proj", "k_proj", "v_proj"))
            tensor = torch.cat([q[0], k[0], v[0], q[1], k[1], v[1]])
        for old, new in INTERNLM2_NAMES.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    save_file(tensors, shutil.copytree(source, folder) / file)
    return folder


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_internlm2_equals_the_llama_with_its_weights(tmp_path, kernels):
    llama = make_model(tmp_path / "llama", attention_bias=True)
    model = as_internlm2(llama, tmp_path / "internlm2", "model.safetensors")
    own_fields = {
        "model_type": "internlm2",
        "architectures": ["InternLM2ForCausalLM"],
        "auto_map": {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"},
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
        "vocab_size": 259,
        "bias": True,
    }
    (model / "config.json").write_text(json.dumps(FAMILY_CONFIGS["llama"] | own_fields))
    remote = {"tokenizer_class": "InternLM2Tokenizer", "auto_map": {"AutoTokenizer": ["remote.Slow", "remote.Fast"]}}
    tokenizer_config = model / "tokenizer_config.json"
    tokenizer_config.write_text(json.dumps(json.loads(tokenizer_config.read_text()) | remote))
    (model / "remote.py").write_text("raise SystemExit('remote code ran')")

    adapters, uploads, file = [], [], "adapter_model.safetensors"
    for feature in ("use_dora", "lora_bias"):
        adapters.append(make_adapter(tmp_path / feature, llama, **{feature: True}))
        tensors = load_file(adapters[-1] / file)
        for name in tensors:  # one fused module has one A
            if "lora_A" in name:
                tensors[name] = tensors[name.replace("k_proj", "q_proj").replace("v_proj", "q_proj")].clone()
        save_file(tensors, adapters[-1] / file)
        uploads.append(as_internlm2(adapters[-1], tmp_path / f"fused-{feature}", file))
    with small_engine(model, kernels) as engine:
        assert_equal_to_peft(engine, llama, adapters, uploads=uploads)


class GraniteClassifier(GenericForSequenceClassification, GranitePreTrainedModel):
    """Transformers has no classifier for Granite, so this one is made as it makes those of the other families."""


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_granite_does_not_scale_a_classifiers_logits(tmp_path, kernels):
    model, config = (
        make_model(tmp_path / "model", "granite"),
        LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False),
    )
    classifier = get_peft_model(GraniteClassifier.from_pretrained(model, num_labels=3), config).eval()
    classifier.save_pretrained(tmp_path / "adapter")
    expected = classifier(input_ids=torch.tensor([PROMPT])).logits[0].tolist()
    with small_engine(model, kernels) as engine:
        task_id = engine.upload_adapter(tmp_path / "adapter").lora_task_id
        assert engine.classify(PROMPT, lora_task_id=task_id).logits == pytest.approx(expected, abs=TOLERANCE)
