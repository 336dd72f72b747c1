"""SmolLM2-135M-Instruct: equal to PEFT over gRPC, and the demo."""

import re
import subprocess

import pytest
from transformers import AutoTokenizer

from tests.support.serving import COMMAND, ENDLESS, REAL_MODEL, exactly, serving, wait_for_requests
from tests.support.tiny import make_adapter, peft_greedy

TOKENS = 8
CHAT = [{"role": "user", "content": "Explain in one sentence why the sea is salty."}]
CONFIGS = [
    {"r": 1, "lora_alpha": 1},
    {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
    {"r": 19, "lora_alpha": 3, "use_rslora": True},
    {"r": 64, "lora_alpha": 32},
]


@pytest.mark.slow
def test_a_mixed_batch_equals_peft_in_float32(tmp_path):
    folders = {
        task_id: make_adapter(tmp_path / str(task_id), REAL_MODEL, task_id, **config)
        for task_id, config in enumerate(CONFIGS)
    }
    task_ids = [None, *folders]
    with serving(REAL_MODEL, dtype="float32", device_cache="400MiB", host_cache="200MiB") as server:
        client = server.client
        for task_id, folder in folders.items():
            client.upload_adapter(folder, lora_task_id=task_id)
        # These make sure that every step of the requests under test holds every rank and the base model.
        company = [client.submit("Once", lora_task_id=task_id, sampling=ENDLESS) for task_id in task_ids]
        wait_for_requests(client, running=len(company))
        generations = [client.submit(CHAT, lora_task_id=task_id, sampling=exactly(TOKENS)) for task_id in task_ids]
        answers = [generation.result() for generation in generations]
        assert client.stats().running_requests == len(company)

    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    prompt_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    for task_id, answer in zip(task_ids, answers, strict=True):
        token_ids, logprobs = peft_greedy(REAL_MODEL, folders.get(task_id), prompt_ids, TOKENS)
        assert answer.token_ids == token_ids
        assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)
        assert answer.text == tokenizer.decode(token_ids, skip_special_tokens=True)
        if task_id is not None:
            assert answer.logprobs != pytest.approx(answers[0].logprobs, abs=0.05), "the adapter changes too little"


def test_the_demo_shows_three_voices_and_evictions():
    demo = subprocess.run([*COMMAND, "demo"], capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in demo.stdout.splitlines()]
    pirate, butler, as_json = (" ".join(column) for column in zip(*(row for row in rows if len(row) == 3), strict=True))
    assert re.match(r"Arr, matey.*Paris", pirate)
    assert re.match(r"Very good, madam.*Paris.*Will that be all\?", butler)
    assert re.match(r'{"topic": "geography", "answer": ".*Paris.*"}', as_json)
    tiers = {row[0]: [int(cell.replace(",", "")) for cell in row[1:]] for row in rows if len(row) == 8}
    device_capacity, *_, device_evictions = tiers["device"]
    _, all_adapter_bytes, *_, host_evictions = tiers["host"]
    assert device_capacity == all_adapter_bytes - 1
    assert (device_evictions > 0, host_evictions) == (True, 0)
