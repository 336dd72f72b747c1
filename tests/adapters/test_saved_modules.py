"""Adapters with saved modules give PEFT's output in one batch with others, and cost only what differs from the base."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from lora_cache import InvalidArgumentError, Sampling
from lora_cache.models.checkpoint import Checkpoint
from server.cli import main
from tests.adapters.forms import WEIGHTS, describe, digest, load
from tests.support.parity import PROMPT, TOLERANCE, set_overlap, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.tiny import VOCABULARY, load_model, make_model, peft_prompt_logprobs

ENDS, FEW = ["embed_tokens", "lm_head"], ["q_proj", "down_proj"]
LARGER, SMALLER = VOCABULARY + 5, VOCABULARY - 100
HIDDEN, ANSWER_TOKENS = 64, 3
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "untied": ("qwen3", {"tie_word_embeddings": False}),
    "gemma2": ("gemma2", {}),
    "gpt2": ("gpt2", {}),
    "granite": ("granite", {}),
    "olmo2": ("olmo2", {}),
}
FINETUNES = {
    "tied": {
        "plain": {},
        "pad token": {"vocab_size": VOCABULARY + 1},
        "smaller": {"vocab_size": SMALLER},
        "norms": {"modules_to_save": ["input_layernorm", "norm"]},
        "embedding alone": {"modules_to_save": ["embed_tokens"]},
        "head alone, resized": {"modules_to_save": ["lm_head"], "vocab_size": LARGER},
        "kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        "kept tied, resized": {"modules_to_save": ENDS, "ensure_weight_tying": True, "vocab_size": LARGER},
        "all biases": {"bias": "all", "target_modules": FEW},
        "biases with dora": {"bias": "lora_only", "use_dora": True},
        "biases with lora_bias": {"bias": "all", "lora_bias": True, "target_modules": FEW},
        "biases with no scale": {"bias": "lora_only", "lora_alpha": 0},
        "tokens": {"trainable_token_indices": [258, 11, 3]},
        "tokens, resized": {"trainable_token_indices": [260, 11], "vocab_size": LARGER},
        "tokens of each end": {"trainable_token_indices": {"embed_tokens": [3, 11], "lm_head": [7, 256]}},
        "tokens and lora on the head": {"trainable_token_indices": [11, 3], "target_modules": ["lm_head"]},
        "lora on a resized embedding": {"target_modules": ["embed_tokens"], "vocab_size": LARGER},
    },
    "untied": {
        "pad token": {"vocab_size": VOCABULARY + 1},
        "head norms": {"modules_to_save": ["q_norm", "k_norm"]},
        "both ends, smaller": {"modules_to_save": ENDS, "vocab_size": SMALLER},
        "tokens": {"trainable_token_indices": [260, 11], "vocab_size": LARGER},
        "dora on larger ends": {"target_modules": ENDS, "use_dora": True, "vocab_size": LARGER},
        "dora on smaller ends": {"target_modules": ENDS, "use_dora": True, "vocab_size": SMALLER},
    },
    "gemma2": {"everything": {"modules_to_save": [*ENDS, "post_feedforward_layernorm", "norm"], "vocab_size": LARGER}},
    "gpt2": {
        "everything": {"modules_to_save": ["ln_1", "wte"], "bias": "all", "vocab_size": LARGER},
        "tokens": {"trainable_token_indices": [3, 258]},
    },
    "granite": {
        "both ends": {"modules_to_save": ENDS, "vocab_size": LARGER},
        "tokens": {"trainable_token_indices": {"embed_tokens": [3, 11], "lm_head": [7, 256]}},
    },
    "olmo2": {"norms": {"modules_to_save": ["q_norm", "k_norm", "post_attention_layernorm"]}},
}


class Case:
    """A model, its adapters, and PEFT's log-probabilities for a prompt and a greedy answer under each."""

    def __init__(self, folder, name):
        family, config = MODELS[name]
        self.model = make_model(folder / "model", family, **config)
        self.finetunes = {
            kind: make_finetune(folder / str(seed), self.model, seed, **options)
            for seed, (kind, options) in enumerate(FINETUNES[name].items())
        }
        self.expected = {kind: _answer(each.oracle()) for kind, each in self.finetunes.items()}
        self.expected[None] = _answer(load_model(self.model))

    def upload(self, engine):
        return {
            kind: engine.upload_adapter(each.folder, model=str(self.model)).lora_task_id
            for kind, each in self.finetunes.items()
        }

    def assert_equal_to_peft(self, engine, ids, salt=""):
        sampling = Sampling(max_tokens=ANSWER_TOKENS, ignore_eos=True, logprobs=True, top_logprobs=5)
        options = {"model": str(self.model), "sampling": sampling, "cache_salt": salt}
        running = {
            kind: engine.submit(self.expected[kind][0], lora_task_id=task_id, **options)
            for kind, task_id in (ids | {None: None}).items()
        }
        for kind, generation in running.items():
            completion, logprobs = generation.result(), self.expected[kind][1]
            assert completion.token_ids == logprobs.argmax(1).tolist(), kind
            for likeliest, row in zip(completion.top_logprobs, logprobs, strict=True):
                assert likeliest == pytest.approx({token: float(row[token]) for token in likeliest}, abs=TOLERANCE), (
                    kind
                )


