"""Keys, on each of the three fronts, in the clients and on the command line; and which addresses need one."""

import asyncio
import contextlib
import json
import logging
import resource
import threading

import grpc
import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from lora_cache import AsyncClient, Client, InvalidArgumentError, LoraCacheError, NotFoundError, PermissionDeniedError
from lora_cache.v1 import lora_cache_pb2 as pb
from server import cli
from server.access import Access
from server.fronts import Fronts
from tests.support.serving import exactly, fronts_of

API, ADMIN, WRONG = "api-s3cret", "admin-s3cret", "wrong-s3cret"
OK, WHO, NO = "OK", "UNAUTHENTICATED", "PERMISSION_DENIED"
# For each pair of the server's keys: what each offered key gets for inference, and for a change.
RULES = {
    (None, None): {None: (OK, OK), WRONG: (OK, OK)},
    (API, None): {None: (WHO, WHO), WRONG: (WHO, WHO), API[:-1]: (WHO, WHO), API: (OK, OK)},
    (None, ADMIN): {None: (OK, WHO), WRONG: (OK, WHO), ADMIN: (OK, OK)},
    (API, ADMIN): {None: (WHO, WHO), WRONG: (WHO, WHO), API: (OK, NO), ADMIN: (OK, OK)},
}


def status_of(call):
    try:
        call()
    except LoraCacheError as error:
        assert "s3cret" not in str(error)
        return error.status
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode.")
    return OK


@pytest.mark.parametrize(("api_key", "admin_key"), RULES)
def test_what_each_key_may_do(server, adapter_folders, caplog, api_key, admin_key):
    caplog.set_level(logging.DEBUG, "lora_cache")
    with fronts_of(server.engine, api_key=api_key, admin_key=admin_key) as guarded:
        for key, expected in RULES[api_key, admin_key].items():
            assert (key, *try_everything(guarded, key, adapter_folders[0])) == (key, {expected[0]}, {expected[1]})
    assert caplog.records
    assert "s3cret" not in str([vars(record) for record in caplog.records])


def try_everything(server, key, folder):
    for task_id in (1, 2):
        server.client.upload_adapter(folder, lora_task_id=task_id)
    headers = {"authorization": f"Bearer {key}"} if key else {}
    http = httpx2.Client(base_url=server.http_url, headers=headers, trust_env=False, verify=False)
    with Client(server.address, api_key=key) as client, InferenceServerClient(server.address) as triton, http:

        def classify():
            with contextlib.suppress(InvalidArgumentError):  # The key was accepted, and the adapter has no head.
                client.classify("Hi", lora_task_id=1)

        def roll_back():
            with contextlib.suppress(InvalidArgumentError, NotFoundError):  # The key passed, but no version is kept.
                client.rollback_adapter(1)

        reads = {
            "GetAdapterHistory": lambda: client.adapter_history(1),
            "Generate": lambda: client.generate("Hi", sampling=exactly(1)),
            "GenerateStream": lambda: list(client.stream("Hi", sampling=exactly(1))),
            "GetAdapter": lambda: client.get_adapter(1),
            "ListAdapters": client.list_adapters,
            "GetCacheStats": client.stats,
            "GetUsage": client.usage,
            "Classify": classify,
        }
        changes = {
            "UploadAdapter": lambda: client.upload_adapter(folder, lora_task_id=3),
            "RenameAdapter": lambda: client.rename_adapter(1, "renamed"),
            "RollbackAdapter": roll_back,
            "PinAdapter": lambda: client.unpin_adapter(1),
            "DeleteAdapter": lambda: client.delete_adapter(1),
        }
        assert {*reads, *changes} == set(pb.DESCRIPTOR.services_by_name["LoraCache"].methods_by_name)
        reads["KServe"] = lambda: triton.get_model_metadata("ensemble", headers=headers)
        read, changed = ({status_of(call) for call in calls.values()} for calls in (reads, changes))
        statuses = {200: OK, 204: OK, 401: WHO, 403: NO}
        read.add(statuses[http.get("/v1/models").status_code])
        changed.add(statuses[http.post("/v1/unload_lora_adapter", json={"lora_name": "2"}).status_code])
        assert http.get("/health").status_code == 200
        assert triton.is_server_ready(headers=headers)
    kept = {adapter.lora_task_id for adapter in server.client.list_adapters()} >= {1, 2}
    assert kept == (changed != {OK})
    return read, changed


def test_a_stranger_gets_health_but_no_reflection_and_is_never_read(server):
    with fronts_of(server.engine, api_key=API) as guarded:
        health, request = health_pb2_grpc.HealthStub(guarded.channel), health_pb2.HealthCheckRequest()
        serving = health_pb2.HealthCheckResponse.SERVING
        watch = health.Watch(request, timeout=60)
        assert health.Check(request).status == next(watch).status == serving

        reflect = reflection_pb2_grpc.ServerReflectionStub(guarded.channel).ServerReflectionInfo
        question = reflection_pb2.ServerReflectionRequest(list_services="")
        assert next(reflect(iter([question]), metadata=[("authorization", f"bearer {API}")])).list_services_response
        with pytest.raises(grpc.RpcError, match=WHO):
            next(reflect(iter([question])))

        # These calls never send their message, and are answered all the same.
        silence = iter((over := threading.Event()).wait, True)
        try:
            with pytest.raises(grpc.RpcError, match=WHO):
                guarded.channel.stream_unary("/lora_cache.v1.LoraCache/Generate")(silence, timeout=10)
            assert guarded.channel.stream_unary("/grpc.health.v1.Health/Check")(silence, timeout=10)
        finally:
            over.set()
        guarded.fronts.drain(0)
        assert health.Check(request).status == next(watch).status != serving
        watch.cancel()


