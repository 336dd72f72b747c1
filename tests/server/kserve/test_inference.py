"""One request and its answer: the same tokens as the engine's, in TensorRT-LLM's shapes and with its defaults."""

import subprocess
import sys

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput, InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from lora_cache import Sampling
from tests.server.kserve.calls import PROMPT, ids_of, streamed, tensors, text_inputs, text_of
from tests.support.serving import assert_drains, exactly
from tests.support.tiny import EOS

PROMPT_IDS = [40, 50, 60]


def generate_ids(triton, tokens=12, **inputs):
    inputs = {"input_ids": PROMPT_IDS, "request_output_len": tokens, "exclude_input_in_output": True} | inputs
    return ids_of(triton.infer("tensorrt_llm", tensors(**inputs)))


def test_live_ready_metadata_and_config(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.get_server_metadata().name == "lora-cache"
    models = {model.name: model.state for model in triton.get_model_repository_index().models}
    assert models == dict.fromkeys(["ensemble", "tensorrt_llm_bls", "tensorrt_llm"], "READY")
    assert all(triton.is_model_ready(name, "1") for name in models)
    assert not triton.is_model_ready("other") and not triton.is_model_ready("ensemble", "2")
    metadata = triton.get_model_metadata("ensemble", as_json=True)
    assert {"name": "lora_task_id", "datatype": "UINT64", "shape": ["-1", "1"]} in metadata["inputs"]
    assert {"name": "text_output", "datatype": "BYTES", "shape": ["-1", "-1"]} in metadata["outputs"]
    config = triton.get_model_config("tensorrt_llm", as_json=True)["config"]
    assert config["model_transaction_policy"] == {"decoupled": True} and config["max_batch_size"] == 1
    assert {"name": "input_ids", "data_type": "TYPE_INT32", "dims": ["-1"]} in config["input"]
    assert {"name": "lora_weights", "data_type": "TYPE_FP16", "dims": ["-1", "-1"], "optional": True} in config["input"]
    assert {"name": "cum_log_probs", "data_type": "TYPE_FP32", "dims": ["-1"]} in config["output"]
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*no model 'other'"):
        triton.get_model_config("other")


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_text_includes_the_prompt_unless_excluded(triton, client, model):
    expected = client.generate(PROMPT, sampling=Sampling(max_tokens=8)).text
    result = triton.infer(model, text_inputs(), request_id="first")
    assert text_of(result) == PROMPT + expected != PROMPT
    assert (result.get_response().id, result.get_response().model_name) == ("first", model)
    assert text_of(triton.infer(model, text_inputs(exclude_input_in_output=True))) == expected


def test_tokens_log_probabilities_and_counts(triton, client):
    expected = client.generate(PROMPT_IDS, sampling=exactly(6))
    flags = dict.fromkeys(["return_log_probs", "return_num_input_tokens", "return_num_output_tokens"], True)
    inputs = tensors(input_ids=[*PROMPT_IDS, 0, 0], input_lengths=3, request_output_len=6, pad_id=0, **flags)
    result = triton.infer("tensorrt_llm", inputs)
    assert ids_of(result) == PROMPT_IDS + expected.token_ids
    assert result.as_numpy("output_log_probs").tolist() == [[expected.logprobs]]
    assert result.as_numpy("cum_log_probs").tolist() == [[np.float32(sum(expected.logprobs))]]
    assert [result.as_numpy(f"num_{side}_tokens").tolist() for side in ("input", "output")] == [[[3]], [[6]]]
    wanted = [InferRequestedOutput(name) for name in ("sequence_index", "output_ids", "context_logits")]
    outputs = triton.infer("tensorrt_llm", inputs, outputs=wanted).get_response().outputs
    assert [output.name for output in outputs] == ["output_ids", "sequence_index"]


@pytest.mark.parametrize(
    ("inputs", "sampling"),
    [
        ({"temperature": 2.0}, None),
        ({"runtime_top_k": 1, "runtime_top_p": 0.5}, None),
        ({"runtime_top_k": 50, "temperature": 0.0}, None),
        ({"runtime_top_k": 50}, {"temperature": 1, "top_k": 50, "seed": 0}),
        ({"runtime_top_p": 0.75, "temperature": 0.5, "seed": 7}, {"temperature": 0.5, "top_p": 0.75, "seed": 7}),
        ({"runtime_top_p": 1.0, "random_seed": 2**64 - 1}, {"temperature": 1, "seed": 2**64 - 1}),
        ({"repetition_penalty": 0.25}, {"repetition_penalty": 0.25}),
        ({"presence_penalty": -2.0}, {"presence_penalty": -2}),
        ({"frequency_penalty": -2.0}, {"frequency_penalty": -2}),
    ],
)
def test_sampling(triton, client, inputs, sampling):
    greedy = client.generate(PROMPT_IDS, sampling=exactly(12)).token_ids
    expected = client.generate(PROMPT_IDS, sampling=exactly(12, **sampling or {})).token_ids
    assert generate_ids(triton, end_id=-1, **inputs) == expected
    assert (expected == greedy) == (sampling is None)


def test_the_end_token_is_left_out(triton):
    whole = generate_ids(triton, end_id=-1)
    end = next(index for index in range(2, 12) if whole[index] not in whole[:index])
    assert generate_ids(triton, end_id=whole[end]) == whole[:end]
    for name in ("min_tokens", "min_length"):
        assert len(generate_ids(triton, end_id=whole[end], **{name: end + 2})) >= end + 2
    assert generate_ids(triton, end_id=whole[0])[0] != whole[0]  # at least one token, by default
    assert generate_ids(triton, end_id=whole[0], min_tokens=0) == []


def test_special_tokens_end_an_answer(triton, client):
    def length(**inputs):
        inputs = text_inputs(max_tokens=1000, top_p=1.0, temperature=100.0, return_num_output_tokens=True, **inputs)
        return triton.infer("ensemble", inputs).as_numpy("num_output_tokens").item()

    end = client.generate(PROMPT, sampling=exactly(1000, temperature=100, seed=0)).token_ids.index(EOS)
    assert length() == end
    assert length(end_id=-1) == 1000
    assert length(end_id=-1, stop_words=["</s>"]) == end + 1


@pytest.mark.parametrize("streaming", [False, True])
def test_stop_words_are_kept(triton, client, streaming):
    whole = generate_ids(triton, end_id=-1)
    table = np.array([[[whole[1], 0, *whole[4:7], 0], [2, 5, -1, -1, -1, -1]]], np.int32)
    inputs = {"input_ids": PROMPT_IDS, "request_output_len": 10**9, "end_id": -1, "exclude_input_in_output": True}
    results = streamed(triton, "tensorrt_llm", tensors(**inputs, stop_words_list=table, streaming=streaming))
    assert [token_id for result in results for token_id in ids_of(result)] == whole[:7]
    assert_drains(client)

    text = client.generate(PROMPT, sampling=exactly(40)).text
    word = next(character for character in text[3:] if character.isascii())
    inputs = text_inputs(
        max_tokens=40, end_id=-1, stop_words=["", word], exclude_input_in_output=True, stream=streaming
    )
    assert "".join(map(text_of, streamed(triton, "ensemble", inputs))) == text[: text.index(word) + 1] != text


def test_what_is_not_served_may_be_sent_switched_off(triton):
    off = {"beam_width": 1, "num_return_sequences": 1, "len_penalty": 1.0, "return_context_logits": False}
    no_words = np.array([[[0], [-1]]], np.int32)
    empty = {"bad_words_list": no_words, "stop_words_list": no_words, "embedding_bias": np.zeros((1, 0), np.float32)}
    older_type = {"request_output_len": np.array([[12]], np.uint32)}
    assert generate_ids(triton, stop=False, **off, **empty, **older_type) == generate_ids(triton)
    with_blanks = text_inputs(bad_words="", stop_words="", length_penalty=1.0)
    assert text_of(triton.infer("ensemble", with_blanks)) == text_of(triton.infer("ensemble", text_inputs()))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"beam_width": 2}, "'beam_width', unless it is 1"),
        ({"num_return_sequences": 2}, "'num_return_sequences'"),
        ({"bad_words": ["no"]}, "'bad_words'"),
        ({"return_context_logits": True}, "'return_context_logits'"),
        ({"runtime_top_k": 5}, "does not support the input 'runtime_top_k'"),
        ({"max_tokens": 0}, "at least 1"),
        ({"max_tokens": 1.5}, "'max_tokens' must have the datatype INT32"),
        ({"max_tokens": [1, 2]}, r"shape \[1, 1\], not \[1, 2\]"),
        ({"text_input": np.array([["a"], ["b"]], object)}, "request of its own"),
        ({"text_input": b"\xff"}, "text_input is not UTF-8"),
        ({"text_input": ""}, "the prompt is empty"),
        ({"stop_words": ["a"] * 65}, "stop_words may have 64"),
        ({"seed": 1, "random_seed": 2}, "different values"),
        ({"top_p": float("nan")}, "top_p must be"),
        ({"stream": True}, "needs ModelStreamInfer"),
        ({"stop": True}, "needs the id"),
        ({"lora_task_id": 1, "lora_weights": np.ones((1, 1, 8), np.float16)}, "must come together"),
    ],
)
def test_refusals(triton, inputs, words):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{words}"):
        triton.infer("ensemble", text_inputs(**inputs))


