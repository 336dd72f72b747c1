"""What a request with many choices costs: its data is held and prepared once."""

import tracemalloc

import pytest

from lora_cache import Sampling
from lora_cache.engine import handle_of
from lora_cache.sampling import state
from tests.server.http.clients import refusal, web_client
from tests.support.serving import serving, wait_for_requests

PROMPT = list(range(10, 60))


def complete(server, base, **fields):
    with web_client(server) as web:
        return web.post("/v1/completions", json={"model": base, "prompt": PROMPT, "max_tokens": 3} | fields)


def test_more_choices_than_the_queue_can_ever_hold_is_a_bad_request(long_model):
    with serving(long_model, max_waiting_requests=64) as server:
        base = handle_of(server.engine).models[0].name
        for fields in ({"n": 100}, {"n": 50, "prompt": [PROMPT] * 2}):
            status, message = refusal(complete(server, base, **fields))
            assert status == 400 and "100 choices, but only 64" in message and "--max-waiting-requests" in message
        assert len(complete(server, base, n=64).json()["choices"]) == 64


def test_each_choice_equals_a_request_of_its_own(server, base):
    prompts, bias = [PROMPT, PROMPT[::-1]], {70: 4.0, 71: -3.0}
    settings = {"temperature": 1.0, "repetition_penalty": 1.5, "ignore_eos": True, "max_tokens": 8, "logit_bias": bias}
    answer = complete(server, base, prompt=prompts, n=3, seed=5, return_token_ids=True, prompt_logprobs=0, **settings)
    for index, choice in enumerate(answer.json()["choices"]):
        prompt, sampling = prompts[index // 3], Sampling(seed=5 ^ (index % 3 << 48), prompt_logprobs=True, **settings)
        alone = server.engine.generate(prompt, sampling=sampling)
        assert choice["token_ids"] == alone.token_ids
        scores = [
            entry[str(token)]["logprob"] for token, entry in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        ]
        assert scores == pytest.approx(alone.prompt_logprobs, abs=1e-6)


def test_a_bias_is_prepared_once_for_all_prompts_and_choices(server, base, monkeypatch):
    prepared, bias = [], state.Bias
    monkeypatch.setattr(state, "Bias", lambda values: prepared.append(len(values)) or bias(values))
    biases = dict.fromkeys(range(200), -100) | {70: 100}
    answer = complete(server, base, prompt=[PROMPT, [5, 6]], n=32, logit_bias=biases, return_token_ids=True)
    assert [choice["token_ids"] for choice in answer.json()["choices"]] == [[70] * 3] * 64
    assert prepared == [200]


def test_256_choices_hold_one_copy_of_a_long_prompt(server):
    handle, prompt = handle_of(server.engine), [5] * 30_000
    tracemalloc.start()
    try:
        jobs = handle.make_choices([prompt], 256, None, Sampling(repetition_penalty=1.1), "", "")
        handle.submit_jobs(jobs)
        wait_for_requests(server.client, running=1, waiting=255)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        for job in jobs:
            job.generation.cancel()
    assert held_bytes < 256 * 8 * len(prompt) / 10  # a tenth of what a list for each choice would take
