"""What a store keeps across restarts, and what it refuses."""

import hashlib
import json
import logging
import os
import resource
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from lora_cache import (
    AlreadyExistsError,
    InvalidArgumentError,
    LoraCacheError,
    NotFoundError,
    ResourceExhaustedError,
    Tier,
)
from lora_cache.catalog.names import FIRST_PICKED_ID
from lora_cache.engine import handle_of
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.store.fingerprint import model_fingerprint
from lora_cache.store.store import MARKER, Store
from tests.store.rig import (
    ADAPTER_BYTES,
    answer,
    ask,
    contents,
    open_engine,
    outputs_of,
    served,
    stored_now,
    weights_folders,
)
from tests.support.serving import wait_until
from tests.support.tiny import load_model, make_adapter, make_model

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def weights_folder(folder, lora_task_id):
    record = (folder / "records" / f"{lora_task_id}.record").read_text()
    return folder / "weights" / json.loads(record.splitlines()[0])["folder"]


def test_every_change_outlasts_a_restart_which_reads_no_weights(start, folder, adapters, outputs, monkeypatch):
    with start() as engine:
        engine.upload_adapter(adapters[0], lora_task_id=0, name="sql")
        engine.upload_adapter(adapters[1], lora_task_id=2**64 - 1, name="../../é 表/..")
        engine.upload_adapter(adapters[2], lora_task_id=5, name="sql", replace=True)
        engine.upload_adapter(adapters[3], lora_task_id=5, replace=True)
        engine.delete_adapter(engine.upload_adapter(adapters[0]).lora_task_id)
        before = engine.list_adapters()
    assert [each.name for each in before] == ["", "sql", "../../é 表/.."]
    assert {each.tiers for each in before} == {(Tier.HOST, Tier.DISK)}
    assert len(weights_folders(folder)) == 3 and os.listdir(folder.parent) == ["store"]
    for name in (WEIGHTS, CONFIG):
        assert (weights_folder(folder, 5) / name).read_bytes() == (adapters[3] / name).read_bytes()

    monkeypatch.setattr(Store, "files", None)
    with start() as engine:
        assert engine.list_adapters() == [replace(each, tiers=(Tier.DISK,)) for each in before]
        monkeypatch.undo()
        assert [answer(engine, each) for each in (0, 2**64 - 1, 5)] == [outputs[0], outputs[1], outputs[3]]
        assert handle_of(engine).task_id_of("sql") == 5
        assert engine.upload_adapter(adapters[0]).lora_task_id == FIRST_PICKED_ID + 1  # one was deleted


@pytest.mark.parametrize("first", [FIRST_PICKED_ID, 2**32 - 2])
def test_an_id_is_not_picked_twice_and_marks_do_not_pile_up(start, folder, adapters, first):
    with start() as engine:
        engine.upload_adapter(adapters[0], lora_task_id=first)
        picked = [engine.upload_adapter(adapters[0]).lora_task_id for _ in range(3)]
        for lora_task_id in (*reversed(picked), first):
            engine.delete_adapter(lora_task_id)
    assert len(os.listdir(folder / "records")) == (1 if first == FIRST_PICKED_ID else 3)
    with start() as engine:
        assert engine.upload_adapter(adapters[0]).lora_task_id == first + 4


def test_a_refused_change_is_not_stored(start, folder, adapters):
    with start(ram_for=1.5) as engine:
        engine.upload_adapter(adapters[0], lora_task_id=1, name="one")
        engine.upload_adapter(adapters[1], lora_task_id=2)
        engine.pin_adapter(1, Tier.HOST)
        before = served(engine), contents(folder)
        for error, change in [
            (AlreadyExistsError, lambda: engine.upload_adapter(adapters[2], lora_task_id=2)),
            (AlreadyExistsError, lambda: engine.upload_adapter(adapters[2], lora_task_id=3, name="one")),
            (InvalidArgumentError, lambda: engine.upload_adapter(adapters[2], name="a\nb")),
            (InvalidArgumentError, lambda: engine.pin_adapter(1, Tier.DISK)),
            (ResourceExhaustedError, lambda: engine.pin_adapter(2)),
            (NotFoundError, lambda: engine.delete_adapter(3)),
        ]:
            with pytest.raises(error):
                change()
            assert (served(engine), contents(folder)) == before


