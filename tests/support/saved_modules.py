"""Adapters that hold more than A and B, written by PEFT, and PEFT as the oracle for them."""

import warnings
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification

from tests.support.tiny import load_model


class Finetune(NamedTuple):
    """A saved adapter, and what its user must do to the base model before PEFT can load it."""

    folder: Path
    model: Path
    vocab_size: int | None
    labels: int

    def base(self):
        if self.labels:
            options = {"num_labels": self.labels, "attn_implementation": "eager"}
            base = AutoModelForSequenceClassification.from_pretrained(self.model, **options)
        else:
            base = load_model(self.model)
        if self.vocab_size:
            base.resize_token_embeddings(self.vocab_size, mean_resizing=False)
        return base

    def oracle(self):
        with warnings.catch_warnings(action="ignore"):
            return PeftModel.from_pretrained(self.base(), str(self.folder)).eval()


def make_finetune(folder, model, seed=0, *, vocab_size=None, labels=0, **lora_config):
    """Moves every trainable value at random, as training would, and saves the adapter."""
    finetune = Finetune(Path(folder), Path(model), vocab_size, labels)
    defaults = {"task_type": "SEQ_CLS" if labels else "CAUSAL_LM", "target_modules": "all-linear", "r": 2}
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        base = finetune.base()
        for end in filter(None, (base.get_input_embeddings(), base.get_output_embeddings())):
            end.weight.data[load_model(model).config.vocab_size :].normal_(std=0.2)
        adapted = get_peft_model(base, LoraConfig(**defaults | deepcopy(lora_config)))  # PEFT edits the lists.
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad:
                parameter.data += (0.03 if "lora_" in name else 0.15) * torch.randn_like(parameter)
        adapted.save_pretrained(str(folder))
    return finetune
