"""A store's adapters when their base model is quantised."""

import shutil

import pytest

from lora_cache import Engine, InvalidArgumentError, Tier, carry_over_adapters
from server.cli import main
from tests.engine.test_activation import generate_as_peft
from tests.models.formats.test_rounding import rounded_copy
from tests.support.parity import PROMPT, small_engine
from tests.support.quantised import bitsandbytes, edit_tensors, make_quantised
from tests.support.tiny import make_adapter, make_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A model, its NF4 copy, and a store: task 1 is plain, and task 2 is a pinned DoRA with an earlier version."""
    folder = tmp_path_factory.mktemp("original")
    model = make_model(folder / "model")
    adapters = [make_adapter(folder / str(seed), model, seed, use_dora=seed > 0) for seed in range(3)]
    with small_engine(model, adapter_store=folder / "store", keep_versions=2) as engine:
        for task_id, adapter in zip((1, 2, 2), adapters, strict=True):
            engine.upload_adapter(adapter, lora_task_id=task_id, name=f"task-{task_id}", replace=True)
        engine.pin_adapter(2, Tier.HOST)
    return model, make_quantised(folder, model, bitsandbytes, load_in_4bit=True), adapters, folder / "store"


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original[3], tmp_path / "store")


def records(store):
    return {path.name: path.read_bytes() for path in (store / "records").iterdir()}


def test_quantize_keeps_the_adapters(original, store, tmp_path):
    model, _, adapters, _ = original
    rounded, before = rounded_copy(model, "int4", tmp_path / "rounded"), records(store)
    with small_engine(model, adapter_store=store, quantize="int4") as engine:
        assert engine.get_adapter(1).digest
        for task_id, adapter in ((1, adapters[0]), (2, adapters[2])):
            engine.upload_adapter(adapter, lora_task_id=task_id)  # The same weights are no conflict.
            generate_as_peft(engine, rounded, adapter, task_id, PROMPT, tokens=2)
    assert records(store) == before


def test_a_published_copy_gets_them_by_one_command(original, store, capsys, caplog):
    model, (copy, dequantised), adapters, _ = original
    with small_engine(copy, adapter_store=store) as engine:
        assert engine.list_adapters() == []
        assert "adapters carry-over" in caplog.text
        with pytest.raises(InvalidArgumentError, match="stop it"):
            carry_over_adapters(store, model, copy)
    capsys.readouterr()
    assert main(["adapters", "carry-over", str(model), str(copy), "--adapter-store", str(store)]) == 0
    assert (output := capsys.readouterr()).out.startswith("Carried 2 adapters over") and not output.err
    assert carry_over_adapters(store, model, copy) == 0
    with small_engine(copy, adapter_store=store, keep_versions=2) as engine:
        assert [(each.name, each.pinned_in) for each in engine.list_adapters()] == [
            ("task-1", None),
            ("task-2", "host"),
        ]
        generate_as_peft(engine, dequantised, adapters[2], 2, PROMPT, tokens=2)
        engine.rollback_adapter(2)
        generate_as_peft(engine, dequantised, adapters[1], 2, PROMPT, tokens=2)
    assert carry_over_adapters(store, copy, model) == 2
    with small_engine(model, adapter_store=store) as engine:
        generate_as_peft(engine, model, adapters[0], 1, PROMPT, tokens=2)


@pytest.mark.parametrize(("dtype", "use_dora"), [("float32", True), ("bfloat16", False)])
def test_the_listed_digest_is_that_of_an_upload_to_the_copy(original, tmp_path, dtype, use_dora):
    model, (copy, _), *_ = original
    adapter, store = make_adapter(tmp_path / "adapter", model, use_dora=use_dora), tmp_path / "store"
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    settings = {"device": "cpu", "kernels": "reference", "device_cache": "16MiB", "host_cache": "16MiB"}
    settings |= {"adapter_store": store, "dtype": dtype}
    with Engine(model, **settings) as engine:
        engine.upload_adapter(adapter, lora_task_id=1)
    carry_over_adapters(store, model, copy)
    with Engine(copy, **settings) as engine:
        assert engine.get_adapter(1).digest == engine.upload_adapter(adapter, lora_task_id=2).digest


def test_a_copy_with_rescaled_channels_is_warned_of(original, store, tmp_path):
    copy = shutil.copytree(original[1].folder, tmp_path / "copy")
    edit_tensors(copy, lambda tensors: tensors["model.layers.1.input_layernorm.weight"][:8].div_(2))
    with pytest.warns(UserWarning, match="rescale"):
        assert carry_over_adapters(store, original[0], copy) == 2


def test_a_refusal_moves_nothing(original, store, tmp_path):
    model, (copy, _), *_ = original
    before = records(store)
    undescribed, incomplete = (shutil.copytree(copy, tmp_path / name) for name in ("undescribed", "incomplete"))
    shutil.copy(model / "config.json", undescribed)
    edit_tensors(incomplete, lambda tensors: tensors.pop("lm_head.weight"))
    refused = {
        "does not describe": (store, model, undescribed),
        "lack lm_head.weight": (store, model, incomplete),
        "embeddings differ": (store, model, make_model(tmp_path / "other", seed=1)),
        "shapes differ": (store, model, make_model(tmp_path / "deeper", num_hidden_layers=3)),
        "the same weights": (store, model, model),
        "not an adapter store": (tmp_path / "misspelt", model, copy),
        "adapter . cannot be served .* checksum": (store, model, copy),
    }
    next(store.glob("weights/*/adapter_config.json")).write_text("{}")
    for named, arguments in refused.items():
        with pytest.raises(InvalidArgumentError, match=named):
            carry_over_adapters(*arguments)
    assert records(store) == before
    assert not (tmp_path / "misspelt").exists()
