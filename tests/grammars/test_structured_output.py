"""Answers under an output format, from tiny random models, which write nothing valid by themselves."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lora_cache import InvalidArgumentError, OutputFormat, Sampling
from lora_cache.grammars import constraint
from tests.support.parity import PROMPT, TOLERANCE, set_overlap, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.serving import assert_drains, exactly
from tests.support.tiny import CHAT_TEMPLATE, EOS, VOCABULARY, make_adapter, make_model, peft_prompt_logprobs
from tests.support.tools import NOTE, QUESTION, WEATHER

SHORT = {"type": "string", "maxLength": 4}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SCHEMAS = [
    WEATHER,
    NOTE,
    {"type": "object"},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 1200, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0.25, "maximum": 3.5},
    {"type": "string", "minLength": 3, "maxLength": 9},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}(\.[a-z\"])?$"},
    {"type": ["boolean", "null"]},
    {"enum": [1, "two", None, [3], {"four": 4.5}, "日本\n"]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False, "minItems": 2},
    {"anyOf": [record(a=DIGIT), record(a=SHORT, b=DIGIT), DIGIT]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=SHORT)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 30}]},
    record(value=DIGIT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    record(day={"type": "string", "format": "date"}, at={"type": "string", "format": "ipv4"}),
    record(id={"type": "string", "format": "uuid"}),
    record(**{'é "\\': SHORT, "": {"const": "<s>"}}),
    {"type": "object", "patternProperties": {"^x[0-9]$": DIGIT}, "additionalProperties": False},
    {"type": "object", "properties": {"a": DIGIT, "b": record(c=SHORT)}, "additionalProperties": False},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), model)


@pytest.fixture(scope="module")
def engine(model, adapter):
    with small_engine(model, "cpu", max_batch_size=64, max_batch_tokens=256, max_waiting_requests=1000) as engine:
        engine.upload_adapter(adapter, lora_task_id=1)
        yield engine


def held(seed=0, max_tokens=120, **wanted):
    return Sampling(output_format=OutputFormat(**wanted), temperature=1, seed=seed, max_tokens=max_tokens)


def validate(answer, schema):
    if answer.finish_reason != "length":
        jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())


def test_a_thousand_sampled_answers_validate_or_run_out_of_tokens(engine):
    samplings = [held(seed, json_schema=SCHEMAS[seed % len(SCHEMAS)]) for seed in range(1000)]
    running = [engine.submit("Hi", lora_task_id=(None, 1, 1)[each.seed % 3], sampling=each) for each in samplings]
    finished, texts = Counter(), set()
    for sampling, generation in zip(samplings, running, strict=True):
        validate(answer := generation.result(), sampling.output_format.json_schema)
        assert answer.finish_reason == "stop" or len(answer.token_ids) == sampling.max_tokens
        finished[sampling.seed % len(SCHEMAS)] += answer.finish_reason == "stop"
        texts.add(answer.text)
    assert min(finished.values()) > 0 and finished.total() > 850 and len(texts) > 600


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"choice": ["yes", "yes, but", 'né "x"\n\x7f😀', ""]}, 'yes|yes, but|né "x"\n\x7f😀|'),
        ({"regex": r"^\d{2}/[a-cé]{1,3}$"}, "[0-9]{2}/[a-cé]{1,3}"),
        ({"regex": ""}, ""),
        (
            {"grammar": 'root ::= "SELECT " column (", " column)?\ncolumn ::= "id" | [x-z]'},
            "SELECT (id|[x-z])(, (id|[x-z]))?",
        ),
        ({"grammar": 'start: "(" DIGIT ")" | "none"\nDIGIT: /[0-9]/'}, r"\([0-9]\)|none"),
        ({"json_schema": '{"const": [true]}'}, r"\[\s*true\s*\]"),
    ],
)
def test_each_kind_of_format_is_followed(engine, wanted, pattern):
    for seed in range(12):
        answer = engine.generate(QUESTION, sampling=held(seed, **wanted))
        assert re.fullmatch(pattern, answer.text) and answer.finish_reason == "stop"


@pytest.mark.parametrize(("kernels", "ranks"), [("reference", 1), pytest.param("cpu", 2, marks=pytest.mark.slow)])
def test_a_greedy_answer_is_pefts_best_among_the_allowed_tokens(model, adapter, kernels, ranks):
    digits = AutoTokenizer.from_pretrained(model).encode("0123456789")
    sampling = Sampling(output_format=OutputFormat(regex="[0-9]{6}"), logprobs=True)
    with small_engine(model, kernels, tensor_parallel=ranks, speculate=2) as engine:
        set_overlap(engine, True)
        task_id = engine.upload_adapter(adapter).lora_task_id
        answer = engine.generate(PROMPT, lora_task_id=task_id, sampling=sampling)
    expected = peft_prompt_logprobs(model, adapter, PROMPT + answer.token_ids)[-6:, digits].max(-1)
    assert answer.token_ids == [digits[index] for index in expected.indices]
    assert answer.logprobs == pytest.approx(expected.values.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("overlaps", [False, True])
def test_batching_preemption_overlap_and_drafts_change_no_answer(engine, model, adapter, overlaps):
    rows = {"type": "array", "items": record(on={"type": "boolean"}), "minItems": 4}
    formats = [{"json_schema": rows}, {"regex": "(ab|ac){20,30}"}, {"regex": "(abc){9}"}, {"regex": "(xy){9}x*"}]
    samplings = [held(seed, 80, **formats[seed % 4]) for seed in range(12)] + [exactly(60), exactly(70)]
    requests = [{"lora_task_id": (None, 1, 1)[index % 3], "sampling": each} for index, each in enumerate(samplings)]
    alone = [engine.generate(PROMPT[index:], **each) for index, each in enumerate(requests)]
    with small_engine(model, "cpu", device_cache="256KiB", max_model_len=128, speculate=4) as crowded:
        set_overlap(crowded, overlaps)
        crowded.upload_adapter(adapter, lora_task_id=1)
        running = [crowded.submit(PROMPT[index:], **each) for index, each in enumerate(requests)]
        for generation, expected in zip(running, alone, strict=True):
            answer = generation.result()
            assert (answer.token_ids, answer.finish_reason) == (expected.token_ids, expected.finish_reason)
        stats = crowded.stats()
        assert stats.preemptions and 0 < stats.accepted_draft_tokens < stats.draft_tokens
        assert_drains(crowded)


def test_an_adapters_own_tokens_are_text_and_its_end_token_ends_the_answer(engine, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<positive>"])
    tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "<hidden>"})
    label, end, hidden = tokenizer.convert_tokens_to_ids(["<positive>", "<end>", "<hidden>"])
    make_finetune(tmp_path, model, vocab_size=VOCABULARY + 3, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(tmp_path)
    task_id = engine.upload_adapter(tmp_path).lora_task_id
    sampling = held(regex="<positive>(<hidden>)+")
    biased = replace(sampling, logit_bias={label: 50, end: 60, hidden: 100})
    own, base = engine.submit("Hi", lora_task_id=task_id, sampling=biased), engine.submit("Hi", sampling=sampling)
    answer = own.result()
    assert answer.text == "<positive><hidden>"
    assert (answer.token_ids[0], answer.token_ids[-1], len(answer.token_ids)) == (label, end, 10)
    assert base.result().text.startswith(answer.text)


def test_a_sentencepiece_answer_keeps_the_space_that_its_format_counted(model, tmp_path):
    names = ["<pad>", "<s>", "</s>", "▁", "▁yes", *(f"<0x{byte:02X}>" for byte in range(254))]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special).save_pretrained(
        tmp_path
    )
    with small_engine(tmp_path) as engine:
        answer = engine.generate(QUESTION, sampling=replace(held(choice=[" yes é"]), logit_bias={4: 100}))
    assert (answer.text, answer.token_ids[0]) == (" yes é", 4)


def test_a_grammar_that_passes_a_limit_midway_ends_only_its_own_request(engine, monkeypatch):
    others = [engine.submit("Hi", sampling=each) for each in (held(regex="a{100}"), exactly(100))]
    # Each token adds a rule to those that are open, until there are more than llguidance keeps.
    rules = [f'r{n}: "a" r{n} | "a"' for n in range(100)]
    deepening = held(grammar="\n".join(["start: " + " | ".join(f"r{n}" for n in range(100)), *rules]))
    with pytest.raises(InvalidArgumentError, match="grammar cannot be followed any further"):
        engine.generate("Hi", sampling=replace(deepening, ignore_eos=True))
    assert [len(each.result().token_ids) for each in others] == [100, 100]
    monkeypatch.setattr(constraint, "MASK_SECONDS", -0.05)  # Every mask now counts as 50 ms too slow.
    with pytest.raises(InvalidArgumentError, match=r"regex takes more than .* ms a token"):
        engine.generate("Hi", sampling=held(regex="a{100}"))


def test_an_answer_ends_only_where_its_format_may(engine):
    eager = replace(held(regex="a{3,9}"), logit_bias={EOS: 100})
    assert engine.generate("Hi", sampling=eager).text == "aaa"
    whole = engine.generate("Hi", sampling=replace(eager, ignore_eos=True, max_tokens=9))
    assert (whole.text, whole.finish_reason) == ("a" * 9, "stop")
    with pytest.raises(InvalidArgumentError, match="regex allows no token here: check stop_token_ids"):
        engine.generate("Hi", sampling=replace(eager, stop_token_ids=whole.token_ids[:1]))
    assert_drains(engine)


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        (held(json_schema={"type": "array", "uniqueItems": True}), "json_schema cannot be enforced: .*uniqueItems"),
        (held(json_schema=record(a={"not": DIGIT})), '"not"'),
        (held(json_schema={"type": "string", "format": "colour"}), "Unknown format: colour"),
        (held(json_schema={"oneOf": [DIGIT, {"type": "number"}]}), "oneOf .* Use anyOf"),
        (held(json_schema={"$ref": "other.json"}), "other.json"),
        (held(json_schema={"$ref": "#"}), "no text matches it"),
        (held(json_schema={"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (held(json_schema={"x-guidance": {"lenient": True}}), "x-guidance"),
        (held(json_schema="{"), "json_schema is not valid JSON"),
        (held(json_schema="[]"), "must be a JSON schema"),
        (held(json_schema={"const": {1}}), "only JSON values"),
        (held(json_schema={"const": "\ud800"}), "not valid Unicode"),
        (held(json_schema={"title": "a" * 2**20}), "the limit is 1,048,576"),
        (held(regex="(?=a)a"), "regex cannot be enforced: .*look-around"),
        (held(regex=7), "regex must be text"),
        (held(choice=[]), "choice is empty"),
        (held(choice=[1]), "each choice must be text"),
        (held(grammar="root ::= ("), "it is not GBNF"),
        (held(grammar="start: missing"), "missing"),
        (held(grammar="start: a\na[temperature=0.1]: /a+/"), "the option temperature"),
        (Sampling(output_format={"regex": "a"}), "must be an OutputFormat"),
        (replace(held(regex="a"), min_tokens=2), "min_tokens cannot go with"),
        (replace(held(regex="a"), allowed_token_ids=[5]), "allowed_token_ids cannot go with"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(engine, sampling, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        engine.submit("Hi", sampling=sampling)
