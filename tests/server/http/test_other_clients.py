"""What vLLM's, lmdeploy's and LangChain's clients send, and the options that shape a prompt and an answer's text."""

import importlib.metadata
import shutil

import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from tokenizers import Tokenizer, processors

from lora_cache import Engine, InvalidArgumentError, NotFoundError, Sampling
from server.cli import main
from tests.server.http.clients import openai_client, refusal, web_client
from tests.server.http.test_openai import CHAT, chat, complete, token_of
from tests.server.kserve.calls import PROMPT, connect, text_inputs, text_of
from tests.support.serving import fronts_of, serving
from tests.support.tiny import BOS, EOS, make_adapter, make_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """A server of "house", a model of 64 tokens whose tokenizer adds BOS. Its adapter root has the folder `sql`."""
    root = tmp_path_factory.mktemp("short")
    model = make_model(root / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(model / "tokenizer.json"))
    make_adapter(root / "sql", model)
    settings = {"served_model_name": "house", "max_model_len": 64, "adapter_root": root}
    with serving(model, **settings) as server, openai_client(server) as server.api, web_client(server) as server.web:
        server.model = model
        yield server


def texts_from_every_front(server, api, **sampling):
    options = Sampling(max_tokens=4, **sampling)
    texts = {each.generate("Hi", sampling=options).text for each in (server.engine, server.client)}
    texts.add("".join(delta.text for delta in server.client.stream("Hi", sampling=options)))
    request = {"model": server.client.stats().models[0].name, "prompt": "Hi", "max_tokens": 4, "extra_body": sampling}
    texts.add(api.completions.create(**request).choices[0].text)
    return texts | {"".join(chunk.choices[0].text for chunk in api.completions.create(**request, stream=True))}


@pytest.mark.parametrize(
    ("token", "sampling", "text"),
    [
        ("<s>", {}, ""),
        ("<s>", {"skip_special_tokens": False}, "<s>" * 4),
        ("<s>", {"skip_special_tokens": False, "stop": ["><"]}, "<s"),
        ("<s>", {"skip_special_tokens": False, "stop": ["<s><s>"], "include_stop_str_in_output": True}, "<s><s>"),
        ("<s>", {"stop": ["<s><s>"], "include_stop_str_in_output": True}, ""),
        ("</s>", {"skip_special_tokens": False}, ""),
        ("</s>", {"skip_special_tokens": False, "include_stop_str_in_output": True}, "</s>"),
        ("a", {"stop": ["aa", "aaa"]}, ""),
        ("a", {"stop": ["aa", "aaa"], "include_stop_str_in_output": True}, "aa"),
        ("a", {"stop_token_ids": [67], "include_stop_str_in_output": True}, "a"),
    ],
)
def test_special_tokens_and_stops_in_the_text(server, api, token, sampling, text):
    assert texts_from_every_front(server, api, logit_bias={token_of(server, token): 100}, **sampling) == {text}


def test_offsets_count_the_special_tokens_that_are_shown(api):
    extra = {"skip_special_tokens": False}
    (choice,) = complete(api, max_tokens=3, logprobs=0, logit_bias={EOS: 100}, extra=extra).choices
    assert (choice.text, choice.logprobs.text_offset) == ("</s>" * 3, [0, 4, 8])


def test_tokens_as_token_ids(api):
    extra = {"return_tokens_as_token_ids": True}
    plain, (choice,) = (complete(api, seed=1, logprobs=2, echo=True, extra=each).choices for each in ({}, extra))
    assert choice.logprobs.tokens == [f"token_id:{each}" for each in choice.prompt_token_ids + choice.token_ids]
    assert all(key.startswith("token_id:") for likeliest in choice.logprobs.top_logprobs[1:] for key in likeliest)
    assert (choice.text, choice.logprobs.text_offset) == (plain[0].text, plain[0].logprobs.text_offset)
    (choice,) = chat(api, logprobs=True, top_logprobs=1, extra=extra).choices
    assert [each.top_logprobs[0].token for each in choice.logprobs.content] == [
        f"token_id:{each}" for each in choice.token_ids
    ]


def test_a_prompt_with_its_own_bos_need_not_get_a_second(short):
    for add, count in ((True, 2), (False, 1)):
        extra = {"add_special_tokens": add}
        (choice,) = complete(
            short.api, "<s>Hi", model="house", echo=True, logprobs=0, max_tokens=0, extra=extra
        ).choices
        assert (choice.prompt_token_ids.count(BOS), choice.logprobs.text_offset) == (count, [0] * count + [3, 4])
        assert short.client.generate("<s>Hi", sampling=Sampling(**extra)).usage.prompt_tokens == count + 2


