"""Several base models in one server, through every front."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lora_cache import AlreadyExistsError, Client, Engine, InvalidArgumentError, NotFoundError, Tier
from lora_cache.engine import handle_of
from server import cli
from tests.server.http.clients import form_of, openai_client, web_client
from tests.server.kserve.calls import connect, text_inputs, text_of
from tests.support.parity import PROMPT, TOLERANCE, small_engine
from tests.support.serving import REAL_MODEL, assert_drains, exactly, left_clean, serve_process, serving
from tests.support.tiny import make_adapter, make_model, peft_greedy


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A Llama, a fine-tune of it with the same shapes, and a shorter GPT-2 with larger blocks."""
    folder = tmp_path_factory.mktemp("models")
    made = (
        make_model(folder / "llama"),
        make_model(folder / "tuned", seed=1),
        make_model(folder / "gpt2", "gpt2", max_position_embeddings=128),
    )
    return list(map(str, made))


@pytest.fixture(scope="module")
def adapters(models, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("adapter"), model, seed) for seed, model in enumerate(models)]


@pytest.fixture(scope="module")
def shared(models):
    with serving(models) as server:
        yield server


@pytest.fixture
def server(shared, models, adapters):
    with left_clean(shared):
        for task_id, (model, adapter) in enumerate(zip(models, adapters, strict=True)):
            shared.client.upload_adapter(adapter, lora_task_id=task_id, name=f"lora{task_id}", model=model)
        yield shared


@pytest.fixture
def run(capsys):
    return lambda *arguments: (cli.main(list(map(str, arguments))), *capsys.readouterr())


def assert_is_peft(answer, model, adapter, prompt):
    token_ids, logprobs = peft_greedy(model, adapter, prompt, len(answer.token_ids))
    assert answer.token_ids == token_ids, (model, adapter)
    assert answer.logprobs == pytest.approx(logprobs, abs=TOLERANCE), (model, adapter)


@pytest.mark.slow
def test_smollm2_and_distilgpt2_match_peft_under_pressure(tmp_path):
    models, tokens = [REAL_MODEL, "distilbert/distilgpt2"], 8
    cases = [(model, None) for model in models]
    for seed, (model, config) in enumerate((model, config) for model in models for config in ({}, {"use_dora": True})):
        cases.append((model, make_adapter(tmp_path / str(seed), model, seed, r=2, lora_alpha=4, **config)))
    prompt = list(range(1000, 1028))  # it outgrows its second block as it decodes
    with serving(models, dtype="float32", device_cache="9MiB", host_cache="40MiB", watermark=0) as server:
        client = server.client
        ids = [adapter and client.upload_adapter(adapter, model=model).lora_task_id for model, adapter in cases]

        def generate(index):
            options = {"model": cases[index][0]} if ids[index] is None else {"lora_task_id": ids[index]}
            return client.generate(prompt, sampling=exactly(tokens), **options)

        with ThreadPoolExecutor(len(cases)) as threads:
            first, second = (list(threads.map(generate, range(len(cases)))) for _ in range(2))
        assert_drains(client)
        stats = client.stats()

    assert len({model.kv_bytes_per_token for model in stats.models}) == 2
    assert stats.device.adapters.evictions and stats.device.kv_blocks.evictions and stats.host.kv_blocks.hits
    for (model, adapter), answer, again in zip(cases, first, second, strict=True):
        assert_is_peft(answer, model, adapter, prompt)
        assert (again.token_ids, again.logprobs) == (answer.token_ids, answer.logprobs)


