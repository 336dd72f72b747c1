"""An adapter's own chat template, end tokens and added tokens, against PEFT with the folder's own tokenizer."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from lora_cache import Chat, InvalidArgumentError, NotFoundError, Sampling, Tier
from lora_cache.engine import handle_of
from lora_cache.models import sandbox
from server.cli import main
from tests.server.kserve.calls import connect, ids_of, tensors, text_inputs, text_of
from tests.support.parity import TOLERANCE, small_engine
from tests.support.serving import exactly, serving, wait_until
from tests.support.tiny import VOCABULARY, make_adapter, make_model, peft_greedy

MESSAGES = [{"role": "user", "content": "a <sql> b"}]
TEMPLATE = (
    "{% for m in messages %}\n{% generation %}{{ m.role[0] }}: {{ m.content | trim }}{% endgeneration %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}A{{ {'é': mood | default('')} | tojson }}{% endif %}"
)
ENDLESS_TEMPLATE = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its vocabulary has spare rows."""
    return make_model(tmp_path_factory.mktemp("base"), vocab_size=VOCABULARY + 5)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def plain(base, root):
    return make_adapter(root / "plain", base)


@pytest.fixture(scope="module")
def own(base, plain, root):
    folder, tokenizer = shutil.copytree(plain, root / "own"), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<sql>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def served(base, root, own):
    with serving(base, adapter_root=root, dtype="float32", kernels="reference") as server:
        server.client.upload_adapter(own, lora_task_id=1, name="own")
        with httpx2.Client(base_url=server.http_url, trust_env=False, timeout=60) as server.http:
            yield server


def chat_ids(folder, messages=MESSAGES, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options} | options
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False, **options)


def with_files(adapter, folder, files):
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(value if isinstance(value, str) else json.dumps(value))
    return folder


