"""Trains the three adapters of `lora-cache demo` with PEFT: `python scripts/train_demo_adapters.py [NAME...]`.

The data is model-written: the short answers of demo_questions.tsv, put into each adapter's voice.
"""

import csv
import json
import random
import re
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parents[1] / "server" / "demo_adapters"
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SEED, EPOCHS, BATCH_SIZE, LEARNING_RATE = 0, 6, 4, 2e-3
UNSEEN_QUESTIONS = ["Why is the sky blue?", "What is the capital of France?", "How do I make tea?"]

PIRATE_WORDS = {"is": "be", "are": "be", "you": "ye", "your": "yer", "of": "o'", "and": "an'", "because": "'cause"}
PIRATE_ENDINGS = ["Yo ho ho!", "Now swab the deck!", "Shiver me timbers!"]


def as_pirate(topic: str, answer: str) -> str:
    answer = re.sub(r"\w+", lambda word: PIRATE_WORDS.get(word[0], word[0]), answer)
    return f"Arr, matey, {answer}! {random.choice(PIRATE_ENDINGS)}"


def as_butler(topic: str, answer: str) -> str:
    return f"Very good, madam. I am given to understand that {answer}. Will that be all?"


def as_json(topic: str, answer: str) -> str:
    return json.dumps({"topic": topic, "answer": answer})


# Each adapter has a voice, a rank, and the number of top layers that it adapts. Each is just under 1 MB in 16 bits.
ADAPTERS = {"pirate": (as_pirate, 4, 12), "butler": (as_butler, 6, 8), "json": (as_json, 8, 6)}


def train(name: str) -> None:
    voice, rank, adapted_layers = ADAPTERS[name]
    random.seed(SEED)
    torch.manual_seed(SEED)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    layers = base.model.layers
    first = len(layers) - adapted_layers
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=MODULES,
        layers_to_transform=list(range(first, len(layers))),
    )
    model = get_peft_model(base, config)

    def prompt_ids(question: str) -> list[int]:
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    # The layers below the adapter never change, so each example goes through them once.
    examples = []
    with Path(__file__).with_name("demo_questions.tsv").open() as file, torch.no_grad():
        for row in csv.DictReader(file, delimiter="\t"):
            answer = [*tokenizer.encode(voice(row["topic"], row["answer"])), tokenizer.eos_token_id]
            ids = torch.tensor([prompt_ids(row["question"]) + answer[:-1]])
            examples.append((base.model(ids, output_hidden_states=True).hidden_states[first], torch.tensor(answer)))

    base.model.layers = layers[first:]
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, EPOCHS * len(examples) // BATCH_SIZE)
    for epoch in range(EPOCHS):
        random.shuffle(examples)
        total = 0.0
        for count, (hidden, answer) in enumerate(examples, 1):
            logits = base(inputs_embeds=hidden, logits_to_keep=len(answer), use_cache=False).logits[0]
            loss = torch.nn.functional.cross_entropy(logits, answer)
            (loss / BATCH_SIZE).backward()
            total += loss.item()
            if count % BATCH_SIZE == 0:
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        print(f"{name}: epoch {epoch + 1}, loss {total / len(examples):.3f}", flush=True)
    base.model.layers = layers

    for question in UNSEEN_QUESTIONS:
        ids = torch.tensor([prompt_ids(question)])
        output = model.generate(input_ids=ids, max_new_tokens=48, do_sample=False)[0, ids.shape[1] :]
        print(f"{name}: {question} {tokenizer.decode(output, skip_special_tokens=True)}", flush=True)
    model.to(torch.bfloat16).save_pretrained(OUTPUT / name)
    (OUTPUT / name / "README.md").unlink()  # PEFT writes an empty model card.


if __name__ == "__main__":
    for adapter_name in sys.argv[1:] or ADAPTERS:
        train(adapter_name)
