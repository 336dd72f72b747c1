"""Requests for more adapters than the host tier holds."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from lora_cache import (
    DeadlineExceededError,
    NotFoundError,
    RequestCancelledError,
    ResourceExhaustedError,
    Tier,
    UnavailableError,
)
from lora_cache.engine import handle_of
from lora_cache.messages import Bottleneck
from lora_cache.scheduler.disk_queue import MAX_OVERTAKES
from lora_cache.store.store import Store
from tests.store.rig import PROMPT, answer, ask, output, served, stored_now, weights_folders
from tests.support.serving import ENDLESS, assert_drains, exactly, fronts_of, wait_for_requests, wait_until
from tests.support.tiny import make_adapter


@pytest.fixture
def filled(start, adapters):
    """Adapter i is stored as task i."""
    with start() as engine:
        for lora_task_id, source in enumerate(adapters):
            engine.upload_adapter(source, lora_task_id=lora_task_id)
    return start


@pytest.fixture
def slow_disk(monkeypatch):
    """Reads of task 0 wait until this is set."""
    gate, files = threading.Event(), Store.files
    monkeypatch.setattr(Store, "files", lambda self, each: (each.lora_task_id or gate.wait()) and files(self, each))
    yield gate
    gate.set()


def occupy(engine, lora_task_id):
    running = engine.stats().running_requests
    generation = engine.submit(PROMPT, lora_task_id=lora_task_id, sampling=ENDLESS)
    wait_for_requests(engine, running=running + 1)
    return generation


def test_requests_queue_for_more_adapters_than_ram_holds(filled, outputs):
    with filled(ram_for=1) as engine:
        requests = [ask(engine, index % 4) for index in range(12)]
        assert [output(request.result()) for request in requests] == outputs * 3
        assert_drains(engine)
        with fronts_of(engine) as server:
            found = [server.client.generate(PROMPT, lora_task_id=each, sampling=exactly(1)).usage for each in (0, 1, 1)]
            assert [usage.adapter_found_in for usage in found[1:]] == [Tier.DISK, Tier.DEVICE]
            assert server.client.get_adapter(0).tiers == (Tier.DISK,)
            assert "reading adapter 1 needed" in server.client.stats().adapter_evictions[0].reason


def test_waiting_requests_are_counted_bounded_and_free_to_leave(filled, slow_disk, outputs):
    with filled(max_waiting_requests=2) as engine:
        with pytest.raises(DeadlineExceededError):
            ask(engine, 0, timeout=0.05).result()
        patient = ask(engine, 0)
        assert answer(engine, 1) == outputs[1]  # a slow read holds up nobody else
        cancelled = ask(engine, 0)
        with pytest.raises(ResourceExhaustedError, match="the queue is full: 2 requests"):
            answer(engine, None)
        assert (engine.stats().waiting_requests, engine.stats().host.adapters.misses) == (2, 4)
        assert (engine.get_adapter(0).active_requests, engine.get_adapter(0).tiers) == (2, (Tier.DISK,))
        assert handle_of(engine).activity().waiting_adapters == ["0"]
        wait_until(lambda: engine.stats().bottleneck is Bottleneck.ADAPTER_LOADING)
        assert "--host-cache" in engine.stats().advice
        cancelled.cancel()
        with pytest.raises(RequestCancelledError):
            cancelled.result()
        slow_disk.set()
        assert output(patient.result()) == outputs[0]
        assert_drains(engine)


def test_closing_answers_those_that_wait(filled, slow_disk):
    with filled() as engine:
        waiting = ask(engine, 0)
        wait_for_requests(engine, running=0, waiting=1)
    with pytest.raises(UnavailableError):
        waiting.result()


def test_a_request_that_waits_outlives_a_replace_and_a_delete(filled, folder, adapters, outputs):
    with filled(ram_for=1) as engine:
        endless = occupy(engine, 3)
        first, deleted = ask(engine, 0), ask(engine, 1)
        assert engine.upload_adapter(adapters[2], lora_task_id=0, replace=True).tiers == (Tier.DISK,)
        engine.delete_adapter(1)
        second = ask(engine, 0)
        assert stored_now(folder) == served(engine)
        endless.cancel()
        assert [output(each.result()) for each in (first, deleted, second)] == outputs[:3]
        wait_until(lambda: len(weights_folders(folder)) == 3)
        assert_drains(engine)


def test_a_busy_adapter_cannot_keep_a_stored_one_waiting_for_ever(filled, outputs):
    with filled(ram_for=2, max_batch_size=32) as engine:
        engine.pin_adapter(3, Tier.HOST)
        busy = [occupy(engine, 0)]
        starving = ask(engine, 1)
        wait_for_requests(engine, running=1, waiting=1)
        engine.stats()  # a step has found that it does not fit
        busy += [engine.submit(PROMPT, lora_task_id=0, sampling=ENDLESS) for _ in range(MAX_OVERTAKES)]
        held_back = ask(engine, 0)
        assert answer(engine, 3) == outputs[3] and answer(engine, None)  # they need no more of the host tier
        wait_for_requests(engine, running=len(busy), waiting=2)
        for generation in busy:
            generation.cancel()
        assert [output(held_back.result()), output(starving.result())] == outputs[:2]


def test_small_adapters_pass_a_large_one_only_so_often(filled, model, tmp_path, outputs):
    with filled(ram_for=2) as engine:
        large = engine.upload_adapter(make_adapter(tmp_path / "large", model, r=16)).lora_task_id
        endless = occupy(engine, 0)
        starving = ask(engine, large)
        for turn in range(MAX_OVERTAKES):
            assert answer(engine, 1 + turn % 2) == outputs[1 + turn % 2]
        held_back = ask(engine, 3)
        assert answer(engine, None)
        wait_for_requests(engine, running=1, waiting=2)
        endless.cancel()
        assert starving.result().token_ids and output(held_back.result()) == outputs[3]


def test_a_pin_needs_room_now_and_cannot_take_what_a_request_waits_for(filled, outputs):
    with filled(ram_for=1) as engine:
        endless = occupy(engine, 0)
        with pytest.raises(ResourceExhaustedError, match="pins and accepted requests hold"):
            engine.pin_adapter(1)
        waiting = ask(engine, 1)
        with pytest.raises(ResourceExhaustedError, match="an accepted request of adapter 1"):
            engine.pin_adapter(0, Tier.HOST)
        endless.cancel()
        assert output(waiting.result()) == outputs[1]
        assert not any(each.pinned_in for each in engine.list_adapters())


def test_a_pin_passes_to_weights_that_do_not_fit_yet(filled, adapters, outputs):
    with filled(ram_for=1) as engine:
        assert engine.pin_adapter(0).tiers == (Tier.DEVICE, Tier.HOST, Tier.DISK)
        endless = occupy(engine, 0)
        replaced = engine.upload_adapter(adapters[1], lora_task_id=0, replace=True)
        assert (replaced.tiers, replaced.pinned_in) == ((Tier.DISK,), Tier.DEVICE)
        waiting = ask(engine, 0)
        with pytest.raises(ResourceExhaustedError, match="an accepted request of adapter 0"):
            engine.upload_adapter(adapters[2], lora_task_id=0, replace=True)
        waiting.cancel()
        endless.cancel()
        wait_until(lambda: Tier.DEVICE in engine.get_adapter(0).tiers)
        assert answer(engine, 0) == outputs[1]
        engine.unpin_adapter(0)
        assert_drains(engine)


def test_every_answer_is_right_under_churn(filled, folder, adapters, outputs):
    with filled(ram_for=2) as engine:
        by_digest = {each.digest: outputs[each.lora_task_id] for each in engine.list_adapters()}

        def act(seed):
            chance, answered = random.Random(seed), 0
            for _ in range(30):
                task_id, draw = chance.randrange(5), chance.random()
                with suppress(NotFoundError, ResourceExhaustedError, DeadlineExceededError):
                    if draw < 0.2:
                        engine.upload_adapter(chance.choice(adapters), lora_task_id=task_id, replace=True)
                    elif draw < 0.25:
                        engine.delete_adapter(task_id)
                    elif draw < 0.3:
                        engine.pin_adapter(task_id, chance.choice([Tier.HOST, Tier.DEVICE]))
                        engine.unpin_adapter(task_id)
                    else:
                        completion = ask(engine, task_id, timeout=0.002 if draw < 0.4 else None).result()
                        assert output(completion) == by_digest[completion.adapter_digest]
                        answered += 1
            return answered

        with ThreadPoolExecutor(6) as threads:
            assert sum(threads.map(act, range(6))) > 30
        assert_drains(engine)
        assert stored_now(folder) == served(engine) and handle_of(engine).timings.disk_read_failures == 0
        wait_until(lambda: len(weights_folders(folder)) == len(served(engine)))
        in_ram = [each.size_bytes for each in engine.list_adapters() if Tier.HOST in each.tiers]
        assert engine.stats().host.adapter_bytes == sum(in_ram)
