"""What sampling costs on Llama-3-8B's shape, in launches and bytes. `tests/sampling/test_device.py` checks choices."""

import numpy as np
import pytest
import torch

from lora_cache import Sampling
from lora_cache.adapters.layout import MAX_ADDED_TOKENS
from lora_cache.kernels.triton.sampler import DeviceSampler, kept_bytes, passing_bytes
from lora_cache.sampling.host import HostChoices
from lora_cache.sampling.state import SamplingState
from tests.support.emulation import driver, memory, tensors
from tests.support.emulation.gpus import H100
from tests.support.kernel_cases import LLAMA_3_8B

ROWS, WIDTH = 256, LLAMA_3_8B.vocab_size
COLUMNS = WIDTH + MAX_ADDED_TOKENS
PENALISED = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1}


@pytest.fixture
def sampler():
    return DeviceSampler(torch.device(H100), ROWS, COLUMNS)


@pytest.fixture
def launches(sampler, monkeypatch):
    """Notes each kernel and each torch operation or copy that the GPU is given, and runs none of them."""
    noted = []
    monkeypatch.setattr(driver, "_queue_launch", lambda config, kernel, parameters: noted.append(kernel.name))
    monkeypatch.setattr(tensors, "queue", lambda *arguments: noted.append("an operation of torch's"))
    return noted


@pytest.fixture
def allocated(sampler, monkeypatch):
    """Notes the size of each new tensor, under its GPU or, if it is page-locked, under None."""
    sizes, allocate = {0: [], None: []}, memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda size, gpu: sizes[gpu].append(size) or allocate(size, gpu))
    return sizes


def test_256_rows_with_top_p_and_penalties_take_three_launches_and_send_no_prompt_twice(sampler, launches, allocated):
    logits = torch.empty(ROWS, WIDTH, device=H100)
    states = [SamplingState(Sampling(**PENALISED), range(row, row + 2000), ()) for row in range(ROWS)]
    sampler(logits, states)
    assert launches == ["fill_planes", "copy_words", "choose"]
    for token_id in range(3):
        launches.clear()
        allocated[None].clear()
        for state in states:
            state.record(token_id)
        sampler(logits, states)
        assert launches == ["set_marks", "copy_words", "choose"]
        assert sum(allocated[None]) < 100 * ROWS


def test_every_setting_at_once_takes_five_launches_and_the_memory_that_is_planned(sampler, launches, allocated):
    logits, mask = torch.empty(ROWS, COLUMNS, device=H100), np.full(COLUMNS // 32, -1, np.int32)
    sampling = Sampling(**PENALISED, top_k=40, min_p=0.1, min_tokens=9, top_logprobs=20, logit_bias={1: 1})
    states = [SamplingState(sampling, [row], [0]) for row in range(ROWS)]
    states[0].record(3)
    allocated[0].clear()
    sampler(logits, [state.at([5] * (ROWS - 1), mask) for state in states])
    assert launches == ["fill_planes", "set_marks", "copy_words", "choose", "report_logprobs"]
    assert 0.95 < sum(allocated[0]) / passing_bytes(ROWS, COLUMNS) <= 1
    assert sampler._planes.nbytes == kept_bytes(ROWS, COLUMNS)


def test_a_whole_vocabulary_in_the_last_slot_gives_the_hosts_choice(sampler):
    logits = 3 * torch.randn(1, WIDTH, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(**PENALISED, seed=1, top_logprobs=2, logit_bias={WIDTH - 1: 9})
    state = SamplingState(sampling, logits[0].topk(500).indices.tolist(), ())
    sampler._slots = dict.fromkeys(range(-ROWS + 1, 0))
    (choice,), (expected,) = sampler(logits.to(H100), [state]).wait(), HostChoices(logits, [state]).wait()
    assert (choice.token_id, choice.top_logprobs) == (expected.token_id, pytest.approx(expected.top_logprobs, abs=1e-5))
