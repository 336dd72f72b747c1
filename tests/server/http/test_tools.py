"""Schemas, tools and reasoning through OpenAI's and LangChain's own clients, and through gRPC and Python."""

import json
import shutil
from typing import Literal

import openai
import pytest
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from lora_cache import Chat, InvalidArgumentError, OutputFormat, Sampling
from tests.server.http.clients import openai_client, refusal, web_client
from tests.support.serving import serving
from tests.support.tiny import CHAT_TEMPLATE, EOS, make_adapter
from tests.support.tools import ID_OF, QUESTION, TOOLS, template_without_calls, tool

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer warnings")

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


class Place(BaseModel):
    city: Literal["Oslo", "Zürich"]


class Weather(BaseModel):
    """Gives the forecast."""

    place: Place
    days: int = Field(ge=1, le=7)


@pytest.fixture(scope="module")
def served(tool_model, tmp_path_factory):
    """Serves "qwen", and its adapters "granite", whose template has another format, and "plain", whose has none."""
    adapter = make_adapter(tmp_path_factory.mktemp("adapter"), tool_model)
    with serving(tool_model, served_model_name="qwen") as server, openai_client(server) as server.api:
        for name, text in (("granite", template_without_calls("Use <|tool_call|>.")), ("plain", CHAT_TEMPLATE)):
            folder = shutil.copytree(adapter, tmp_path_factory.mktemp(name), dirs_exist_ok=True)
            (folder / "chat_template.jinja").write_text(text)
            server.client.upload_adapter(folder, name=name)
        with web_client(server) as server.web:
            yield server


def options(**others):
    return {"model": "qwen", "messages": QUESTION, "seed": 1, "max_tokens": 900, "extra_body": NO_THINKING} | others


def ask(served, stream, **others):
    """Returns the completion that OpenAI's client has parsed, from one reply or from a stream."""
    if not stream:
        return served.api.chat.completions.parse(**options(**others))
    with served.api.chat.completions.stream(**options(**others)) as events:
        return events.get_final_completion()


@pytest.mark.parametrize("stream", [False, True])
def test_openai_parses_each_choice_as_the_model(served, stream):
    choices = ask(served, stream, response_format=Weather, n=6).choices
    assert [type(choice.message.parsed) for choice in choices] == [Weather] * 6
    assert len({choice.message.parsed.days for choice in choices}) > 1
    assert ask(served, stream, response_format=Place, messages=[*QUESTION, choices[0].message, *QUESTION]).choices
    with pytest.raises(openai.LengthFinishReasonError):
        ask(served, stream, response_format=Weather, max_tokens=5)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["qwen", "granite"])
def test_openai_gets_parallel_calls_and_sends_their_results_back(served, model, stream):
    sent = {"model": model, "tools": [openai.pydantic_function_tool(Weather)]}
    choices = ask(served, stream, **sent, tool_choice="required", n=12, logit_bias={EOS: 3}, max_tokens=2500).choices
    for choice in choices:
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        assert {type(call.function.parsed_arguments) for call in choice.message.tool_calls} == {Weather}
    message = max((choice.message for choice in choices), key=lambda message: len(message.tool_calls))
    assert len({call.id for call in message.tool_calls}) > 1
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in message.tool_calls]
    history = options(messages=[*QUESTION, message, *results], max_tokens=1, extra_body={"return_token_ids": True})
    prompt_ids = served.api.chat.completions.create(**history | sent).prompt_token_ids
    prompt = served.web.post("/detokenize", json={"model": model, "tokens": prompt_ids}).json()["prompt"]
    assert prompt.count('{"name": "Weather", "arguments": {"place"') == prompt.count("Rain.") == len(results)


def test_a_history_is_rendered_as_transformers_does(served, tool_model):
    said = {"role": "assistant", "content": None, "reasoning": "Let me look.", "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Rain."}]}
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    plain = [said | {"reasoning_content": "Let me look.", "tool_calls": [call]}, result | {"content": "Rain."}]
    expected = AutoTokenizer.from_pretrained(tool_model).apply_chat_template(
        [*QUESTION, *plain], TOOLS, add_generation_prompt=True, return_dict=False
    )
    reply = served.web.post("/tokenize", json={"messages": [*QUESTION, said, result], "tools": TOOLS})
    assert reply.json()["tokens"] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_apart_from_the_content_and_a_cut_call_is_text(served, stream):
    def message(**others):
        reply = served.api.chat.completions.create(**options(**others), stream=stream)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        parts = [(choice.delta if stream else choice.message).model_dump() for choice in choices]
        names = ("reasoning", "reasoning_content", "content")
        assert not any(part["tool_calls"] for part in parts)
        return *("".join(part.get(name) or "" for part in parts) for name in names), choices[-1].finish_reason

    thinking = {ID_OF["<think>"]: 100, ID_OF["</think>"]: 99}
    extra = {"structured_outputs": {"choice": ["yes"]}}
    reasoning, alias, content, reason = message(logit_bias=thinking, frequency_penalty=2, extra_body=extra)
    assert (reasoning, content, reason) == (alias, "yes", "stop")
    assert message(logit_bias={ID_OF["<think>"]: 100}, max_tokens=3, extra_body={})[1:] == ("<think>" * 2, "", "length")
    cut = message(tools=TOOLS, tool_choice=tool("weather"), max_tokens=30)
    assert cut[2].startswith("<tool_call>") and cut[3] == "length"


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(served, method):
    structured = langchain(served).with_structured_output(Weather, method=method)
    assert isinstance(structured.invoke("Will it rain?"), Weather)
    assert isinstance(list(structured.stream("Will it rain?"))[-1], Weather)


