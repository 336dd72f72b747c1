"""Adapters that come with a request."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
from tritonclient.grpc import InferInput, service_pb2
from tritonclient.utils import InferenceServerException

from lora_cache.engine import handle_of
from lora_cache.engine.model import ServedModel
from lora_cache.wire import MAX_REQUEST_BYTES
from tests.server.kserve.calls import MISS, connect, ids_of, inline, stream, streamed, tensors, text_inputs, text_of
from tests.support.serving import assert_drains, exactly, serving
from tests.support.tiny import peft_greedy

PROMPT_IDS = [40, 50, 60]
ASK = {"input_ids": PROMPT_IDS, "request_output_len": 8, "end_id": -1, "exclude_input_in_output": True}


def ask(triton, headers=None, **inputs):
    return ids_of(triton.infer("tensorrt_llm", tensors(**ASK | inputs), headers=headers))


@pytest.fixture(scope="module")
def answers(long_model, adapter_folders):
    """PEFT's, for each adapter."""
    answers = [peft_greedy(long_model, folder, PROMPT_IDS, 8)[0] for folder in adapter_folders]
    assert len(set(map(tuple, answers))) == len(answers)
    return answers


def test_weights_once_and_then_the_id_alone(triton, client, adapter_folders, answers):
    assert ask(triton, **inline(adapter_folders[0], 2**64 - 1)) == answers[0] != ask(triton)
    assert ask(triton, lora_task_id=2**64 - 1) == answers[0]
    client.upload_adapter(adapter_folders[0], lora_task_id=0)
    in_peft_form = client.generate("Hello", lora_task_id=0, sampling=exactly(30))
    for task_id in (0, 2**64 - 1):
        inputs = text_inputs(text_input="Hello", max_tokens=30, end_id=-1, lora_task_id=task_id, return_log_probs=True)
        result = triton.infer("ensemble", inputs)
        assert text_of(result) == "Hello" + in_peft_form.text
        assert result.as_numpy("output_log_probs")[0, 0] == pytest.approx(in_peft_form.logprobs, abs=1e-5)


@pytest.mark.parametrize(("datatype", "dtype"), [("FP16", np.float16), ("BF16", ml_dtypes.bfloat16)])
def test_sixteen_bit_weights(triton, client, adapter_folders, datatype, dtype):
    adapter = inline(adapter_folders[0], 1)
    narrow = adapter.pop("lora_weights").astype(dtype)
    weights = InferInput("lora_weights", narrow.shape, datatype).set_data_from_numpy(narrow)
    triton.infer("tensorrt_llm", [*tensors(**ASK, **adapter), weights])
    ask(triton, **adapter | {"lora_task_id": 2}, lora_weights=narrow.astype(np.float32))
    assert client.get_adapter(1).digest == client.get_adapter(2).digest


def test_new_weights_replace_and_the_same_are_not_converted_again(
    triton, client, adapter_folders, answers, monkeypatch
):
    first, second = (inline(folder, 5) for folder in adapter_folders[:2])
    assert [ask(triton, **first), ask(triton, **second), ask(triton, lora_task_id=5)] == [answers[i] for i in (0, 1, 1)]
    assert ask(triton, **first) == answers[0]
    client.upload_adapter(adapter_folders[2], lora_task_id=5, name="kept", replace=True)
    assert ask(triton, **first) == answers[0]
    before = client.get_adapter(5), client.stats().device.adapters.misses
    monkeypatch.setattr(ServedModel, "prepare_adapter", None)
    assert ask(triton, **first) == answers[0]
    assert (client.get_adapter(5), client.stats().device.adapters.misses) == before


def test_a_refused_request_leaves_the_old_weights(triton, adapter_folders, answers):
    ask(triton, **inline(adapter_folders[0], 5))
    other = inline(adapter_folders[1], 5)
    for change, words in [({"input_ids": [259]}, "token id"), ({"lora_config": other["lora_config"] + 50}, "layer")]:
        with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{words}"):
            ask(triton, **other | change)
    assert ask(triton, lora_task_id=5) == answers[0]


