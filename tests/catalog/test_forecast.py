"""The predicted hit rates, against those of the same traffic on tiers of other sizes."""

import random

import pytest

from lora_cache.catalog import forecast
from lora_cache.catalog.forecast import OWN, SCALES
from lora_cache.errors import NotFoundError
from lora_cache.units import format_bytes
from tests.support.simulator.rig import BLOCK, Rig
from tests.support.simulator.store import MemoryStore

SIZES = {"device": 64 * BLOCK, "host": 160 * BLOCK}


def serve(sizes):
    """Sends Zipf traffic to adapters of three sizes, each with its own prefix."""
    rig, draw = Rig(sizes["device"], sizes["host"], store=MemoryStore()), random.Random(0)
    rig.checks_state = False
    for adapter in range(80):
        rig.upload(adapter, (BLOCK << adapter % 3,))
    for adapter in draw.choices(range(80), [1 / (index + 1) for index in range(80)], k=600):
        rig.generate([adapter] * 48 + draw.choices(range(100), k=8), adapter)
    return rig.stats()


def measured(tier):
    return [each.hits / (each.hits + each.misses) for each in (tier.adapters, tier.kv_blocks)]


@pytest.mark.parametrize("tier", SIZES)
def test_the_curve_predicts_a_tier_of_half_and_of_twice_the_size(tier):
    stats = getattr(serve(SIZES), tier)
    assert [point.capacity_bytes for point in stats.hit_rates] == [SIZES[tier] * scale for scale in SCALES]
    curve = [[point.adapter_hit_rate, point.kv_hit_rate] for point in stats.hit_rates]
    assert curve[OWN] == pytest.approx(measured(stats))
    for level in (OWN - 1, OWN + 1):
        again = serve(SIZES | {tier: stats.hit_rates[level].capacity_bytes})
        assert curve[level] == pytest.approx(measured(getattr(again, tier)), abs=0.03)
        assert curve[level] != pytest.approx(curve[OWN], abs=0.05)


def test_a_request_for_a_lost_adapter_is_a_hit_at_the_sizes_that_would_have_kept_it():
    rig = Rig(host_bytes=4 * BLOCK)
    for adapter in range(6):
        rig.upload(adapter, (2 * BLOCK,))
    for lost in (0, 3):
        with pytest.raises(NotFoundError):
            rig.submit([1], lost)
    assert [point.adapter_hit_rate for point in rig.stats().host.hit_rates] == [0, 0, 0, 0.5, 1, 1]


def test_a_large_tier_is_predicted_from_a_sample_of_its_blocks(monkeypatch):
    monkeypatch.setattr(forecast, "MAX_KEYS", 512)
    assert Rig(*SIZES.values()).catalog.forecast.device.stride == 4
    predicted = serve(SIZES).device.hit_rates[OWN + 1]
    again = serve(SIZES | {"device": predicted.capacity_bytes})
    assert predicted.kv_hit_rate == pytest.approx(measured(again.device)[1], abs=0.05)


def test_the_advice_names_the_memory_that_would_help_or_says_that_none_would():
    for device_blocks, advice in (
        (3, f"{format_bytes(3 * BLOCK)} more on the device would raise adapter hits from 0% to 90%."),
        (6, "More cache would not help the hit rates."),
    ):
        rig = Rig(device_blocks * BLOCK)
        rig.upload(0), rig.upload(1)
        assert "cache" not in rig.stats().advice
        for index in range(20):
            rig.generate([1], index % 2)
        assert rig.stats().advice.endswith(advice)


def test_the_estimate_follows_the_traffic(monkeypatch):
    monkeypatch.setattr(forecast, "HALF_LIFE_REQUESTS", 10)
    rig = Rig(3 * BLOCK)
    rig.upload(0), rig.upload(1)
    for adapter in [0, 1] * 30 + [0] * 60:
        rig.generate([1], adapter)
    assert rig.stats().device.hit_rates[OWN].adapter_hit_rate > 0.95
