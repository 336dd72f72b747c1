"""/v1/responses through OpenAI's and LangChain's own clients. The chat completions and transformers are the oracles."""

import contextlib
import json
import shutil
from typing import Literal

import openai
import pytest
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
from transformers import AutoTokenizer

from lora_cache import Completion, FinishReason, ToolCall
from lora_cache.engine import handle_of
from server.http.openai.responses.output import Output
from server.http.openai.responses.request import ResponseRequest
from tests.server.http.clients import openai_client, start_post, web_client
from tests.support.serving import assert_drains, fronts_of, serving, wait_for_requests
from tests.support.tiny import CHAT_TEMPLATE, EOS, make_adapter
from tests.support.tools import ID_OF, NOTE, QUESTION, tool

ASKED = {"model": "qwen", "input": "Will it rain?"}
NO_THINKING = {"reasoning": {"effort": "none"}}
NOTE_TOOL = {"type": "function", "name": "note", "parameters": NOTE, "strict": True}
TEMPLATES = {
    "efforts": "{{ reasoning_effort }}" + CHAT_TEMPLATE,
    "thinker": CHAT_TEMPLATE + "{# </think> #}<think>",
}
EVENT = TypeAdapter(ResponseStreamEvent)


class Weather(BaseModel):
    """Gives the forecast."""

    city: Literal["Oslo", "Zürich"]
    days: int = Field(ge=1, le=7)


@pytest.fixture(scope="module")
def served(tool_model, tmp_path_factory):
    """Serves "qwen", its adapter "tuned", and an adapter for each of the other templates."""
    adapter = make_adapter(tmp_path_factory.mktemp("adapter"), tool_model)
    with serving(tool_model, served_model_name="qwen") as server, openai_client(server) as server.api:
        server.client.upload_adapter(adapter, name="tuned")
        for name, text in TEMPLATES.items():
            folder = shutil.copytree(adapter, tmp_path_factory.mktemp(name), dirs_exist_ok=True)
            (folder / "chat_template.jinja").write_text(text)
            server.client.upload_adapter(folder, name=name)
        with web_client(server) as server.web:
            yield server


def parsed(served, stream, seed=1, extra=None, **others):
    """Returns the response that OpenAI's client has parsed, from one reply or from a stream."""
    options = ASKED | NO_THINKING | {"max_output_tokens": 2000, "extra_body": {"seed": seed} | (extra or {})} | others
    if not stream:
        return served.api.responses.parse(**options)
    with served.api.responses.stream(**options) as events:
        return events.get_final_response()


def checked_response(served, stream, **body):
    """Holds the reply to OpenAI's own types, which its client does not do, and a stream's deltas to its end."""
    reply = served.web.post("/v1/responses", json=ASKED | body | {"stream": stream})
    assert reply.status_code == 200, reply.text
    if not stream:
        return Response.model_validate(reply.json())
    blocks = [block.split("\n") for block in reply.text.strip().split("\n\n")]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[0].response.output) == ("response.created", [])
    assert events[-1].type == f"response.{response.status}"
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in deltas} <= {item.id}
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in deltas) == whole
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_the_text_and_the_usage_are_those_of_a_chat_completion(served, stream):
    same = {"model": "tuned", "temperature": 0}
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    chat = served.api.chat.completions.create(**same, messages=messages, max_tokens=20)
    sent = {"instructions": "Be brief.", "max_output_tokens": 20, "metadata": {"order": "7"}, "store": False}
    response = checked_response(served, stream, **same, **sent)
    assert response.output_text == chat.choices[0].message.content != ""
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 20)
    assert response.usage.input_tokens_details.cached_tokens > 0
    assert response.system_fingerprint == chat.system_fingerprint
    assert {name: getattr(response, name) for name in same | sent} == same | sent
    empty = checked_response(served, stream, logit_bias={EOS: 100})
    assert (empty.status, empty.output[0].content[0].text) == ("completed", "")


@pytest.mark.parametrize("stream", [False, True])
def test_openai_parses_a_schema_and_sends_the_answer_back(served, stream):
    responses = [parsed(served, stream, seed, text_format=Weather) for seed in range(4)]
    assert len({response.output_parsed.days for response in responses}) > 1
    assert parsed(served, stream, input=[*QUESTION, *responses[0].output, *QUESTION], text_format=Weather).output_parsed
    text = checked_response(
        served, stream, text={"format": {"type": "json_object"}}, max_output_tokens=1, **NO_THINKING
    )
    assert text.output_text == "{"