def test_requests_on_a_stream_find_the_weights_of_those_before_them(triton, adapter_folders, answers):
    sent = [inline(adapter_folders[0], 3), {"lora_task_id": 3}, inline(adapter_folders[1], 3), {"lora_task_id": 3}]
    with stream(triton) as received:
        for index, adapter in enumerate(sent):
            triton.async_stream_infer("tensorrt_llm", tensors(**ASK, **adapter), request_id=str(index))
    by_id = {int(result.get_response().id): ids_of(result) for result in received.queue}
    assert by_id == {index: answers[index // 2] for index in range(4)}


@pytest.fixture(scope="module")
def room_for_one(long_model, adapter_folders, shared_server):
    size_bytes = shared_server.client.upload_adapter(adapter_folders[0], lora_task_id=1).size_bytes
    shared_server.client.delete_adapter(1)
    with serving(long_model, host_cache=size_bytes) as server, connect(server) as triton:
        yield server, triton


def test_the_miss_text_after_an_eviction(room_for_one, adapter_folders, answers):
    _, triton = room_for_one
    for task_id in (0, 1):
        ask(triton, **inline(adapter_folders[task_id], task_id))
    with pytest.raises(InferenceServerException) as miss:
        ask(triton, lora_task_id=0)
    assert (miss.value.status(), miss.value.message()) == ("StatusCode.NOT_FOUND", MISS.format(0))
    (error,) = streamed(triton, "ensemble", text_inputs(lora_task_id=0, stream=True))
    assert error.message() == MISS.format(0)
    assert ask(triton, **inline(adapter_folders[0], 0)) == answers[0]


@pytest.mark.parametrize("one_id", [False, True])
def test_a_request_runs_on_its_own_weights_while_others_push_them_out(room_for_one, adapter_folders, answers, one_id):
    server, triton = room_for_one

    def insist(index):
        adapter, served = inline(adapter_folders[index], 0 if one_id else index), 0
        while served < 10:
            try:
                assert ask(triton, **adapter) == answers[index]
                served += 1
            except InferenceServerException as error:  # another's request holds the tier
                assert error.status() == "StatusCode.RESOURCE_EXHAUSTED", error

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(insist, range(4)))
    assert_drains(server.client)


def test_only_raw_weights_may_make_a_message_large(server, triton, adapter_folders, answers):
    adapter = inline(adapter_folders[0], 1)
    rows = adapter["lora_weights"].shape[1]
    adapter["lora_weights"] = np.pad(adapter["lora_weights"], [(0, 0), (0, 0), (0, MAX_REQUEST_BYTES // 4 // rows)])
    assert ask(triton, **adapter) == answers[0]
    with pytest.raises(InferenceServerException, match="beside the raw contents of its lora_weights"):
        ask(triton, input_ids=np.zeros((1, MAX_REQUEST_BYTES // 4), np.int32))
    call = server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    large = service_pb2.ModelInferRequest(raw_input_contents=[bytes(MAX_REQUEST_BYTES)]).SerializeToString()
    for message, words in [
        (large[:-1], "not a ModelInferRequest"),
        (large + b"\x3a\x80", "not a ModelInferRequest"),
        (b"\xff", "not a ModelInferRequest"),
        (large + b"\x3a\0" * 2000, "beside the raw contents"),
        (service_pb2.ModelInferRequest(id="a" * MAX_REQUEST_BYTES).SerializeToString(), "beside the raw contents"),
    ]:
        with pytest.raises(grpc.RpcError, match=words):
            call(message)


def test_weights_need_the_admin_key(long_model, adapter_folders, answers):
    user, admin = ({"authorization": f"Bearer {key}"} for key in ("user-key-0123456789", "admin-key-0123456789"))
    adapter = inline(adapter_folders[0], 1)
    with (
        serving(long_model, api_key="user-key-0123456789", admin_key="admin-key-0123456789") as server,
        connect(server) as triton,
    ):
        assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("ensemble")
        for call in (
            triton.get_server_metadata,
            triton.get_model_repository_index,
            lambda: triton.get_model_config("ensemble"),
            lambda: triton.get_model_metadata("ensemble"),
            lambda: ask(triton, **adapter),
            lambda: ask(triton, {"authorization": "Bearer wrong"}),
        ):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        with stream(triton) as received:
            assert received.get(timeout=60).status() == "StatusCode.UNAUTHENTICATED"  # with no message sent

        assert ask(triton, admin, **adapter) == ask(triton, user, lora_task_id=1) == answers[0]
        with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
            ask(triton, user, **adapter)
        with stream(triton, headers=user) as received:
            triton.async_stream_infer("tensorrt_llm", tensors(**ASK, **inline(adapter_folders[1], 1)))
            triton.async_stream_infer("tensorrt_llm", tensors(**ASK, lora_task_id=1))
        refusal, result = received.queue
        assert "admin key" in refusal.message() and ids_of(result) == answers[0]


def test_with_a_store_an_evicted_adapter_comes_back(long_model, room_for_one, adapter_folders, answers, tmp_path):
    host_bytes = handle_of(room_for_one[0].engine).memory.host_cache_bytes
    for sends_weights in (True, False):
        with serving(long_model, host_cache=host_bytes, adapter_store=tmp_path) as server, connect(server) as triton:
            for index in (0, 1, 0):
                adapter = inline(adapter_folders[index], index) if sends_weights else {"lora_task_id": index}
                assert ask(triton, **adapter) == answers[index]
