"""Opening a version 1 store brings it to version 2."""

import fcntl
import itertools
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from lora_cache import InvalidArgumentError
from lora_cache.store.shared import SharedStore
from lora_cache.store.store import LOCK, MARKER, Store
from tests.store import victim
from tests.store.rig import contents, stored
from tests.store.test_crash import fork_server
from tests.store.test_version_1 import KEPT


def version_of(folder):
    return json.loads((folder / MARKER).read_text())["format_version"]


@pytest.mark.parametrize("shared", [False, True])
def test_the_migration_survives_a_kill_at_each_file_operation(tmp_path, shared):
    expected, versions = stored(shutil.copytree(KEPT / "store", tmp_path / "whole")), []
    for fatal_event in itertools.count(1):
        folder = shutil.copytree(KEPT / "store", tmp_path / str(fatal_event))
        process = fork_server().Process(target=victim.open_store, args=(folder, shared, fatal_event))
        process.start()
        process.join()
        versions.append(version_of(folder))
        assert stored(folder) == expected and version_of(folder) == 2
        assert all(contents(folder / part) == contents(KEPT / "store" / part) for part in ("records", "weights"))
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0 and len(expected) == 4
    assert versions == sorted(versions) and versions.count(1) > 3 and versions.count(2) > 3


def test_a_store_is_not_migrated_under_a_replica_of_the_last_release(folder):
    shutil.copytree(KEPT / "store", folder)
    with (folder / LOCK).open("a+b") as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        with pytest.raises(InvalidArgumentError, match=r"earlier release.*stop them all"):
            SharedStore(folder)
    assert version_of(folder) == 1


def test_replicas_may_start_together_on_a_version_1_store(folder):
    shutil.copytree(KEPT / "store", folder)
    with ThreadPoolExecutor(4) as threads:
        for store in list(threads.map(SharedStore, [folder] * 4)):
            with closing(store):
                assert len(store.records) == 4
    assert version_of(folder) == 2


def test_the_folders_in_a_records_history_are_not_leftovers(folder):
    with closing(Store(shutil.copytree(KEPT / "store", folder))) as store:
        current, earlier = store.records[0], store.records[7]
    (folder / "records" / "7.record").unlink()
    (folder / "records" / "0.record").write_bytes(replace(current, history=[vars(earlier)]).encode())
    with closing(Store(folder)) as store:
        assert store.files(earlier).weights.exists()