@pytest.mark.parametrize("kernels", ["cpu", "triton"])
def test_one_models_odd_sizes_do_not_upset_anothers_kernels(tmp_path, kernels):
    odd, even = make_model(tmp_path / "odd"), make_model(tmp_path / "even", "qwen2", vocab_size=264)
    shifting = make_adapter(tmp_path / "a", odd, r=1, target_modules=["lm_head"])
    shifted = make_adapter(tmp_path / "b", even, r=2)
    with small_engine([odd, even], kernels) as engine:
        assert [model.memory.spec.alignment_values for model in handle_of(engine).models] == [1, 1]
        for model, adapter in ((odd, shifting), (even, shifted)):
            uploaded = engine.upload_adapter(adapter, model=str(model))
            answer = engine.generate(PROMPT[:9], lora_task_id=uploaded.lora_task_id, sampling=exactly(2))
            assert_is_peft(answer, model, adapter, PROMPT[:9])
            assert uploaded.size_bytes % 16 or model is even


def test_a_request_finds_its_model(server, models, adapters):
    client = server.client
    for task_id, (model, adapter) in enumerate(zip(models, adapters, strict=True)):
        assert client.get_adapter(task_id).model == model
        assert_is_peft(client.generate(PROMPT, lora_task_id=task_id, sampling=exactly(4)), model, adapter, PROMPT)
        assert_is_peft(client.generate(PROMPT, model=model, sampling=exactly(4)), model, None, PROMPT)
    assert_is_peft(client.generate(PROMPT, sampling=exactly(4)), models[0], None, PROMPT)
    assert len(client.generate(PROMPT, lora_task_id=2, sampling=exactly(500)).token_ids) == 128 - len(PROMPT)


def test_the_wrong_model_is_refused_by_name(server, models, adapters):
    client = server.client
    with pytest.raises(InvalidArgumentError, match=r"adapter 1 belongs to the model '.*tuned', not '.*llama'"):
        client.generate("Hi", lora_task_id=1, model=models[0])
    with pytest.raises(NotFoundError, match=r"'other' is not served here.*llama.*tuned.*gpt2"):
        client.generate("Hi", model="other")
    with pytest.raises(AlreadyExistsError, match=r"adapter 1 belongs to the model '.*tuned'"):
        client.upload_adapter(adapters[1], lora_task_id=1, replace=True)
    with pytest.raises(InvalidArgumentError, match=r"checked against the first model, '.*llama'.*--model"):
        client.upload_adapter(adapters[2])
    assert "base_model_name_or_path" in client.upload_adapter(adapters[1]).warnings[0]
    with pytest.raises(InvalidArgumentError, match="given twice"):
        Engine([models[0], models[0]])


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired its own /v1/completions
def test_http_and_kserve_reach_every_model(server, models, adapters):
    api, web = openai_client(server), web_client(server)
    listed = {each.id: (each.parent, each.max_model_len) for each in api.models.list()}
    lengths = dict(zip(models, (512, 512, 128), strict=True))
    expected = {model: (None, length) for model, length in lengths.items()}
    assert listed == expected | {f"lora{index}": pair for index, pair in enumerate(lengths.items())}
    texts = set()
    for task_id, model in enumerate(models):
        for name, options in ((model, {"model": model}), (f"lora{task_id}", {"lora_task_id": task_id})):
            text = server.client.generate("Once upon", sampling=exactly(8), **options).text
            asked = {"max_tokens": 8, "temperature": 0, "logprobs": 1, "extra_body": {"ignore_eos": True}}
            assert api.completions.create(model=name, prompt="Once upon", **asked).choices[0].text == text
            texts.add(text)
        inputs = text_inputs(lora_task_id=task_id, end_id=-1, exclude_input_in_output=True)
        assert text_of(connect(server).infer("ensemble", inputs)) == text
    assert len(texts) == 6
    uploaded = web.post("/v1/adapters", data={"model": models[2]}, files=form_of(adapters[2]))
    assert uploaded.json()["model"] == models[2]


