"""A store in memory. Every access to it takes as long as the simulator likes, and may fail."""

from dataclasses import replace
from itertools import count

from lora_cache.errors import ResourceExhaustedError
from lora_cache.owners import owner_of
from lora_cache.store.record import Record
from lora_cache.store.store import DamagedError
from tests.support.simulator.threads import pause


class MemoryStore:
    """Stands in for `Store`. It outlasts a rig, as a folder outlasts a server."""

    path = "the simulator's memory"

    def __init__(self):
        self.records, self.damaged, self.deleted_ids = {}, {}, set()
        self.folders = {}  # the adapter's description, by the name of its folder
        self.violations = []  # they are not raised, because the disk loader would take them for damage
        self._folder_names = map(str, count())

    def files(self, record):
        if pause("the disk"):
            raise DamagedError("the simulated disk failed")
        if record.folder not in self.folders:
            self.violations.append("files were removed while something still needed them")
            raise DamagedError("the files are missing")
        return self.folders[record.folder]

    def put(self, description, stamp, lora_task_id, name, **fields):
        self._write()
        old, folder = self.records.get(lora_task_id), next(self._folder_names)
        self.folders[folder] = description
        kept = {"name": old.name if old else "", "pinned_in": old.pinned_in if old else ""}
        unused = {"name_claim": 0, "config_sha256": "", "weights_sha256": ""}
        self.records[lora_task_id] = Record(lora_task_id=lora_task_id, folder=folder, **kept, **unused, **fields)
        self._name(lora_task_id, name)

    def amend(self, lora_task_id, *, name="", pinned_in=None):
        self._write()
        self._name(lora_task_id, name)
        if pinned_in is not None:
            self.records[lora_task_id] = replace(self.records[lora_task_id], pinned_in=pinned_in)

    def delete(self, lora_task_id):
        self._write()
        del self.records[lora_task_id]
        self.deleted_ids.add(lora_task_id)

    def remove_folder(self, folder):
        pause("the disk")
        self.folders.pop(folder, None)

    def _write(self):
        if pause("the disk"):
            raise ResourceExhaustedError("the simulated disk is full")

    def _name(self, lora_task_id, name):
        for each, record in self.records.items():
            is_rival = record.name == name and owner_of(each) == owner_of(lora_task_id)
            if name and (each == lora_task_id or is_rival):
                self.records[each] = replace(record, name=name if each == lora_task_id else "")