def test_truncation_keeps_the_end_of_the_prompt(short):
    prompt = "x" * 100_000 + "abcdef"
    tail = short.client.generate("def", sampling=Sampling(max_tokens=5, add_special_tokens=False))
    cut = short.client.generate(prompt, sampling=Sampling(max_tokens=5, truncate_prompt_tokens=3))
    assert (cut.token_ids, cut.usage.prompt_tokens) == (tail.token_ids, 3)
    extra = {"truncate_prompt_tokens": 3}
    (choice,) = complete(short.api, prompt, model="house", echo=True, logprobs=0, max_tokens=0, extra=extra).choices
    assert (choice.text, choice.logprobs.text_offset) == ("def", [0, 1, 2])
    for max_tokens, kept in ((10, 54), (0, 64), (10**9, 63)):
        answer = complete(short.api, prompt, model="house", max_tokens=max_tokens, extra={"truncate_prompt_tokens": -1})
        assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (kept, 64)
    whole = chat(short.api, model="house").prompt_token_ids
    assert chat(short.api, model="house", extra=extra).prompt_token_ids == whole[-3:]
    with pytest.raises(InvalidArgumentError, match="truncate_prompt_tokens"):
        short.client.generate("Hi", sampling=Sampling(truncate_prompt_tokens=-2))


@pytest.mark.parametrize("messages", ["x" * 100, "x" * 100_000, ["x"] * 70], ids=["tokens", "bytes", "messages"])
def test_langchain_recognises_a_prompt_that_is_too_long(short, messages):
    model = ChatOpenAI(model="house", base_url=f"{short.http_url}/v1", api_key="unused", http_client=short.web)
    with pytest.raises(ContextOverflowError, match="prompt is too long"):
        model.invoke(messages)


def test_labels_change_nothing(api):
    labels = {"metadata": {"run": "1"}, "safety_identifier": "someone", "prompt_cache_key": "greeting"}
    labelled = chat(api, **labels, extra={"request_id": "order-7"})
    assert (labelled.id, labelled.choices) == ("chatcmpl-order-7", chat(api).choices)
    with pytest.raises(openai.BadRequestError, match="request_id"):
        chat(api, extra={"request_id": "x" * 257})


def test_unused_tools_and_empty_reasoning_are_accepted(api):
    history = [*CHAT, {"role": "assistant", "content": "Hi"}, CHAT[1]]
    sent = [*CHAT, history[2] | {"reasoning_content": ""}, CHAT[1]]
    tools = [{"type": "function", "function": {"name": "wave"}}]
    assert chat(api, sent, tools=tools, tool_choice="none").choices == chat(api, history).choices


def test_lmdeploys_client_sends_all_its_defaults(short):
    defaults = {"model": "house", "temperature": 0.7, "n": 1, "stop": None, "top_p": 1.0, "top_k": 40, "user": None}
    defaults |= {"repetition_penalty": 1.0, "session_id": -1, "ignore_eos": True, "skip_special_tokens": True}
    defaults |= {"spaces_between_special_tokens": True, "kwargs": {}, "max_completion_tokens": 20}
    for path, own in (
        ("/v1/completions", {"prompt": "Hi", "suffix": None, "max_tokens": 16}),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": None, "do_preprocess": True, "top_logprobs": 0}),
    ):
        assert short.web.post(path, json=defaults | own).json()["usage"]["completion_tokens"] == 20
        assert refusal(short.web.post(path, json=defaults | own | {"kwargs": {"min_p": 1}}))[0] == 400


def test_vllms_fields_of_a_load_and_an_unload(short, caplog):
    load = {"lora_name": "sql", "lora_path": "sql", "is_3d_lora_weight": False}
    for base in ("house", str(short.model), "team/another-spelling"):
        assert short.web.post("/v1/load_lora_adapter", json=load | {"base_model_name": base}).status_code == 200
        assert ("base_model_name is" in caplog.text) == base.startswith("team")
        listed = [(each.id, each.parent, each.root) for each in short.api.models.list()]
        assert listed == [("house", None, str(short.model)), ("sql", "house", str(short.model))]
        assert short.web.post("/v1/unload_lora_adapter", json={"lora_name": "sql", "lora_int_id": 1}).status_code == 200
    assert refusal(short.web.post("/v1/load_lora_adapter", json=load | {"is_3d_lora_weight": True}))[0] == 400