def test_the_stats_give_each_models_share(server, models, run):
    for task_id in range(3):
        server.client.generate(PROMPT, lora_task_id=task_id, sampling=exactly(2))
    stats = server.client.stats()
    assert [model.device_adapter_bytes for model in stats.models] == [
        a.size_bytes for a in server.client.list_adapters()
    ]
    assert sum(model.device_kv_bytes for model in stats.models) == stats.device.kv_bytes
    assert all(model.device_kv_bytes and model.step_seconds for model in stats.models)
    families = {each.name: each for each in text_string_to_metric_families(web_client(server).get("/metrics").text)}
    held = {
        (each.labels["model"], each.labels["tier"], each.labels["kind"]): each.value
        for each in families["lora_cache_model_bytes"].samples
    }
    assert [held[model, "host", "adapter"] for model in models] == [each.host_adapter_bytes for each in stats.models]
    assert run("stats", "--server", server.address)[1].count("Device: adapters") == 3


def test_plan_equals_the_served_command(models, adapters, run):
    sizes = ("--device=cpu", "--device-memory=300MiB", "--host-cache=1000tokens", "--max-model-len=300")
    plan = json.loads(run("plan", *models, *sizes, "--rank=8", "--json")[1])
    flags = [f"--adapter={index}={adapter}" for index, adapter in enumerate(adapters[:2])]
    with serve_process(*models, *sizes, *flags) as process, Client(process.address) as client:
        at = ("--server", process.address)
        assert run("adapters", "upload", adapters[2], "--id=2", "--model", models[2], *at)[0] == 0
        assert "MODEL" in run("adapters", "list", *at)[1]
        answer = json.loads(run("generate", "Hi", "--model", models[1], "--max-tokens=3", "--json", *at)[1])
        assert answer["token_ids"] == client.generate("Hi", model=models[1], sampling=exactly(3)).token_ids
        stats, listed = client.stats(), client.list_adapters()
    assert (plan["device_cache_bytes"], plan["host_cache_bytes"]) == (stats.device.capacity_bytes, 1000 * 1024)
    assert plan["weight_bytes"] + plan["workspace_bytes"] + plan["device_cache_bytes"] == 300 << 20
    assert [model.max_model_len for model in stats.models] == [300, 300, 128]
    for planned, model, adapter in zip(plan["models"], stats.models, listed, strict=True):
        assert (planned["model"], planned["adapter_bytes"]) == (adapter.model, adapter.size_bytes)
        for key in ("dtype", "weight_bytes", "kv_bytes_per_token", "max_model_len"):
            assert planned[key] == getattr(model, key)
    table = run("plan", *models, *sizes, "--rank=8", "--for-adapters=10")[1]
    assert all(f"{each['adapter_bytes']:,}" in table for each in plan["models"])
    assert f"{10 * sum(each.size_bytes for each in listed):,}" in table


def test_plan_refuses_what_serve_would(models, adapters, tmp_path, run):
    narrow = make_model(tmp_path / "narrow", dtype="bfloat16")
    assert "give both one --dtype" in run("plan", models[0], narrow)[2]
    assert "the longest model has only 512 positions" in run("plan", *models, "--max-model-len=513")[2]
    assert "the gpt2 model has no 'q_proj'" in run("plan", *models, "--targets=q_proj")[2]
    assert run("plan", *models, "--targets=q_proj,c_attn")[0] == 0
    assert "does not tell which of the models" in run("plan", *models[1:], "--adapter", adapters[0])[2]


def test_a_store_gives_each_adapter_back_to_its_model(models, adapters, tmp_path):
    with small_engine(models, adapter_store=tmp_path / "store") as engine:
        for task_id, (model, adapter) in enumerate(zip(models, adapters, strict=True)):
            engine.upload_adapter(adapter, lora_task_id=task_id, model=model)
    moved = str(shutil.copytree(models[1], tmp_path / "moved"))
    with small_engine([models[2], moved], adapter_store=tmp_path / "store") as engine:
        assert [(each.lora_task_id, each.model) for each in engine.list_adapters()] == [(1, moved), (2, models[2])]
        for task_id in (1, 2):
            answer = engine.generate(PROMPT, lora_task_id=task_id, sampling=exactly(4))
            assert answer.usage.adapter_found_in is Tier.DISK
            assert_is_peft(answer, models[task_id], adapters[task_id], PROMPT)
