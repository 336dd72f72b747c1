"""ModelStreamInfer, and the ways to cancel."""

import asyncio
import queue

import numpy as np
import pytest
import tritonclient.grpc.aio
from tritonclient.utils import InferenceServerException

from tests.server.kserve.calls import (
    ENDLESS,
    PROMPT,
    connect,
    ids_of,
    is_final,
    stream,
    streamed,
    tensors,
    text_inputs,
    text_of,
)
from tests.support.serving import assert_drains, exactly, fronts_of, wait_for_requests, wait_until

# As NVIDIA's client sends it, with placeholders for the required inputs.
STOP = {"input_ids": [-7], "input_lengths": 0, "request_output_len": 0, "stop": True}
ENDLESS_IDS = {"input_ids": [40], "request_output_len": 10**9, "end_id": -1, "exclude_input_in_output": True}


@pytest.mark.parametrize("empty_final", [False, True])
def test_a_stream_has_only_what_is_new_and_one_final_response(triton, client, empty_final):
    expected = client.generate(PROMPT, sampling=exactly(200))
    inputs = text_inputs(max_tokens=200, end_id=-1, stream=True, return_log_probs=True)
    results = streamed(triton, "ensemble", inputs, request_id="a", enable_empty_final_response=empty_final)
    assert [is_final(result) for result in results] == [False] * (len(results) - 1) + [True]
    assert {result.get_response().id for result in results} == {"a"}
    if empty_final:
        assert not results.pop().get_response().outputs
    assert "".join(map(text_of, results)) == expected.text
    assert (
        np.concatenate([result.as_numpy("output_log_probs")[0, 0] for result in results]).tolist() == expected.logprobs
    )
    assert results[-1].as_numpy("cum_log_probs").item() == pytest.approx(sum(expected.logprobs))


def test_requests_share_a_stream_and_an_error_ends_only_its_own(server, client):
    async def requests():
        for index, extra in enumerate([{}, {"beam_width": 4}, {"stream": True}, {"lora_task_id": 9}, {}]):
            inputs = text_inputs(text_input=f"number {index}", end_id=-1, exclude_input_in_output=True, **extra)
            yield {"model_name": "ensemble", "inputs": inputs, "request_id": str(index)}

    async def run():
        options = [("grpc.enable_http_proxy", 0)]
        async with tritonclient.grpc.aio.InferenceServerClient(server.address, channel_args=options) as triton:
            return [pair async for pair in triton.stream_infer(requests())]

    pairs = asyncio.run(run())
    for index in "024":
        text = "".join(text_of(result) for result, _ in pairs if result and result.get_response().id == index)
        assert text == client.generate(f"number {index}", sampling=exactly(8)).text
    first, second = (error.message() for _, error in pairs if error)
    assert "beam_width" in first and "LoRA task 9 not found" in second


def test_an_error_names_its_request_and_is_final(server):
    service = tritonclient.grpc.service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
    request = tritonclient.grpc.service_pb2.ModelInferRequest(model_name="other", id="a")
    (response,) = service.ModelStreamInfer(iter([request]))
    assert "no model 'other'" in response.error_message and response.infer_response.id == "a"
    assert response.infer_response.parameters["triton_final_response"].bool_param


def test_cancelling_a_stream_cancels_all_of_its_requests(triton, client):
    with stream(triton) as received:
        for streaming in (True, False):
            triton.async_stream_infer("ensemble", text_inputs(**ENDLESS, stream=streaming))
        assert not is_final(received.get(timeout=60))
        wait_for_requests(client, running=2)
        triton.stop_stream(cancel_requests=True)
    assert_drains(client)


def test_cancelling_a_call_and_passing_its_deadline(triton, client):
    call = triton.async_infer("ensemble", text_inputs(**ENDLESS), lambda result, error: None)
    wait_for_requests(client, running=1)
    call.cancel()
    assert_drains(client)
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        triton.infer("ensemble", text_inputs(**ENDLESS), client_timeout=0.1)
    assert_drains(client)


def test_stop_on_a_stream_ends_only_the_request_with_its_id(triton, client):
    with stream(triton) as received:
        triton.async_stream_infer("tensorrt_llm", tensors(**ENDLESS_IDS), request_id="b")
        triton.async_stream_infer("tensorrt_llm", tensors(**ENDLESS_IDS, streaming=True), request_id="a")
        wait_until(received.qsize)
        triton.async_stream_infer("tensorrt_llm", tensors(**STOP), request_id="a")
        wait_for_requests(client, running=1)
        triton.async_stream_infer("tensorrt_llm", tensors(**STOP), request_id="b")
    for request_id in "ab":
        results = [result for result in received.queue if result.get_response().id == request_id]
        answers = [result for result in results if result.get_response().outputs]
        assert len(results) - len(answers) == 1 and sum(map(is_final, results)) == 2  # the stop has its own answer
        token_ids = [token_id for result in answers for token_id in ids_of(result)]
        assert token_ids and token_ids[:20] == client.generate([40], sampling=exactly(20)).token_ids[: len(token_ids)]


def test_stop_in_a_call_of_its_own(triton, client):
    received = queue.Queue()
    triton.async_infer(
        "tensorrt_llm", tensors(**ENDLESS_IDS), lambda result, error: received.put(result), request_id="a"
    )
    wait_for_requests(client, running=1)
    for request_id in ("unknown", "a"):
        assert client.stats().running_requests == 1
        assert triton.infer("tensorrt_llm", tensors(**STOP), request_id=request_id).as_numpy("output_ids") is None
    assert ids_of(received.get(timeout=60))[0] == client.generate([40], sampling=exactly(1)).token_ids[0]


def test_a_draining_server_takes_stops_but_no_new_requests(server):
    with fronts_of(server.engine) as draining, connect(draining) as triton:
        with stream(triton) as received:
            triton.async_stream_infer("tensorrt_llm", tensors(**ENDLESS_IDS), request_id="a")
            wait_for_requests(server.client, running=1)
            draining.context.draining = True
            assert triton.is_server_live() and not triton.is_server_ready() and not triton.is_model_ready("ensemble")
            triton.async_stream_infer("ensemble", text_inputs())
            assert "shutting down" in received.get(timeout=60).message()
            assert draining.context.calls == 1
            triton.async_stream_infer("tensorrt_llm", tensors(**STOP), request_id="a")
        assert [is_final(result) for result in received.queue] == [True, True] and draining.context.calls == 0


def test_a_full_stream_is_not_read_further(triton, monkeypatch):
    monkeypatch.setattr("server.kserve.service.MAX_REQUESTS_PER_STREAM", 1)
    with stream(triton) as received:
        for tokens in (300, 1):
            triton.async_stream_infer("ensemble", text_inputs(max_tokens=tokens, end_id=-1), request_id=str(tokens))
    assert [result.get_response().id for result in received.queue] == ["300", "1"]