@pytest.mark.parametrize("header", [API, f"Basic {API}", "Bearer", "Bearer ", f"Bearer {API}x", "Bearer \ud800é"])
def test_only_a_bearer_key_counts(header):
    assert status_of(lambda: Access(API).check(header, admin=False)) == WHO


def test_the_async_client_sends_its_key_with_every_call(server, adapter_folders):
    async def use(address):
        async with AsyncClient(address, api_key=ADMIN + "\n") as admin, AsyncClient(address, api_key=API) as user:
            await admin.upload_adapter(adapter_folders[0], lora_task_id=1)
            assert (await user.generate("Hi", lora_task_id=1, sampling=exactly(2))).token_ids
            assert (await user.submit("Hi", sampling=exactly(2)).result_async()).token_ids
            with pytest.raises(PermissionDeniedError):
                await user.upload_adapter(adapter_folders[1])

    with fronts_of(server.engine, api_key=API, admin_key=ADMIN) as guarded:
        asyncio.run(use(guarded.address))


def test_commands_take_keys_from_flags_and_variables(server, adapter_folders, monkeypatch, capsys):
    with fronts_of(server.engine, api_key=API, admin_key=ADMIN) as guarded:
        monkeypatch.setenv("LORA_CACHE_SERVER", guarded.address)
        upload = ["adapters", "upload", str(adapter_folders[0])]
        assert cli.main(["stats"]) == 1
        monkeypatch.setenv("LORA_CACHE_API_KEY", API)
        assert [cli.main(arguments) for arguments in (upload, [*upload, "--admin-key", ADMIN])] == [1, 0]
        assert [cli.main(arguments) for arguments in (["stats"], ["generate", "Hi"], ["serve", "--help"])] == [0] * 3
        assert "s3cret" not in str(capsys.readouterr())
        assert cli.main(["adapters", "list", "--json"]) == 0
        assert len(json.loads(capsys.readouterr().out)) == 1


@pytest.fixture
def try_to_serve(monkeypatch, capsys):
    """Runs `serve` up to the moment at which it would listen, and gives its error."""

    def stop(_):
        raise InvalidArgumentError("would listen")

    monkeypatch.setattr(Fronts, "__enter__", stop)
    for name in ("log_to_stderr", "signal.signal"):
        monkeypatch.setattr(f"server.commands.serve.{name}", lambda *_, **__: None)

    def run(*flags):
        assert cli.main(["serve", "model", *flags]) != 0
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "0"])
def test_an_address_beyond_loopback_needs_a_key_or_the_flag(try_to_serve, host):
    for flags in ([], ["--admin-key", ADMIN]):
        assert "--allow-unauthenticated" in try_to_serve("--host", host, *flags)
    for flags in (["--allow-unauthenticated"], ["--api-key", API]):
        assert "would listen" in try_to_serve("--host", host, *flags)


def test_loopback_needs_neither(try_to_serve):
    for flags in ([], ["--host=localhost"], ["--host=::1"]):
        assert "would listen" in try_to_serve(*flags)


def test_a_server_may_open_as_many_files_as_the_system_allows(try_to_serve):
    _, most = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, most - 1), most))
    try:
        assert "would listen" in try_to_serve()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (most, most)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("name", ["api", "admin"])
def test_an_empty_or_unsendable_key_is_an_error(try_to_serve, name):
    for key in ("", " \n", "s3cret\x1b", "s3cret-é", "s3cret" * 1000):
        error = try_to_serve(f"--{name}-key", key)
        assert f"--{name}-key" in error
        assert "s3cret" not in error


@pytest.mark.parametrize("name", ["API_KEY", "ADMIN_KEY", "TLS_CERT", "TLS_CLIENT_CA", "ADAPTER_STORE"])
def test_an_empty_variable_does_not_turn_a_guard_off(try_to_serve, monkeypatch, name):
    monkeypatch.setenv(variable := f"LORA_CACHE_{name}", "")
    assert f"{variable} is empty" in try_to_serve()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--http-port=none", "--http-port"),
        ("--http-port=65536", "--http-port"),
        ("--port=7 --http-port=7", "both 7"),
        ("--adapter-root=/no/such/folder", "--adapter-root"),
        ("--adapter-root=", "--adapter-root is empty"),
        ("--adapter-store=", "--adapter-store is empty"),
        ("--max-message-size=3GiB", "--max-message-size"),
        ("--tls-cert=a", "give both"),
        ("--tls-client-ca=a", "needs --tls-cert"),
        ("--tls-cert=/no/cert --tls-key=/no/key", "/no/cert"),
    ],
)
def test_a_bad_flag_is_named_before_anything_listens(try_to_serve, flags, cause):
    assert cause in try_to_serve(*flags.split())