@pytest.mark.parametrize("stream", [False, True])
def test_openai_gets_calls_and_sends_their_results_back(served, stream):
    tools = [openai.pydantic_function_tool(Weather), NOTE_TOOL]
    only_weather = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "Weather"}]}
    calls = parsed(served, stream, extra={"logit_bias": {EOS: 3}}, tools=tools, tool_choice=only_weather).output
    assert {type(call.parsed_arguments) for call in calls} == {Weather}
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain."} for call in calls]
    named = {"type": "function", "name": "note"}
    (call,) = parsed(served, stream, input=[*QUESTION, *calls, *results], tools=tools, tool_choice=named).output
    assert call.name == "note" and call.parsed_arguments.keys() <= {"text"}
    options = {"tools": [NOTE_TOOL], "tool_choice": "required", "parallel_tool_calls": False, "seed": 1, **NO_THINKING}
    assert [item.type for item in checked_response(served, stream, **options).output] == ["function_call"]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_an_item_of_its_own_and_its_tokens_are_counted(served, stream):
    schema = {"format": {"type": "json_schema", "name": "answer", "schema": {"const": 42}}}
    options = {"model": "thinker", "text": schema, "seed": 1, "max_output_tokens": 2000}
    bias = {"logit_bias": {ID_OF["</think>"]: 3}}
    response = checked_response(served, stream, **options, **bias)
    chat = {"model": "thinker", "messages": QUESTION, "seed": 1, "structured_outputs": {"json": {"const": 42}}}
    (choice,) = served.web.post("/v1/chat/completions", json=chat | bias | {"return_token_ids": True}).json()["choices"]
    thought, message = response.output
    assert (thought.content[0].text, json.loads(message.content[0].text)) == (choice["message"]["reasoning"], 42)
    assert response.usage.output_tokens_details.reasoning_tokens == choice["token_ids"].index(ID_OF["</think>"]) + 1
    cut = checked_response(served, stream, **options | {"max_output_tokens": 5})
    assert [(item.type, item.status) for item in cut.output] == [("reasoning", "incomplete")]
    assert cut.usage.output_tokens_details.reasoning_tokens == 5


def test_an_effort_reaches_a_template_that_reads_it(served):
    def input_tokens(effort):
        response = checked_response(served, False, model="efforts", reasoning={"effort": effort}, max_output_tokens=1)
        return response.usage.input_tokens

    assert input_tokens("minimal") - input_tokens("low") == len("minimal") - len("low")


def test_items_become_the_chat_that_transformers_would_render(served, tool_model):
    def call(number):
        return {
            "type": "function_call",
            "call_id": f"c{number}",
            "name": "note",
            "arguments": f'{{"text": "{number}"}}',
        }

    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text} for text in "ab"]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        call(1),
        call(2),
        {"type": "function_call_output", "call_id": "c1", "output": "one"},
        {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "two"}]},
    ]
    calls = [{"function": {"name": "note", "arguments": {"text": text}}} for text in "12"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]
    expected = AutoTokenizer.from_pretrained(tool_model).apply_chat_template(
        messages, [tool("note", NOTE, strict=True)], add_generation_prompt=True, return_dict=False
    )
    generation = served.engine.submit(ResponseRequest.parse(ASKED | {"input": items, "tools": [NOTE_TOOL]}).chat())
    generation.cancel()
    assert generation.prompt_ids == expected


def test_text_on_both_sides_of_parallel_calls_makes_two_messages():
    output, calls = Output(), [ToolCall(id=each, name="note", arguments="{}") for each in "ab"]
    for delta in (Completion(text="Be"), Completion(text="fore", tool_calls=calls), Completion(text="After")):
        output.add(delta)
    output.add(Completion(finish_reason=FinishReason.TOOL_CALLS))
    assert [item.get("call_id") or item["content"][0]["text"] for item in output.items] == ["Before", "a", "b", "After"]


