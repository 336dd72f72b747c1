"""SmolLM3 and Granite-MoE on their published weights, against transformers and PEFT in float32."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.real_weights.oracle import greedy_answers
from tests.support.parity import TOLERANCE, small_engine
from tests.support.serving import exactly
from tests.support.tiny import on_experts

pytestmark = pytest.mark.timeout(3600)

TOKENS = 12
CHAT = [
    {"role": "system", "content": "Answer briefly. /no_think"},
    {"role": "user", "content": "Rivers carry fresh water into the sea, day after day. So why is the sea salty?"},
]
ADAPTERS = {
    "HuggingFaceTB/SmolLM3-3B": {"lora_alpha": 4},
    "ibm-granite/granite-3.1-1b-a400m-instruct": {"lora_alpha": 4, **on_experts("granitemoe")},
}


@pytest.mark.parametrize("model", ADAPTERS)
def test_the_base_model_and_an_adapter_in_one_batch(tmp_path, model):
    prompt_ids = AutoTokenizer.from_pretrained(model).apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=False
    )
    expected = greedy_answers(model, tmp_path, ADAPTERS[model], prompt_ids, TOKENS)
    change = largest_difference(expected[0].prompt_logprobs, expected[1].prompt_logprobs)
    assert change > 100 * TOLERANCE, "the adapter changes too little"

    with small_engine(model, "cpu", device_cache="256MiB", host_cache="256MiB", max_model_len=512) as engine:
        task_ids = None, engine.upload_adapter(tmp_path).lora_task_id
        sampling = exactly(TOKENS, prompt_logprobs=True)
        running = [engine.submit(CHAT, lora_task_id=task_id, sampling=sampling) for task_id in task_ids]
        completions = [generation.result() for generation in running]

    print(f"\n{model}: {len(prompt_ids)} prompt tokens; the adapter moves a log-probability by up to {change:.2f}")
    for name, completion, answer in zip(("base", "adapter"), completions, expected, strict=True):
        in_prompt = largest_difference(completion.prompt_logprobs, answer.prompt_logprobs)
        in_answer = largest_difference(completion.logprobs, answer.logprobs)
        print(f"  {name}: differs by {in_prompt:.1e} in the prompt and {in_answer:.1e} in {completion.text!r}")
        assert completion.token_ids == answer.token_ids
        assert in_prompt < TOLERANCE and in_answer < TOLERANCE


def largest_difference(values, others):
    return np.abs(np.subtract(values, others)).max()