def test_weights_that_change_during_the_upload_are_refused(start, folder, adapters, tmp_path, monkeypatch):
    source, put = shutil.copytree(adapters[0], tmp_path / "training"), Store.put

    def put_after_a_save(*arguments, **fields):
        (source / WEIGHTS).write_bytes(b"half of the next checkpoint")
        return put(*arguments, **fields)

    monkeypatch.setattr(Store, "put", put_after_a_save)
    with start() as engine:
        with pytest.raises(InvalidArgumentError, match="changed during the upload"):
            engine.upload_adapter(source)
        assert served(engine) == {} and weights_folders(folder) == []


def test_pins_come_back_as_far_as_the_budget_allows(start, adapters, outputs, caplog):
    with start() as engine:
        for lora_task_id, tier in enumerate([Tier.HOST, Tier.HOST, Tier.DEVICE, Tier.DEVICE]):
            engine.upload_adapter(adapters[lora_task_id], lora_task_id=lora_task_id)
            engine.pin_adapter(lora_task_id, tier)
        engine.unpin_adapter(3)
    with start(ram_for=2) as engine:
        assert [each.pinned_in for each in engine.list_adapters()] == [Tier.HOST, None, Tier.DEVICE, None]
        assert "The pin of adapter 1 stays in the store" in caplog.text
        tiers = [(Tier.HOST, Tier.DISK), (Tier.DISK,), (Tier.DEVICE, Tier.HOST, Tier.DISK), (Tier.DISK,)]
        wait_until(lambda: [each.tiers for each in engine.list_adapters()] == tiers)
        with pytest.raises(ResourceExhaustedError, match="Unpin one"):
            answer(engine, 1)
    with start(ram_for=0.5) as engine, pytest.raises(InvalidArgumentError, match="raise --host-cache"):
        answer(engine, 0)
    with start() as engine:
        assert [each.pinned_in for each in engine.list_adapters()] == [Tier.HOST, Tier.HOST, Tier.DEVICE, None]
        assert [answer(engine, each) for each in range(4)] == outputs


def test_another_dtype_gets_the_weights_as_they_were_uploaded(start, model, folder, adapters, outputs, tmp_path):
    with open_engine(model, None, dtype="bfloat16") as cache:
        narrow = cache.upload_adapter(adapters[0])
        narrow_output = answer(cache, narrow.lora_task_id)
    huge = {name: values * 1e6 for name, values in load_file(adapters[0] / WEIGHTS).items()}
    with start() as engine:
        wide = [engine.upload_adapter(adapters[0], lora_task_id=each) for each in (1, 2)]
        engine.upload_adapter((json.loads((adapters[0] / CONFIG).read_text()), huge), lora_task_id=3, name="huge")
    files = contents(folder)

    rounded = shutil.copytree(adapters[0], tmp_path / "rounded")
    save_file({name: each.bfloat16() for name, each in load_file(rounded / WEIGHTS).items()}, rounded / WEIGHTS)
    with start(dtype="bfloat16") as engine:
        assert engine.get_adapter(1) == replace(wide[0], digest="", size_bytes=ADAPTER_BYTES // 2, tiers=(Tier.DISK,))
        assert answer(engine, 1) == narrow_output
        assert engine.get_adapter(1).digest == narrow.digest != wide[0].digest
        with pytest.raises(AlreadyExistsError):
            engine.upload_adapter(adapters[1], lora_task_id=2)
        assert engine.upload_adapter(rounded, lora_task_id=2).digest == narrow.digest
    with start(dtype="float16") as engine:
        with pytest.raises(InvalidArgumentError, match=r"adapter 3 \('huge'\).*overflows float16"):
            answer(engine, 3)
        with pytest.raises(AlreadyExistsError):
            engine.upload_adapter(adapters[0], name="huge")
    assert contents(folder) == files
    with start() as engine:
        assert answer(engine, 2) == outputs[0]


def test_every_layout_comes_back_into_scattered_bytes(start, model, adapters, tmp_path):
    forms = [{"use_dora": True, "r": 10}, {"rank_pattern": {"q_proj": 13}, "lora_bias": True}, {"r": 3}]
    sources = [make_adapter(tmp_path / str(seed), model, seed, **form) for seed, form in enumerate(forms)]
    with start(ram_for=2) as engine:
        ids = [engine.upload_adapter(source).lora_task_id for source in sources]
        expected, pieces = dict(zip(ids, outputs_of(model, sources), strict=True)), set()
        for lora_task_id in [*ids, *reversed(ids), *ids[1:], ids[0]]:
            assert answer(engine, lora_task_id) == expected[lora_task_id]
            pieces.add(len(handle_of(engine)._catalog.names.version(lora_task_id).extents))
    assert max(pieces) > 1


def test_a_moved_model_keeps_its_adapters(start, model, folder, adapters, outputs, tmp_path):
    with start() as engine:
        engine.upload_adapter(adapters[0], lora_task_id=1)
    moved = shutil.copytree(model, tmp_path / "moved", ignore=shutil.ignore_patterns("*.safetensors"))
    load_model(model).save_pretrained(moved, max_shard_size="50KB")
    with open_engine(moved, folder) as engine:
        assert answer(engine, 1) == outputs[0]
        assert engine.get_adapter(1).model == str(moved)


def test_a_fine_tune_of_one_matrix_is_another_model(model, tmp_path):
    tuned = shutil.copytree(model, tmp_path / "tuned")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] += 1e-4
    save_file(weights, tuned / "model.safetensors")
    assert model_fingerprint(Checkpoint(str(tuned))) != model_fingerprint(Checkpoint(str(model)))


