"""Each family's format: the grammar allows what the real template writes, and the reader reads that back."""

import json
import random
import re
from itertools import pairwise

import pytest

from lora_cache import Chat, Completion, FinishReason, InvalidArgumentError, OutputFormat
from lora_cache.chat.formats import MARKERS
from lora_cache.chat.history import for_template
from lora_cache.chat.reader import ReplyReader
from lora_cache.chat.reply import plan_reply
from lora_cache.grammars.compiler import GrammarCompiler
from lora_cache.models.text_settings import TextSettings
from lora_cache.models.tokenizer import Tokenizer
from tests.support.tools import QUESTION, TOOLS, template, template_without_calls, tool

TEMPLATES = {
    "qwen2.5": template("qwen2_5"),
    "qwen3": template("qwen3_instruct_2507"),
    "llama3": template("llama3_2"),
    "ministral3": template("mistral_medium_3_5"),
    "smollm3": template_without_calls("Call within <tool_call></tool_call>."),
    "granite3": template_without_calls("Respond with <|tool_call|> and a list."),
    "mistral": template_without_calls("Respond with [TOOL_CALLS] and a list."),
}
CALLS = [("note", {"text": '"</tool_call>\\</tool_call>[TOOL_CALLS]'}), ("weather", {"city": "Zürich", "days": 3})]
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 1}}\n</tool_call>'
OSLO = [("weather", {"city": "Oslo", "days": 1})]


@pytest.fixture(scope="module")
def answering(tool_model):
    base = Tokenizer(tool_model)
    compiler = GrammarCompiler(base, MARKERS)

    class Answering:
        """A chat under an adapter's template, with the answers given by the test."""

        def __init__(self, text, output_format=None, messages=QUESTION, **options):
            self.tokenizer = base.for_adapter(TextSettings(text))
            self.chat = Chat(messages, **options)
            self.reply = plan_reply(self.chat, self.encode(self.chat), self.tokenizer, output_format)

        def encode(self, chat):
            return self.tokenizer.encode_chat(for_template(chat, self.tokenizer), 1 << 20)

        def written(self, calls):
            """What the template makes of these calls, as the assistant's turn."""
            message = {"role": "assistant", "content": None, "tool_calls": [call(*each) for each in calls]}
            whole = self.encode(Chat([*QUESTION, message], False, tools=self.chat.tools))
            text = self.tokenizer.decode_all(whole[len(self.encode(self.chat)) :])
            return text.rstrip().removesuffix("<|im_end|>").removesuffix("<|eot_id|>").removesuffix("</s>")

        def allows(self, text):
            matcher = compiler.compile(self.reply.source(), self.tokenizer, 300, "").start.deep_copy()
            return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

        def read(self, text, reason=FinishReason.STOP):
            """Returns (reasoning, content, calls, finish reason), which must not depend on how the text is cut."""
            cuts = [0, *sorted(random.Random(0).choices(range(len(text) + 1), k=5)), len(text)]
            found = []
            for pieces in ([text], [*text, ""], [text[start:end] for start, end in pairwise(cuts)]):
                reader = ReplyReader(self.reply)
                deltas = [reader.read(Completion(text=piece)) for piece in pieces[:-1]]
                deltas.append(reader.read(Completion(text=pieces[-1], finish_reason=reason)))
                calls = [(each.name, json.loads(each.arguments)) for delta in deltas for each in delta.tool_calls]
                texts = ("".join(getattr(delta, name) for delta in deltas) for name in ("reasoning", "text"))
                found.append((*texts, calls, deltas[-1].finish_reason))
            assert found[0] == found[1] == found[2]
            return found[0]

    return Answering


