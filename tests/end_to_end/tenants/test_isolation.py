"""Whatever beta asks, on any front, it gets the same answers beside a busy acme as it does alone."""

import re
import shutil
from types import SimpleNamespace

import grpc
import pytest
from tritonclient.utils import InferenceServerException

from lora_cache import ResourceExhaustedError, Tier
from lora_cache.client.common import open_upload
from lora_cache.v1 import lora_cache_pb2 as pb
from server.http import metrics
from server.http.app import build_app
from server.http.kserve import MODEL_PATHS
from server.kserve import add_kserve
from tests.end_to_end.tenants.conftest import ADAPTER_BYTES
from tests.server.http.clients import form_of, web_client
from tests.server.kserve.calls import connect, inline, streamed, tensors, text_inputs
from tests.support.serving import ENDLESS, exactly, wait_for_requests, wait_until

# Acme has an adapter with this id and name, and has sent it this prompt. Beta guesses all three.
ID, NAME, PROMPT = 7, "sql", "A prompt that is long enough to fill several blocks of the prefix cache."
CHAT = [{"role": "user", "content": PROMPT}]
REQUEST = {"lora_task_id": ID, "prompt": PROMPT, "sampling": {"max_tokens": 2}}

# These differ between two runs of one walk: clocks, and random ids.
NOISE = re.compile(
    r'(created|created_at|seconds|uploaded_at)"?: ?[\d.e+]+|(cmpl-|resp_|msg_)\w+|'
    r'[\d.]+ s ago|(?<=waiting_lora_adapters=""} ).*',
    re.MULTILINE,
)


class Walker:
    """Makes calls with one key. Each method returns all that the server said."""

    def __init__(self, server, key, folder):
        self.folder, self._stub = folder, server.stub
        self.web, self.triton, self.key = web_client(server, key), connect(server), {"authorization": f"Bearer {key}"}

    def http(self, method, path, **options):
        reply = self.web.request(method, path, **options)
        return reply.status_code, reply.text

    def post(self, path, **body):
        return self.http("POST", path, json=body)

    def rpc(self, name, request):
        try:
            answer = getattr(self._stub, name)(request, metadata=[*self.key.items()])
            # How a stream is cut into messages depends on timing.
            return [token for each in answer for token in each.token_ids] if isinstance(answer, grpc.Call) else answer
        except grpc.RpcError as error:
            return error.code(), error.details()

    def upload(self, lora_task_id):
        with open_upload(self.folder, lora_task_id, "", False, "") as messages:
            return self.rpc("UploadAdapter", messages)

    def kserve(self, method, *arguments, **options):
        try:
            answer = getattr(self.triton, method)(*arguments, headers=self.key, **options)
        except InferenceServerException as error:
            return str(error)
        return answer.as_numpy("text_output") if method == "infer" else answer

    def kserve_stream(self, inputs, **options):
        keyed = SimpleNamespace(
            start_stream=lambda callback: self.triton.start_stream(callback, headers=self.key),
            async_stream_infer=self.triton.async_stream_infer,
            stop_stream=self.triton.stop_stream,
        )
        answers = streamed(keyed, "ensemble", inputs, **options)
        return [each if isinstance(each, Exception) else each.as_numpy("text_output") for each in answers]


