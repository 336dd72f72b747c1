"""What kill -9 cannot show: that the store needs nothing which was written but not yet synced."""

import errno
import itertools
import os
import shutil
import stat

import pytest

from lora_cache import LoraCacheError, Tier
from lora_cache.store import files
from tests.store.rig import open_engine, served, stored, stored_now


def changes(engine, adapters):
    return [
        lambda: engine.upload_adapter(adapters[0], lora_task_id=1, name="a"),
        lambda: engine.pin_adapter(1, Tier.HOST),
        lambda: engine.upload_adapter(adapters[1], lora_task_id=1, replace=True),
        lambda: engine.rollback_adapter(1),
        lambda: engine.rollback_adapter(1),
        lambda: engine.upload_adapter(adapters[2], lora_task_id=2, name="a", replace=True),  # the name moves
        lambda: engine.rename_adapter(1, "a", replace=True),
        lambda: engine.rename_adapter(2, "a", replace=True),
        lambda: engine.delete_adapter(2),  # and does not fall back
        lambda: engine.upload_adapter(adapters[1], lora_task_id=1, name="b"),
        lambda: engine.unpin_adapter(1),
        lambda: engine.delete_adapter(1),
    ]


class Disk:
    """Keeps what a sync has made sure of: a file's bytes, or a folder's names. The rest may or may not last."""

    def __init__(self, root, scratch, forgotten_sync=None):
        self.root, self.scratch, self.forgotten_sync = root, scratch, forgotten_sync
        self.synced, self.syncs, self.outcomes = {}, 0, []
        self.descriptors = []  # held open, so that no inode's number is used twice

    def fsync(self, descriptor):
        if self.outcomes is None:  # it is the recovery's own
            return
        self.outcomes += self.after_power_loss()
        self.syncs += 1
        self.descriptors.append(os.dup(descriptor))
        status = os.fstat(descriptor)
        if self.syncs != self.forgotten_sync:
            path = next(each for each in (self.root, *self.root.rglob("*")) if each.stat().st_ino == status.st_ino)
            self.synced[status.st_ino] = names_in(path) if stat.S_ISDIR(status.st_mode) else path.read_bytes()

    def after_power_loss(self):
        """What a server finds, whether the unsynced names of the records, or of all else, have lasted or not."""
        outcomes, self.outcomes = self.outcomes, None
        found = []
        for lasted in itertools.product((False, True), repeat=2):
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.rebuild(self.root, self.root.stat().st_ino, self.scratch, lasted)
            found.append(stored(self.scratch / "store"))
        self.outcomes = outcomes
        return found

    def rebuild(self, source, inode, target, lasted):
        target.mkdir()
        live = lasted[source.name == "records"] and source.exists()
        for name, (child, is_folder) in (names_in(source) if live else self.synced.get(inode, {})).items():
            if is_folder:
                self.rebuild(source / name, child, target / name, lasted)
            else:
                (target / name).write_bytes(self.synced.get(child, b""))


def names_in(folder):
    return {path.name: (path.stat().st_ino, path.is_dir()) for path in folder.iterdir()}


def lose_power_everywhere(model, adapters, tmp_path, monkeypatch, forgotten_sync=None, count=None):
    (tmp_path / "disk").mkdir()
    disk = Disk(tmp_path / "disk", tmp_path / "recovered", forgotten_sync)
    monkeypatch.setattr(files, "_sync", disk.fsync)
    try:
        with open_engine(model, disk.root / "store", keep_versions=1) as engine:
            for change in changes(engine, adapters)[:count]:
                before, disk.outcomes = served(engine), []
                change()
                after = served(engine)
                assert after != before and disk.outcomes
                assert all(each in (before, after) for each in disk.outcomes), "a change was made by half"
                assert disk.after_power_loss() == [after] * 4, "an acknowledged change was lost"
    finally:
        for descriptor in disk.descriptors:
            os.close(descriptor)


def test_power_may_fail_before_any_sync_or_after_any_answer(model, adapters, tmp_path, monkeypatch):
    lose_power_everywhere(model, adapters, tmp_path, monkeypatch)


# The store's own name, its marker's bytes and its folders' names; then each of an upload's six.
@pytest.mark.parametrize("forgotten_sync", [1, 2, 5, *range(7, 13)])
def test_a_forgotten_sync_is_noticed(model, adapters, tmp_path, monkeypatch, forgotten_sync):
    with pytest.raises((AssertionError, LoraCacheError), match=r"was lost|damaged|missing|checksum|cannot open"):
        lose_power_everywhere(model, adapters, tmp_path, monkeypatch, forgotten_sync, count=1)


def test_the_sync_is_a_real_one(tmp_path, monkeypatch):
    seen = []
    monkeypatch.delattr(files.fcntl, "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(os.fstat(descriptor).st_size))
    files.write_file(tmp_path / "file", [b"abc"])
    assert seen == [3]


@pytest.mark.parametrize(("module", "call"), [(files, "_sync"), (os, "replace")])
def test_a_change_that_fails_at_any_point_is_neither_served_nor_stored(start, folder, adapters, module, call):
    real, failures = getattr(module, call), 0

    def fail_once(*arguments):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        real(*arguments)

    with start(keep_versions=1) as engine:
        for change in changes(engine, adapters):
            before = served(engine)
            for failing in itertools.count():  # noqa: B007
                calls = itertools.count()
                try:
                    with pytest.MonkeyPatch.context() as patch:
                        patch.setattr(module, call, fail_once)
                        change()
                    break
                except LoraCacheError as error:
                    assert "nothing has changed: Input/output error" in str(error)
                    assert stored_now(folder) == served(engine) == before
                    failures += 1
            assert stored_now(folder) == served(engine) != before
        assert failures >= 8 and engine.stats().host.adapter_bytes == 0