def test_another_models_adapters_are_neither_served_nor_touched(start, folder, adapters, outputs, tmp_path, caplog):
    with start() as engine:
        engine.upload_adapter(adapters[0], lora_task_id=1, name="sql")
        engine.pin_adapter(1)
        engine.upload_adapter(adapters[0])
    with open_engine(make_model(tmp_path / "other", seed=1, num_hidden_layers=1), folder) as engine:
        assert engine.list_adapters() == [] and "2 stored adapters belong to another base model" in caplog.text
        for error, call in [
            (NotFoundError, lambda: answer(engine, 1)),
            (NotFoundError, lambda: handle_of(engine).task_id_of("sql")),
            (NotFoundError, lambda: engine.delete_adapter(1)),
            (NotFoundError, lambda: engine.unpin_adapter(1)),
            (AlreadyExistsError, lambda: engine.upload_adapter(adapters[1], lora_task_id=1, replace=True)),
            (AlreadyExistsError, lambda: engine.upload_adapter(adapters[1], name="sql", replace=True)),
        ]:
            with pytest.raises(error, match="another base model"):
                call()
        assert engine.upload_adapter(adapters[1]).lora_task_id == FIRST_PICKED_ID + 1
    with start() as engine:
        assert [(each.name, each.pinned_in) for each in engine.list_adapters()] == [("sql", Tier.DEVICE), ("", None)]
        assert answer(engine, 1) == outputs[0]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-80] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        (WEIGHTS, flip_a_bit),
        (WEIGHTS, os.unlink),
        (CONFIG, lambda path: path.write_text(path.read_text().replace('"lora_alpha": 16', '"lora_alpha": 17'))),
        ("record", flip_a_bit),
        ("record", lambda path: os.truncate(path, 60)),
    ],
)
def test_damage_fails_one_adapter_by_name_until_it_is_uploaded(start, folder, adapters, outputs, file, damage):
    with start() as engine:
        engine.upload_adapter(adapters[0], lora_task_id=1, name="sql")
        engine.upload_adapter(adapters[1], lora_task_id=2)
    damage(folder / "records" / "1.record" if file == "record" else weights_folder(folder, 1) / file)
    with start() as engine:
        assert len(weights_folders(folder)) == 2
        requests = [ask(engine, 1), ask(engine, 1), ask(engine, 2)]
        for call in (requests[0].result, requests[1].result, lambda: engine.pin_adapter(1)):
            with pytest.raises(LoraCacheError, match=rf"adapter 1 \('sql'\) is damaged in the store: .*{file}"):
                call()
        assert requests[2].result().token_ids == outputs[1][0]
        damaged = engine.get_adapter(1)
        assert "damaged" in damaged.warnings[-1] and (damaged.tiers, damaged.pinned_in) == ((Tier.DISK,), None)
        assert (engine.stats().host.adapter_bytes, engine.stats().host.pinned_bytes) == (ADAPTER_BYTES, 0)
        repaired = engine.upload_adapter(adapters[0], name="sql")
        assert (repaired.lora_task_id, repaired.warnings) == (1, ())
    with start() as engine:
        assert answer(engine, 1) == outputs[0] and len(weights_folders(folder)) == 2


def test_an_upload_repairs_damage_that_nothing_has_noticed(start, folder, adapters):
    with start() as engine:
        engine.upload_adapter(adapters[0], lora_task_id=1)
        flip_a_bit(weights_folder(folder, 1) / WEIGHTS)
        with pytest.raises(AlreadyExistsError):
            engine.upload_adapter(adapters[1], lora_task_id=1)
        engine.upload_adapter(adapters[0], lora_task_id=1)
        assert stored_now(folder) == served(engine)


