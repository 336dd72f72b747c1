"""A folder as the source: what is served from it, how often it is read, and what happens when it changes or fails."""

import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lora_cache import (
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    Tier,
    UnavailableError,
)
from lora_cache.engine.sourcing import fetcher, finder
from tests.adapter_sources.watching import Watch
from tests.adapters.forms import load
from tests.adapters.test_tensorrt import convert
from tests.store.rig import PROMPT, answer, ask, open_engine, output
from tests.support.serving import ENDLESS, assert_drains, exactly, wait_until
from tests.support.tiny import make_adapter, make_model, peft_greedy

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def watch(monkeypatch):
    yield (watch := Watch(monkeypatch))
    watch.go_on.set()


def names(engine, **options):
    return sorted(each.name or str(each.lora_task_id) for each in engine.list_adapters(**options))


@pytest.mark.parametrize("with_store", [False, True])
def test_adapters_are_fetched_at_first_use_and_again_after_eviction(start, put, outputs, watch, tmp_path, with_store):
    wanted = ["sql", "team/größe 100%", 7]
    for index, name in enumerate(wanted):
        put(str(name), index)
    with start(tmp_path / "store" if with_store else None, ram_for=1) as engine:
        assert not (watch.looks or watch.walks), "a start reads nothing"
        for _ in range(2):
            completions = [ask(engine, name).result() for name in wanted]
            assert [*map(output, completions)] == outputs[:3]
            assert {each.usage.adapter_found_in for each in completions} == {Tier.DISK}
        assert answer(engine, 7) == outputs[2]
        assert [*watch.downloads.values()] == [2, 2, 2] and not watch.walks
        assert (engine.get_adapter(7).tiers, engine.get_adapter("sql").tiers) == ((Tier.DEVICE, Tier.HOST), ())
        assert_drains(engine)
    assert not [*tmp_path.glob("store/weights/*")]


