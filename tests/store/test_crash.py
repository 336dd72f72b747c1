"""Kills real servers among their changes. `STORE_KILLS=200 pytest -s tests/store/test_crash.py` is the long run."""

import itertools
import multiprocessing
import os
import random
import re
import signal
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from lora_cache import Client, Tier, UnavailableError
from lora_cache.catalog.names import FIRST_PICKED_ID
from tests.store import victim
from tests.store.rig import ADAPTER_BYTES, answer, open_engine, served, stored_now, weights_folders, with_histories
from tests.support.serving import wait_until

KILLS = int(os.environ.get("STORE_KILLS", "6"))
MOST_ADAPTERS, MOST_PINS, NAMES = 5, 2, ["", "", "a", "b", "c"]
KEPT = 2
RAM = 3 * ADAPTER_BYTES


def fork_server():
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([victim.__name__])
    return forks


@contextmanager
def doomed_server(model, folder, fatal_event, *more_flags):
    """Gives a client, the process, and a function that starts the count of file operations."""
    forks = fork_server()
    log, (ours, theirs) = folder.with_name("log"), forks.Pipe()
    log.write_text("")
    flags = f"--port 0 --http-port off --device cpu --kernels reference --device-cache 4MiB --host-cache {RAM}"
    arguments = [str(model), "--adapter-store", str(folder), "--keep-versions", str(KEPT), *flags.split(), *more_flags]
    process = forks.Process(target=victim.serve, args=(arguments, theirs, log, str(folder), fatal_event))
    process.start()
    theirs.close()

    def arm():
        os.kill(process.pid, signal.SIGUSR1)
        ours.recv()

    try:
        wait_until(lambda: re.search(r"ready on \S+\n", log.read_text()) or not process.is_alive())
        assert process.is_alive(), log.read_text()
        with Client(re.search(r"ready on (\S+)", log.read_text())[1]) as client:
            yield client, process, arm
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL, log.read_text()


def next_change(chance, client, state, next_id, adapters, digests):
    """Its kind, the call, and what the server should hold after it."""
    after, lora_task_id = dict(state), chance.choice([*state] or [None])
    kind = (
        chance.choice(["upload", *["replace"] * 3, "rollback", "rollback", "rename", "delete", "pin"])
        if state
        else "upload"
    )
    if kind == "rollback" and len(versions := state[lora_task_id][2]) > 1:
        target = chance.choice(versions[1:])
        after[lora_task_id] = (*state[lora_task_id][:2], (target, *(each for each in versions if each != target)))
        return (
            kind,
            partial(client.rollback_adapter, lora_task_id, digest="" if target == versions[1] else target),
            after,
        )
    kind = "replace" if kind == "rollback" else kind
    if kind == "rename":
        name = chance.choice([*filter(None, NAMES)])
        after |= {key: ("", *rest) for key, (its_name, *rest) in state.items() if its_name == name}
        after[lora_task_id] = (name, *state[lora_task_id][1:])
        return kind, partial(client.rename_adapter, lora_task_id, name, replace=True), after
    if kind == "delete" or (kind == "upload" and len(state) == MOST_ADAPTERS):
        del after[lora_task_id]
        return "delete", partial(client.delete_adapter, lora_task_id), after
    if kind == "pin":
        name, pinned_in, versions = state[lora_task_id]
        if pinned_in or sum(bool(each[1]) for each in state.values()) == MOST_PINS:
            after[lora_task_id] = (name, "", versions)
            return kind, partial(client.unpin_adapter, lora_task_id), after
        after[lora_task_id] = (name, tier := chance.choice([Tier.HOST, Tier.DEVICE]), versions)
        return kind, partial(client.pin_adapter, lora_task_id, tier), after
    index, name = chance.randrange(len(adapters)), chance.choice(NAMES) if kind == "replace" else ""
    call = partial(client.upload_adapter, adapters[index])
    if kind == "upload":
        after[next_id] = ("", "", (digests[index],))
        return kind, call, after
    after |= {key: ("", *rest) for key, (its_name, *rest) in state.items() if its_name == name}
    old_name, pinned_in, versions = state[lora_task_id]
    after[lora_task_id] = (name or old_name, pinned_in, (*dict.fromkeys((digests[index], *versions)),)[: 1 + KEPT])
    return kind, partial(call, lora_task_id=lora_task_id, name=name, replace=True), after


