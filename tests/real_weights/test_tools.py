"""A tool call's round trip on real weights and real templates, through a server and OpenAI's own client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.server.http.clients import openai_client
from tests.support.serving import serving
from tests.support.tools import tool

pytestmark = pytest.mark.timeout(3600)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [tool("get_weather", CITY, description="Gets the current weather in a city.")]
QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}
MARKER = re.compile(r"</?think>|</?tool_call>|<\|")


@pytest.mark.parametrize(
    ("model", "thinking"),
    [("HuggingFaceTB/SmolLM3-3B", (False, True)), ("ibm-granite/granite-3.1-1b-a400m-instruct", (False,))],
)
def test_a_call_its_result_and_the_final_answer(model, thinking):
    cases = list(product(thinking, (False, True)))
    with serving(model, device_cache="512MiB", max_model_len=2048) as server, openai_client(server) as api:
        api = api.with_options(timeout=1800)
        with ThreadPoolExecutor(len(cases)) as threads:  # The cases share their steps, which saves minutes on a CPU.
            trips = list(threads.map(lambda case: round_trip(api, model, *case), cases))

    for (thinks, streams), (first, last) in zip(cases, trips, strict=True):
        print(f"\n{model}, thinking {thinks}, streamed {streams}: {last.message.content!r}")
        (call,) = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        assert (last.finish_reason, last.message.tool_calls or None) == ("stop", None)
        assert "17" in last.message.content
        assert bool(getattr(first.message, "reasoning", None)) == thinks
        assert not MARKER.search((first.message.content or "") + last.message.content)


def round_trip(api, model, thinks, streams):
    """Returns the choice that has the call, and the one that follows its result."""

    def ask(*messages):
        options = {"model": model, "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 700}
        options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": thinks}}
        if not streams:
            return api.chat.completions.create(**options).choices[0]
        with api.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    first = ask(QUESTION)
    assert first.message.tool_calls, first
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": '{"temperature_celsius": 17}'}
    return first, ask(QUESTION, first.message, result)