def test_more_refusals(triton):
    for inputs, words in [
        ({"input_lengths": 4}, "input_lengths is 4"),
        ({"input_ids": [259]}, "token id"),
        ({"stop_words_list": np.array([[[5, 6], [3, -1]]], np.int32)}, "rising offsets"),
        ({"bad_words_list": np.array([[[0], [1]]], np.int32)}, "'bad_words_list'"),
    ]:
        with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{words}"):
            generate_ids(triton, **inputs)
    with pytest.raises(InferenceServerException, match="needs the input 'max_tokens'"):
        triton.infer("ensemble", tensors(text_input="a"))
    with pytest.raises(InferenceServerException, match="no output 'output_ids'"):
        triton.infer("ensemble", text_inputs(), outputs=[InferRequestedOutput("output_ids")])
    with pytest.raises(InferenceServerException, match="shared memory"):
        triton.infer("ensemble", [tensors(max_tokens=1)[0].set_shared_memory("region", 4)])


def typed_request():
    request = service_pb2.ModelInferRequest(model_name="ensemble")
    for name, datatype, contents in [
        ("text_input", "BYTES", {"bytes_contents": [PROMPT.encode()]}),
        ("max_tokens", "INT32", {"int_contents": [8]}),
        ("top_p", "FP32", {"fp32_contents": [0.5]}),
        ("seed", "UINT64", {"uint64_contents": [3]}),
        ("exclude_input_in_output", "BOOL", {"bool_contents": [True]}),
    ]:
        request.inputs.add(name=name, datatype=datatype, shape=[1, 1], contents=contents)
    return request


