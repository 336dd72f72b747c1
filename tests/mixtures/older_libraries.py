"""Run with an older PEFT or transformers on the path, this saves models and adapters as those versions did.

Its arguments are a folder and JSON that gives each family's config and adapters. Beside each adapter it leaves the
log-probabilities that those same libraries compute for the prompt.
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM


@torch.no_grad()
def main(folder, prompt, families):
    for family, (config, adapters) in families.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
        model.save_pretrained(folder / family)
        for name, settings in adapters.items():
            base = AutoModelForCausalLM.from_pretrained(folder / family, attn_implementation="eager")
            adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
            for parameter in adapted.parameters():
                parameter += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
            adapted.save_pretrained(folder / family / name)
            logprobs = adapted(input_ids=torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
            scores = logprobs[range(len(prompt) - 1), prompt[1:]].tolist()
            (folder / family / f"{name}.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
