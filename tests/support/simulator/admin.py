"""The administrator, who changes adapters through the real admin object and remembers what it has acknowledged."""

from contextlib import nullcontext

from lora_cache.engine.admin.admin import AdapterAdmin
from lora_cache.engine.admin.writer import Upload
from lora_cache.errors import LoraCacheError, ResourceExhaustedError
from lora_cache.owners import OPERATOR, adapter_key
from tests.support.simulator.adapters import Prepared
from tests.support.simulator.threads import Thread, ThreadPool


class Administrator:
    """Makes one change at a time, as the admin's lock would. Each method returns the thread of its change."""

    def __init__(self, rig, store):
        self.store, self.disk_threads = store, ThreadPool()
        self.change = None  # the thread of the latest change
        self._rig, self._admin = rig, None
        self._digests = {}  # by task id, of the last upload that was acknowledged
        self._pins = {}  # by task id, the tier
        self._uploading = None  # the digest of the upload under way

    @property
    def busy(self):
        return not self.change.done()

    @property
    def threads(self):
        return [self.change] * self.busy + self.disk_threads.unfinished

    def open(self):
        rig = self._rig

        def change():
            parts = rig.loop, rig.catalog, rig.scheduler.disk_queue, rig.models, self.store
            self._admin = AdapterAdmin(*parts, disk_threads=self.disk_threads)
            # A change that is paused for ever, as when a test ends, must not keep Ctrl-C from the whole process.
            self._admin.exclusive = nullcontext
            if self.store:
                self._digests = {each: record.digests["cells"] for each, record in self.store.records.items()}
                self._pins = {adapter.lora_task_id: adapter.pinned_in for adapter in rig.catalog.list()}

        return self._begin(change)

    def upload(self, model, description, lora_task_id, name, replace, owner=OPERATOR):
        def change():
            self._uploading = description.digest
            try:
                prepared = Prepared(self._rig, description)
                adapter = self._admin.upload(Upload(model, description, prepared, lora_task_id, name, replace, owner))
            except OSError as error:
                key = adapter_key(owner.name, lora_task_id)
                if key not in self._rig.ids():  # the upload had taken the old version's bytes
                    self._pins.pop(key, None)
                raise LoraCacheError(error.strerror) from None
            finally:
                self._uploading = None
            self._digests[adapter.lora_task_id] = description.digest
            return adapter

        return self._begin(change)

    def delete(self, lora_task_id):
        def change():
            self._admin.delete(lora_task_id)
            del self._digests[lora_task_id]
            self._pins.pop(lora_task_id, None)

        return self._begin(change)

    def pin(self, lora_task_id, tier):
        def change():
            adapter = self._admin.pin(lora_task_id, tier)
            self._pins[lora_task_id] = tier
            return adapter

        return self._begin(change)

    def _begin(self, change):
        assert self.change is None or not self.busy
        self.change = Thread(change)
        return self.change

    def check_version(self, request):
        """A request gets the version last acknowledged, or the one whose upload has yet to be answered."""
        if version := request.lease.version:
            allowed = self._digests.get(version.lora_task_id), self._uploading
            assert version.description.digest in allowed, "a request was accepted on a stale version"

    def check(self):
        """Between changes, the catalog and the store say what was acknowledged."""
        if self.busy:
            return
        adapters = {adapter.lora_task_id: adapter for adapter in self._rig.catalog.list()}
        pins = {each: adapter.pinned_in for each, adapter in adapters.items() if adapter.pinned_in}
        assert pins == {each: tier for each, tier in self._pins.items() if tier}, "the pins are not those acknowledged"
        if self.store:
            served = {each: (adapter.name, adapter.digest) for each, adapter in adapters.items()}
            stored = {each: (record.name, record.digests["cells"]) for each, record in self.store.records.items()}
            assert served == stored, "the catalog and the store disagree"
            assert {each: digest for each, (_, digest) in stored.items()} == self._digests, "an upload was lost"
            assert all(self.store.records[each].pinned_in == tier for each, tier in pins.items()), "a pin is not stored"

    def check_at_rest(self):
        """When nothing is under way, no files are left over, and each pin is in its tier unless its read failed."""
        if self.store:
            assert self.store.folders.keys() == {each.folder for each in self.store.records.values()}, "files stayed"
        adapters, pins = self._rig.catalog.list(), self._rig.catalog.pins
        device_bytes = sum(each.size_bytes for each in adapters if each.pinned_in == "device")
        host_bytes = sum(each.size_bytes for each in adapters if each.pinned_in)
        assert (pins.device_bytes, pins.host_bytes) == (device_bytes, host_bytes), "pins have booked the wrong bytes"
        for adapter in adapters:
            assert adapter.pinned_in in (None, *adapter.tiers) or adapter.warnings, "a pinned adapter was never loaded"

    def check_refusal(self, size_bytes):
        """Call as soon as an upload has been refused."""
        refusal, host = self.change.exception(), self._rig.stats().host
        if not self.store and isinstance(refusal, ResourceExhaustedError) and "host tier" in str(refusal):
            assert host.pinned_bytes + size_bytes > host.capacity_bytes, "an upload that fits was refused"