def call(name, arguments):
    return {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_what_a_template_writes_is_allowed_and_read_back(answering, family, choice):
    chat, calls = answering(TEMPLATES[family], tools=TOOLS, tool_choice=choice), CALLS[: 1 if family == "llama3" else 2]
    text = chat.written(calls)
    assert chat.allows(text)
    assert chat.read(text) == ("", "", calls, "tool_calls")
    assert chat.allows("It may. ") == (choice == "auto")
    assert chat.read(" It may. ") == ("", " It may. ", [], "stop")  # A continued message needs its first space.
    assert chat.read(text + "</s>") == ("", "</s>", calls, "tool_calls")  # as with include_stop_str_in_output
    for wrong in (("weather", {"city": "Rome", "days": 3}), ("weather", {"city": "Oslo"}), ("unknown", {})):
        assert not chat.allows(chat.written([wrong]))


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_call_that_is_cut_off_anywhere_is_text(answering, family):
    chat = answering(TEMPLATES[family], tools=TOOLS)
    text = chat.written(CALLS[:1])
    for end in range(0, len(text), 3):
        assert chat.read(text[:end], FinishReason.LENGTH) == ("", text[:end], [], "length")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_granite_may_open_its_calls_with_a_plain_tag(answering, choice):
    chat = answering(TEMPLATES["granite3"], tools=TOOLS, tool_choice=choice)
    text = chat.written(CALLS).replace("<|tool_call|>", "<tool_call>")
    assert chat.allows(text) and not chat.allows(text.replace("Zürich", "Rome"))
    assert chat.read(text) == ("", "", CALLS, "tool_calls")


@pytest.mark.parametrize("family", ["ministral3", "granite3"])
def test_where_calls_come_at_the_end_one_that_is_cut_off_turns_all_into_text(answering, family):
    chat = answering(TEMPLATES[family], tools=TOOLS)
    text = chat.written(OSLO * 2)
    for cut in (text[: text.rindex("weather")], text[:-3]):
        assert chat.read(cut, FinishReason.LENGTH) == ("", cut, [], "length")


@pytest.mark.parametrize("family", sorted(TEMPLATES.keys() - {"llama3"}))
def test_a_choice_limits_which_calls_are_made_and_how_many(answering, family):
    def allowed(**options):
        chat = answering(TEMPLATES[family], tools=TOOLS, **options)
        return [chat.allows(chat.written(calls)) for calls in (CALLS[:1], OSLO, OSLO * 2)]

    only_weather = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("weather")]}}
    assert allowed(parallel_tool_calls=False) == [True, True, False]
    assert allowed(tool_choice=tool("weather")) == [False, True, False]
    assert allowed(tool_choice=only_weather) == [False, True, True]


@pytest.mark.parametrize(
    "members",
    [
        {"$id": "Arguments"},
        {"$schema": "http://json-schema.org/draft-04/schema#"},
        {"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/whole"},
    ],
)
def test_a_tools_references_lead_to_its_own_definitions(answering, members):
    whole = {"properties": {"value": {"$ref": "#/definitions/value"}}}
    tools = [
        tool(kind, members | whole | {"definitions": {"whole": whole, "value": {"type": kind}}})
        for kind in ("integer", "string")
    ]
    chat = answering(TEMPLATES["qwen2.5"], tools=tools, tool_choice="required")
    calls = [(kind, {"value": value}) for kind in ("integer", "string") for value in (1, "a")]
    assert [chat.allows(chat.written([each])) for each in calls] == [True, False, False, True]


def test_text_around_calls_is_content(answering):
    chat, text = answering(TEMPLATES["qwen2.5"], tools=TOOLS), f"I will look.\n{TAGGED}\nAnd again.\n{TAGGED}\n"
    assert chat.allows(text)
    assert chat.read(text) == ("", "I will look.\n\nAnd again.", OSLO * 2, "tool_calls")
    assert chat.read(f"\n{TAGGED}\nDone.\n") == ("", "Done.", OSLO, "tool_calls")
    assert chat.read(TAGGED + TAGGED[:30], FinishReason.LENGTH) == ("", TAGGED[:30], OSLO, "length")


def test_a_tool_that_is_not_strict_needs_no_schema_that_can_be_enforced(answering):
    tools = [tool("weather", {"type": "object", "properties": {"city": {"type": "array", "uniqueItems": True}}})]
    assert answering(TEMPLATES["qwen2.5"], tools=tools).allows(TAGGED)
    with pytest.raises(InvalidArgumentError, match=r"a tool's schema cannot be enforced: .*uniqueItems"):
        answering(TEMPLATES["qwen2.5"], tools=tools, tool_choice="required").allows(TAGGED)


@pytest.mark.parametrize("family", ["qwen2.5", "llama3", "granite3"])
def test_with_a_format_and_tools_an_answer_is_one_or_the_other(answering, family):
    wanted = OutputFormat(json_schema={"type": "object", "required": ["name"]})
    chat, content = answering(TEMPLATES[family], wanted, tools=TOOLS), json.dumps({"name": "<tool_call><|tool_call|>"})
    calls = CALLS[: 1 if family == "llama3" else 2]
    assert [chat.allows(text) for text in (content, chat.written(calls), "No.", "{}")] == [True, True, False, False]
    assert chat.read(content) == ("", content, [], "stop")
    assert chat.read(chat.written(calls)) == ("", "", calls, "tool_calls")