@torch.no_grad()
def _answer(oracle):
    """The prompt has the trained tokens, and the last ones of the oracle's own vocabulary."""
    size = len(oracle(input_ids=torch.tensor([[3]])).logits[0, 0])
    prompt = [size - 1, 3, size - 4, *PROMPT[1:3], 11]
    tokens, logprobs = list(prompt), []
    for _ in range(ANSWER_TOKENS):
        logprobs.append(oracle(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(-1))
        tokens.append(int(logprobs[-1].argmax()))
    return prompt, torch.stack(logprobs)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {name: Case(tmp_path_factory.mktemp(name), name) for name in MODELS}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kernels", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)])
def test_every_kind_in_one_batch(cases, name, kernels):
    with small_engine(cases[name].model, kernels, max_batch_size=32, max_batch_tokens=128) as engine:
        set_overlap(engine, kernels == "triton")
        cases[name].assert_equal_to_peft(engine, cases[name].upload(engine))


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "names"), [("cpu", MODELS), ("reference", ["gpt2"]), ("triton", ["gpt2"])])
def test_two_ranks(cases, kernels, names):
    models = [cases[name].model for name in names]
    with small_engine(models, kernels, tensor_parallel=2, max_batch_size=32, max_batch_tokens=128) as engine:
        set_overlap(engine, True)
        for name in names:
            cases[name].assert_equal_to_peft(engine, cases[name].upload(engine))


@pytest.mark.slow
def test_after_evictions_and_a_restart(cases, tmp_path):
    case = cases["tied"]
    settings = {"device_cache": "192KiB", "host_cache": "256KiB", "adapter_store": tmp_path, "max_model_len": 64}
    with small_engine(case.model, "cpu", **settings) as engine:
        ids = case.upload(engine)
        listed = {(each.lora_task_id, each.size_bytes, each.digest) for each in engine.list_adapters()}
        assert sum(size for _, size, _ in listed) > 256 << 10, "every adapter fits at once"
        for salt in ("first", "again"):
            case.assert_equal_to_peft(engine, ids, salt)
    for devices in (1, 2):
        with small_engine(case.model, "cpu", tensor_parallel=devices, **settings) as engine:
            case.assert_equal_to_peft(engine, ids)
            if devices == 1:
                assert {(each.lora_task_id, each.size_bytes, each.digest) for each in engine.list_adapters()} == listed


