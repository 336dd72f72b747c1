"""docs/api.md says of every name that a user can reach whether it is a promise."""

import re

import lora_cache
from tests.support.paths import ROOT

PAGE = (ROOT / "docs/api.md").read_text()


def public_names(value):
    return {name for name in dir(value) if not name.startswith("_")}


def names_in(text):
    return set(re.findall(r"`(\w+)[`(]", text))


def test_every_export_and_method_is_on_the_page():
    assert {*lora_cache.__all__, *public_names(lora_cache.Client)} <= names_in(PAGE)
    assert public_names(lora_cache.AsyncClient) == public_names(lora_cache.Client)


def test_an_engine_has_just_a_clients_methods_and_those_that_stand_for_keys(server):
    assert public_names(server.engine) == public_names(server.client) | {"as_tenant", "reload_tenants"}
