"""Random lives of a server on which two tenants and the operator upload, each under the same task ids and names."""

from collections import Counter

from lora_cache.errors import TenantLimitError
from lora_cache.messages import Tier
from lora_cache.owners import OPERATOR, Owner, adapter_key, owner_of
from tests.support.simulator.adapters import describe
from tests.support.simulator.simulation import Simulation

TASK_IDS = range(3)


class QuotaSimulation(Simulation):
    """Also checks, after every event, that each owner is within its quota and has lost nothing to another."""

    def __init__(self, seed):
        super().__init__(seed)
        quotas = self.random.choices((None, 50, 100, 150), k=2)
        self.owners = OPERATOR, Owner("acme", quotas[0]), Owner("beta", quotas[1])
        self.quota_refusals = self.losses = 0
        self._changer, self._last_upload = "", None
        self._known = {}  # each adapter's name and pin after the last event, by its key
        self.events |= {self.change: 100, self.continue_change: 150}
        self.events = {self._checked(event): weight for event, weight in self.events.items()}

    def fill_store_and_restart(self):
        super().fill_store_and_restart()
        self._last_upload = None

    def upload(self):
        random, rig = self.random, self.rig
        owner, task_id = random.choice(self.owners), random.choice(TASK_IDS)
        key = adapter_key(owner.name, task_id)
        description = describe(random.randrange(2), [random.choice(self.row_bytes)] * random.choice((1, 2, 4)))
        model, name = rig.models[self.model_for(key)], random.choice(("", "a"))
        self._changer, self._last_upload = owner.name, (owner, key, description.size_bytes)
        rig.admin.upload(model, description, task_id, name, random.random() < 0.8, owner)

    def delete(self):
        self.rig.admin.delete(self._key_to_change())

    def pin(self):
        self.rig.admin.pin(self._key_to_change(), self.random.choice((Tier.DEVICE, Tier.HOST, None, None)))

    def _key_to_change(self):
        self._changer, self._last_upload = self.random.choice(self.owners).name, None
        return adapter_key(self._changer, self.random.choice(TASK_IDS))

    def _checked(self, event):
        def checked():
            try:
                event()
            finally:
                self._check()

        return checked

    def _check(self):
        adapters = {adapter.lora_task_id: adapter for adapter in self.rig.catalog.list()}
        held = Counter()
        for key, adapter in adapters.items():
            held[owner_of(key)] += adapter.size_bytes
        for owner in self.owners:
            assert owner.max_adapter_bytes is None or held[owner.name] <= owner.max_adapter_bytes, "past its quota"

        before, self._known = self._known, {key: (each.name, each.pinned_in) for key, each in adapters.items()}
        changed = {key for key in before if before[key] != self._known.get(key)}
        assert all(owner_of(key) == self._changer for key in changed), "an owner lost something to another's change"
        self.losses += bool(self._last_upload and before.keys() - adapters.keys())

        if self._last_upload and not self.rig.admin.busy:
            (owner, key, size_bytes), self._last_upload = self._last_upload, None
            if isinstance(self.rig.admin.change.exception(), TenantLimitError):
                self.quota_refusals += 1
                wanted = held[owner.name] + size_bytes - (adapters[key].size_bytes if key in adapters else 0)
                assert wanted > owner.max_adapter_bytes, "an upload within its quota was refused"
