"""gRPC, HTTP and KServe give the same tokens for the same request."""

import pytest

from tests.server.kserve.calls import connect, ids_of, streamed, tensors
from tests.support.serving import exactly

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired its own /v1/completions

PROMPT_IDS = list(range(40, 80))
TOKENS = 24


@pytest.mark.parametrize("task_id", [None, 7])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        # Values that float32, in which two of the fronts carry them, holds exactly.
        {"temperature": 0.75, "top_k": 40, "top_p": 0.875, "seed": 11, "repetition_penalty": 1.25},
    ],
    ids=["greedy", "sampled"],
)
def test_the_same_tokens_whole_or_streamed(api, server, base, task_id, sampling):
    options = {"lora_task_id": task_id, "sampling": exactly(TOKENS, **sampling)}
    expected = server.client.generate(PROMPT_IDS, **options).token_ids
    assert len(expected) == TOKENS
    assert [each for delta in server.client.stream(PROMPT_IDS, **options) for each in delta.token_ids] == expected

    body = {"model": str(task_id or base), "prompt": PROMPT_IDS, "max_tokens": TOKENS}
    body["extra_body"] = sampling | {"ignore_eos": True, "return_token_ids": True}
    assert api.completions.create(**body).choices[0].token_ids == expected
    chunks = api.completions.create(**body, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].token_ids] == expected

    inputs = {"input_ids": PROMPT_IDS, "request_output_len": TOKENS, "end_id": -1, "exclude_input_in_output": True}
    if sampling["temperature"]:  # greedy is its default
        inputs |= {f"runtime_{name}" if name.startswith("top") else name: value for name, value in sampling.items()}
    if task_id:
        inputs["lora_task_id"] = task_id
    with connect(server) as triton:
        assert ids_of(triton.infer("tensorrt_llm", tensors(**inputs))) == expected
        results = streamed(triton, "tensorrt_llm", tensors(**inputs, streaming=True))
    assert [each for result in results for each in ids_of(result)] == expected


def test_min_p_and_allowed_tokens_over_grpc_and_http(api, server, base):
    def answer(**sampling):
        token_ids = server.client.generate(PROMPT_IDS, sampling=exactly(TOKENS, seed=1, **sampling)).token_ids
        extra = sampling | {"ignore_eos": True, "return_token_ids": True}
        reply = api.completions.create(model=base, prompt=PROMPT_IDS, max_tokens=TOKENS, seed=1, extra_body=extra)
        assert reply.choices[0].token_ids == token_ids
        return token_ids

    assert answer(temperature=2, min_p=1) == answer(temperature=0) != answer(temperature=2)
    assert set(answer(temperature=100, allowed_token_ids=[70, 90])) == {70, 90}
