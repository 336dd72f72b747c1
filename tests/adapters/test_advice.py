"""Following the advice in a refusal gives PEFT's output."""

from copy import deepcopy

import pytest
import torch
from peft import IA3Config, LoftQConfig, LoraConfig, LoraGAConfig, get_peft_model
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.config import AstraConfig, CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from peft.tuners.lora.loraga import preprocess_loraga

from lora_cache import InvalidArgumentError
from lora_cache.adapters.layout import MAX_ADDED_TOKENS
from lora_cache.models.checkpoint import Checkpoint
from tests.adapters.forms import describe, load
from tests.support.parity import PROMPT, TOLERANCE, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.serving import exactly
from tests.support.tiny import VOCABULARY, load_model, make_model, make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")

TO_MERGE = {
    "a saved linear layer": {"modules_to_save": ["down_proj"], "target_modules": ["q_proj"]},
    "too many tokens": {"vocab_size": VOCABULARY + MAX_ADDED_TOKENS + 1},
    "a saved layer and head": {"modules_to_save": ["down_proj", "lm_head"], "target_modules": ["q_proj"]},
    "use_bdlora": {
        "use_bdlora": {"target_modules_bd_a": ["o_proj"], "target_modules_bd_b": ["q_proj"], "nblocks": 2},
        "target_modules": ["q_proj", "o_proj"],
    },
    "kasa_config": {"kasa_config": {"beta": 0.1}},
    "loftq": {"init_lora_weights": "loftq", "loftq_config": LoftQConfig(), "target_modules": ["q_proj"]},
}
# These initialisations read some data first. Each has its own settings, and a function that does the reading.
CALIBRATED = {
    "corda": (CordaConfig, preprocess_corda),
    "astra": (AstraConfig, preprocess_astra),
    "lora_ga": (LoraGAConfig, preprocess_loraga),
}


@torch.no_grad()
def assert_served_as(oracle, model, adapter=None):
    expected = oracle.eval()(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).max(-1)
    with small_engine(model) as engine:
        task_id = engine.upload_adapter(adapter).lora_task_id if adapter else None
        completion = engine.generate(PROMPT, lora_task_id=task_id, sampling=exactly(1))
    assert completion.token_ids == [int(expected.indices)]
    assert completion.logprobs == pytest.approx([float(expected.values)], abs=TOLERANCE)


def assert_advised(source, model, advice):
    with pytest.raises(InvalidArgumentError, match=advice):
        describe(source, Checkpoint(str(model)))


def assert_merging_works(load_oracle, folder):
    load_oracle().merge_and_unload().save_pretrained(folder)
    make_tokenizer(folder)
    assert_served_as(load_oracle(), folder)


def trained(base, config):
    torch.manual_seed(0)
    adapted = get_peft_model(base, config)
    for parameter in adapted.parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    return adapted


@pytest.mark.parametrize("kind", TO_MERGE)
def test_merging(base, tmp_path, kind):
    finetune = make_finetune(tmp_path / "adapter", base, **TO_MERGE[kind])
    assert_advised(finetune.folder, base, "merge_and_unload")
    assert_merging_works(finetune.oracle, tmp_path / "merged")


def test_merging_another_peft_type(base, tmp_path):
    def adapted():
        return trained(load_model(base), IA3Config(task_type="CAUSAL_LM"))

    adapted().save_pretrained(str(tmp_path / "adapter"))
    assert_advised(tmp_path / "adapter", base, "merge_and_unload")
    assert_merging_works(adapted, tmp_path / "merged")


def initialised(model, init):
    if init not in CALIBRATED:
        return get_peft_model(model, LoraConfig(init_lora_weights=init, target_modules=["q_proj"]))
    torch.manual_seed(0)
    settings, preprocess = CALIBRATED[init]
    config = LoraConfig(init_lora_weights=init, target_modules=["q_proj"], **{f"{init}_config": settings()})

    def read_data():
        for tokens in torch.randint(VOCABULARY, (8, 1, 32)):
            loss = model(input_ids=tokens, labels=tokens).loss
            if init == "lora_ga":
                loss.backward()

    preprocess(model, config, read_data)
    return get_peft_model(model, config)


