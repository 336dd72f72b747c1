"""Buckets as sources, on a real server. Each client has its keys and a loopback endpoint, so it asks nobody else."""

import json
import os
import signal
import time

import pytest

from lora_cache import NotFoundError, UnavailableError
from tests.store.rig import answer, open_engine
from tests.support.seaweed import BUCKET, KEY, PUBLIC_BUCKET, SECRET, find_weed, free_ports, seaweed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weed(tmp_path_factory):
    if not find_weed():
        assert not os.environ.get("CI"), "CI must test against SeaweedFS"
        pytest.skip("needs SeaweedFS: micromamba create -p ./.seaweedfs -c conda-forge seaweedfs")
    with seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture(autouse=True)
def environment(weed, monkeypatch):
    account = {"gcs_base_url": weed.endpoint, "disable_oauth": True}
    account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    variables = {"AWS_ENDPOINT_URL": weed.endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    variables |= {"GOOGLE_BASE_URL": weed.endpoint, "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def upload(store, path, folder):
    for file in folder.iterdir():
        store.put(f"{path}/{file.name}", file.read_bytes())


# Google's client reads through its XML API, which is S3's for these calls, but for the signature.
@pytest.mark.parametrize(("scheme", "bucket"), [("s3", BUCKET), ("gs", PUBLIC_BUCKET)])
def test_a_prefix_is_served_listed_and_followed(weed, model, adapters, outputs, scheme, bucket):
    store, names = weed.stores[bucket], ["sql", "team/größe #1+%2e%2e?", 7]
    for index, name in enumerate(names):
        upload(store, f"prod/{name}", adapters[index])
    for outside in ("production/other", "other"):
        upload(store, outside, adapters[3])
    store.put("prod/half/adapter_config.json", (adapters[0] / "adapter_config.json").read_bytes())
    source = f"{scheme}://{bucket}/prod/"
    with open_engine(model, None, adapter_source=source, ram_for=1, adapter_source_refresh=0.2) as engine:
        assert sorted(each.name for each in engine.list_adapters()) == ["", *names[:2]]
        assert [answer(engine, name) for name in names * 2] == outputs[:3] * 2
        for name in ("other", "../other", "%2e%2e/other", "sq", "team", 8):
            with pytest.raises(NotFoundError):
                answer(engine, name)
        with pytest.raises(UnavailableError, match="still being written"):
            answer(engine, "half")
        upload(store, "prod/7", adapters[3])
        store.delete([each["path"] for each in store.list("prod/sql").collect()])
        time.sleep(0.2)
        assert answer(engine, 7) == outputs[3]
        with pytest.raises(NotFoundError):
            answer(engine, "sql")


def test_tenants_have_their_own_prefixes(weed, model, adapters, outputs, tmp_path):
    (file := tmp_path / "tenants.toml").write_text('[tenants.acme]\nkeys = ["a"]\n[tenants.acme2]\nkeys = ["b"]')
    for index, path in enumerate(("acme/sql", "acme2/sql", "acme2/secret")):
        upload(weed.stores[BUCKET], path, adapters[index])
    with open_engine(model, None, adapter_source=f"s3://{BUCKET}", tenants=file) as engine:
        first, second = engine.as_tenant("acme"), engine.as_tenant("acme2")
        assert [answer(first, "sql"), answer(second, "sql")] == outputs[:2]
        assert [each.name for each in first.list_adapters()] == ["sql"]
        assert not any("acme" in each.name for each in engine.list_adapters())


@pytest.mark.parametrize("fault", ["wrong key", "no such bucket", "nobody listens"])
def test_a_broken_source_is_unavailable(model, monkeypatch, fault):
    if fault == "wrong key":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    if fault == "nobody listens":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    source = "s3://absent" if fault == "no such bucket" else f"s3://{BUCKET}"
    with open_engine(model, None, adapter_source=source) as engine:
        for wanted in ("sql", 7, 2**52):
            with pytest.raises(UnavailableError, match=source):
                answer(engine, wanted)
        assert answer(engine, None) and engine.list_adapters() == []


def test_a_frozen_server_fails_only_the_requests_that_need_it(weed, model, adapters, outputs):
    for index, name in enumerate(("evicted", "resident", "new")):
        upload(weed.stores[BUCKET], f"frozen/{name}", adapters[index])
    settings = {"ram_for": 1, "adapter_source_refresh": 0, "adapter_source_timeout": 2}
    with open_engine(model, None, adapter_source=f"s3://{BUCKET}/frozen", **settings) as engine:
        assert [answer(engine, "evicted"), answer(engine, "resident")] == outputs[:2]
        weed.process.send_signal(signal.SIGSTOP)
        try:
            for name in ("evicted", "new"):
                with pytest.raises(UnavailableError, match="within 2 s"):
                    answer(engine, name)
            assert answer(engine, "resident") == outputs[1]
        finally:
            weed.process.send_signal(signal.SIGCONT)
        assert answer(engine, "new") == outputs[2]
