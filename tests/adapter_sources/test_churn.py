"""Requests, changes to the source, uploads and pins, all at once and in too little RAM."""

import contextlib
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from lora_cache import NotFoundError, ResourceExhaustedError, Tier, UnavailableError
from lora_cache.engine.sourcing import finder
from tests.store.rig import answer, ask, output
from tests.support.serving import assert_drains, wait_until

SECONDS = float(os.environ.get("CHURN_SECONDS", "1.5"))
IDS = range(6)


@pytest.mark.parametrize("with_store", [False, True])
def test_every_answer_is_one_versions_and_nothing_leaks(start, root, put, adapters, outputs, monkeypatch, with_store):
    monkeypatch.setattr(finder, "STAGED_SECONDS", 0.02)
    monkeypatch.setattr(finder, "MAX_STAGED_BYTES", 1)
    for index in range(4):
        put(f".v{index}", index)
    tally = Counter()

    def point(task_id, index):
        (root / ".new").symlink_to(f".v{index}")
        (root / ".new").replace(root / str(task_id))

    def request(chance):
        generation = ask(engine, chance.choice(IDS))
        if chance.random() < 0.2:
            return generation.cancel()
        completion = generation.result()
        assert output(completion) == outputs[digests.index(completion.adapter_digest)]
        tally["answers"] += 1

    def change_source(chance):
        time.sleep(0.02)
        if chance.random() < 0.2:
            return (root / str(chance.choice(IDS))).unlink(missing_ok=True)
        point(chance.choice(IDS), chance.randrange(4))

    def administer(chance):
        task_id = chance.choice(IDS)
        if chance.random() < 0.5:
            engine.pin_adapter(task_id, chance.choice([Tier.HOST, Tier.DEVICE]))
            with contextlib.suppress(NotFoundError):
                engine.unpin_adapter(task_id)
        else:
            engine.upload_adapter(adapters[chance.randrange(4)], lora_task_id=task_id, replace=True)
            engine.delete_adapter(task_id)
        engine.list_adapters()

    def repeat(seed, action):
        chance, end = random.Random(seed), time.monotonic() + SECONDS
        while time.monotonic() < end:
            with contextlib.suppress(NotFoundError, ResourceExhaustedError, UnavailableError):
                action(chance)

    with start(root.with_name("store") if with_store else None, ram_for=2, adapter_source_refresh=0.05) as engine:
        digests = [engine.upload_adapter(each, lora_task_id=99, replace=True).digest for each in adapters]
        engine.delete_adapter(99)
        for task_id in IDS:
            point(task_id, 0)
        with ThreadPoolExecutor(8) as threads:
            [*threads.map(repeat, range(8), [change_source, administer, *[request] * 6])]
        assert tally["answers"]
        for task_id in IDS:
            point(task_id, task_id % 4)
        time.sleep(0.05)
        for task_id in IDS:
            engine.unpin_adapter(task_id)
        assert [answer(engine, task_id) for task_id in IDS] == [outputs[task_id % 4] for task_id in IDS]
        assert_drains(engine)
        wait_until(lambda: not engine._admin._finder.staging.staged_bytes, seconds=5)
