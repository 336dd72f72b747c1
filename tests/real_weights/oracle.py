"""Transformers and PEFT on a large model, in a process of their own, which has given its memory back when it ends."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from lora_cache.machine import usable_cores
from tests.support.tiny import make_peft_model


class Answer(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    prompt_logprobs: list[float]


def greedy_answers(model, folder, lora_config, prompt_ids, tokens):
    """Saves a random adapter in the folder, and returns the float32 answers without it and with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_greedy_answers, model, folder, lora_config, prompt_ids, tokens).result()


def _greedy_answers(model, folder, lora_config, prompt_ids, tokens):
    torch.set_num_threads(usable_cores())
    adapted = make_peft_model(model, **lora_config)
    adapted.save_pretrained(str(folder))
    with adapted.disable_adapter():
        plain = _answer(adapted, prompt_ids, tokens)
    return plain, _answer(adapted, prompt_ids, tokens)


@torch.no_grad()
def _answer(oracle, prompt_ids, tokens):
    output = oracle(input_ids=torch.tensor([prompt_ids]), use_cache=True)
    scores = output.logits[0].log_softmax(-1)[range(len(prompt_ids) - 1), prompt_ids[1:]]
    answer = Answer([], [], scores.tolist())
    for _ in range(tokens):
        best = output.logits[0, -1].log_softmax(-1).max(-1)
        answer.token_ids.append(int(best.indices))
        answer.logprobs.append(float(best.values))
        output = oracle(input_ids=best.indices.view(1, 1), cache=output.cache, use_cache=True)
    return answer