def test_a_folder_from_trl_is_served_as_peft_serves_it_after_an_eviction_and_a_restart(
    base, plain, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    tokenizer, folder = AutoTokenizer.from_pretrained(base), tmp_path / "trained"
    tokenizer.add_tokens(["<sql>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    example = {"messages": [*MESSAGES, {"role": "assistant", "content": "x<sql>y"}]}
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "gradient_checkpointing": False}
    trainer = SFTTrainer(
        str(base),
        SFTConfig(str(folder), max_steps=40, learning_rate=2e-2, **quiet),
        train_dataset=Dataset.from_list([example]),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()

    cases = {None: (None, base), 1: (folder, folder), 2: (plain, base)}
    expected = {key: peft_greedy(base, adapter, chat_ids(text), 4) for key, (adapter, text) in cases.items()}
    assert AutoTokenizer.from_pretrained(folder).decode(expected[1][0]) == "x<sql>y<end>"

    def check(engine):
        samplings = {key: Sampling(max_tokens=20, logprobs=True) if key == 1 else exactly(4) for key in cases}
        running = {key: engine.submit(MESSAGES, lora_task_id=key, sampling=samplings[key]) for key in cases}
        answers = {key: generation.result() for key, generation in running.items()}
        for key, (token_ids, logprobs) in expected.items():
            assert answers[key].token_ids == token_ids
            assert answers[key].logprobs == pytest.approx(logprobs, abs=TOLERANCE)
        assert (answers[1].text, answers[1].finish_reason) == ("x<sql>y", "stop")
        return answers[1].adapter_digest

    with small_engine(base, adapter_store=tmp_path / "store") as engine:
        uploaded = engine.upload_adapter(folder, lora_task_id=1)
        engine.upload_adapter(plain, lora_task_id=2)
        assert check(engine) == uploaded.digest
    with small_engine(base, adapter_store=tmp_path / "store", host_cache=int(2.5 * uploaded.size_bytes)) as engine:
        assert check(engine) == uploaded.digest
        for key in (3, 4):
            engine.upload_adapter(plain, lora_task_id=key)
            engine.generate(MESSAGES, lora_task_id=key, sampling=exactly(1))
        assert engine.get_adapter(1).tiers == (Tier.DISK,)
        assert check(engine) == uploaded.digest
        (kept,) = (tmp_path / "store").rglob("text_settings.json")
        assert kept.stat().st_size < 500 and engine.upload_adapter(kept.parent).digest == uploaded.digest


@pytest.mark.parametrize(
    "options", [{}, {"add_generation_prompt": False}, {"continue_final_message": True}, {"mood": "é"}]
)
def test_a_chats_options_reach_either_template_on_every_front(served, base, own, options):
    chat = {name: value for name, value in options.items() if name != "mood"}
    chat["chat_template_kwargs"] = {name: value for name, value in options.items() if name == "mood"}
    for key, name, folder in ((1, "own", own), (None, str(base), base)):
        expected = chat_ids(folder, **options)
        token_ids, _ = peft_greedy(base, key and own, expected, 3)
        for front in (served.engine, served.client):
            answer = front.generate(Chat(MESSAGES, **chat), lora_task_id=key, sampling=exactly(3))
            assert (answer.usage.prompt_tokens, answer.token_ids) == (len(expected), token_ids)
        body = {"model": name, "messages": MESSAGES} | chat
        assert served.http.post("/tokenize", json=body).json()["tokens"] == expected
        reply = served.http.post("/v1/chat/completions", json=body | {"max_tokens": 1, "return_token_ids": True})
        assert reply.json()["choices"][0]["prompt_token_ids"] == expected


def test_an_added_token_is_spelt_out_for_its_adapter_alone(served, base):
    for name, text in (("own", "<sql>"), (str(base), "")):
        assert served.http.post("/detokenize", json={"model": name, "tokens": [VOCABULARY]}).json()["prompt"] == text
    body = {"model": "own", "prompt": [VOCABULARY], "echo": True, "logprobs": 0, "max_tokens": 1}
    (choice,) = served.http.post("/v1/completions", json=body | {"logit_bias": {VOCABULARY: 100}}).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("<sql><sql>", ["<sql>"] * 2)


def test_kserve_uses_the_adapters_tokens(served, base, plain, own, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(own)
    token_ids, _ = peft_greedy(base, own, prompt_ids := tokenizer.encode("a <sql>"), 4)
    with connect(served) as triton:
        inputs = text_inputs(text_input="a <sql>", max_tokens=4, lora_task_id=1, exclude_input_in_output=True)
        assert text_of(triton.infer("ensemble", inputs)) == tokenizer.decode(token_ids, skip_special_tokens=True)
        (first, *_), _ = peft_greedy(base, plain, prompt_ids, 1)
        ends_at_once = with_files(plain, tmp_path, {"generation_config.json": {"eos_token_id": first}})
        served.client.upload_adapter(ends_at_once, lora_task_id=8)
        inputs = tensors(input_ids=prompt_ids, request_output_len=4, lora_task_id=8, min_length=0)
        assert ids_of(triton.infer("tensorrt_llm", inputs)) == prompt_ids


def test_every_way_of_uploading_carries_the_settings(served, own, plain, base, capsys):
    digest = served.client.get_adapter(1).digest
    assert served.engine.upload_adapter(own).digest == digest != served.engine.upload_adapter(plain).digest
    served.http.post("/v1/load_lora_adapter", json={"lora_name": "5", "lora_path": "own"}).raise_for_status()
    assert served.client.get_adapter(5).digest == digest
    names = {"config": "adapter_config.json"} | {path.name: path.name for path in own.glob("[tc]*")}
    files = {
        field: (own / name).read_bytes() for field, name in (names | {"weights": "adapter_model.safetensors"}).items()
    }
    assert served.http.post("/v1/adapters", files=files).json()["digest"] == digest
    assert not main(["adapters", "check", str(own), "--model", str(base), "--dtype", "float32", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["digest"], report["text"]["end_token_ids"]) == (digest, [VOCABULARY + 1])


def test_a_tokenizer_that_equals_the_bases_changes_no_digest(served, base, plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "same")
    AutoTokenizer.from_pretrained(base, pad_token="</s>", padding_side="left").save_pretrained(folder)
    shutil.copy(base / "generation_config.json", folder)
    assert served.client.upload_adapter(folder).digest == served.client.upload_adapter(plain).digest


def test_older_files_give_the_same_settings(served, plain, tmp_path):
    files = {
        "added_tokens.json": {"<sql>": VOCABULARY, "<end>": VOCABULARY + 1},
        "special_tokens_map.json": {"eos_token": {"content": "<end>"}},
        "tokenizer_config.json": {"chat_template": [{"name": "default", "template": TEMPLATE}]},
    }
    assert (
        served.client.upload_adapter(with_files(plain, tmp_path, files)).digest == served.client.get_adapter(1).digest
    )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda saved: saved["model"]["vocab"].update(ab=300), "vocabulary or merges"),
        (lambda saved: saved.update(normalizer={"type": "Lowercase"}), "its normalizer"),
        (lambda saved: saved["pre_tokenizer"].update(add_prefix_space=True), "its pre_tokenizer"),
        (lambda saved: saved["added_tokens"][-1].update(id=900), "'<end>' the id 900"),
        (lambda saved: saved.update(added_tokens=[1]), "malformed"),
    ],
)
def test_a_tokenizer_that_cannot_be_served_is_refused_by_name(served, own, tmp_path, change, problem):
    change(saved := json.loads((own / "tokenizer.json").read_text()))
    with pytest.raises(InvalidArgumentError, match=problem):
        served.client.upload_adapter(with_files(own, tmp_path, {"tokenizer.json": saved}))


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("", "is empty"),
        ("{% if %}", "cannot be used"),
        ("{{ messages[0].content * 10**9 }}", "more memory"),
        ("{{ messages[0].content * 10**5 }}", "wrote more than"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('no users') }}", "no users"),
    ],
)
def test_a_template_is_bounded(served, plain, tmp_path, template, problem):
    with pytest.raises(InvalidArgumentError, match=problem):
        uploaded = served.client.upload_adapter(with_files(plain, tmp_path, {"chat_template.jinja": template}))
        served.client.generate(MESSAGES, lora_task_id=uploaded.lora_task_id)