@pytest.mark.timeout(300 + 10 * KILLS)
@pytest.mark.parametrize("shared", [False, True])
def test_a_killed_server_keeps_every_acknowledged_change_and_no_half_adapter(model, folder, adapters, outputs, shared):
    with ExitStack() as stack:
        survivors = [stack.enter_context(open_engine(model, folder, shared_store=True)) for _ in range(2 * shared)]
        kill_again_and_again(model, folder, adapters, outputs, survivors)


def kill_again_and_again(model, folder, adapters, outputs, survivors):
    with open_engine(model, None) as cache:
        digests = [cache.upload_adapter(source).digest for source in adapters]
    chance, tally = random.Random(KILLS), Counter()
    state, possible, highest_id, kind = {}, {}, FIRST_PICKED_ID - 1, None
    for life in range(KILLS + 1):
        seen = [with_histories(each) for each in survivors]
        # A timer seldom lands between two file operations, so every other server dies at a random one of them.
        fatal_event = chance.randrange(1, 60) if life % 2 else None
        with doomed_server(model, folder, fatal_event, *["--shared-store"] * bool(survivors)) as (client, process, arm):
            found = with_histories(client)
            assert found in (state, possible), f"after kill {life}, during {kind}"
            assert all(each == found for each in seen), f"the replicas differ after kill {life}, during {kind}"
            tally[f"killed in {kind}, {'absent' if found == state else 'whole'}"] += bool(life)
            state, highest_id = found, max([highest_id, *found])
            for lora_task_id, (_, _, versions) in state.items():
                for each, digest in itertools.product((client, *survivors), ("", *versions[1:])):
                    expected = outputs[digests.index(digest or versions[0])]
                    assert answer(each, lora_task_id, adapter_digest=digest) == expected
            assert len(weights_folders(folder)) == sum(len(each[2]) for each in state.values())
            assert not list(folder.rglob("*.tmp"))
            if life == KILLS:
                break

            timer = threading.Timer(chance.uniform(0, 0.4) if fatal_event is None else 60, process.kill)
            arm()
            timer.start()
            with pytest.raises(UnavailableError):
                while True:
                    kind, call, possible = next_change(chance, client, state, highest_id + 1, adapters, digests)
                    call()
                    state, highest_id = possible, max([highest_id, *possible])
                    tally["acknowledged"] += 1
            timer.cancel()
    print(*(f"{count:6} {what}" for what, count in sorted((+tally).items())), sep="\n")


@pytest.mark.parametrize("kind", ["replace and take a name", "delete", "rollback", "rename"])
def test_a_replica_killed_at_each_file_operation_leaves_the_others_in_agreement(start, folder, adapters, outputs, kind):
    with start(shared_store=True) as watcher, start(shared_store=True, keep_versions=1) as writer:
        outcomes = []
        for fatal_event in itertools.count(1):
            if kind == "rollback":
                writer.upload_adapter(adapters[1], lora_task_id=1, replace=True)
            writer.upload_adapter(adapters[0], lora_task_id=1, name="one", replace=True)  # the dead block nobody
            writer.upload_adapter(adapters[1], lora_task_id=2, name="two", replace=True)
            before = served(watcher)
            after = {
                "delete": {2: before[2]},
                "rollback": {1: ("one", *before[2][1:]), 2: before[2]},
                "rename": {1: ("two", *before[1][1:]), 2: ("", *before[2][1:])},
            }.get(kind, {1: before[2], 2: ("", *before[2][1:])})
            process = fork_server().Process(target=victim.change_shared_store, args=(folder, kind, fatal_event))
            process.start()
            process.join()
            found = served(watcher)
            assert found in (before, after) and found == served(writer) == stored_now(folder)
            if 1 in found:
                assert answer(watcher, 1) == outputs[found == after and kind != "rename"]
            outcomes.append(found == after)
            if process.exitcode != -signal.SIGKILL:
                break
    assert process.exitcode == 0 and outcomes == sorted(outcomes)
    assert outcomes.count(False) > 3 and outcomes.count(True) > 3