def test_llamas_json_is_content_unless_it_is_a_call(answering):
    chat = answering(TEMPLATES["llama3"], tools=TOOLS)
    assert chat.allows(content := '{"name": "Ada"}')
    assert chat.read(content) == ("", content, [], "stop")
    assert chat.allows(tagged := "<|python_tag|>" + chat.written(OSLO))
    assert chat.read(tagged) == ("", "", OSLO, "tool_calls")


def test_a_thought_comes_first_and_is_kept_apart(answering):
    chat = answering(template("qwen3"))
    assert chat.reply.source() is None
    assert chat.read("<think>\nHm, so.\n</think>\n\nYes <think>.") == ("Hm, so.", "Yes <think>.", [], "stop")
    assert chat.read("<think>\nHm </th", FinishReason.LENGTH) == ("Hm </th", "", [], "length")
    assert chat.read("\nA <think> tag\n") == ("", "\nA <think> tag\n", [], "stop")
    assert chat.read("<think>Hm.</think>\n</think>\nYes </think>.") == ("Hm.", "Yes </think>.", [], "stop")
    assert chat.read("<think>Hm.</think>\n</th", FinishReason.LENGTH) == ("Hm.", "</th", [], "length")
    opened = answering(template("qwen3_thinking_2507"))
    assert opened.read("Hm.\n</think>\n\nYes.") == ("Hm.", "Yes.", [], "stop")
    begun = [*QUESTION, {"role": "assistant", "content": "<think>Hm"}]
    continued = answering(template_without_calls("<think>"), messages=begun, continue_final_message=True)
    assert continued.read(", so.</think>Yes.") == (", so.", "Yes.", [], "stop")


@pytest.mark.parametrize(
    ("text", "thoughts"),
    [(template_without_calls("<tool_call> after <think>"), 1), (template("qwen3"), 1), (TEMPLATES["granite3"], 0)],
)
def test_the_thought_before_a_call_is_shown_once_to_a_model_that_thinks(answering, text, thoughts):
    message = {"role": "assistant", "reasoning_content": "I must look.", "tool_calls": [call(*OSLO[0])]}
    chat = answering(text, messages=[*QUESTION, message, {"role": "tool", "content": "Rain."}], tools=TOOLS)
    prompt = chat.tokenizer.decode_all(chat.encode(chat.chat))
    assert prompt.count("I must look.") == thoughts
    assert len(re.findall(r"<think>\s*I must look.\s*</think>\s*<tool_call>", prompt)) == thoughts


def test_grammars_apply_after_the_thought(answering):
    thought = "<think>\nA <tool_call> {, perhaps.\n</think>\n\n"
    for choice in ("auto", "required"):
        chat = answering(template("qwen3"), tools=TOOLS, tool_choice=choice)
        assert chat.allows(thought + TAGGED) and chat.allows(TAGGED)
        assert chat.read(thought + TAGGED) == ("A <tool_call> {, perhaps.", "", OSLO, "tool_calls")
    formats = {"{}": OutputFormat(json_schema={"type": "object"}), "<b>": OutputFormat(grammar='root ::= "<b>"')}
    for text, wanted in formats.items():
        tries = (thought + text, text, thought + "No", thought)
        assert list(map(answering(template("qwen3"), wanted).allows, tries)) == [True, True, False, False]
        opened = answering(template("qwen3_thinking_2507"), wanted)
        assert list(map(opened.allows, tries)) == [True, False, False, False]
        closed = answering(template("qwen3"), wanted, chat_template_kwargs={"enable_thinking": False})
        assert list(map(closed.allows, tries)) == [False, True, False, False]


def test_templates_that_cannot_serve_tools_are_refused(answering):
    with pytest.raises(InvalidArgumentError, match="the adapter's chat template drops tools"):
        answering(template("smollm2"), tools=TOOLS)
    assert answering(template("smollm2"), tools=TOOLS, tool_choice="none").reply.source() is None
    for name in ("qwen3_coder", "olmo3_instruct"):
        with pytest.raises(InvalidArgumentError, match="a format for tool calls that this server cannot read"):
            answering(template(name), tools=TOOLS)
        chat = answering(template(name), tools=TOOLS, tool_choice="required")
        assert chat.allows(text := json.dumps({"name": "weather", "arguments": OSLO[0][1]}))
        assert chat.read(text) == ("", "", OSLO, "tool_calls")
