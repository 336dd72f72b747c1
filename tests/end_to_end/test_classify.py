"""Classifiers and reward models on every front, compared with transformers' sequence classifiers under PEFT."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from lora_cache import AsyncClient, Chat, InvalidArgumentError, NotFoundError, Sampling
from lora_cache.engine.outputs.classification import read_pad_token_id
from server import cli
from tests.server.http.clients import refusal, start_post, web_client
from tests.support.parity import PROMPT, TOLERANCE, set_overlap, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.serving import assert_drains, exactly, serving, wait_until
from tests.support.tiny import FAMILY_CONFIGS, PAD, make_model, peft_greedy

TEXT = "The soup was cold, and the waiter was colder."
CHAT = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four."}]


@pytest.fixture(scope="module")
def classifier(long_model, tmp_path_factory):
    return make_finetune(tmp_path_factory.mktemp("classifier"), long_model, 1, labels=3)


@pytest.fixture(scope="module")
def reward(long_model, tmp_path_factory):
    return make_finetune(tmp_path_factory.mktemp("reward"), long_model, 2, labels=1)


@pytest.fixture(scope="module")
def tokenizer(long_model):
    return AutoTokenizer.from_pretrained(long_model)


@pytest.fixture
def web(server, classifier, reward, adapter_folders):
    """An HTTP client of a server whose tasks 1, 2 and 3 are a classifier, a reward model and a plain adapter."""
    folders = {"mood": classifier.folder, "reward": reward.folder, "plain": adapter_folders[0]}
    for task_id, (name, folder) in enumerate(folders.items(), 1):
        server.client.upload_adapter(folder, lora_task_id=task_id, name=name)
    with web_client(server) as web:
        yield web


@torch.no_grad()
def peft_logits(finetune, prompt_ids):
    return finetune.oracle()(input_ids=torch.tensor([prompt_ids])).logits[0]


def close_to(values):
    return pytest.approx(values.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("kernels", "overlaps", "devices"),
    [
        ("reference", False, 1),
        ("cpu", False, 1),
        ("cpu", True, 1),
        pytest.param("cpu", False, 2, marks=pytest.mark.slow),
        pytest.param("triton", True, 1, marks=pytest.mark.slow),
    ],
)
def test_one_batch_with_generation(long_model, classifier, reward, adapter_folders, kernels, overlaps, devices):
    with small_engine(long_model, kernels, tensor_parallel=devices, max_batch_tokens=256, max_model_len=512) as engine:
        set_overlap(engine, overlaps)
        folders = (adapter_folders[0], classifier.folder, reward.folder)
        plain, *heads = (engine.upload_adapter(folder).lora_task_id for folder in folders)

        def submit_all(_):  # This runs on the engine's thread, so that no step starts before all are accepted.
            generating = [engine.submit(PROMPT, lora_task_id=each, sampling=exactly(3)) for each in (plain, None)]
            return generating, [engine._handle.submit_classification(PROMPT, each) for each in heads]

        generating, classifying = engine._loop.call(submit_all)
        for generation, adapter in zip(generating, (folders[0], None), strict=True):
            expected = peft_greedy(long_model, adapter, PROMPT, 3)[1]
            assert generation.result().logprobs == pytest.approx(expected, abs=TOLERANCE)
        for generation, finetune in zip(classifying, (classifier, reward), strict=True):
            assert generation.classification().logits == close_to(peft_logits(finetune, PROMPT))


def test_after_an_eviction_and_a_restart(long_model, classifier, reward, tmp_path):
    with small_engine(long_model, "cpu", adapter_store=tmp_path) as engine:
        uploaded = [engine.upload_adapter(each.folder) for each in (classifier, reward)]
    with small_engine(long_model, "cpu", adapter_store=tmp_path, host_cache=uploaded[0].size_bytes + 1024) as engine:
        with pytest.raises(InvalidArgumentError, match="is a classifier"):
            engine.generate(PROMPT, lora_task_id=uploaded[0].lora_task_id)
        for finetune, adapter in [*zip((classifier, reward), uploaded, strict=True)] * 2:
            result = engine.classify(PROMPT, lora_task_id=adapter.lora_task_id)
            assert (result.logits, result.adapter_digest) == (close_to(peft_logits(finetune, PROMPT)), adapter.digest)
        assert engine.stats().host.adapters.evictions


def test_the_engine_and_both_clients(server, web, classifier, reward, tokenizer):
    async def classify_async(task_id):
        async with AsyncClient(server.address) as client:
            return await client.classify(TEXT, lora_task_id=task_id, cache_salt="clients", timeout=60)

    prompt_ids = tokenizer.encode(TEXT)
    for task_id, finetune, activation in ((1, classifier, lambda x: x.softmax(0)), (2, reward, torch.sigmoid)):
        results = [
            each.classify(TEXT, lora_task_id=task_id, cache_salt="clients") for each in (server.engine, server.client)
        ]
        results.append(asyncio.run(classify_async(task_id)))
        logits = peft_logits(finetune, prompt_ids)
        for result in results:
            assert (result.logits, result.probabilities) == (close_to(logits), close_to(activation(logits)))
            assert (result.usage.prompt_tokens, result.usage.output_tokens) == (len(prompt_ids), 0)
        assert [result.usage.cached_prompt_tokens for result in results] == [0, 32, 32]


@pytest.mark.parametrize("prompt", [[5, 6, PAD, PAD], [PAD, 5, PAD, 6], [PAD, PAD, PAD], [5]])
def test_the_head_reads_the_last_token_that_is_not_padding(client, web, classifier, prompt):
    assert client.classify(prompt, lora_task_id=1).logits == close_to(peft_logits(classifier, prompt))


@pytest.mark.parametrize("pad_token", ["</s>", "[PAD]"])
def test_a_classifier_skips_the_padding_that_it_was_trained_with(client, long_model, tmp_path, pad_token):
    own = AutoTokenizer.from_pretrained(long_model)
    own.add_special_tokens({"pad_token": pad_token})
    rows = {"vocab_size": len(own), "modules_to_save": ["embed_tokens"]} if pad_token == "[PAD]" else {}
    oracle = make_finetune(tmp_path, long_model, labels=2, **rows).oracle()
    own.save_pretrained(tmp_path)
    oracle.config.pad_token_id = own.pad_token_id  # TRL's RewardTrainer does this, as training scripts must.
    client.upload_adapter(tmp_path, lora_task_id=1)
    for text in (TEXT + pad_token * 2, TEXT + "<pad>"):
        expected = oracle(input_ids=torch.tensor([own.encode(text)])).logits[0]
        assert client.classify(text, lora_task_id=1).logits == close_to(expected)


@pytest.mark.parametrize("family", [*FAMILY_CONFIGS, "gemma3", "mistral3"])
@pytest.mark.parametrize("given", [{}, {"pad_token_id": None}, {"pad_token_id": 7}])
def test_the_padding_token_is_the_one_that_transformers_finds(tmp_path, family, given):
    wrapped = {"gemma3": {"text_config": given}, "mistral3": {"text_config": {"model_type": "ministral3", **given}}}
    config = {"model_type": family} | wrapped.get(family, given)
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = AutoConfig.from_pretrained(tmp_path).get_text_config().pad_token_id
    assert read_pad_token_id(tmp_path / "config.json") == expected


def test_a_chat_gets_a_generation_prompt_only_if_it_asks(server, web, reward, tokenizer):
    for asked in (None, False, True):
        prompt_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=bool(asked))["input_ids"]
        expected, body = close_to(peft_logits(reward, prompt_ids)), {"messages": CHAT, "add_generation_prompt": asked}
        for caller in (server.engine, server.client):
            assert caller.classify(Chat(CHAT, asked), lora_task_id=2).logits == expected
            assert asked or caller.classify(CHAT, lora_task_id=2).logits == expected
        assert web.post("/classify", json={"model": "reward"} | body).json()["data"][0]["logits"] == expected


def test_more_inputs_than_the_queue_can_ever_hold_are_a_bad_request(long_model, reward):
    with serving(long_model, max_waiting_requests=2) as server, web_client(server) as web:
        server.client.upload_adapter(reward.folder, name="reward")
        replies = [web.post("/classify", json={"model": "reward", "input": ["a"] * count}) for count in (2, 3)]
    assert [reply.status_code for reply in replies] == [200, 400]


def test_each_kind_of_adapter_refuses_the_other_kind_of_request(server, web):
    for caller in (server.engine, server.client):
        for sampling in (None, Sampling(prompt_logprobs=True, prompt_only=True)):
            with pytest.raises(InvalidArgumentError, match=r"adapter 1 is a classifier.*use classify"):
                caller.generate(TEXT, lora_task_id=1, sampling=sampling)
        for task_id, culprit in ((3, "adapter 3"), (None, "the base model")):
            with pytest.raises(InvalidArgumentError, match=f"{culprit} has no classifier head"):
                caller.classify(TEXT, lora_task_id=task_id)
        with pytest.raises(NotFoundError):
            caller.classify(TEXT, lora_task_id=4)
    status, message = refusal(web.post("/v1/completions", json={"model": "mood", "prompt": TEXT}))
    assert (status, "POST /classify" in message) == (400, True)


def test_logits_that_overflow_fail_only_their_request(tmp_path):
    model = make_model(tmp_path / "model")
    weights = make_finetune(tmp_path / "adapter", model, labels=2).folder / "adapter_model.safetensors"
    tensors = load_file(weights)
    tensors["base_model.model.score.weight"][1] = 3e38
    save_file(tensors, weights)
    with small_engine(model) as engine:
        task_id = engine.upload_adapter(weights.parent).lora_task_id
        with pytest.raises(InvalidArgumentError, match="not finite"):
            engine.classify(PROMPT, lora_task_id=task_id)
        assert engine.generate(PROMPT, sampling=exactly(1)).token_ids


def test_vllms_route(web, classifier, tokenizer):
    prompts = [tokenizer.encode(text) for text in (TEXT, "Superb.")]
    expected = [peft_logits(classifier, prompt) for prompt in prompts]
    for given in ([TEXT, "Superb."], prompts):
        reply = web.post("/classify", json={"model": "mood", "input": given, "user": "me", "priority": 0}).json()
        assert (reply["id"][:9], reply["object"], reply["model"]) == ("classify-", "list", "mood")
        assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == sum(map(len, prompts))
        for index, (found, logits) in enumerate(zip(reply["data"], expected, strict=True)):
            names = {"index": index, "label": f"LABEL_{logits.argmax()}", "num_classes": 3}
            assert found == names | {"probs": close_to(logits.softmax(0)), "logits": close_to(logits)}
    for given in (TEXT, prompts[0]):
        (found,) = web.post("/classify", json={"model": "1", "input": given, "use_activation": False}).json()["data"]
        assert found["probs"] == close_to(expected[0])


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"model": "plain"}, 400, "no classifier head"),
        ({"model": "nobody"}, 404, "nobody"),
        ({"model": None}, 400, "model is required"),
        ({"input": None}, 400, "input is required"),
        ({"input": []}, 400, "empty"),
        ({"input": [TEXT, ""]}, 400, "empty"),
        ({"input": [TEXT, 5]}, 400, "input must be"),
        ({"input": [[10**6]]}, 400, "token"),
        ({"input": ["a"] * 257}, 400, "the limit is 256"),
        ({"messages": CHAT}, 400, "'input' is not supported"),
        ({"truncate_prompt_tokens": 5}, 400, "truncate_prompt_tokens"),
    ],
)
def test_bad_requests(web, body, status, words):
    found, message = refusal(web.post("/classify", json={"model": "mood", "input": TEXT} | body))
    assert found == status and words in message


def test_a_client_that_leaves_cancels_its_requests(server, web):
    body = json.dumps({"model": "mood", "input": [[token] * 90_000 for token in (5, 6)]}).encode()
    with start_post(server, "/classify", body):
        wait_until(lambda: server.client.stats().running_requests)
    assert_drains(server.client)


def test_the_command(server, web, classifier, tokenizer, capsys):
    logits, arguments = peft_logits(classifier, tokenizer.encode(TEXT)), ["classify", TEXT, "--server", server.address]
    assert cli.main([*arguments, "--id", "mood", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["logits"] == close_to(logits)
    assert cli.main([*arguments, "--id", "1"]) == 0
    table = torch.tensor([[*map(float, line.split())] for line in capsys.readouterr().out.splitlines()[1:]])
    assert table.T.tolist() == [[0, 1, 2], close_to(logits), close_to(logits.softmax(0))]
    assert cli.main([*arguments, "--id", "plain"]) == 1
    assert "no classifier head" in capsys.readouterr().err
