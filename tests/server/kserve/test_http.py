"""Triton Inference Server's HTTP routes, with the requests that NVIDIA's guides send with curl."""

import json

import pytest

from server.context import ServerContext
from server.fronts import Fronts
from tests.server.http.clients import start_post, web_client
from tests.server.kserve.calls import ENDLESS, MISS, PROMPT, text_inputs, text_of
from tests.support.serving import assert_drains, fronts_of, wait_for_requests
from tests.support.tiny import peft_greedy

GENERATE, STREAM = "/v2/models/ensemble/generate", "/v2/models/ensemble/generate_stream"
REQUEST = {"text_input": PROMPT, "max_tokens": 8}


@pytest.fixture
def web(server, adapter_folders):
    server.client.upload_adapter(adapter_folders[0], lora_task_id=2**64 - 1)
    with web_client(server) as web:
        yield web


def events_of(reply):
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    return [json.loads(line.removeprefix("data: ")) for line in reply.iter_lines() if line]


def test_inputs_at_the_top_or_under_parameters_give_what_grpc_does(web, triton):
    sampling = {"lora_task_id": 2**64 - 1, "temperature": 0.5, "top_k": 10, "end_id": 2, "pad_id": 2}
    text = text_of(triton.infer("ensemble", text_inputs(**sampling)))
    nested = {"max_tokens": 8, "bad_words": [""], "stop_words": [""], "stream": False} | sampling
    for path, body in (
        (GENERATE, REQUEST | {"bad_words": "", "stop_words": ""} | sampling),
        (GENERATE, REQUEST | {"bad_words": [], "stop_words": [], "seed": None} | sampling),
        ("/v2/models/ensemble/versions/1/generate", {"text_input": PROMPT, "parameters": nested}),
    ):
        # curl's -d calls its data a form.
        reply = web.post(path, content=json.dumps(body), headers={"content-type": "application/x-www-form-urlencoded"})
        assert reply.json() == {"model_name": "ensemble", "model_version": "1", "text_output": text}


def test_token_ids_equal_peft_and_a_single_value_has_no_array(web, long_model, adapter_folders):
    token_ids, logprobs = peft_greedy(long_model, adapter_folders[0], [5, 80, 200], 6)
    body = {"input_ids": [5, 80, 200], "request_output_len": 6, "lora_task_id": 2**64 - 1, "return_log_probs": True}
    reply = web.post("/v2/models/tensorrt_llm/generate", json=body).json()
    assert (reply["output_ids"], reply["sequence_length"]) == ([5, 80, 200, *token_ids], 9)
    assert reply["output_log_probs"] == pytest.approx(logprobs, abs=1e-4)
    assert reply["cum_log_probs"] == pytest.approx(sum(logprobs), abs=1e-3)
    stopped = web.post("/v2/models/tensorrt_llm/generate", json=body | {"stop_words_list": [token_ids[0], 1]}).json()
    assert stopped["output_ids"] == [5, 80, 200, token_ids[0]]


def test_a_stream_has_the_answer_without_the_prompt(web):
    body = REQUEST | {"id": "42", "max_tokens": 300, "end_id": -1}
    whole = web.post(GENERATE, json=body).json()
    events = events_of(web.post(STREAM, json=body | {"stream": True}))
    assert PROMPT + "".join(event["text_output"] for event in events) == whole["text_output"]
    assert {event["id"] for event in events} == {"42"}
    assert events_of(web.post(STREAM, json=body)) == [whole]


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"lora_task_id": 7}, 404, MISS.format(7)),
        ({"lora_task_id": -1}, 400, "lora_task_id"),
        ({"lora_task_id": "7"}, 400, "lora_task_id"),
        ({"lora_task_id": 2**64}, 400, "64-bit"),
        ({"lora_weights": [0.5]}, 400, "upload the adapter"),
        ({"max_tokens": None}, 400, "needs the input 'max_tokens'"),
        ({"max_tokens": "8"}, 400, "INT32"),
        ({"parameters": {"max_tokens": 9}}, 400, "another in parameters"),
        ({"parameters": [1]}, 400, "JSON objects"),
        ({"parameters": {"max_new_tokens": 9}}, 400, "'max_new_tokens'"),
        ({"text_input": ["a", "b"]}, 400, "a request of its own"),
        ({"text_input": "\ud800"}, 400, "surrogate"),
        ({"text_input": 5}, 400, "BYTES"),
        ({"stop_words": [["a"]]}, 400, "flat array"),
        ({"stop": ["a"]}, 400, "stop_words"),
        ({"bad_words": "rude"}, 400, "'bad_words'"),
        ({"temperature": float("nan"), "top_k": 2}, 400, "temperature"),
        ({"id": "x" * 2000}, 400, "1,024"),
    ],
)
def test_a_refusal_is_one_string_with_its_own_status(web, change, status, cause):
    for path in (GENERATE, STREAM):
        reply = web.post(path, content=json.dumps(REQUEST | change))
        assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text


def test_wrong_routes(web):
    for path, body, status, cause in (
        (GENERATE, REQUEST | {"stream": True}, 400, "/generate_stream"),
        ("/v2/models/other/generate", REQUEST, 404, "ensemble"),
        ("/v2/models/ensemble/versions/2/generate", REQUEST, 404, "only version 1"),
        ("/v2/models/ensemble/infer", REQUEST, 404, "has no POST"),
    ):
        reply = web.post(path, json=body)
        assert (reply.status_code, cause in reply.json()["error"]) == (status, True)


@pytest.mark.parametrize("path", [GENERATE, STREAM])
def test_a_disconnect_cancels(server, path):
    with start_post(server, path, json.dumps(REQUEST | ENDLESS | {"stream": path == STREAM}).encode()):
        wait_for_requests(server.client, running=1)
    assert_drains(server.client)


def test_health_needs_no_key_and_follows_the_start_and_the_drain(server):
    paths = ("health/live", "health/ready", "models/ensemble/ready", "models/ensemble/versions/1/ready")
    with Fronts("127.0.0.1", 0, http_port=0, context=ServerContext()) as loading, web_client(loading) as web:
        assert [web.get(f"/v2/{path}").status_code for path in paths] == [200, 503, 503, 503]
        assert "loading" in web.post(GENERATE, json=REQUEST).json()["error"]
    with fronts_of(server.engine, api_key="secret") as own, web_client(own) as web:
        assert [web.get(f"/v2/{path}").status_code for path in (*paths, "models/other/ready")] == [200] * 4 + [404]
        assert web.post(GENERATE, json=REQUEST).status_code == 401
        own.fronts.drain(0)
        assert [web.get(f"/v2/{path}").status_code for path in paths] == [200, 503, 503, 503]


def test_a_stream_that_is_cut_off_ends_with_an_error_event(server):
    with web_client(server) as web:
        with fronts_of(server.engine) as own:
            request = web.build_request("POST", own.http_url + STREAM, json=REQUEST | ENDLESS | {"stream": True})
            reply = web.send(request, stream=True)
        *answers, last = events_of(reply)
    assert all("text_output" in each for each in answers) and "shut down" in last["error"]
