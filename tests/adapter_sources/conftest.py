import os
import shutil
from functools import partial

import pytest

from lora_cache.engine.sourcing import fetcher
from tests.store.conftest import adapters, model, outputs  # noqa: F401
from tests.store.rig import open_engine


@pytest.fixture(autouse=True)
def without_settling(monkeypatch):
    monkeypatch.setattr(fetcher, "SETTLE_SECONDS", 0)


@pytest.fixture(autouse=True, scope="package")
def without_the_users_clouds():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
            patch.delenv(name)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "source").mkdir()
    return folder


@pytest.fixture
def put(root, adapters):  # noqa: F811
    """Copies one of the four adapters into the source, over whatever has that name."""
    return lambda name, index: shutil.copytree(adapters[index], root / name, dirs_exist_ok=True)


@pytest.fixture
def start(model, root):  # noqa: F811
    """Opens an engine on the test's source. Its first argument is a store, or None."""
    return partial(open_engine, model, adapter_source=root)
