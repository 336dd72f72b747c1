"""Base models and folders whose text files are unusual."""

import json
import shutil

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from lora_cache import Chat, InvalidArgumentError, Sampling
from lora_cache.adapters.sources import find_adapters, open_source
from lora_cache.engine import handle_of
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.tokenizer import Tokenizer
from tests.support.fake_hub import REPOSITORY, fake_hub
from tests.support.parity import small_engine
from tests.support.tiny import EOS, VOCABULARY, load_model, make_adapter, make_model

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model")


def only(token_id, tokens=2):
    return Sampling(max_tokens=tokens, logit_bias={token_id: 100})


def test_the_tokenizers_end_token_ends_an_answer_as_well_as_the_configs(model):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 40}))
    with small_engine(model) as engine:
        for token_id in (EOS, 40):
            assert engine.generate("Hi", sampling=only(token_id)).token_ids == [token_id]


def test_a_chats_answer_under_sentencepiece_begins_with_no_space(model):
    backend = Backend(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "▁Hello": 3, "▁A:": 4}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    template = "{{ messages[0].content }} A:"
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(model)
    with small_engine(model) as engine:
        assert engine.generate(MESSAGES, sampling=only(3)).text == "Hello Hello"
        handle_of(engine).submit_jobs(jobs := handle_of(engine).make_choices([MESSAGES], 2, None, only(3), "", ""))
        assert [job.generation.result().text for job in jobs] == ["Hello Hello"] * 2
        for prompt in ("Hello", Chat(MESSAGES, continue_final_message=True)):
            assert engine.generate(prompt, sampling=only(3)).text == " Hello Hello"


def test_token_ids_are_checked_against_the_adapters_own_vocabulary(model, tmp_path):
    (larger := load_model(model)).resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    larger.save_pretrained(tmp_path / "larger")
    adapter = make_adapter(tmp_path / "adapter", tmp_path / "larger", modules_to_save=["embed_tokens", "lm_head"])
    with small_engine(model, adapter_store=tmp_path / "store") as engine:
        engine.upload_adapter(adapter, lora_task_id=1)
    with small_engine(model, adapter_store=tmp_path / "store") as engine:
        last = VOCABULARY + 1
        assert engine.generate([last], lora_task_id=1, sampling=only(last)).token_ids == [last, last]
        for token_id, task_id in ((last + 1, 1), (last, None)):
            with pytest.raises(InvalidArgumentError, match="each token id"):
                engine.submit([token_id], lora_task_id=task_id)


def test_a_model_with_only_a_sentencepiece_file_gets_advice(model):
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    with pytest.raises(InvalidArgumentError, match="sentencepiece and protobuf in another virtual environment"):
        Tokenizer(model)


def test_a_tekken_file_is_left_alone_even_with_mistral_common(tmp_path, monkeypatch):
    model = make_model(tmp_path, "mistral")
    expected = Tokenizer(model).encode("Hi")
    (model / "tekken.json").write_text("{}")
    # These are the two effects of installing mistral-common. Under them, transformers would choose it.
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    with pytest.raises((ImportError, NameError)):  # It fails here, since the package is not really there.
        AutoTokenizer.from_pretrained(model)
    assert Tokenizer(model).encode("Hi") == expected


def test_a_template_that_the_hubs_cache_lacks_is_fetched(model, tmp_path, monkeypatch):
    with fake_hub(monkeypatch, tmp_path / "cache", {"main": model}):
        snapshot_download(REPOSITORY, allow_patterns=["*.json"])
        assert (Checkpoint(REPOSITORY).folder / "chat_template.jinja").exists()


def test_a_hub_model_that_lacks_files_starts_again_without_the_hub(model, tmp_path, monkeypatch):
    for name in ("generation_config.json", "chat_template.jinja"):
        (model / name).unlink()
    with fake_hub(monkeypatch, tmp_path / "cache", {"main": model}) as requests:
        first = Checkpoint(REPOSITORY).folder
        requests.clear()
        assert Checkpoint(REPOSITORY).folder == first and requests == []


def test_an_adapter_from_the_hub_brings_its_template(model, tmp_path, monkeypatch):
    adapter = make_adapter(tmp_path / "adapter", model)
    (adapter / "chat_template.jinja").write_text("Q")
    with fake_hub(monkeypatch, tmp_path / "cache", {"main": adapter}), open_source(REPOSITORY) as files:
        assert files.text == {"chat_template.jinja": b"Q"}


def test_a_folder_of_checkpoints_among_adapters_is_reported(model, tmp_path):
    shutil.copytree(make_adapter(tmp_path / "cust" / "a", model), tmp_path / "cust" / "b" / "checkpoint-10")
    assert [each.name for each in find_adapters(tmp_path / "cust")] == ["a", "b"]
    with pytest.raises(InvalidArgumentError, match="choose one of the adapters inside it: 'checkpoint-10'"):
        open_source(tmp_path / "cust" / "b")