NAMED = ({"adapter_name": NAME}, {"adapter_name": "gone"})
# A visit to each route and call. The walk makes them in this order twice, so first with no adapter of its own.
VISITS = {
    "POST /v1/completions": lambda w: [
        w.post("/v1/completions", model=model, prompt=PROMPT, max_tokens=2, temperature=0, **salt)
        for model in (NAME, str(ID), "gone", w.base_model)
        for salt in ({}, {"cache_salt": "acme"}, {"cache_salt": "acme/"})
    ],
    "POST /v1/chat/completions": lambda w: w.post(
        "/v1/chat/completions", model=NAME, messages=CHAT, max_tokens=2, temperature=0
    ),
    **{
        f"POST {model}/{action}": lambda w, path=f"{model}/{action}": [
            w.post(path.format(name="ensemble", version=1), text_input=PROMPT, max_tokens=2, lora_task_id=each)
            for each in (ID, 9)
        ]
        for model in MODEL_PATHS
        for action in ("generate", "generate_stream")
    },
    "POST /v1/responses": lambda w: [
        w.post("/v1/responses", model=model, input=PROMPT, max_output_tokens=2, temperature=0)
        for model in (NAME, w.base_model)
    ],
    "POST /tokenize": lambda w: w.post("/tokenize", model=NAME, prompt=PROMPT),
    "POST /detokenize": lambda w: w.post("/detokenize", model=NAME, tokens=[50]),
    "Generate": lambda w: w.rpc("Generate", pb.GenerateRequest(**REQUEST)),
    "GenerateStream": lambda w: w.rpc("GenerateStream", pb.GenerateRequest(**REQUEST)),
    "POST /classify": lambda w: w.post("/classify", model=NAME, input=PROMPT),
    "Classify": lambda w: [
        w.rpc("Classify", pb.ClassifyRequest(prompt=PROMPT, **adapter)) for adapter in ({"lora_task_id": ID}, *NAMED)
    ],
    "ModelStreamInfer": lambda w: w.kserve_stream(text_inputs(lora_task_id=ID)),
    "GET /v1/models": lambda w: w.http("GET", "/v1/models"),
    "GET /v1/models/{name:path}": lambda w: w.http("GET", f"/v1/models/{NAME}"),
    "GET /v1/adapters": lambda w: w.http("GET", "/v1/adapters?limit=1"),
    "GET /v1/adapters/{name:path}": lambda w: [w.http("GET", f"/v1/adapters/{each}") for each in (NAME, ID, "gone")],
    "GetAdapter": lambda w: [
        w.rpc("GetAdapter", pb.GetAdapterRequest(**adapter))
        for adapter in (*({"lora_task_id": each} for each in (ID, 1, 9)), *NAMED)
    ],
    "ListAdapters": lambda w: w.rpc("ListAdapters", pb.ListAdaptersRequest()),
    "PinAdapter": lambda w: w.rpc("PinAdapter", pb.PinAdapterRequest(lora_task_id=ID, tier=pb.TIER_HOST)),
    "GetAdapterHistory": lambda w: w.rpc("GetAdapterHistory", pb.GetAdapterHistoryRequest(lora_task_id=ID)),
    "RollbackAdapter": lambda w: w.rpc("RollbackAdapter", pb.RollbackAdapterRequest(lora_task_id=ID)),
    "RenameAdapter": lambda w: [
        w.rpc("RenameAdapter", pb.RenameAdapterRequest(lora_task_id=each, name="other")) for each in (1, 8, 9)
    ],
    "GET /v1/adapters/{name:path}/history": lambda w: w.http("GET", f"/v1/adapters/{NAME}/history"),
    "POST /v1/adapters/{name:path}/rollback": lambda w: w.post(f"/v1/adapters/{NAME}/rollback"),
    "POST /v1/adapters/{name:path}/rename": lambda w: w.post("/v1/adapters/other/rename", name="gone"),
    "GetCacheStats": lambda w: w.rpc("GetCacheStats", pb.GetCacheStatsRequest()),
    "GetUsage": lambda w: w.rpc("GetUsage", pb.GetUsageRequest()),
    "GET /v1/usage": lambda w: w.http("GET", "/v1/usage"),
    "GET /metrics": lambda w: w.http("GET", "/metrics"),
    "GET /status": lambda w: w.http("GET", "/status"),
    **{
        f"GET {path}": lambda w, path=path: w.http("GET", path)
        for path in ("/", "/static/status.css", "/static/status.js", "/static/icon.svg")
    },
    "ServerLive": lambda w: w.kserve("is_server_live"),
    "ServerReady": lambda w: w.kserve("is_server_ready"),
    "ModelReady": lambda w: w.kserve("is_model_ready", "ensemble"),
    "ServerMetadata": lambda w: w.kserve("get_server_metadata"),
    "ModelMetadata": lambda w: w.kserve("get_model_metadata", "ensemble"),
    "ModelConfig": lambda w: w.kserve("get_model_config", "ensemble"),
    "RepositoryIndex": lambda w: w.kserve("get_model_repository_index"),
    "DeleteAdapter": lambda w: w.rpc("DeleteAdapter", pb.DeleteAdapterRequest(lora_task_id=8)),
    "DELETE /v1/adapters/{name:path}": lambda w: w.http("DELETE", f"/v1/adapters/{NAME}"),
    "POST /v1/unload_lora_adapter": lambda w: w.post("/v1/unload_lora_adapter", lora_name=NAME),
    "POST /v1/load_lora_adapter": lambda w: [
        w.post("/v1/load_lora_adapter", lora_name="loaded", lora_path=path) for path in ("acme/x", "../acme/x", "x")
    ],
    "POST /v1/adapters": lambda w: w.http(
        "POST", "/v1/adapters", data={"name": NAME, "lora_task_id": str(ID)}, files=form_of(w.folder)
    ),
    "UploadAdapter": lambda w: w.upload(None),
    "ModelInfer": lambda w: [
        w.kserve("infer", "ensemble", text_inputs(**adapter)) for adapter in ({"lora_task_id": 8}, inline(w.folder, 8))
    ],
}


def walk(server, key, folder):
    walker = Walker(server, key, folder)
    walker.base_model = server.engine.stats().models[0].name
    return {
        (name, lap): NOISE.sub("", str(visit(walker)).replace("\\n", "\n"))
        for lap in ("first", "second")
        for name, visit in VISITS.items()
    }