@pytest.mark.parametrize("init", ["pissa", "olora", *CALIBRATED])
def test_converting_an_initialisation_that_alters_the_base(base, tmp_path, init):
    adapted = initialised(load_model(base), init)
    adapted.peft_config["default"].init_lora_weights = True
    adapted.save_pretrained(str(tmp_path / "initial"))
    adapted.peft_config["default"].init_lora_weights = init
    for parameter in adapted.parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    adapted.save_pretrained(str(tmp_path / "as trained"))
    assert_advised(tmp_path / "as trained", base, "path_initial_model_for_weight_conversion")
    conversion = {"path_initial_model_for_weight_conversion": str(tmp_path / "initial")}
    adapted.save_pretrained(str(tmp_path / "converted"), **conversion)
    assert_served_as(adapted, base, tmp_path / "converted")


def test_giving_repeated_layers_a_base_of_their_own(base, tmp_path):
    finetune = make_finetune(tmp_path / "adapter", base, layer_replication=[[0, 2], [1, 2]])
    assert_advised(finetune.folder, base, "own copy of each repeated layer")
    deeper = load_model(base)
    deeper.model.layers.append(deepcopy(deeper.model.layers[1]))
    deeper.config.num_hidden_layers = 3
    deeper.save_pretrained(tmp_path / "deeper")
    make_tokenizer(tmp_path / "deeper")
    config, tensors = load(finetune.folder)
    assert_served_as(finetune.oracle(), tmp_path / "deeper", (config | {"layer_replication": None}, tensors))


def test_saving_a_resized_head_instead_of_giving_it_a_lora_bias(base, tmp_path):
    options = {"vocab_size": VOCABULARY + 1, "lora_bias": True}
    targeted = make_finetune(tmp_path / "targeted", base, target_modules=["lm_head"], **options)
    assert_advised(targeted.folder, base, "in modules_to_save instead of target_modules")
    saved = make_finetune(tmp_path / "saved", base, modules_to_save=["lm_head"], **options)
    assert_served_as(saved.oracle(), base, saved.folder)


def test_saving_the_head_that_a_resize_lost(tmp_path):
    model = make_model(tmp_path / "model")
    options = {"vocab_size": VOCABULARY + 1, "target_modules": ["embed_tokens"]}
    assert_advised(make_finetune(tmp_path / "lost", model, **options).folder, model, "lm_head in modules_to_save")
    kept = make_finetune(tmp_path / "kept", model, modules_to_save=["lm_head"], **options)
    assert_served_as(kept.oracle(), model, kept.folder)


@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"trainable_token_indices": [VOCABULARY]}])
def test_saving_the_embedding_layers(base, tmp_path, options):
    adapted = make_finetune(tmp_path / "trained", base, vocab_size=VOCABULARY + 1, **options).oracle()
    adapted.save_pretrained(str(tmp_path / "without"), save_embedding_layers=False)
    assert_advised(tmp_path / "without", base, "save_embedding_layers=True")
    adapted.save_pretrained(str(tmp_path / "with"), save_embedding_layers=True)
    assert_served_as(adapted, base, tmp_path / "with")


def test_listing_both_ends_that_were_trained_untied(base, tmp_path):
    finetune = make_finetune(tmp_path, base, modules_to_save=["embed_tokens", "lm_head"])
    config, tensors = load(finetune.folder)
    assert_advised((config | {"modules_to_save": None}, tensors), base, "list embed_tokens and lm_head in modules_to")
    assert_advised((config | {"ensure_weight_tying": True}, tensors), base, "set ensure_weight_tying to false")
    assert_served_as(finetune.oracle(), base, (config, tensors))


def test_a_classifier_under_the_wrong_task_type(base, checkpoint, tmp_path):
    finetune = make_finetune(tmp_path, base, labels=2)
    config, tensors = load(finetune.folder)
    generator = config | {"task_type": "CAUSAL_LM"}
    assert_advised((generator, tensors), base, "set it to SEQ_CLS .* or remove the tensor")
    assert describe((config, tensors), checkpoint).labels == 2
    del tensors["base_model.model.score.weight"]
    assert describe((generator, tensors), checkpoint).labels == 0
