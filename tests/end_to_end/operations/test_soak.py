"""Runs a few seconds of the soak test. Only the full run can judge memory and times."""

import asyncio

import pytest

from tests.support import hostile, soak
from tests.support.serving import assert_drains, serving
from tests.support.tiny import make_model


def test_a_short_soak_and_an_overload(tmp_path):
    model = make_model(tmp_path / "model")
    limits = {"device_cache": "256KiB", "host_cache": "256KiB", "max_batch_size": 4, "max_waiting_requests": 8}
    with serving(model, **limits) as server:
        clients = soak.Soak(server.address, server.http_address, soak.make_adapters(tmp_path, model, 6))
        asyncio.run(clients.run(clients=30, seconds=3, beat_seconds=0.05))
        assert clients.faults == {}
        assert_drains(server.client)
        assert set(asyncio.run(soak.overload(server.address, 10 * (4 + 8)))) == {"OK", "RESOURCE_EXHAUSTED"}
        assert_drains(server.client)
    comparison = clients.compare_with_peft(model)
    assert comparison["compared"] > 0
    assert comparison["wrong"] == 0
    # The comparison can fail: another base model's answers differ.
    assert clients.compare_with_peft(make_model(tmp_path / "other", seed=1))["wrong"] == comparison["compared"]


@pytest.mark.slow
def test_every_hostile_input_once_and_then_sigterm(tmp_path):
    figures, checks = hostile.hostile_soak(tmp_path, 0, hostile.SMALL)
    assert all(checks.values()), (checks, figures)
