"""Runs PEFT for comparison, with its own mixed-adapter batch. It uses float32, which is its fastest dtype on a CPU."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from lora_cache.machine import usable_cores
from server.bench.workloads import Request


class PeftPeer:
    def __init__(self, model: str, adapter_folders: Sequence[Path]) -> None:
        torch.set_num_threads(usable_cores())
        logging.disable_progress_bar()
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._model = PeftModel.from_pretrained(base, adapter_folders[0], "adapter0", low_cpu_mem_usage=True)
        for index, folder in enumerate(adapter_folders[1:], 1):
            self._model.load_adapter(folder, f"adapter{index}", low_cpu_mem_usage=True)
        self._model.float().eval()

    def tokens_per_second(self, requests: Sequence[Request]) -> float:
        prompts, tokens = torch.tensor([request.prompt for request in requests]), requests[0].output_tokens
        names = ["__base__" if request.adapter is None else f"adapter{request.adapter}" for request in requests]
        start = time.perf_counter()
        output = self._model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=names,
            do_sample=False,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
        )
        return (output.numel() - prompts.numel()) / (time.perf_counter() - start)
