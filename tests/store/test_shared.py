"""Several engines on one store. test_crash.py kills them."""

import asyncio
import errno
import itertools
import json
import os
import random
import shutil
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace

import pytest

from lora_cache import AlreadyExistsError, InvalidArgumentError, LoraCacheError, NotFoundError, Tier, UnavailableError
from lora_cache.adapters.sources import open_source
from lora_cache.catalog.names import FIRST_PICKED_ID
from lora_cache.engine import handle_of
from lora_cache.engine.admin import follower as replica_follower
from lora_cache.store import change_log, files
from lora_cache.store.shared import SharedStore
from lora_cache.store.store import Store
from tests.store.rig import (
    PROMPT,
    TOKENS,
    answer,
    ask,
    open_engine,
    output,
    outputs_of,
    served,
    stored_now,
    weights_folders,
)
from tests.store.test_power_loss import changes
from tests.store.test_version_1 import KEPT
from tests.support.serving import exactly, fronts_of, wait_until
from tests.support.tiny import make_adapter, make_model

STATED_SECONDS = 1  # in docs/store.md


@pytest.fixture
def replica(model, folder, monkeypatch):
    """Opens one more. Unless it `polls`, it hears of a change only when a call makes it look."""
    real_seconds = replica_follower.POLL_SECONDS

    def open_replica(model=model, *, polls=False, **settings):
        monkeypatch.setattr(replica_follower, "POLL_SECONDS", real_seconds if polls else 3600)
        return stack.enter_context(open_engine(model, folder, shared_store=True, **settings))

    with ExitStack() as stack:
        yield open_replica


def pause_at(monkeypatch, owner, method):
    """Stops the next call. Gives an event that says it has come, and one that lets it go on."""
    real, arrived, resume = getattr(owner, method), threading.Event(), threading.Event()

    def paused(*arguments, **keywords):
        if not arrived.is_set():
            arrived.set()
            assert resume.wait(60)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, method, paused)
    return arrived, resume


def test_sharing_and_other_servers_refuse_each_other_and_take_over_the_same_folder(folder):
    def open_kept(**options):
        return open_engine(KEPT / "model", folder, **options)

    shutil.copytree(KEPT / "store", folder)
    with open_kept(shared_store=True) as engine:
        engine.delete_adapter(7)
        listed = served(engine)
        with pytest.raises(InvalidArgumentError, match=r"other servers are sharing .* add --shared-store"):
            open_kept()
    with open_kept() as engine:
        assert served(engine) == listed != {}
        with pytest.raises(InvalidArgumentError, match=r"another server is using .* alone"):
            open_kept(shared_store=True)
    with pytest.raises(InvalidArgumentError, match="needs --adapter-store"):
        open_engine(KEPT / "model", None, shared_store=True)


def test_replicas_may_all_start_on_a_new_folder(tmp_path):
    with ThreadPoolExecutor(6) as threads:
        for attempt in range(5):
            for store in [*threads.map(SharedStore, [tmp_path / str(attempt) / "store"] * 6)]:
                store.close()


