"""The main job on the CUDA path: a gRPC server whose adapters and KV churn through a small device tier."""

import pytest
import torch
from peft import PeftModel

from lora_cache.kernels.triton import backend
from lora_cache.kernels.triton.backend import TritonKernels
from tests.support.emulation.gpus import H100
from tests.support.emulation.streams import default_stream
from tests.support.parity import PROMPT
from tests.support.serving import exactly, serving
from tests.support.tiny import load_model, make_adapter

RANKS = {101: 1, 102: 4, 103: 8, 104: 17, 105: 24}  # by task id
TOKENS = 4
BFLOAT16_TOLERANCE = 0.1  # of a logprob; PEFT in bfloat16 differs from PEFT in float32 by up to 0.06 on these adapters


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return {
        task: make_adapter(tmp_path_factory.mktemp("adapter"), model, task, r=rank, lora_alpha=2 * rank)
        for task, rank in RANKS.items()
    }


@torch.no_grad()
def peft_logprobs(model, adapter, prompt, token_ids):
    """PEFT's float32 logprobs of the whole vocabulary, at each of the answer's positions."""
    oracle = load_model(model) if adapter is None else PeftModel.from_pretrained(load_model(model), adapter)
    return oracle(torch.tensor([prompt + token_ids[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)


def assert_equal_to_peft(answer, model, adapter, prompt):
    """Bfloat16 may break a near tie the other way, so PEFT scores the answer's own tokens."""
    logprobs, positions = peft_logprobs(model, adapter, prompt, answer.token_ids), range(len(answer.token_ids))
    expected = logprobs[positions, answer.token_ids].tolist()
    assert answer.logprobs == pytest.approx(expected, abs=BFLOAT16_TOLERANCE)
    assert expected == pytest.approx(logprobs.amax(-1).tolist(), abs=BFLOAT16_TOLERANCE), "PEFT prefers other tokens"
    if adapter is not None:
        base = peft_logprobs(model, None, prompt, answer.token_ids)[positions, answer.token_ids].tolist()
        assert expected != pytest.approx(base, abs=2 * BFLOAT16_TOLERANCE), "the adapter changes too little"


@pytest.mark.parametrize("seed", range(2))
def test_adapters_of_mixed_ranks_churn_through_a_small_tier_and_equal_peft(model, adapters, machine, seed, monkeypatch):
    ranks_of_steps, run = [], TritonKernels.run

    def note_ranks(kernels, batch, *arguments):
        ranks_of_steps.append({layout.max_rank for layout in batch.layouts})
        return run(kernels, batch, *arguments)

    monkeypatch.setattr(TritonKernels, "run", note_ranks)
    machine.reset(machine.rng.getrandbits(32) + seed)
    sizes = {"device_cache": "104KiB", "max_model_len": 64, "max_batch_size": 4, "max_batch_tokens": 64}
    with serving(model, device=H100, dtype="bfloat16", **sizes) as server:
        client = server.client
        machine.engine_copies.clear()
        monkeypatch.setattr(backend, "run_eagerly", None)  # every step must replay a graph
        uploads = [client.upload_adapter(folder, lora_task_id=task) for task, folder in adapters.items()]
        assert sum(each.size_bytes for each in uploads) > client.stats().device.capacity_bytes
        answers = []
        # The second round finds its adapters, and its prompts' KV, in the host tier.
        for prompt in (PROMPT[:33], PROMPT):
            running = {
                task: client.submit(prompt, lora_task_id=task, sampling=exactly(TOKENS)) for task in (*RANKS, None)
            }
            answers += [(generation.result(), task, prompt) for task, generation in running.items()]
        stats, copying_streams = client.stats(), set(machine.engine_copies)  # before PEFT makes copies of its own

    for answer, task, prompt in answers:
        assert_equal_to_peft(answer, model, adapters.get(task), prompt)
    assert max(map(len, ranks_of_steps)) >= 3, "no step mixed the ranks"
    assert stats.device.adapters.evictions and stats.device.kv_blocks.evictions
    assert stats.host.kv_blocks.hits
    # The tiers' two streams have the copy engines to themselves, so no step's tables or tokens can wait behind them.
    assert len(copying_streams) == 2 and default_stream(H100) not in copying_streams


def test_a_prompt_is_scored_beside_a_seeded_sample(model, adapters):
    prompt, sampling = PROMPT[:9], exactly(3, temperature=1, top_p=0.9, seed=1, prompt_logprobs=True)
    with serving(model, device=H100, dtype="bfloat16", max_batch_size=1, max_batch_tokens=8) as server:
        server.client.upload_adapter(adapters[103], lora_task_id=103)
        answer = server.client.generate(prompt, lora_task_id=103, sampling=sampling)
    scored = prompt[1:] + answer.token_ids
    expected = peft_logprobs(model, adapters[103], prompt[:1], scored)[range(len(scored)), scored].tolist()
    assert [*answer.prompt_logprobs, *answer.logprobs] == pytest.approx(expected, abs=BFLOAT16_TOLERANCE)


def test_drafts_are_verified_in_overlapped_graph_replays(model, adapters):
    prompt, allowed = [7, 7, 7, 8, 7, 7, 8, 8, 8, 7, 8, 7], [7, 8]
    sampling = exactly(8, allowed_token_ids=allowed)
    with serving(model, device=H100, dtype="bfloat16", max_batch_size=2, max_batch_tokens=8, speculate=3) as server:
        server.client.upload_adapter(adapters[103], lora_task_id=103)
        running = {task: server.client.submit(prompt, lora_task_id=task, sampling=sampling) for task in (103, None)}
        answers = {task: generation.result() for task, generation in running.items()}
        stats = server.client.stats()
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens
    for task, answer in answers.items():
        logprobs = peft_logprobs(model, adapters.get(task), prompt, answer.token_ids)
        assert answer.logprobs == pytest.approx(logprobs[range(8), answer.token_ids].tolist(), abs=BFLOAT16_TOLERANCE)
        assert answer.logprobs == pytest.approx(logprobs[:, allowed].amax(-1).tolist(), abs=BFLOAT16_TOLERANCE)
