"""deploy/ray-serve.yaml with two replicas, through real clients. `test_deployment.py` runs these, in order."""

import json
import os
import random
import shutil
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

from deploy.ray_deployment import deployment
from lora_cache import (
    Client,
    InvalidArgumentError,
    LoraCacheError,
    NotFoundError,
    PermissionDeniedError,
    Tier,
    UnauthenticatedError,
    UnavailableError,
)
from tests.server.http.clients import form_of, openai_client, refusal, web_client
from tests.support.serving import COMMAND, ENDLESS, exactly, open_channel, wait_for_requests, wait_until

FOLDER = Path(os.environ["TEST_FOLDER"])
GIVEN = SimpleNamespace(**json.loads((FOLDER / "given.json").read_text()))
FIRST, SECOND = map(Path, GIVEN.adapters)
API_KEY, ADMIN_KEY = os.environ["LORA_CACHE_API_KEY"], os.environ["LORA_CACHE_ADMIN_KEY"]
TENANTS, SOURCE = FOLDER / "tenants.toml", FOLDER / "source"
ADAPTER_BYTES = 59_392
ON_DEVICE = 40  # of GIVEN.large, whose rank is eight times as high


@pytest.fixture(scope="module")
def ray():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would `serve run`.
    sizes = {"device_cache": ON_DEVICE * 8 * ADAPTER_BYTES + 2**16, "host_cache": "64MiB", "watermark": 0}
    TENANTS.write_text('[tenants.acme]\nadmin_keys = ["key-of-acme"]\n')
    SOURCE.mkdir()
    args = {"tenants": str(TENANTS), "keep_versions": 1, "adapter_source": str(SOURCE), "adapter_source_refresh": 1}
    with deployment(FOLDER, model=GIVEN.model, **args, **sizes) as running:
        yield running
    print(running.log.read_text()[-3000:])


@pytest.fixture
def client(ray):
    with Client(ray.address, api_key=ADMIN_KEY) as client:
        yield client
        with suppress(UnavailableError):  # after the last test
            for adapter in client.list_adapters():
                client.delete_adapter(adapter.lora_task_id)


@pytest.fixture
def replicas(ray):
    """A client for each, behind the front, with its `pid`."""
    ray.wait_for_replicas(2)
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(each.address, api_key=ADMIN_KEY)) for each in ray.replicas()]
        for client, replica in zip(clients, ray.replicas(), strict=True):
            client.pid = replica.pid
        yield clients


def answer(client, task_id):
    return client.generate(GIVEN.prompt, lora_task_id=task_id, sampling=exactly(3))


def is_peft(completion, folder):
    token_ids, logprobs = GIVEN.adapters[str(folder)]
    return completion.token_ids == token_ids and completion.logprobs == pytest.approx(logprobs, abs=1e-3)


def touch(client, task_id):
    """Too short to leave cached KV."""
    return client.generate([5], lora_task_id=task_id, sampling=exactly(1)).usage.adapter_found_in


def is_in_flight(client):
    stats = client.stats()
    return stats.running_requests + stats.waiting_requests


def endless_events(ray, model):
    options = {"max_tokens": 10**9, "extra_body": {"ignore_eos": True}}
    return openai_client(ray, API_KEY).completions.create(model=model, prompt="Hi", stream=True, **options)


