"""Servers with two tenants, acme and beta. Each key is its holder's name, with "-admin" if it may change adapters."""

from contextlib import ExitStack

import pytest

from lora_cache import Client
from tests.support.serving import serving

ADAPTER_BYTES = 59_392


def tenants_text(**settings):
    return "".join(
        f'[tenants.{name}]\nkeys = ["{name}"]\nadmin_keys = ["{name}-admin"]\n{settings.get(name, "")}\n'
        for name in ("acme", "beta")
    )


@pytest.fixture
def start(long_model, tmp_path):
    """Starts a server, which also has `file` and the clients `acme` and `beta`. `stop` ends it early."""
    with ExitStack() as every:

        def start(acme="", beta="", **settings):
            (file := tmp_path / "tenants.toml").write_text(tenants_text(acme=acme, beta=beta))
            own = every.enter_context(ExitStack())
            options = {"admin_key": "operator", "tenants": file, "kernels": "reference"} | settings
            server = own.enter_context(serving(long_model, **options))
            server.file, server.stop = file, own.close
            for name in ("acme", "beta"):
                setattr(server, name, own.enter_context(Client(server.address, api_key=f"{name}-admin")))
            return server

        yield start