def test_typed_contents(triton, server):
    typed = InferResult(service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelInfer(typed_request()))
    raw = triton.infer("ensemble", text_inputs(top_p=0.5, seed=3, exclude_input_in_output=True))
    assert text_of(typed) == text_of(raw) != ""


@pytest.mark.parametrize(
    ("tensor", "raw", "words"),
    [
        ({"datatype": "INT32", "shape": [1, 2]}, b"1234", "do not make the shape"),
        ({"datatype": "INT32", "shape": [1, 1]}, b"123", "cannot read the input 'x'"),
        ({"datatype": "INT32", "shape": [-1, -1]}, b"1234", "not a shape"),
        ({"datatype": "INT32", "shape": [0, 2**62, 2**62]}, b"", "cannot read the input 'x'"),
        ({"datatype": "BYTES", "shape": [1, 1]}, b"\5\0\0\0ab", "cut short"),
        ({"datatype": "TEXT"}, b"", "no datatype 'TEXT'"),
        ({"datatype": "FP16", "shape": [1, 1]}, None, "raw_input_contents"),
        ({"datatype": "INT8", "shape": [1, 1], "contents": {"int_contents": [300]}}, None, "cannot read"),
        ({"datatype": "INT8", "shape": [1, 1], "contents": {"int_contents": [3]}}, b"3", "both typed and raw"),
    ],
)
def test_malformed_tensors(server, tensor, raw, words):
    request = service_pb2.ModelInferRequest(model_name="ensemble", inputs=[{"name": "x", **tensor}])
    request.raw_input_contents.extend([] if raw is None else [raw])
    with pytest.raises(grpc.RpcError, match=words) as refusal:
        service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelInfer(request)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("step", [1, -1])
def test_the_messages_load_beside_tritonclients(step):
    modules = ["server.kserve.kserve_pb2", "tritonclient.grpc"][::step]
    code = f"import sys, {', '.join(modules)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