def test_an_empty_record_can_be_deleted_and_a_later_releases_field_is_passed_over(start, folder, adapters, outputs):
    with start() as engine:
        engine.upload_adapter(adapters[0], lora_task_id=1)
        engine.upload_adapter(adapters[1], lora_task_id=2)
    (folder / "records" / "2.record").write_bytes(b"")
    first = folder / "records" / "1.record"
    line = json.dumps(json.loads(first.read_text().splitlines()[0]) | {"colour": "blue"})
    first.write_text(f"{line}\n{hashlib.sha256(line.encode()).hexdigest()}\n")
    with start() as engine:
        engine.delete_adapter(2)
    with start() as engine:
        assert list(served(engine)) == [1] and answer(engine, 1) == outputs[0] and len(weights_folders(folder)) == 1


@pytest.mark.parametrize("limit_bytes", [0, ADAPTER_BYTES // 2])
def test_a_full_disk_fails_the_upload_alone(start, folder, adapters, outputs, limit_bytes, monkeypatch):
    with start(ram_for=1) as engine:
        for lora_task_id, source in enumerate(adapters[:3], 1):
            engine.upload_adapter(source, lora_task_id=lora_task_id)
        before, limits = (served(engine), contents(folder)), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limits[1]))
        try:
            for target in ({}, {"lora_task_id": 3, "replace": True}):
                with pytest.raises(ResourceExhaustedError, match="cannot write to the adapter store"):
                    engine.upload_adapter(adapters[3], **target)
            assert (served(engine), contents(folder)) == before
            monkeypatch.setattr("lora_cache.adapters.prepare.MAX_IN_MEMORY_BYTES", 0)  # as for a large adapter
            assert [answer(engine, each) for each in (1, 2, 3)] == outputs[:3]
            engine.delete_adapter(1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert answer(engine, engine.upload_adapter(adapters[3]).lora_task_id) == outputs[3]


def test_a_second_server_is_refused_before_the_weights_load(start, monkeypatch):
    with start(), monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "reader", None)
        with pytest.raises(InvalidArgumentError, match="another server is using the adapter store"):
            start()
    with monkeypatch.context() as patch, pytest.raises(TypeError) as failed_start:
        patch.setattr(Checkpoint, "reader", None)
        start()
    start().close()  # the failed start has let go, though its traceback lives
    assert failed_start.traceback


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "mine", "is not an adapter store: it holds 'notes.txt'"),
        (MARKER, '{"format_version": 3}', "format version 3.*upgrade lora-cache"),
        (MARKER, '{"format_ver', "is damaged"),
    ],
)
def test_a_folder_that_is_not_ours_to_open_is_left_as_it_is(start, folder, name, text, message):
    folder.mkdir()
    (folder / name).write_text(text)
    before = contents(folder)
    with pytest.raises(InvalidArgumentError, match=message):
        start()
    assert contents(folder) == before


def test_a_copy_without_its_records_is_refused_and_keeps_its_weights(start, folder, adapters):
    with start() as engine:
        engine.upload_adapter(adapters[0])
    shutil.rmtree(folder / "records")
    with pytest.raises(InvalidArgumentError, match="records is missing"):
        start()
    assert len(weights_folders(folder)) == 1


def test_a_file_is_no_store(model, adapters):
    with pytest.raises(InvalidArgumentError, match="cannot open the adapter store"):
        open_engine(model, adapters[0] / CONFIG)


def test_a_start_removes_a_crashs_leftovers_and_nothing_else(folder):
    (folder / "lost+found").mkdir(parents=True)
    (folder / ".DS_Store").touch()
    Store(folder).close()
    for stranger in ("README", "records/07.record", "records/7.record~", "records/._7.record", "weights/mine.txt"):
        (folder / stranger).write_text("mine")
    before = contents(folder)
    (folder / "records" / "7.record.tmp").touch()
    (folder / "weights" / ("a" * 32)).mkdir()
    store = Store(folder)
    store.close()
    assert contents(folder) == before and not store.damaged


def test_the_log_says_whether_adapters_are_kept(model, folder, caplog):
    caplog.set_level(logging.INFO, "lora_cache")
    open_engine(model, folder).close()
    assert "with 0 adapters" in caplog.text and "is a cache" not in caplog.text
    open_engine(model, None).close()
    assert "This is a cache" in caplog.text
