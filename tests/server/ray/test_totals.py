"""Combining the replicas' stats."""

import pytest

from lora_cache.v1 import lora_cache_pb2 as pb
from server.ray.totals import total_stats


def test_curves_are_weighed_by_lookups_and_no_tiers_evictions_hide_the_others():
    def replica(lookups, rate, evictions):
        point = pb.HitRates(capacity_bytes=100, adapter_hit_rate=rate)
        device = pb.TierStats(adapters=pb.EntryStats(hits=lookups), hit_rates=[point])
        return pb.CacheStats(device=device, adapter_evictions=evictions)

    routine, lost = pb.Eviction(tier=pb.TIER_DEVICE, seconds_ago=1), pb.Eviction(tier=pb.TIER_HOST, seconds_ago=9)
    total = total_stats({"a": replica(30, 1.0, [routine] * 64), "b": replica(10, 0.2, [routine, lost])})
    [point] = total.device.hit_rates
    assert (point.capacity_bytes, point.adapter_hit_rate, point.kv_hit_rate) == (200, pytest.approx(0.8), 0)
    assert [*total.adapter_evictions] == [routine] * 64 + [lost]


def test_the_acceptance_rate_is_that_of_all_the_drafts():
    few = pb.CacheStats(draft_tokens=10, accepted_draft_tokens=10, draft_acceptance_rate=1)
    total = total_stats({"a": few, "b": pb.CacheStats(draft_tokens=30)})
    assert (total.draft_tokens, total.draft_acceptance_rate) == (40, 0.25)