def test_an_upload_is_usable_at_once_on_every_front_and_no_event_loop_looks_for_it(
    replica, adapters, outputs, monkeypatch
):
    import numpy as np
    import tritonclient.grpc as triton

    writer, reader, is_behind, looked_on = replica(), replica(), SharedStore.is_behind, set()

    def noting_the_thread(store):
        looked_on.add(asyncio._get_running_loop() or threading.current_thread().name)
        return is_behind(store)

    def over_http(model):
        body = json.dumps({"model": model, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "logprobs": 0})
        request = urllib.request.Request(
            f"{server.http_url}/v1/completions", body.encode(), {"content-type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)["choices"][0]["logprobs"]["token_logprobs"]

    def over_kserve(lora_task_id):
        arrays = {
            "input_ids": np.array([PROMPT], np.int32),
            "request_output_len": np.array([[TOKENS]], np.int32),
            "lora_task_id": np.array([[lora_task_id]], np.uint64),
        }
        inputs = [triton.InferInput(name, each.shape, each.dtype.name.upper()) for name, each in arrays.items()]
        with triton.InferenceServerClient(server.address, channel_args=[("grpc.enable_http_proxy", 0)]) as client:
            result = client.infer("tensorrt_llm", [each.set_data_from_numpy(arrays[each.name()]) for each in inputs])
        return result.as_numpy("output_ids").ravel().tolist()[-TOKENS:]

    monkeypatch.setattr(SharedStore, "is_behind", noting_the_thread)
    with fronts_of(reader) as server:
        assert answer(server.client, writer.upload_adapter(adapters[0]).lora_task_id) == outputs[0]
        assert over_http(writer.upload_adapter(adapters[1], name="sql").name) == outputs[1][1]
        assert over_http(str(writer.upload_adapter(adapters[2]).lora_task_id)) == outputs[2][1]
        assert over_kserve(writer.upload_adapter(adapters[3]).lora_task_id) == outputs[3][0]
        with pytest.raises(NotFoundError, match="upload it first"):
            answer(server.client, 5)
    assert looked_on and all(isinstance(each, str) and each != "lora-cache engine" for each in looked_on)


def test_a_new_adapter_of_a_second_model_is_tokenised_for_it(replica, model, tmp_path):
    second = make_model(tmp_path / "second", "gpt2", n_layer=1)
    adapter = make_adapter(tmp_path / "adapter", second, 0)
    writer, both, first_only = replica(second), replica([model, second]), replica()
    writer.upload_adapter(adapter, lora_task_id=1, name="a")
    assert [answer(both, 1)] == outputs_of(second, [adapter])
    with pytest.raises(NotFoundError, match="another base model"):
        handle_of(first_only).task_id_of("a")
    both.delete_adapter(1)
    assert first_only.upload_adapter(make_adapter(tmp_path / "ours", model, 0), lora_task_id=1, name="a").name == "a"
    assert served(writer) == {} and both.get_adapter(1).model == str(model)


def test_each_change_arrives_unasked_within_the_stated_time(replica, adapters, outputs):
    """By the count of looks, since a busy machine may stretch any time. Two looks have half of it."""
    assert 2 * replica_follower.POLL_SECONDS <= STATED_SECONDS / 2
    writer, reader, looks = replica(), replica(polls=True), []
    catch_up = reader._admin._admin._follower.catch_up
    reader._admin._admin._follower.catch_up = lambda: looks.append(catch_up())

    def after_two_looks(change):  # the first may have begun before the change ended
        change()
        enough = len(looks) + 2
        wait_until(lambda: len(looks) >= enough)

    after_two_looks(lambda: writer.upload_adapter(adapters[0], lora_task_id=1, name="a"))
    assert handle_of(reader).known_task_id("a") == 1 and answer(reader, 1) == outputs[0]
    after_two_looks(lambda: writer.pin_adapter(1))
    assert reader.stats().device.pinned_bytes
    after_two_looks(lambda: writer.upload_adapter(adapters[1], lora_task_id=1, name="b", replace=True))
    assert (handle_of(reader).known_task_id("a"), handle_of(reader).known_task_id("b")) == (None, 1)
    assert answer(reader, 1) == outputs[1]
    assert reader.stats().device.pinned_bytes
    after_two_looks(lambda: writer.delete_adapter(1))
    assert handle_of(reader).known_task_id("b") is None and not reader.stats().host.adapter_bytes
    with pytest.raises(NotFoundError, match="was deleted"):
        answer(reader, 1)


def test_a_pin_waits_for_room_on_a_smaller_replica(replica, adapters, caplog):
    writer, small = replica(), replica(polls=True, ram_for=1.5)
    for lora_task_id in (1, 2):
        writer.pin_adapter(writer.upload_adapter(adapters[lora_task_id], lora_task_id=lora_task_id).lora_task_id)
    assert [each.pinned_in for each in small.list_adapters()] == [Tier.DEVICE, None]
    writer.unpin_adapter(1)
    wait_until(lambda: Tier.DEVICE in small.get_adapter(2).tiers)
    assert caplog.text.count("The pin of adapter 2 stays in the store") == 1


def test_racing_uploads_get_ids_of_their_own_and_one_gets_the_name(replica, folder, adapters):
    engines = [replica() for _ in adapters]

    def upload(engine, source):
        ids = [engine.upload_adapter(source).lora_task_id for _ in range(3)]
        with suppress(AlreadyExistsError):
            ids.append(engine.upload_adapter(source, name="wanted").lora_task_id)
        return ids

    with ThreadPoolExecutor(len(engines)) as threads:
        ids = sorted(itertools.chain(*threads.map(upload, engines, adapters)))
    assert ids == [*range(FIRST_PICKED_ID, FIRST_PICKED_ID + 13)]
    assert all(served(each) == stored_now(folder) for each in engines)
    engines[0].delete_adapter(engines[0].upload_adapter(adapters[0]).lora_task_id)
    assert engines[1].upload_adapter(adapters[0]).lora_task_id == ids[-1] + 2


@pytest.mark.parametrize("slots", [change_log.SLOTS, 4])
def test_replicas_that_lag_agree_with_one_server(replica, model, folder, adapters, outputs, monkeypatch, slots):
    monkeypatch.setattr(change_log, "SLOTS", slots)
    engines, chance = [replica() for _ in range(3)], random.Random(slots)

    def outcome(engine, method, *arguments, **keywords):
        try:
            return getattr(getattr(engine, method)(*arguments, **keywords), "lora_task_id", None)
        except (AlreadyExistsError, NotFoundError) as error:
            return type(error)

    with open_engine(model, folder.with_name("alone")) as alone:
        digests = [alone.upload_adapter(source, lora_task_id=1, replace=True).digest for source in adapters]
        alone.delete_adapter(1)
        for _ in range(100):
            engine, known = chance.choices(engines, [8, 3, 1])[0], [1, 2, *served(alone)]
            upload = {
                "lora_task_id": chance.choice([*known, None]),
                "name": chance.choice(["", "a", "b"]),
                "replace": chance.random() < 0.7,
            }
            call, keywords = chance.choice(
                [(("upload_adapter", chance.choice(adapters)), upload)] * 3
                + [(("pin_adapter", chance.choice(known), chance.choice([Tier.HOST, Tier.DEVICE])), {})]
                + [((method, chance.choice(known)), {}) for method in ("delete_adapter", "unpin_adapter")]
            )
            assert outcome(engine, *call, **keywords) == outcome(alone, *call, **keywords)
            assert served(engine) == served(alone)
        for engine in engines:
            assert served(engine) == served(alone) == stored_now(folder)
            for lora_task_id, (_, _, digest) in served(alone).items():
                assert answer(engine, lora_task_id) == outputs[digests.index(digest)]
        assert len(weights_folders(folder)) == len(served(alone))
        assert sorted(os.listdir(folder / "records")) == sorted(os.listdir(folder.with_name("alone") / "records"))
    assert (folder / change_log.LOG).stat().st_size == 8 + 48 * slots


def test_following_a_change_reads_one_record_however_many_there_are(replica, folder, adapters, monkeypatch):
    writer = replica()
    writer.upload_adapter(adapters[0], lora_task_id=0)
    record = writer._admin._admin._writer._store.records[0]
    for lora_task_id in range(10, 200):
        (folder / "records" / f"{lora_task_id}.record").write_bytes(replace(record, lora_task_id=lora_task_id).encode())
    reader, read, reads = replica(), SharedStore._read_record, []
    writer.upload_adapter(adapters[1], lora_task_id=1, name="a")
    with monkeypatch.context() as patch:
        patch.setattr(SharedStore, "_read_record", lambda store, each: reads.append(each) or read(store, each))
        for forbidden in ("listdir", "scandir", "stat"):
            patch.setattr(os, forbidden, None)
        assert handle_of(reader).task_id_of("a") == handle_of(reader).task_id_of("a") == 1
    assert reads == [1] and len(reader.list_adapters()) == 192


@pytest.mark.parametrize("change", ["replace", "delete"])
@pytest.mark.parametrize("moment", ["before the request", "after the checksums"])
def test_a_request_whose_files_have_just_gone_comes_after_the_change(
    replica, adapters, outputs, monkeypatch, caplog, change, moment
):
    writer = replica()
    writer.upload_adapter(adapters[0], lora_task_id=1)
    reader, resume = replica(), threading.Event()
    if moment == "after the checksums":
        arrived, resume = pause_at(monkeypatch, handle_of(reader).models[0], "read_adapter")
        requests = [ask(reader, 1), ask(reader, 1)]
        assert arrived.wait(60)
    writer.delete_adapter(1) if change == "delete" else writer.upload_adapter(adapters[1], lora_task_id=1, replace=True)
    resume.set()
    for request in [ask(reader, 1)] if moment == "before the request" else requests:
        with pytest.raises(NotFoundError, match="was deleted") if change == "delete" else nullcontext():
            assert output(request.result()) == outputs[1]
    assert not handle_of(reader).timings.disk_read_failures and "damaged" not in caplog.text
    assert not reader.stats().host.pinned_bytes


def test_old_weights_serve_their_own_replicas_requests_whoever_follows(replica, folder, adapters, outputs, monkeypatch):
    follower = replica()
    follower.upload_adapter(adapters[0], lora_task_id=1)
    writer = replica()
    arrived, resume = pause_at(monkeypatch, Store, "files")
    request = ask(writer, 1)
    assert arrived.wait(60)
    writer.upload_adapter(adapters[1], lora_task_id=1, replace=True)
    follower.delete_adapter(follower.upload_adapter(adapters[2]).lora_task_id)  # which removes all that it has retired
    resume.set()
    assert output(request.result()) == outputs[0]
    wait_until(lambda: len(weights_folders(folder)) == 1)


def test_a_request_that_brought_its_weights_runs_on_no_others(replica, adapters, monkeypatch):
    writer = replica()
    writer.upload_adapter(adapters[2], lora_task_id=2)
    reader = replica(ram_for=1)
    arrived, resume = pause_at(monkeypatch, Store, "files")
    holding_the_ram = ask(reader, 2)
    assert arrived.wait(60)
    request, _ = handle_of(reader).submit_with_adapter(PROMPT, exactly(TOKENS), 1, open_source(adapters[0]), None)
    writer.upload_adapter(adapters[1], lora_task_id=1, replace=True)
    resume.set()
    holding_the_ram.result()
    with pytest.raises(UnavailableError, match="send it again"):
        request.result()


def test_a_start_leaves_an_upload_in_progress_alone(replica, folder, adapters, outputs, monkeypatch):
    writer = replica()
    scanning, scan = pause_at(monkeypatch, Store, "_scan")
    written, commit = pause_at(monkeypatch, Store, "_commit")
    scanned, take_turn = threading.Event(), SharedStore.turn
    with ThreadPoolExecutor(2) as threads:
        starting = threads.submit(SharedStore, folder)
        assert scanning.wait(60)
        uploading = threads.submit(writer.upload_adapter, adapters[0], lora_task_id=1)
        assert written.wait(60)
        monkeypatch.setattr(SharedStore, "turn", lambda store, **how: scanned.set() or take_turn(store, **how))
        scan.set()
        assert scanned.wait(60)
        commit.set()
        uploading.result()
        starting.result().close()
    assert answer(replica(), 1) == outputs[0]


def test_a_hung_writer_holds_up_only_other_changes(replica, adapters, outputs, monkeypatch):
    hung, other = replica(), replica()
    hung.upload_adapter(adapters[0], lora_task_id=1)
    monkeypatch.setattr(change_log, "TURN_TIMEOUT_SECONDS", 0.05)
    arrived, resume = pause_at(monkeypatch, os, "replace")
    with ThreadPoolExecutor(1) as threads:
        uploading = threads.submit(hung.upload_adapter, adapters[1], lora_task_id=2)
        assert arrived.wait(60)
        assert answer(other, 1) == outputs[0] and list(served(other)) == [1]
        for engine in (hung, other):
            with pytest.raises(NotFoundError):
                answer(engine, 2)
        with pytest.raises(UnavailableError, match="kept the adapter store busy"):
            other.delete_adapter(1)
        resume.set()
        uploading.result()
    assert answer(other, 2) == outputs[1]


@pytest.mark.parametrize(("owner", "method", "stands"), [(Store, "_commit", False), (os, "replace", True)])
def test_replicas_agree_after_one_has_lost_its_lock(replica, folder, adapters, monkeypatch, owner, method, stands):
    """As when NFS ends the lease of a machine that then comes back."""
    cut_off, other = replica(), replica()
    arrived, resume = pause_at(monkeypatch, owner, method)
    with ThreadPoolExecutor(1) as threads:
        uploading = threads.submit(cut_off.upload_adapter, adapters[0], lora_task_id=1)
        assert arrived.wait(60)
        (folder / change_log.WRITER_LOCK).unlink()
        other.upload_adapter(adapters[1], lora_task_id=2)
        assert list(served(other)) == [2]
        resume.set()
        with nullcontext() if stands else pytest.raises(LoraCacheError, match=r"nothing has changed: .* lock"):
            uploading.result()
    assert served(cut_off) == served(other) == stored_now(folder) and (1 in served(other)) == stands


def test_a_change_that_fails_at_any_sync_is_seen_by_all_or_none(replica, folder, adapters):
    writer, reader, sync = replica(keep_versions=1), replica(keep_versions=1), files._sync

    def fail_once(descriptor):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        sync(descriptor)

    for change in changes(writer, adapters):
        before = served(reader)
        for failing in itertools.count():
            calls = itertools.count()
            with suppress(LoraCacheError), pytest.MonkeyPatch.context() as patch:
                patch.setattr(files, "_sync", fail_once)
                change()
                break
            assert next(calls) > failing, "the change was refused before the sync that fails"
            assert served(reader) == served(writer) == stored_now(folder) == before
        assert failing and served(reader) == served(writer) == stored_now(folder) != before


def test_a_replica_that_cannot_read_the_log_serves_what_it_has(replica, folder, adapters, outputs, caplog):
    engine = replica(polls=True)
    engine.upload_adapter(adapters[0], lora_task_id=1)
    moved = (folder / change_log.LOG).rename(folder / "away")
    wait_until(lambda: "serves its adapters as it last saw them" in caplog.text)
    assert answer(engine, 1) == outputs[0]
    with pytest.raises(UnavailableError, match="cannot read the other replicas' changes"):
        answer(engine, 2)
    moved.rename(folder / change_log.LOG)
    assert list(served(engine)) == [1]
