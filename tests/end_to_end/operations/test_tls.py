"""TLS and mutual TLS, on both ports."""

import asyncio
import ssl

import httpx2
import pytest
import trustme
from cryptography.hazmat.primitives import serialization as forms

from lora_cache import AsyncClient, Client, InvalidArgumentError, Tls, UnavailableError
from server import cli
from tests.support.serving import fronts_of


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Paths by name. One authority signs the server and the client, and another the stranger."""
    folder, ours, theirs = tmp_path_factory.mktemp("pem"), trustme.CA(), trustme.CA()
    blobs = {"ca": ours.cert_pem, "other-ca": theirs.cert_pem}
    for name, authority in (("server", ours), ("client", ours), ("stranger", theirs)):
        issued = authority.issue_cert("127.0.0.1")
        blobs |= {name: issued.cert_chain_pems[0], f"{name}-key": issued.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: folder / name for name in blobs}


def identity(pem, name, ca="ca"):
    return Tls(cert=pem[name], key=pem[f"{name}-key"], ca=pem.get(ca))


def ports_that_answer(server, tls):
    answering = set()
    with Client(server.address, tls=tls) as client:
        try:
            client.stats()
            answering.add("grpc")
        except UnavailableError as error:
            assert server.address in str(error)
    context = ssl.create_default_context(cafile=tls and tls.ca)
    if tls and tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    url = f"{'https' if tls else 'http'}://{server.http_address}/health"
    try:
        httpx2.get(url, verify=context, trust_env=False).raise_for_status()
    except httpx2.TransportError:
        return answering
    return answering | {"http"}


def test_tls_admits_whoever_trusts_the_server(server, pem):
    with fronts_of(server.engine, tls=identity(pem, "server", ca=None)) as secure:
        assert ports_that_answer(secure, Tls(ca=pem["ca"])) == {"grpc", "http"}
        for tls in (None, Tls(), Tls(ca=pem["other-ca"])):
            assert ports_that_answer(secure, tls) == set()


def test_mutual_tls_admits_only_the_authoritys_clients(server, pem, adapter_folders):
    async def upload(address):
        async with AsyncClient(address, tls=identity(pem, "client")) as client:
            await client.upload_adapter(adapter_folders[0])
            return await client.list_adapters()

    with fronts_of(server.engine, tls=identity(pem, "server")) as secure:
        assert ports_that_answer(secure, identity(pem, "client")) == {"grpc", "http"}
        for tls in (None, Tls(ca=pem["ca"]), identity(pem, "stranger")):
            assert ports_that_answer(secure, tls) == set()
        assert len(asyncio.run(upload(secure.address))) == 1
        flags = {"server": secure.address, "tls-ca": pem["ca"]}
        flags |= {"tls-client-cert": pem["client"], "tls-client-key": pem["client-key"]}
        assert cli.main(["stats", *(f"--{name}={value}" for name, value in flags.items())]) == 0


def test_files_that_cannot_work_are_named(pem, tmp_path):
    key = forms.load_pem_private_key(pem["server-key"].read_bytes(), None)
    locked = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.BestAvailableEncryption(b"word"))
    (tmp_path / "locked").write_bytes(locked)
    (tmp_path / "text").write_text("not a certificate")
    for tls, cause in [
        (Tls(cert=pem["server"], key=pem["client-key"]), "client-key: they do not match"),
        (Tls(cert=pem["server"], key=tmp_path / "locked"), "locked is encrypted"),
        (Tls(cert=tmp_path / "text", key=pem["server-key"]), "text .* PEM"),
        (Tls(ca=tmp_path / "text"), "text: .* PEM"),
        (Tls(ca=tmp_path / "absent"), "absent: No such file"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            tls.read()