def test_langchain_binds_tools(served):
    # The bias makes this random model choose to call.
    model = langchain(served, logit_bias={ID_OF["<tool_call>"]: 100})
    bound = model.bind_tools([Weather], strict=True, parallel_tool_calls=False)
    answer, (first, *rest) = bound.invoke("Will it rain?"), bound.stream("Will it rain?")
    (call,), (streamed,) = answer.tool_calls, sum(rest, first).tool_calls
    assert Weather(**call["args"]) == Weather(**streamed["args"])
    history = [("user", "Will it rain?"), answer, ToolMessage("Rain.", tool_call_id=call["id"])]
    last = langchain(served, logit_bias={EOS: 100}).bind_tools([Weather]).invoke(history)
    assert (last.tool_calls, last.response_metadata["finish_reason"]) == ([], "stop")


def langchain(served, **others):
    connection = {"base_url": f"{served.http_url}/v1", "api_key": "unused", "http_client": served.web}
    return ChatOpenAI(model="qwen", seed=1, max_tokens=900, extra_body=NO_THINKING, **connection, **others)


def test_python_grpc_and_http_give_the_same_call(served):
    chat = Chat(QUESTION, tools=TOOLS, tool_choice=tool("weather"), **NO_THINKING)
    sampling = Sampling(temperature=1, seed=1, max_tokens=900)
    (expected,) = ask(served, False, tools=TOOLS, tool_choice=tool("weather")).choices[0].message.tool_calls
    for front in (served.engine, served.client):
        whole, deltas = front.generate(chat, sampling=sampling), list(front.stream(chat, sampling=sampling))
        calls = [*whole.tool_calls, *(call for delta in deltas for call in delta.tool_calls)]
        assert [(call.name, call.arguments) for call in calls] == [("weather", expected.function.arguments)] * 2
        assert (whole.text, whole.finish_reason, deltas[-1].finish_reason) == ("", "tool_calls", "tool_calls")
        history = [*QUESTION, whole.message(), {"role": "tool", "tool_call_id": calls[0].id, "content": "Rain."}]
        last = Sampling(output_format=OutputFormat(choice=["Yes."]), logit_bias={ID_OF["<think>"]: -100})
        assert front.generate(Chat(history, **NO_THINKING), sampling=last).text == "Yes."
        with pytest.raises(InvalidArgumentError, match=r"tools must be a list|tools\[0\] must be an object"):
            front.generate(Chat(QUESTION, tools="weather"))
        with pytest.raises(InvalidArgumentError, match="parallel_tool_calls must be True or False, not None"):
            front.generate(Chat(QUESTION, tools=TOOLS, parallel_tool_calls=None))


def test_completions_take_every_kind_of_format(served):
    def texts(**extra):
        sent = {"prompt": ["a", "b"], "n": 2, "max_tokens": 50, "logit_bias": {closing: 100}}
        return [each.text for each in served.api.completions.create(model="qwen", **sent, extra_body=extra).choices]

    (closing,) = served.web.post("/tokenize", json={"prompt": "}"}).json()["tokens"]
    kinds = {"json": {"const": 7}, "choice": ["7"], "regex": "7", "grammar": 'root ::= "7"'}
    for name, value in kinds.items():
        assert texts(structured_outputs={name: value}) == ["7"] * 4
    for extra in ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}):
        assert list(map(json.loads, texts(**extra))) == [{}] * 4


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"model": "plain", "tools": TOOLS}, "the adapter's chat template drops tools"),
        ({"tools": [{"type": "custom"}]}, "tools[0] is of type 'custom'"),
        ({"tools": [tool("a b")]}, "tools[0].function.name"),
        ({"tools": [tool("a", "text")]}, "tools[0].function.parameters must be a JSON schema"),
        ({"tools": [tool("a", {"type": "array"}, strict=True)]}, 'must be of type "object"'),
        ({"tools": TOOLS * 2}, "two tools are named 'weather'"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "'other', which is not one of the tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "needs a mode"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"messages": [{"role": "user", "tool_calls": [CALL]}]}, "in a message of the assistant"),
        ({"messages": [{"role": "assistant", "tool_calls": [tool("a", arguments="{")]}]}, "is not valid JSON"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "json_schema.schema is required"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "cannot both be set"),
        ({"structured_outputs": {"json": {"uniqueItems": True}}, "stream": True}, "uniqueItems"),
    ],
)
def test_a_refusal_names_its_cause(served, sent, cause):
    status, message = refusal(
        served.web.post("/v1/chat/completions", json={"model": "qwen", "messages": QUESTION} | sent)
    )
    assert status == 400 and cause in message