def test_the_walk_has_a_visit_for_every_route_and_call(server):
    routes = {f"{min(route.methods)} {route.path}" for route in build_app(server.context).routes}
    calls = {method.name for service in pb.DESCRIPTOR.services_by_name.values() for method in service.methods}
    handlers = []  # KServe's proto file describes no service, so these come from what the server registers.
    add_kserve(SimpleNamespace(add_generic_rpc_handlers=handlers.extend), server.context)
    kserve_calls = {path.rpartition("/")[2] for handler in handlers for path in handler._method_handlers}
    assert VISITS.keys() == routes | calls | kserve_calls


@pytest.mark.parametrize("stored", [False, True], ids=["memory", "store"])
def test_a_second_tenant_finds_nothing_of_the_first(start, adapter_folders, tmp_path, monkeypatch, stored):
    monkeypatch.setattr(metrics, "_FRESH_SECONDS", -100)  # so that every scrape waits for a new snapshot
    monkeypatch.setattr(metrics, "_MAX_WAIT_SECONDS", 100)
    folder, root = adapter_folders[0], tmp_path / "root"
    root.mkdir()
    alone, beside = (
        start(adapter_root=root, adapter_store=tmp_path / name if stored else None) for name in ("alone", "beside")
    )
    for server in (alone, beside):
        server.client.upload_adapter(adapter_folders[1], lora_task_id=1, name="common")
        server.client.generate([5], lora_task_id=1, sampling=exactly(1))
    expected = walk(alone, "beta-admin", folder)

    acme = beside.acme
    shutil.copytree(folder, root / "acme/x")
    for task_id, name in ((ID, NAME), (8, "other"), (9, "gone"), (None, "")):
        acme.upload_adapter(folder, lora_task_id=task_id, name=name)
    acme.delete_adapter(9)
    acme.pin_adapter(ID)
    for prompt, task_id in ((PROMPT, ID), (PROMPT, None), (CHAT, ID)):
        acme.generate(prompt, lora_task_id=task_id, sampling=exactly(2))
    running = beside.engine.as_tenant("acme").submit("Hi", lora_task_id=1, sampling=ENDLESS)
    adapters = acme.list_adapters()
    found = walk(beside, "beta-admin", folder)
    wait_for_requests(acme, running=1)
    running.cancel()

    for visit, answer in found.items():
        assert answer == expected[visit], visit
    assert acme.list_adapters() == adapters
    # The walk does reach adapters, the prefix cache and the folder, when they are the walker's own.
    own = walk(beside, "acme-admin", folder)
    for name in ("POST /v1/completions", "Generate", "ModelStreamInfer", "ListAdapters", "POST /v1/load_lora_adapter"):
        assert own[name, "first"] != expected[name, "first"]
    assert all("text_output" in answer for (name, lap), answer in own.items() if "/v2/" in name and lap == "first")
    assert "cached_prompt_tokens: 64" in found["Generate", "second"]


def test_evictions_and_refusals_give_no_figure_of_another_tenant(start, adapter_folders):
    server = start(device_cache=2 * ADAPTER_BYTES + 16_384, watermark=0)
    server.beta.upload_adapter(adapter_folders[0], lora_task_id=1)
    server.beta.generate([5], lora_task_id=1, sampling=exactly(1))
    for task_id in (41, 42, 43):
        server.acme.upload_adapter(adapter_folders[1], lora_task_id=task_id)
        server.acme.generate([5], lora_task_id=task_id, sampling=exactly(1))
    evictions = [(each.lora_task_id, each.tier, each.reason) for each in server.beta.stats().adapter_evictions]
    assert evictions == [(1, Tier.DEVICE, "other work needed the room")]

    for task_id in (42, 43):
        server.acme.pin_adapter(task_id)
    with pytest.raises(ResourceExhaustedError, match=r"^\D*$"):
        server.beta.pin_adapter(1)
    with pytest.raises(ResourceExhaustedError, match=r"^\D*$"):
        server.beta.generate([5], lora_task_id=1)
    with pytest.raises(ResourceExhaustedError, match=str(2 * ADAPTER_BYTES)):
        server.client.generate([5] * 100)


def test_a_kserve_stop_reaches_only_its_own_tenants_requests(start, adapter_folders):
    server = start()
    acme, beta = (Walker(server, key, None) for key in ("acme", "beta"))
    endless = text_inputs(max_tokens=10**9, end_id=-1)
    acme.triton.async_infer("ensemble", endless, lambda result, error: None, request_id="1", headers=acme.key)
    wait_for_requests(server.acme, running=1)
    beta.kserve("infer", "ensemble", tensors(stop=True), request_id="1")
    assert server.acme.stats().running_requests == 1
    acme.kserve("infer", "ensemble", tensors(stop=True), request_id="1")
    wait_until(lambda: not server.acme.stats().running_requests)
