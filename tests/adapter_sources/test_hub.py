"""An organisation on the hub as the source, through the hub's real client."""

import shutil

import pytest

from lora_cache import NotFoundError, UnavailableError
from tests.store.rig import answer, open_engine
from tests.support import fake_hub as hub


def test_repositories_and_their_folders_are_served_without_a_cache(model, adapters, outputs, tmp_path, monkeypatch):
    main = shutil.copytree(adapters[0], tmp_path / "main")
    shutil.copytree(adapters[1], main / "checkpoint-1")
    with hub.fake_hub(monkeypatch, tmp_path / "cache", {"main": main}) as requests:
        with open_engine(model, None, adapter_source="hf://some-org", adapter_source_refresh=0) as engine:
            assert not requests
            names = ["some-name", "some-name/checkpoint-1"]
            assert sorted(each.name for each in engine.list_adapters()) == names
            assert [answer(engine, name) for name in names] == outputs[:2]
            for name in ("absent", "some-name/absent", "no such--name", "some-name?x", "../some-org/some-name", 7):
                with pytest.raises(NotFoundError):
                    answer(engine, name)
            shutil.copytree(adapters[2], main, dirs_exist_ok=True)
            assert answer(engine, "some-name") == outputs[2]
        with open_engine(model, None, adapter_source=f"hf://{hub.REPOSITORY}") as engine:
            assert [each.name for each in engine.list_adapters()] == ["checkpoint-1"]
            assert answer(engine, "checkpoint-1") == outputs[1]
            monkeypatch.setattr(hub.Handler, "do_GET", lambda handler: handler.answer(500, b"", {}))
            with pytest.raises(UnavailableError, match="500"):
                answer(engine, "checkpoint-2")
    assert not (tmp_path / "cache").exists()
