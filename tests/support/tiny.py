"""Tiny random models and adapters, made offline, and transformers + PEFT as the oracle for them."""

import warnings
from copy import deepcopy
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast
from transformers.utils import logging

logging.disable_progress_bar()

# Token ids: the three special tokens, then one for each byte.
PAD, BOS, EOS = range(3)
VOCABULARY = 3 + 256
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SHAPES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
LLAMA_SHAPES = SHAPES | {"intermediate_size": 96, "num_key_value_heads": 2}
GEMMA_SHAPES = LLAMA_SHAPES | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 12}
SHORT_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
}
FAMILY_CONFIGS = {
    "llama": LLAMA_SHAPES,
    "mistral": LLAMA_SHAPES | {"sliding_window": 12},
    "qwen2": LLAMA_SHAPES | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
    "qwen3": LLAMA_SHAPES | {"head_dim": 32},
    "gemma2": GEMMA_SHAPES | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA_SHAPES | {"sliding_window_pattern": 2},
    "smollm3": LLAMA_SHAPES | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 12},
    "granite": LLAMA_SHAPES | MULTIPLIERS,
    "olmo2": LLAMA_SHAPES,
    "olmo3": LLAMA_SHAPES
    | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": SHORT_YARN},
    "ministral3": LLAMA_SHAPES | {"head_dim": 32, "rope_parameters": SHORT_YARN | {"llama_4_scaling_beta": 0.3}},
    "phi3": LLAMA_SHAPES | {"sliding_window": 12},
    "gpt2": SHAPES,
}
# Granite's experts have a gate and an up projection that together are square, as in granite-3.1-1b-a400m.
EXPERTS = LLAMA_SHAPES | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
MIXTURE_CONFIGS = {
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 96, "head_dim": 32, "norm_topk_prob": True},
    "mixtral": EXPERTS | {"intermediate_size": 96, "sliding_window": 12},
    "granitemoe": EXPERTS | MULTIPLIERS | {"tie_word_embeddings": True},
}


def make_model(folder, family="llama", seed=0, **config):
    """Saves a model of this `model_type`, in float32 unless `dtype` says otherwise, and returns its folder."""
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    fields = deepcopy((FAMILY_CONFIGS | MIXTURE_CONFIGS)[family] | tokens | config)  # Transformers edits its parts.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    random = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=random)
        # Far larger than transformers' own initial values, under which attention is flat and hides mistakes.
        if parameter.ndim == 1:
            parameter.data += 0.2 * noise
        else:
            parameter.data.copy_(noise * 1.2 * model.config.hidden_size**-0.5)
    if family.startswith("gemma"):  # or its multiplied, tied embedding makes it repeat the last token
        model.get_input_embeddings().weight.data *= 0.4
    model.save_pretrained(folder)
    make_tokenizer(folder)
    return Path(folder)


def make_tokenizer(folder):
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special).save_pretrained(folder)


def load_model(model):
    # Only eager attention applies Gemma 2's soft cap.
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()


def make_peft_model(model, seed=0, **lora_config):
    """A PeftModel with random values, since a fresh B is zero. By default: rank 8, on all linear layers."""
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear", "lora_alpha": 16} | lora_config)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(load_model(model), config).eval()
    random = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" not in name:
            continue
        noise = torch.randn(parameter.shape, generator=random)
        if "magnitude" in name:
            parameter.data *= 1 + 0.2 * noise
        elif "lora_embedding" in name or parameter.ndim < 2:
            parameter.data.copy_(0.1 * noise)
        else:
            parameter.data.copy_(noise * parameter.shape[1] ** -0.5 * (0.15 if "lora_B" in name else 1))
    return adapted


def on_experts(family):
    """The settings of an adapter on the attention, the routers and the experts of a mixture."""
    router = "router.weight" if family == "granitemoe" else "gate.weight"
    parameters = [router, "experts.gate_up_proj", "experts.down_proj"]
    return {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "target_parameters": parameters}


def make_adapter(folder, model_folder, seed=0, **lora_config):
    """Saves `make_peft_model`'s adapter, and returns its folder."""
    with warnings.catch_warnings(action="ignore"):
        make_peft_model(model_folder, seed, **lora_config).save_pretrained(str(folder))
    return Path(folder)


@torch.no_grad()
def peft_greedy(model, adapter, prompt_ids, tokens):
    """Greedy (token_ids, logprobs) in float32, on a fresh base. It does not stop at the end-of-sequence token."""
    oracle = base = load_model(model)
    if adapter is not None:
        with warnings.catch_warnings(action="ignore"):
            oracle = PeftModel.from_pretrained(oracle, str(adapter)).eval()
    oracle.generation_config = base.generation_config = GenerationConfig()
    settings = {"max_new_tokens": tokens, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.tensor([list(prompt_ids)])
    output = oracle.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **settings)
    best = torch.cat(output.logits).log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.tolist()


@torch.no_grad()
def peft_prompt_logprobs(model, adapter, prompt_ids):
    """[position, token]: the log-probabilities of what follows each prompt token but the last, in float32."""
    oracle = load_model(model)
    if adapter is not None:
        with warnings.catch_warnings(action="ignore"):
            oracle = PeftModel.from_pretrained(oracle, str(adapter)).eval()
    return oracle(input_ids=torch.tensor([list(prompt_ids)])).logits[0, :-1].log_softmax(-1)