def test_an_added_token_belongs_to_its_adapter_alone(cases):
    case, hot = cases["tied"], Sampling(max_tokens=100, temperature=2.0, seed=1, ignore_eos=True)
    sizes = {"head alone, resized": LARGER, "smaller": SMALLER, "plain": VOCABULARY, None: VOCABULARY}
    with small_engine(case.model, "cpu") as engine:
        ids = {kind: kind and engine.upload_adapter(case.finetunes[kind].folder).lora_task_id for kind in sizes}
        running = [
            (kind, engine.submit([3], lora_task_id=ids[kind], sampling=replace(hot, seed=seed)))
            for kind in sizes
            for seed in range(4)
        ]
        largest = dict.fromkeys(sizes, 0)
        for kind, generation in running:
            largest[kind] = max(largest[kind], *generation.result().token_ids)
    assert all(sizes[kind] - 5 <= largest[kind] < sizes[kind] for kind in sizes), largest


@pytest.mark.parametrize(
    ("name", "kind", "values"),
    [
        ("tied", "pad token", HIDDEN),  # The head is still tied, so it shares the embedding's row.
        ("untied", "pad token", 2 * HIDDEN),
        ("tied", "smaller", 0),
        ("tied", "norms", 3 * HIDDEN),
        ("tied", "kept tied", VOCABULARY * HIDDEN),
        ("tied", "tokens", 3 * HIDDEN + 8),  # Two of the tokens need an id, and the ids are padded to eight values.
        ("tied", "all biases", 2 * (64 + 32 + 32 + 64 + 96 + 96 + 64)),
        ("untied", "both ends, smaller", 2 * SMALLER * HIDDEN),
    ],
)
def test_only_what_differs_from_the_base_is_kept(cases, name, kind, values):
    folder = cases[name].finetunes[kind].folder
    lora = sum(tensor.numel() for key, tensor in load(folder)[1].items() if "lora_" in key)
    assert describe(folder, Checkpoint(str(cases[name].model)), torch.bfloat16).size_bytes == 2 * (lora + values)


def test_a_saved_embedding_in_which_few_rows_were_trained(tmp_path, monkeypatch):
    """Its ids need all their digits, and it is read and applied in several blocks."""
    model = make_model(tmp_path / "model", vocab_size=66_000, hidden_size=16, num_hidden_layers=1)
    finetune, trained = make_finetune(tmp_path / "adapter", model, modules_to_save=ENDS), [5, 6, 300, 65_800]
    _config, tensors = load(finetune.folder)
    for name, original in load_model(model).state_dict().items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            original[trained] = 4 * tensors[f"base_model.model.{name}"][trained]
            tensors[f"base_model.model.{name}"] = original
    save_file(tensors, finetune.folder / WEIGHTS)
    monkeypatch.setattr("lora_cache.kernels.saved._BLOCK_VALUES", 48)
    prompt = [7, *trained, 65_801, 5]
    with small_engine(model, "cpu") as engine:
        adapter = engine.upload_adapter(finetune.folder)
        scored = engine.generate(prompt, lora_task_id=adapter.lora_task_id, sampling=Sampling(prompt_logprobs=True))
    lora = sum(tensor.numel() for key, tensor in tensors.items() if "lora_" in key)
    assert adapter.size_bytes == 4 * (lora + 2 * (4 * 16 + 16))
    expected = peft_prompt_logprobs(model, finetune.folder, prompt)[range(len(prompt) - 1), prompt[1:]]
    assert scored.prompt_logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_the_digest_covers_every_saved_module(cases):
    checkpoint = Checkpoint(str(cases["gpt2"].model))
    config, tensors = load(cases["gpt2"].finetunes["everything"].folder)
    saved = [key for key in tensors if key.endswith(("h.0.ln_1.weight", "ln_f.bias", "h.1.mlp.c_fc.base_layer.bias"))]
    changes = [{}, *({key: tensors[key] + 1} for key in saved)]
    assert len({digest((config, tensors | change), checkpoint) for change in changes}) == 4
    config, tensors = load(cases["gpt2"].finetunes["tokens"].folder)
    orders = ({"trainable_token_indices": tokens} for tokens in ([3, 258], [258, 3], [4, 258]))
    assert len({digest((config | order, tensors), checkpoint) for order in orders}) == 3


