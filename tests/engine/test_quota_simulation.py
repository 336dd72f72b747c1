"""The simulator passes the real quotas, and catches each fault planted in them."""

import pytest

from lora_cache.catalog import residency
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.names import Names
from tests.support.simulator.quotas import QuotaSimulation

SEEDS = range(24)


def test_quotas_hold_and_nobody_loses_an_adapter_to_another():
    simulations = [QuotaSimulation(seed) for seed in SEEDS]
    for simulation in simulations:
        simulation.run()
    assert any(each.quota_refusals for each in simulations) and any(each.losses for each in simulations)


def leave_pinned_adapters_out_of_the_quota(patch):
    check = Catalog.check_quota

    def check_the_unpinned(self, owner, size_bytes, replaced):
        pinned = sum(each.size_bytes for each in self.list(owner=owner.name) if each.pinned_in)
        check(self, owner, size_bytes - pinned, replaced)

    patch(Catalog, "check_quota", check_the_unpinned)


def charge_for_the_replaced_version_too(patch):
    check = Catalog.check_quota
    patch(Catalog, "check_quota", lambda self, owner, size_bytes, replaced: check(self, owner, size_bytes, None))


def never_refund_a_deleted_adapter(patch):
    remove = Names.remove

    def remove_and_charge(self, key, *reasons):
        self.bytes_by_owner[self.version(key).owner] += self.version(key).size_bytes
        remove(self, key, *reasons)

    patch(Names, "remove", remove_and_charge)


def evict_any_owners_adapter(patch):
    patch(residency, "_of_owner", lambda owner: lambda entry: True)


FAULTS = {
    leave_pinned_adapters_out_of_the_quota: "past its quota",
    charge_for_the_replaced_version_too: "within its quota was refused",
    never_refund_a_deleted_adapter: "within its quota was refused",
    evict_any_owners_adapter: "lost something to another",
}


@pytest.mark.parametrize("plant", FAULTS, ids=lambda plant: plant.__name__)
def test_a_planted_fault_is_caught(plant, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=FAULTS[plant]):
        for seed in SEEDS:
            QuotaSimulation(seed).run()