def test_a_chats_prompt_ids_are_at_the_top_level_too(api):
    whole = chat(api, n=2)
    assert whole.prompt_token_ids == whole.choices[1].prompt_token_ids
    assert [chunk.prompt_token_ids for chunk in chat(api, n=2, stream=True) if chunk.model_extra] == [
        whole.prompt_token_ids
    ]


def test_the_fingerprint_follows_the_adapters_version(api, server, base, adapter_folders):
    def fingerprint(model, lora_task_id):
        chunks = chat(api, model=model, n=2, stream=True, stream_options={"include_usage": True})
        answers = [*chunks, complete(api, model=model), *server.client.stream([5], lora_task_id=lora_task_id)]
        (only,) = {answer.system_fingerprint for answer in answers}
        return only

    of_base, before = fingerprint(base, None), fingerprint("tuned", 7)
    replaced = server.client.upload_adapter(adapter_folders[1], lora_task_id=7, name="tuned", replace=True)
    assert before != fingerprint("tuned", 7) == f"{of_base}-{replaced.digest[:12]}"


def test_the_fingerprint_follows_the_weights_and_their_precision_but_not_their_name(short, tmp_path):
    def fingerprint(model, **settings):
        with Engine(
            model, device="cpu", kernels="reference", device_cache="1MiB", host_cache="1MiB", **settings
        ) as engine:
            return engine.generate([5], sampling=Sampling(max_tokens=1)).system_fingerprint

    served = short.client.generate([5]).system_fingerprint
    assert fingerprint(shutil.copytree(short.model, tmp_path / "copy")) == served
    assert fingerprint(short.model, dtype="bfloat16") != served
    assert fingerprint(make_model(tmp_path / "other", seed=1)) != served


def test_a_served_name_replaces_the_models_own(short):
    assert [model.name for model in short.client.stats().models] == ["house"]
    with pytest.raises(NotFoundError, match="only 'house'"):
        short.client.generate("Hi", model=str(short.model))
    for names, cause in (
        ("7", "task id"),
        (" ", "printable"),
        ("a\nb", "printable"),
        (["a", "b"], "one name for each"),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            Engine(short.model, served_model_name=names)


def test_version(capsys, monkeypatch):
    monkeypatch.setenv("LORA_CACHE_VERSION", "1")
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"lora-cache {importlib.metadata.version('lora-cache')}\n"
    assert main(["serve", "--help"]) == 0
    assert "--served-model-name" in capsys.readouterr().out


def test_public_metrics_open_nothing_else(server, tmp_path, capsys):
    for public, status in ((False, 401), (True, 200)):
        with fronts_of(server.engine, api_key="secret", public_metrics=public) as own, web_client(own) as web:
            assert [web.get(path).status_code for path in ("/metrics", "/status", "/v1/models")] == [status, 401, 401]
    assert main(["serve", "unused", "--public-metrics", "--tenants", str(tmp_path / "tenants.toml")]) == 1
    assert "cannot go with --tenants" in capsys.readouterr().err


def test_a_server_may_leave_the_prompt_out_of_tensorrt_llms_answers(server):
    with fronts_of(server.engine, exclude_input_in_output=True) as own, connect(own) as triton:
        echoed = text_of(triton.infer("ensemble", text_inputs(exclude_input_in_output=False)))
        assert echoed == PROMPT + text_of(triton.infer("ensemble", text_inputs()))


def test_the_flags_of_the_fronts_reach_them(monkeypatch):
    def note_and_stop(*_, context, **__):
        seen.append(context.options._asdict())
        raise InvalidArgumentError("nothing is served")

    seen = []
    monkeypatch.setattr("server.fronts.Fronts", note_and_stop)
    for flags in ([], ["--http-keep-alive", "620", "--public-metrics"], ["--exclude-input-in-output"]):
        assert main(["serve", "unused", *flags]) == 1
    usual = {"http_keep_alive": 75, "public_metrics": False, "exclude_input_in_output": False}
    changes = ({}, {"http_keep_alive": 620, "public_metrics": True}, {"exclude_input_in_output": True})
    assert seen == [usual | each for each in changes]