def health(ray):
    with open_channel(ray.address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    return status == health_pb2.HealthCheckResponse.SERVING, web_client(ray).get("/health").status_code


def test_a_key_names_its_tenant_and_a_changed_file_reaches_every_process(ray, replicas):
    def is_let_in(address):
        with Client(address, api_key="key-of-beta") as beta, suppress(UnauthenticatedError):
            return beta.list_adapters() == []

    assert not is_let_in(ray.address)
    TENANTS.write_text(TENANTS.read_text() + '[tenants.beta]\nadmin_keys = ["key-of-beta"]\n')
    wait_until(lambda: all(is_let_in(each.address) for each in (ray, *ray.replicas())))
    with Client(ray.address, api_key="key-of-acme") as acme, Client(ray.address, api_key="key-of-beta") as beta:
        acme.upload_adapter(FIRST, lora_task_id=7, name="sql")
        with pytest.raises(NotFoundError):
            answer(beta, 7)
        beta.upload_adapter(SECOND, lora_task_id=7, name="sql")
        assert is_peft(answer(acme, 7), FIRST) and is_peft(answer(beta, 7), SECOND)
        for replica in ray.replicas():
            with Client(replica.address, api_key="key-of-acme") as direct:
                assert is_peft(answer(direct, 7), FIRST)
        web = web_client(ray, "key-of-acme")
        body = {"model": "sql", "prompt": "Hi", "max_tokens": 1}
        reply = web.post("/v1/completions", json=body, headers={"x-request-id": "through-the-front"})
        assert (reply.status_code, reply.headers["x-request-id"]) == (200, "through-the-front")
        [usage], [described] = acme.usage(), web.get("/v1/usage").json()["data"]
        assert (usage.tenant, usage.requests, usage.output_tokens) == ("acme", 4, 10)
        assert [(each.name, each.requests) for each in usage.adapters] == [("sql", 4)]
        assert [(each["lora_task_id"], each["requests"]) for each in described["adapters"]] == [("7", 4)]
        assert "beta" not in web.get("/metrics").text
        for key, client in (("key-of-acme", acme), ("key-of-beta", beta)):
            digest, web = client.get_adapter("sql").digest, web_client(ray, key)
            assert client.generate("Hi", lora_task_id="sql", sampling=exactly(1)).adapter_digest == digest
            response = web.post("/v1/responses", json={"model": "sql", "input": "Hi", "max_output_tokens": 1})
            assert response.json()["system_fingerprint"].endswith(digest[:12])
            body = {"input_ids": GIVEN.prompt, "request_output_len": 3, "lora_task_id": 7, "end_id": -1}
            output_ids = web.post("/v2/models/tensorrt_llm/generate", json=body).json()["output_ids"]
            assert output_ids[-3:] == answer(client, 7).token_ids
        acme.delete_adapter(7)
        beta.delete_adapter(7)


def test_a_sources_adapter_is_fetched_by_one_replica_and_has_one_id_on_all(ray, client, replicas):
    shutil.copytree(FIRST, SOURCE / "team" / "sql")
    assert [is_peft(answer(client, "team/sql"), FIRST) for _ in range(4)] == [True] * 4
    assert sorted(each.stats().host.adapter_bytes for each in replicas) == [0, ADAPTER_BYTES]
    task_id = client.get_adapter("team/sql").lora_task_id
    assert all(is_peft(answer(each, task_id), FIRST) for each in replicas)
    assert "team/sql" in [each.id for each in openai_client(ray, API_KEY).models.list()]
    shutil.rmtree(SOURCE / "team")
    wait_until(lambda: not any(each.list_adapters() for each in replicas))


def test_a_rollback_and_a_rename_reach_all(ray, client, replicas):
    first, second = (client.upload_adapter(each, name="old", replace=True) for each in (FIRST, SECOND))
    assert web_client(ray, API_KEY).post("/v1/adapters/old/rollback").status_code == 403
    assert web_client(ray, ADMIN_KEY).post("/v1/adapters/old/rollback").json()["digest"] == first.digest
    client.rename_adapter("old", "new")
    for each in (client, *replicas):
        assert [version.digest for version in each.adapter_history("new")] == [first.digest, second.digest]
        assert is_peft(answer(each, "new"), FIRST)


def test_one_upload_serves_all_and_a_replace_and_a_delete_reach_all(ray, client, replicas):
    assert health(ray) == (True, 200)
    client.upload_adapter(FIRST, lora_task_id=7)
    assert all(is_peft(answer(each, 7), FIRST) for each in (client, *replicas))
    assert is_peft(client.submit(GIVEN.prompt, lora_task_id=7, sampling=exactly(3)).result(), FIRST)
    client.upload_adapter(SECOND, lora_task_id=7, replace=True)
    wait_until(lambda: all(is_peft(answer(each, 7), SECOND) for each in replicas))
    assert client.pin_adapter(7).pinned_in is Tier.DEVICE
    client.delete_adapter(7)
    wait_until(lambda: client.stats().host.adapter_bytes == 0)
    for each in (client, *replicas):
        with pytest.raises(NotFoundError, match="deleted"):
            answer(each, 7)


def test_openai_and_the_command_line(ray, client):
    web, api = web_client(ray, ADMIN_KEY), openai_client(ray, API_KEY)
    assert web.post("/v1/adapters", data={"name": "a/b c"}, files=form_of(FIRST)).status_code == 200
    asked = {"model": "a/b c", "prompt": GIVEN.prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0}
    whole = api.completions.create(**asked).choices[0]
    assert whole.logprobs.token_logprobs == pytest.approx(GIVEN.adapters[str(FIRST)][1], abs=1e-3)
    assert "".join(event.choices[0].text for event in api.completions.create(**asked, stream=True)) == whole.text
    chat = api.chat.completions.create(model=GIVEN.model, messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    assert chat.usage.completion_tokens
    assert [model.id for model in api.models.list()] == [GIVEN.model, "a/b c"]
    (listed,) = web.get("/v1/adapters", params={"limit": 1}).json()["data"]
    # Any replica may answer a listing, with its own tiers.
    assert listed | {"tiers": None} == web.get("/v1/adapters/a%2Fb c").json() | {"tiers": None}
    with pytest.raises(openai.NotFoundError):
        api.completions.create(model="none", prompt="Hi")
    assert refusal(web.post("/v1/completions", content="{"))[0] == 400
    assert refusal(web.post("/v1/completions", json={"model": "a/b c", "prompt": "Hi", "suffix": "!"}))[0] == 400
    assert refusal(web.post("/v1/completions", json={"model": 7, "prompt": "Hi"}))[0] == 400
    scored = api.completions.create(**asked | {"echo": True}).choices[0].logprobs.token_logprobs
    assert scored[len(GIVEN.prompt) :] == pytest.approx(GIVEN.adapters[str(FIRST)][1], abs=1e-3)
    user = web_client(ray, API_KEY)
    tokens = user.post("/tokenize", json={"model": "a/b c", "prompt": "Hi"}).json()["tokens"]
    assert user.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "Hi"}
    assert refusal(web_client(ray).post("/tokenize", json={"prompt": "Hi"}))[0] == 401
    assert refusal(web.get("/status"))[0] == 404
    assert "a/b c" in subprocess.check_output([*COMMAND, "adapters", "list", "--server", ray.address], text=True)
    assert web.delete("/v1/adapters/a%2Fb c").json()["deleted"]


def test_a_name_several_answers_and_a_request_id(client):
    client.upload_adapter(FIRST, lora_task_id=7, name="first")
    sampling = exactly(3)
    answers = client.generate(GIVEN.prompt, lora_task_id="first", sampling=sampling, n=2)
    assert [answer.token_ids for answer in answers] == [GIVEN.adapters[str(FIRST)][0]] * 2
    client.delete_adapter("first")
    with pytest.raises(NotFoundError, match="first") as refusal:
        client.generate(GIVEN.prompt, lora_task_id="first", request_id="mine")
    assert refusal.value.request_id == "mine"


def test_responses(ray, client):
    client.upload_adapter(FIRST, lora_task_id=7, name="first")
    api, schema = openai_client(ray, API_KEY), {"type": "json_schema", "name": "answer", "schema": {"const": 42}}
    asked = {"model": "first", "input": "Hi", "text": {"format": schema}}
    with api.responses.stream(**asked) as events:
        assert events.get_final_response().output_text == api.responses.create(**asked).output_text == "42"
    with pytest.raises(openai.BadRequestError, match="needs state"):
        api.responses.create(**asked, previous_response_id="resp_1")


def test_triton_inference_servers_routes(ray, client):
    client.upload_adapter(FIRST, lora_task_id=7)
    web, path = web_client(ray, API_KEY), "/v2/models/tensorrt_llm/generate"
    body = {"input_ids": GIVEN.prompt, "request_output_len": 3, "exclude_input_in_output": True, "end_id": -1}
    reply = web.post(path, json=body | {"lora_task_id": 7})
    assert reply.json()["output_ids"] == GIVEN.adapters[str(FIRST)][0]
    assert web.post(f"{path}_stream", json=body | {"parameters": {"lora_task_id": 7}}).text == f"data: {reply.text}\n\n"
    assert "not found in cache" in web.post(path, json=body | {"lora_task_id": 8}).json()["error"]
    assert "key" in web_client(ray).post(path, json=body).json()["error"]
    assert web_client(ray).get("/v2/health/ready").status_code == 200


def test_classify(ray, client):
    client.upload_adapter(GIVEN.classifier, lora_task_id=9, name="mood")
    expected, body = pytest.approx(GIVEN.label_logits, abs=1e-3), {"model": "mood", "input": GIVEN.prompt}
    with Client(ray.address, api_key=API_KEY) as user:
        assert user.classify(GIVEN.prompt, lora_task_id=9).logits == expected
    assert web_client(ray, API_KEY).post("/classify", json=body).json()["data"][0]["logits"] == expected
    assert refusal(web_client(ray).post("/classify", json=body))[0] == 401


def test_keys(ray, client):
    with Client(ray.address) as stranger, pytest.raises(UnauthenticatedError):
        stranger.generate("Hi")
    with Client(ray.address, api_key=API_KEY) as user, pytest.raises(PermissionDeniedError):
        user.upload_adapter(FIRST)
    with Client(ray.replicas()[0].address) as stranger, pytest.raises(UnauthenticatedError):
        stranger.generate("Hi")
    assert refusal(web_client(ray).get("/metrics"))[0] == 401
    assert refusal(web_client(ray, API_KEY).delete("/v1/adapters/1"))[0] == 403


def test_an_upload_of_many_chunks_and_its_early_refusal(ray, client, tmp_path):
    large = shutil.copytree(FIRST, tmp_path / "large")
    weights = large / "adapter_model.safetensors"
    noise = np.random.default_rng(0).bytes(2_000_000).hex()  # as large as a header may be, yet the same adapter
    save_file(load_file(weights), weights, {"padding": noise})
    web = web_client(ray, ADMIN_KEY)
    assert is_peft(answer(client, client.upload_adapter(large).lora_task_id), FIRST)
    assert is_peft(answer(client, int(web.post("/v1/adapters", files=form_of(large)).json()["lora_task_id"])), FIRST)
    os.truncate(weights, 20_000_000)  # more than the sockets hold, so the refusal comes in mid-stream
    with pytest.raises(InvalidArgumentError, match="taken for a task id"):
        client.upload_adapter(large, name="12")
    assert "taken for a task id" in refusal(web.post("/v1/adapters", data={"name": "12"}, files=form_of(large)))[1]


def test_a_client_that_leaves_frees_its_request(ray, client):
    with closing(client.stream("Hi", sampling=ENDLESS)) as stream:
        next(stream)
    with endless_events(ray, GIVEN.model) as events:
        next(events)
    wait_for_requests(client, running=0)
    wait_until(lambda: total(ray, "lora_cache_requests_total", outcome="cancelled") == 2)


def total(ray, name, **labels):
    return sum(sample.value for sample in samples(ray, name) if labels.items() <= sample.labels.items())


def samples(ray, name):
    families = text_string_to_metric_families(web_client(ray, API_KEY).get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_stats_add_up_and_metrics_name_each_replica(ray, client, replicas):
    client.upload_adapter(FIRST, lora_task_id=1)
    for each in replicas:
        touch(each, 1)
    stats, parts = client.stats(), [each.stats() for each in replicas]
    assert stats.device.adapter_bytes == stats.models[0].device_adapter_bytes == 2 * ADAPTER_BYTES
    assert stats.host.adapters.hits == sum(part.host.adapters.hits for part in parts)
    assert (stats.models[0].max_model_len, stats.tensor_parallel) == (parts[0].models[0].max_model_len, 1)
    assert len({sample.labels["replica"] for sample in samples(ray, "vllm:num_requests_running")}) == 2


def test_adapters_that_fit_only_across_both_stay_on_the_devices(client, replicas):
    task_ids, draw = range(100, 100 + ON_DEVICE * 3 // 2), random.Random(0)
    for task_id in task_ids:
        replicas[task_id % 2].upload_adapter(GIVEN.large, lora_task_id=task_id)

    def hit_rate(clients):
        found = [touch(draw.choice(clients), task_id) for task_id in draw.sample(task_ids, len(task_ids))]
        return found.count(Tier.DEVICE) / len(found)

    # Once the replicas have reported what they hold. A hash alone would put half of them on the other one.
    for task_id in task_ids:
        touch(replicas[task_id % 2], task_id)
    wait_until(lambda: hit_rate([client]) == 1)
    assert max(hit_rate(replicas) for _ in range(3)) < 0.8


def test_a_name_and_its_id_reach_the_replica_that_holds_them(ray, client, replicas):
    api = openai_client(ray, API_KEY)
    for holder, task_ids in zip(replicas, (range(200, 204), range(204, 208)), strict=True):
        for task_id in task_ids:
            holder.upload_adapter(FIRST, lora_task_id=task_id, name=f"n{task_id}")
    # To ask about an adapter loads nothing, and the answer has the tiers of the replica that was reached.
    wait_until(lambda: all(Tier.HOST in client.get_adapter(task_id).tiers for task_id in range(200, 208)))
    for task_id in range(200, 208):
        api.completions.create(model=f"n{task_id}", prompt="Hi", max_tokens=1)
        api.completions.create(model=str(task_id), prompt="Hi", max_tokens=1)
        assert touch(client, task_id) is Tier.DEVICE
    assert [each.stats().host.adapters.resident for each in replicas] == [4, 4]


def test_a_hot_adapter_spreads(client, replicas):
    client.upload_adapter(FIRST, lora_task_id=1)
    burst = [client.submit("Hi", lora_task_id=1, sampling=ENDLESS) for _ in range(24)]
    wait_until(lambda: is_in_flight(client) == 24)
    assert min(map(is_in_flight, replicas)) >= 8
    for generation in burst:
        generation.cancel()
    wait_for_requests(client, running=0)


def test_killing_a_replica_under_load_fails_only_its_requests_and_loses_no_adapter(ray, client, replicas):
    victim, survivor = replicas
    folders = dict(zip(range(300, 308), [FIRST, FIRST, SECOND, SECOND] * 2, strict=True))
    for task_id, folder in folders.items():
        replicas[task_id % 2].upload_adapter(folder, lora_task_id=task_id)
    wait_until(lambda: all(Tier.HOST in client.get_adapter(task_id).tiers for task_id in folders))
    outcomes, stop = {task_id: Counter() for task_id in folders}, threading.Event()

    def load(task_id):
        while not stop.is_set():
            try:
                outcomes[task_id][is_peft(answer(client, task_id), folders[task_id])] += 1
            except UnavailableError:
                outcomes[task_id]["lost"] += 1

    def wait_for_more_answers():
        before = {task_id: counts[True] for task_id, counts in outcomes.items()}
        wait_until(lambda: all(outcomes[task_id][True] >= count + 3 for task_id, count in before.items()))

    with ThreadPoolExecutor(len(folders)) as users:
        try:
            loads = [users.submit(load, task_id) for task_id in folders]
            wait_for_more_answers()
            doomed, spared = (client.stream("Hi", lora_task_id=each, sampling=ENDLESS) for each in (300, 301))
            doomed_events = endless_events(ray, "302")
            next(doomed), next(spared), next(doomed_events)
            os.kill(victim.pid, signal.SIGKILL)
            with pytest.raises(UnavailableError):
                list(doomed)
            with pytest.raises(openai.APIError, match="was lost"):
                list(doomed_events)
            wait_for_more_answers()
        finally:
            stop.set()
        for each in loads:
            each.result()
    with suppress(StopIteration):  # it goes on, or has ended well
        next(spared)
    spared.close()
    for task_id, counts in outcomes.items():
        assert counts[False] == 0
        assert counts["lost"] <= (0 if task_id % 2 else 1)  # each user had one request at a time
    assert [adapter.lora_task_id for adapter in survivor.list_adapters()] == list(folders)
    ray.wait_for_replicas(2)
    with Client(ray.replicas()[-1].address, api_key=API_KEY) as successor:
        assert all(is_peft(answer(successor, task_id), folder) for task_id, folder in folders.items())


def test_ray_removes_a_replica_whose_engine_has_died(ray, client, replicas):
    broken = replicas[0]
    broken.upload_adapter(FIRST, lora_task_id=1)
    (FOLDER / f"break-{broken.pid}").touch()
    with pytest.raises(LoraCacheError, match="ZeroDivisionError"):
        wait_until(lambda: not answer(broken, 1))
    wait_until(lambda: broken.pid not in [each.pid for each in ray.replicas()])
    assert is_peft(answer(client, 1), FIRST)


def test_shutting_down_drains(ray, client):
    stream = client.stream("Hi", sampling=ENDLESS)
    next(stream)
    (replica, *_) = [each for each in ray.replicas() if is_in_flight(Client(each.address, api_key=API_KEY))]
    ray.process.send_signal(signal.SIGINT)
    wait_until(lambda: health(ray) == (False, 503))
    with pytest.raises(UnavailableError, match="shutting down"):
        client.generate("Hi")
    for _ in range(3):
        next(stream)
    stream.close()
    wait_until(lambda: replica not in ray.replicas())


def test_no_other_address_was_tried_and_no_key_was_logged(ray):
    assert set((FOLDER / "addresses").read_text().split()) - {"localhost", "::1"} == {"127.0.0.1"}
    logs = [ray.log, *(path for path in Path.home().glob("ray/session_latest/logs/**/*") if path.is_file())]
    assert len(logs) > 10
    assert [log for log in logs if b"key-of-the" in log.read_bytes()] == []
