"""Without a store, an eviction from the host tier loses an adapter. This is what its requests then count and hear."""

import pytest

from lora_cache import NotFoundError
from lora_cache.catalog.forecast import OWN
from server.cli import main
from tests.server.http.clients import web_client
from tests.store.conftest import adapters, model  # noqa: F401
from tests.store.rig import answer, open_engine
from tests.support.serving import fronts_of


def test_a_request_by_name_is_a_miss_on_every_front(model, adapters, capsys):  # noqa: F811
    with open_engine(model, None, ram_for=1) as engine, fronts_of(engine) as server:
        engine.upload_adapter(adapters[0], name="lost"), engine.upload_adapter(adapters[1], name="kept")
        for each in (engine, server.client):
            for ask in (each.get_adapter, lambda name, each=each: answer(each, name)):
                with pytest.raises(NotFoundError, match="evicted"):
                    ask("lost")
            for name, digest in (("never here", ""), ("kept", "0" * 8)):  # No larger tier would have served these.
                with pytest.raises(NotFoundError):
                    answer(each, name, adapter_digest=digest)
        assert web_client(server).post("/v1/completions", json={"model": "lost", "prompt": "Hi"}).status_code == 404
        assert main(["generate", "Hi", "--id", "lost", "--server", server.address]) == 1
        assert "evicted" in capsys.readouterr().err
        stats = engine.stats()
    assert (stats.device.adapters.misses, stats.host.adapters.misses) == (4, 4)
    assert "more on the host would raise adapter hits from 0% to 100%" in stats.advice


def test_an_adapter_that_is_uploaded_again_under_its_name_is_forecast_once(model, adapters):  # noqa: F811
    with open_engine(model, None, ram_for=2) as engine:
        for name in "abcdbc":  # Four adapters would fit in twice the tier, but the last two uploads get new ids.
            engine.upload_adapter(adapters["abcd".index(name)], name=name)
        with pytest.raises(NotFoundError):
            answer(engine, "a")
        assert engine.stats().host.hit_rates[OWN + 1].adapter_hit_rate == 1