@pytest.mark.parametrize(("kernels", "devices"), [("reference", 1), ("cpu", 1), ("triton", 1), ("cpu", 2)])
def test_classifier_heads_have_no_soft_cap(cases, tmp_path, kernels, devices):
    model = cases["gemma2"].model
    reward = make_finetune(tmp_path / "reward", model, labels=1, vocab_size=LARGER, modules_to_save=["norm"])
    older = make_finetune(tmp_path / "older", model, labels=3)
    config, tensors = load(older.folder)
    sources = {reward: reward.folder, older: (config | {"modules_to_save": None}, tensors)}
    with small_engine(model, kernels, tensor_parallel=devices) as engine:
        for finetune, source in sources.items():
            adapter = engine.upload_adapter(source)
            assert not adapter.warnings
            expected = finetune.oracle()(input_ids=torch.tensor([PROMPT[:5]])).logits[0].tolist()
            logits = engine.classify(PROMPT[:5], lora_task_id=adapter.lora_task_id).logits
            assert logits == pytest.approx(expected, abs=TOLERANCE)


def test_an_activated_adapter_may_not_have_saved_modules(cases):
    for kind in ("norms", "smaller", "all biases"):
        config, tensors = load(cases["tied"].finetunes[kind].folder)
        with pytest.raises(InvalidArgumentError, match="saved modules"):
            describe((config | {"alora_invocation_tokens": [5]}, tensors), Checkpoint(str(cases["tied"].model)))


@pytest.mark.parametrize("devices", [1, 2])
def test_plan_and_check_equal_a_running_engine(cases, tmp_path, capsys, devices):
    def report(*arguments):
        assert main([*map(str, arguments), "--dtype=float32", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    model, classifier = cases["tied"].model, make_finetune(tmp_path, cases["tied"].model, labels=2)
    with small_engine(model, tensor_parallel=devices) as engine:
        for finetune in (*cases["tied"].finetunes.values(), classifier):
            served = engine.upload_adapter(finetune.folder)
            plan = report("plan", model, "--device=cpu", f"--tensor-parallel={devices}", "--adapter", finetune.folder)
            assert plan["adapter_bytes"] == served.size_bytes
            check = report("adapters", "check", finetune.folder, "--model", model)
            assert (check["digest"], check["vocab_size"]) == (served.digest, finetune.vocab_size)
            assert devices > 1 or check["size_bytes"] == served.size_bytes
    assert (check["labels"], check["saved_modules"]) == (2, ["score"])


def test_check_names_what_is_saved(cases, capsys):
    case = cases["gpt2"]
    assert main(["adapters", "check", str(case.finetunes["everything"].folder), "--model", str(case.model)]) == 0
    printed = capsys.readouterr().out
    assert "saved    bias, lm_head, ln_1, ln_2, ln_f, wte" in printed
    assert f"tokens   {LARGER}, where the base model has {VOCABULARY}" in printed


def test_trained_tokens_that_contradict_the_config_or_the_tie(cases):
    checkpoint = Checkpoint(str(cases["tied"].model))
    config, tensors = load(cases["tied"].finetunes["tokens, resized"].folder)
    for tokens in ([260], [260, LARGER], None):
        with pytest.raises(InvalidArgumentError, match="trainable_token_indices gives"):
            describe((config | {"trainable_token_indices": tokens}, tensors), checkpoint)
    tensors["base_model.model.lm_head.token_adapter.trainable_tokens_delta"] += 1
    with pytest.raises(InvalidArgumentError, match="ties them"):
        describe((config, tensors), checkpoint)


def test_modules_to_save_under_the_names_of_gemma_3_with_vision(cases):
    checkpoint = Checkpoint(str(cases["tied"].model))
    checkpoint.spec = replace(checkpoint.spec, family="gemma3")
    config, tensors = load(cases["tied"].finetunes["embedding alone"].folder)
    config["modules_to_save"] = ["model.language_model.embed_tokens"]
    assert describe((config, tensors), checkpoint).saved_modules == ("embed_tokens",)