@pytest.mark.parametrize("streaming", [False, True])
def test_langchain(served, streaming):
    model = ChatOpenAI(
        model="qwen",
        base_url=f"{served.http_url}/v1",
        api_key="unused",
        http_client=served.web,
        use_responses_api=True,
        streaming=streaming,
        extra_body={"seed": 1},
        **NO_THINKING,
    )
    assert isinstance(model.with_structured_output(Weather).invoke(QUESTION), Weather)
    calling = model.bind_tools([Weather], tool_choice="Weather")
    (call,) = (answer := calling.invoke(QUESTION)).tool_calls
    assert Weather(**call["args"])
    assert calling.invoke([*QUESTION, answer, ToolMessage("Rain.", tool_call_id=call["id"])]).tool_calls


@pytest.mark.parametrize(
    ("change", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "needs state"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "needs state"),
        ({"prompt": {"id": "pmpt_1"}, "input": None}, "prompt", "needs state"),
        ({"store": True}, "store", "needs state"),
        ({"background": True}, "background", "needs state"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "needs state"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "'web_search_call'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0].encrypted_content", "not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "only text"),
        ({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id", "required"),
        ({"input": ["Hi"]}, "input[0]", "JSON object"),
        ({"input": []}, "input", "empty"),
        ({"input": "\ud800"}, None, "surrogate"),
        ({"input": "a" * 5000}, None, "prompt is too long"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "'file_search'"),
        ({"tools": [NOTE_TOOL], "tool_choice": {"type": "function", "name": "other"}}, None, "'other'"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema", "required"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {"const": 1}}}}}, None, "not"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "not supported"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "no reasoning_effort"),
        ({"reasoning": {"summary": "detailed"}}, "reasoning.summary", "not supported"),
        ({"model": "thinker", **NO_THINKING}, "reasoning.effort", "no enable_thinking"),
        ({"chat_template_kwargs": {"enable_thinking": True}, **NO_THINKING}, "reasoning.effort", "contradicts"),
        ({"include": ["message.output_text.logprobs"]}, "include", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "from 1"),
        ({"metadata": {"a": float("nan")}}, "metadata", "not valid JSON"),
    ],
)
def test_a_refusal_names_its_cause(served, change, param, cause):
    for stream in (False, True):
        reply = served.web.post("/v1/responses", content=json.dumps(ASKED | change | {"stream": stream}))
        error = reply.json()["error"]
        assert (reply.status_code, error["param"], cause in error["message"]) == (400, param, True), error


def test_a_stored_response_or_an_unknown_model_is_not_found(served):
    for call in (served.api.responses.retrieve, served.api.responses.delete, served.api.conversations.retrieve):
        with pytest.raises(openai.NotFoundError, match="needs state"):
            call("resp_1")
    with pytest.raises(openai.NotFoundError, match="gone"):
        served.api.responses.create(model="gone", input="Hi", stream=True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(server, base, stream):
    body = {"model": base, "input": "Hi", "ignore_eos": True, "stream": stream}
    with start_post(server, "/v1/responses", json.dumps(body).encode()):
        wait_for_requests(server.client, running=1)
    assert_drains(server.client)


def test_a_stream_that_is_cut_off_ends_with_an_error(server, base):
    with fronts_of(server.engine) as own:
        api = openai_client(own)
        events = api.responses.create(model=base, input="Hi", stream=True, extra_body={"ignore_eos": True})
    with api, pytest.raises(openai.APIError, match="shut down"):
        list(events)


@pytest.mark.parametrize("cause", ["cancelled", "shut down"])
def test_an_error_event_has_the_next_sequence_number(server, base, cause):
    with contextlib.ExitStack() as held:
        with fronts_of(server.engine) as own:
            body = {"model": base, "input": "Hi", "stream": True, "ignore_eos": True}
            reply = held.enter_context(held.enter_context(web_client(own)).stream("POST", "/v1/responses", json=body))
            if cause == "cancelled":
                loop = handle_of(server.engine)._loop
                for job in loop.call(lambda _: [*loop.jobs_of("")]):
                    job.generation.cancel()
                reply.read()
        lines = reply.read().decode().splitlines()
    events = [EVENT.validate_json(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert events[-1].type == "error" and cause in events[-1].message
    assert [event.sequence_number for event in events] == list(range(len(events)))