def test_many_requests_cause_one_fetch_and_leave_no_copy(start, put, outputs, watch, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for index in range(40):
        put(f"a{index}", index % 4)
    with start(None, ram_for=2) as engine, ThreadPoolExecutor(40) as threads:
        assert [*threads.map(lambda _: answer(engine, "a0"), range(40))] == outputs[:1] * 40
        assert watch.downloads == {"a0": 1}
        assert [*threads.map(lambda index: answer(engine, f"a{index}"), range(40))] == outputs * 10
        assert_drains(engine)
    assert not [*scratch.iterdir()]


def test_a_miss_is_remembered_briefly(start, put, outputs, watch, monkeypatch):
    monkeypatch.setattr(finder, "MISS_SECONDS", 1)
    with start(None) as engine:
        began = time.monotonic()
        for wanted in ["late", 5] * 20:
            with pytest.raises(NotFoundError, match="adapter source"):
                answer(engine, wanted)
        assert 1 <= watch.looks["late"] <= 1 + time.monotonic() - began
        put("late", 1)
        time.sleep(1)
        assert answer(engine, "late") == outputs[1]


def test_changed_and_removed_files_are_noticed(start, root, put, outputs, watch):
    put("sql", 0)
    with start(None, adapter_source_refresh=0.3) as engine:
        first = engine.pin_adapter("sql")
        assert "pin" in first.warnings[-1] and answer(engine, "sql") == outputs[0]
        running = engine.submit(PROMPT, lora_task_id="sql", sampling=ENDLESS)
        pieces = iter(running)
        next(pieces)
        put("sql", 1)
        time.sleep(0.3)
        assert answer(engine, "sql") == outputs[1] and next(pieces).adapter_digest == first.digest
        running.cancel()
        second = engine.get_adapter("sql")
        assert (second.lora_task_id, second.pinned_in) == (first.lora_task_id, Tier.DEVICE)
        time.sleep(0.3)
        assert answer(engine, "sql") == outputs[1] and watch.downloads["sql"] == 2
        shutil.rmtree(root / "sql")
        time.sleep(0.3)
        assert not engine.list_adapters()
        with pytest.raises(NotFoundError, match="removed from its source"):
            answer(engine, first.lora_task_id)
        assert_drains(engine)
        assert not engine.stats().host.adapter_bytes


def test_an_evicted_adapter_comes_back_as_its_source_has_it_now(start, root, put, outputs):
    for index, name in enumerate("abc"):
        put(name, index)
    with start(None, ram_for=1, adapter_source_refresh=1000) as engine:
        assert [answer(engine, name) for name in "abc"] == outputs[:3]
        put("a", 3)
        shutil.rmtree(root / "b")
        assert answer(engine, "a") == outputs[3]
        with pytest.raises(NotFoundError, match="removed from its source"):
            answer(engine, "b")


def test_a_half_written_folder_is_not_served(start, root, put, adapters, outputs, watch):
    whole = (adapters[0] / WEIGHTS).read_bytes()
    damage = [
        lambda folder: (folder / WEIGHTS).unlink(),
        lambda folder: (folder / CONFIG).unlink(),
        lambda folder: (folder / CONFIG).write_text('{"r": '),
        lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": [2'),
        lambda folder: (folder / "chat_template.jinja").touch(),
        lambda folder: (folder / "tokenizer.json").write_text('{"model": {"voc'),
        *(lambda folder, size=size: (folder / WEIGHTS).write_bytes(whole[:size]) for size in (0, 5, 100, -1)),
        lambda folder: (folder / WEIGHTS).write_bytes(bytes(len(whole))),
    ]
    with start(None, adapter_source_refresh=0) as engine:
        for index, spoil in enumerate(damage):
            spoil(put(name := f"a{index}", 0))
            for _ in range(2):
                with pytest.raises(UnavailableError, match="still being written") as raised:
                    answer(engine, name)
            assert watch.downloads[name] <= 1 and tempfile.gettempdir() not in str(raised.value)
        put("a0", 1)
        assert answer(engine, "a0") == outputs[1]
        (root / "a0" / WEIGHTS).write_bytes(whole[:-1])
        assert answer(engine, "a0") == outputs[1], "the last whole version serves on"
        assert "cut short" in engine.get_adapter("a0").warnings[-1]


def test_files_that_change_during_a_fetch_are_not_mixed(start, put, outputs, watch):
    put("sql", 0)
    watch.stuck.add("sql")
    with start(None) as engine, ThreadPoolExecutor(1) as thread:
        asking = thread.submit(answer, engine, "sql")
        wait_until(lambda: watch.downloads["sql"])
        put("sql", 1)
        watch.go_on.set()
        assert asking.result() == outputs[1] and watch.downloads["sql"] == 2


def test_a_fetch_waits_for_the_writer_to_finish_the_folder(start, put, watch, monkeypatch):
    monkeypatch.setattr(fetcher, "SETTLE_SECONDS", 1)
    with start(None) as engine, ThreadPoolExecutor(1) as thread:
        folder = put("sql", 0)
        asking = thread.submit(
            engine.generate, [{"role": "user", "content": "Hi"}], lora_task_id="sql", sampling=exactly(1)
        )
        wait_until(lambda: watch.looks["sql"])
        (folder / "chat_template.jinja").write_text("abc")
        assert asking.result().usage.prompt_tokens == 3


def test_what_can_never_be_served_is_refused_with_its_cause(start, root, put, model, tmp_path, monkeypatch):
    for name, file in (("pickled", "adapter_model.bin"), ("disguised", WEIGHTS)):
        (put(name, 0) / WEIGHTS).unlink()
        torch.save({"a": torch.ones(1)}, root / name / file)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a file was unpickled"))
    make_adapter(root / "large", model, r=32)
    config = put("other", 0) / CONFIG
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_type": "IA3"}))
    (put("typo", 0) / CONFIG).write_text('{"r": 8,}')
    with start(None, ram_for=2) as engine:
        causes = {"pickled": "never unpickles", "disguised": "pickle", "large": "--host-cache", "other": "IA3"}
        for name, cause in (causes | {"typo": "not valid JSON"}).items():
            with pytest.raises(InvalidArgumentError, match=f"'{name}'.*{cause}"):
                answer(engine, name)


def test_tensorrt_llms_arrays_are_served_under_their_task_id(start, root, adapters, outputs):
    (root / "7").mkdir()
    arrays = dict(zip(("weights", "config"), convert(load(adapters[0])[1], 2), strict=True))
    with start(None, adapter_source_refresh=0) as engine:
        np.save(root / "7" / "model.lora_weights.npy", arrays["weights"])
        with pytest.raises(UnavailableError, match=r"lora_config\.npy is missing"):
            answer(engine, 7)
        np.save(root / "7" / "model.lora_config.npy", arrays["config"])
        assert answer(engine, 7)[0] == outputs[0][0] and names(engine) == ["7"]


def test_no_name_or_link_reaches_outside_the_source(start, root, put, adapters, outputs, tmp_path):
    outside = shutil.copytree(adapters[1], tmp_path / "outside")
    for name in ("v1", ".hidden", "file-link", "007"):
        put(name, 0)
    (root / "latest").symlink_to("v1")
    (root / "v1" / "loop").symlink_to(".")
    (root / "folder-link").symlink_to(outside)
    (root / "file-link" / WEIGHTS).unlink()
    (root / "file-link" / WEIGHTS).symlink_to(outside / WEIGHTS)
    with start(None) as engine:
        odd = ["../outside", str(outside), "v1/../../outside", "..\\outside", "v1/", "/v1", "./v1", ".hidden", "v1\0"]
        for name in (*odd, "é" * 200, "v1/" * 100, f"v1/{CONFIG}"):
            with pytest.raises(NotFoundError):
                answer(engine, name)
        for name in ("folder-link", "folder-link/absent", "file-link"):
            with pytest.raises(InvalidArgumentError, match="leads outside"):
                answer(engine, name)
        assert names(engine) == ["latest", "v1"] and answer(engine, "latest") == outputs[0]


def test_a_slow_source_fails_only_the_requests_that_need_it(start, root, put, adapters, outputs, watch, tmp_path):
    for name in ("resident", "evicted", "quick", *(slow := [f"slow{index}" for index in range(6)])):
        put(name, 0)
    with start(tmp_path / "store", ram_for=2, adapter_source_timeout=3) as engine, ThreadPoolExecutor(8) as threads:
        engine.upload_adapter(adapters[1], name="stored")
        assert [answer(engine, name) for name in ("evicted", "quick", "resident")] == outputs[:1] * 3
        watch.stuck |= {"evicted", *slow}
        waiting = [threads.submit(answer, engine, name) for name in watch.stuck]
        wait_until(lambda: all(watch.downloads[name] for name in slow) and watch.downloads["evicted"] == 2)
        assert [answer(engine, name) for name in ("resident", "stored", "quick")] == [*outputs[:2], outputs[0]]
        with pytest.raises(DeadlineExceededError):
            answer(engine, "slow0", timeout=0.01)
        assert not any(each.done() for each in waiting)
        for each in waiting:
            with pytest.raises(UnavailableError, match="within 3 s"):
                each.result()
        watch.go_on.set()
        assert answer(engine, "slow0") == answer(engine, "evicted") == outputs[0]
        assert_drains(engine)


def test_a_line_behind_a_hung_source_fails_with_its_first_calls(start, put, watch):
    for index in range(30):
        watch.stuck.add(put(f"a{index}", 0).name)
    with start(None, adapter_source_timeout=1) as engine, ThreadPoolExecutor(30) as threads:
        errors = [each.exception() for each in [threads.submit(answer, engine, name) for name in watch.stuck]]
    assert {type(each) for each in errors} == {UnavailableError} and watch.downloads.total() <= 16


def test_closing_the_engine_answers_those_who_wait(start, put, watch):
    watch.stuck.add(put("slow", 0).name)
    with ThreadPoolExecutor(1) as thread:
        with start(None) as engine:
            asking = thread.submit(answer, engine, "slow")
            wait_until(lambda: watch.downloads["slow"])
        with pytest.raises(UnavailableError, match="closed"):
            asking.result(10)


def test_sources_are_asked_in_order_and_a_broken_one_is_not_passed_over(model, root, put, adapters, outputs, tmp_path):
    second = tmp_path / "second"
    for name in ("both", "later", "last"):
        shutil.copytree(adapters[1], second / name)
    put("both", 0)
    with open_engine(model, None, adapter_source=[root, second], adapter_source_refresh=0) as engine:
        assert [answer(engine, "both"), answer(engine, "later")] == outputs[:2]
        root.rename(tmp_path / "unmounted")
        for name in ("last", "absent", 9):
            with pytest.raises(UnavailableError, match=str(root)):
                answer(engine, name)
        assert [answer(engine, "both"), answer(engine, "later")] == outputs[:2]
        assert names(engine) == ["both", "last", "later"]


@pytest.mark.parametrize("with_store", [False, True])
def test_an_upload_hides_the_sources_adapter_until_it_is_deleted(start, put, adapters, outputs, tmp_path, with_store):
    put("sql", 0), put("7", 0)
    with start(tmp_path / "store" if with_store else None) as engine:
        engine.pin_adapter(7)
        for change in (engine.delete_adapter, engine.rollback_adapter, lambda each: engine.rename_adapter(each, "new")):
            with pytest.raises(InvalidArgumentError, match="only reads"):
                change("sql")
        assert [each.current for each in engine.adapter_history("sql")] == [True]
        engine.upload_adapter(adapters[1], name="sql")
        assert not engine.upload_adapter(adapters[0], lora_task_id=7).from_source
        assert [answer(engine, "sql"), answer(engine, 7)] == [outputs[1], outputs[0]]
        assert [(each.from_source, each.pinned_in) for each in engine.list_adapters()] == [(False, None)] * 2
        engine.delete_adapter("sql"), engine.delete_adapter(7)
        assert answer(engine, "sql") == answer(engine, 7) == outputs[0]


def test_without_a_store_no_upload_is_lost_to_a_source(start, put, adapters, outputs):
    for index, name in enumerate("abc"):
        put(name, index)
    with start(None, ram_for=2) as engine:
        engine.upload_adapter(adapters[3], name="a")
        assert [answer(engine, name) for name in "bcb"] == [outputs[1], outputs[2], outputs[1]]
        engine.upload_adapter(adapters[3], name="second")  # It evicts what can be fetched again.
        with pytest.raises(ResourceExhaustedError, match="uploads, which would be lost"):
            answer(engine, "b")
        assert answer(engine, "a") == answer(engine, "second") == outputs[3]
        engine.upload_adapter(adapters[3], name="third")
        with pytest.raises(NotFoundError, match="evicted"):  # The source's "a" would be a wrong answer.
            answer(engine, "a")


def test_a_listing_fetches_nothing_and_its_ids_hold_on_another_server(start, root, put, adapters, outputs, watch):
    for name in ("a", "b/c", "b/c/checkpoint-1", "3", "half"):
        put(name, 2)
    (root / "half" / WEIGHTS).unlink()
    with start(None) as engine:
        engine.upload_adapter(adapters[0], name="uploaded")
        listed = engine.list_adapters()
        assert names(engine) == ["3", "a", "b/c", "b/c/checkpoint-1", "uploaded"]
        ids = [each.lora_task_id for each in listed]
        pages = [engine.list_adapters(after=after, limit=1) for after in (None, *ids)]
        assert pages == [*([each] for each in listed), []] and ids == sorted(ids)
        assert watch.walks == 1 and not watch.downloads
        fetched = engine.get_adapter("a")
        assert fetched in engine.list_adapters() and fetched.digest and fetched.max_rank == 8
    with start(None) as other:
        assert answer(other, fetched.lora_task_id) == outputs[2]
        with pytest.raises(NotFoundError):
            answer(other, fetched.lora_task_id + 1)


def test_each_adapter_goes_to_the_model_that_its_config_names(model, root, put, outputs, tmp_path):
    second = make_model(tmp_path / "second", seed=1, num_hidden_layers=1)
    put("first", 0)
    adapter = make_adapter(root / "other", second)
    with open_engine([model, second], None, adapter_source=root, max_model_len=64) as engine:
        assert {each.model for each in engine.list_adapters()} == {""}
        assert answer(engine, "other")[0] == peft_greedy(second, adapter, PROMPT, 3)[0]
        assert answer(engine, "first") == outputs[0] and engine.get_adapter("other").model == str(second)


def test_a_mistaken_flag_is_refused_at_the_start(model, root, adapters):
    for source, cause in [
        ("some-org", "not a folder.*hf://"),
        ("", "not a folder"),
        (adapters[0], "is one adapter"),
        ("https://127.0.0.1/adapters", "takes a folder"),
        ("s3://", "takes a folder"),
        ("s3://bucket/a/../b", "in its prefix"),
        ("s3://key:hunter2@bucket", "^(?!.*hunter2).*environment"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            open_engine(model, None, adapter_source=source)
    for setting in ({"adapter_source_refresh": -1}, {"adapter_source_timeout": 0}):
        with pytest.raises(InvalidArgumentError, match=next(iter(setting))):
            open_engine(model, None, adapter_source=root, **setting)