def test_an_endless_template_holds_up_only_its_own_requests(served, plain, tmp_path):
    served.client.upload_adapter(with_files(plain, tmp_path, {"chat_template.jinja": ENDLESS_TEMPLATE}), lora_task_id=9)
    count = sandbox.MAX_WORKERS + 4
    with ThreadPoolExecutor(count) as threads:
        stuck = [served.client.submit(MESSAGES, lora_task_id=9) for _ in range(count)]
        results = [threads.submit(each.result) for each in stuck]
        wait_until(lambda: served.context.calls == count)
        assert served.client.generate(MESSAGES, lora_task_id=1, sampling=exactly(1)).token_ids
        wait_until(lambda: any(each.done() for each in results))
        ended = [each for each in results if each.done()]
        for each in stuck:
            each.cancel()
    assert len(ended) < 4 and "processor time" in str(ended[0].exception())


def test_a_request_cannot_replace_the_template(served):
    with pytest.raises(InvalidArgumentError, match="may not set 'chat_template'"):
        served.client.generate(Chat(MESSAGES, chat_template_kwargs={"chat_template": "x"}))


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_request_that_meets_a_replace_is_tokenised_again(served, base, plain, own, cancelled):
    engine, may_go_on = served.engine, threading.Event()
    engine.upload_adapter(plain, lora_task_id=3, replace=True)
    job = handle_of(engine).make_job(MESSAGES, 3, exactly(3))
    remake, job.remake = job.remake, lambda old: may_go_on.wait() and remake(old)
    engine.upload_adapter(own, lora_task_id=3, replace=True)
    engine._loop.submit(job)
    if cancelled:
        job.generation.cancel()
        engine.stats()
    may_go_on.set()
    if cancelled:
        with pytest.raises(Exception, match="cancelled"):
            job.generation.result()
    else:
        assert job.generation.result().token_ids == peft_greedy(base, own, chat_ids(own), 3)[0]
    assert engine.get_adapter(3).active_requests == 0


def test_a_base_without_a_template_takes_the_adapters_or_the_flags(base, own, tmp_path):
    bare = shutil.copytree(base, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    (tmp_path / "flag.jinja").write_text("Q {{ messages[0].content }} A", "utf-8-sig")
    with small_engine(bare) as engine:
        assert engine.submit(MESSAGES, lora_task_id=engine.upload_adapter(own).lora_task_id).prompt_ids == chat_ids(own)
        with pytest.raises(InvalidArgumentError, match="no chat template"):
            engine.submit(MESSAGES)
        with pytest.raises(NotFoundError, match="no adapter 4"):
            engine.submit(MESSAGES, lora_task_id=4)
    with small_engine(bare, chat_template=tmp_path / "flag.jinja") as engine:
        assert engine.submit(MESSAGES).prompt_ids == engine.submit("Q a <sql> b A").prompt_ids
        assert engine.submit(MESSAGES, lora_task_id=engine.upload_adapter(own).lora_task_id).prompt_ids == chat_ids(own)
