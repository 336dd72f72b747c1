import json
import random
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lora_cache import Tier
from lora_cache.models.checkpoint import read_spec
from server.bench.adapters import random_adapter
from server.bench.driver import Answer, Run, summarise
from server.bench.targets import Reply
from server.bench.workloads import Load, Request, Workload, make_users, zipf_choices
from server.cli import main
from tests.support.serving import exactly, serving
from tests.support.tiny import VOCABULARY, peft_greedy

SMALL = "--users 3 --prompt-tokens 20 --output-tokens 4 --rate 200 --zipf-adapters 5"


@pytest.fixture
def bench(capsys):
    """Gives the results by workload, or the error."""

    def bench(line):
        capsys.readouterr()
        status = main(["bench", *f"{SMALL} {line} --json".split()])
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output)["workloads"]

    return bench


@contextmanager
def openai_front(client, *, llama=False, fault=""):
    """The OpenAI protocol in front of a real server. Gives its URL and the task ids that requests ran on."""
    adapters, used = client.list_adapters(), []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, text, status=200):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            models = [{"id": "base", "owned_by": "llamacpp" if llama else "", "meta": {"n_vocab": VOCABULARY}}]
            models += [] if llama else [{"id": each.name} for each in adapters]
            pages = {"/v1/models": {"data": models}, "/lora-adapters": [{"id": n} for n in range(len(adapters))]}
            self.answer("<html>" if fault == "html" else json.dumps(pages[self.path]))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if fault == "busy":
                return self.answer("too \x1b[2J busy", 503)
            if llama:
                (choice,) = body["lora"]
                task_id = adapters[choice["id"]].lora_task_id if choice["scale"] else None
            else:
                task_id = {"base": None, **{each.name: each.lora_task_id for each in adapters}}[body["model"]]
            used.append(task_id)
            sampling = exactly(body["max_tokens"] - (fault == "short"))
            count = client.generate(body["prompt"], lora_task_id=task_id, sampling=sampling).usage.output_tokens
            events = [{"choices": [{"text": "x"}]}] * count + [{"choices": [], "usage": {"completion_tokens": count}}]
            stream = ": ping\r\n\r\n" + "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in events) + "data: [DONE]"
            self.answer(stream if body.get("stream") else json.dumps(events[-1]))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        threading.Thread(target=front.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{front.server_port}", used
        finally:
            front.shutdown()


def test_every_workload_runs_and_leaves_the_users_adapters_alone(server, adapter_folders, bench):
    client = server.client
    mine = [client.upload_adapter(adapter_folders[each], lora_task_id=each) for each in range(2)]
    results = bench(f"{' '.join(Workload)} --server {server.address} --runs 2")
    assert [each["requests"] for each in results.values()] == [2, 2, 6, 6, 6, 6, 18, 6]
    for name, result in results.items():
        assert result["tokens_per_second"] > 0 and 0 < result["first_token_ms_p50"] <= result["first_token_ms_p99"]
        assert (result["adapter_device_hit_rate"] is None) == ("base" in name)
        assert result["prefix_hit_rate"] > 0.3 if name == "chat" else result["prefix_hit_rate"] == 0
    assert results["distinct"]["adapter_device_hit_rate"] == 1
    assert client.list_adapters() == mine


def test_it_refuses_to_evict_but_can_use_the_servers_adapters(long_model, adapter_folders, bench, capsys):
    with serving(long_model, host_cache="300KiB") as server:
        for each in range(3):
            server.client.upload_adapter(adapter_folders[each], lora_task_id=each, name=f"a{each}")
        line = f"distinct --server {server.address}"
        assert "without evicting" in bench(line)
        assert "needs 3 of the server's adapters, and has 2" in bench(f"{line} --adapters a0,0,a1")
        assert "no adapter 'b'" in bench(f"{line} --adapters b")
        assert main(["bench", *f"{SMALL} {line} --adapters a0,1,a2 --no-stream".split()]) == 0
        assert capsys.readouterr().out.split()[-4:] == ["-", "-", "100%", "0%"]
        assert [each.tiers for each in server.client.list_adapters()] == [(Tier.DEVICE, Tier.HOST)] * 3


def test_a_failed_run_deletes_its_adapters(server, bench):
    assert "100" in bench(f"single --server {server.address} --prompt-tokens 100001")
    assert server.client.list_adapters() == []


@pytest.mark.parametrize("llama", [False, True])
def test_openai_servers_get_each_requests_adapter(client, adapter_folders, bench, llama):
    for each in range(3):
        client.upload_adapter(adapter_folders[each], lora_task_id=each, name=f"a{each}")
    with openai_front(client, llama=llama) as (url, used):
        results = bench(f"base distinct --url {url}/v1/")
    assert Counter(used) == {None: 6, 0: 2, 1: 2, 2: 2}  # a warm-up and a run
    assert results["distinct"]["between_tokens_ms_p99"] > 0 and results["distinct"]["prefix_hit_rate"] is None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("html", "as the OpenAI API does"), ("busy", r"503: too \x1b[2J busy"), ("short", "ignore_eos")],
)
def test_a_server_that_misbehaves_gets_no_figures(client, bench, fault, cause):
    with openai_front(client, fault=fault) as (url, _):
        assert cause in bench(f"base --url {url}")


def test_random_adapters_are_seeded_and_peft_reads_them(client, long_model, tmp_path):
    spec, prompt = read_spec(long_model), [5, 60, 200]
    folders = [random_adapter(spec, 4, seed, tmp_path / name) for name, seed in (("a", 1), ("b", 1), ("c", 2))]
    first, again, other = (client.upload_adapter(folder) for folder in folders)
    assert first.digest == again.digest != other.digest and len(first.target_modules) == 7
    answer = client.generate(prompt, lora_task_id=first.lora_task_id, sampling=exactly(3))
    assert answer.logprobs == pytest.approx(peft_greedy(long_model, folders[0], prompt, 3)[1], abs=1e-3)
    assert answer.logprobs != pytest.approx(client.generate(prompt, sampling=exactly(3)).logprobs, abs=1e-3)


def test_traffic_repeats_but_prompts_do_not():
    first, second = (make_users(Workload.ZIPF, Load(users=2000, arrivals_per_second=50), 1000) for _ in range(2))
    for one, other in zip(first, second, strict=True):
        assert (one.arrival_seconds, one.requests[0].adapter) == (other.arrival_seconds, other.requests[0].adapter)
        assert one.requests[0].prompt != other.requests[0].prompt
    assert first[-1].arrival_seconds == pytest.approx(40, rel=0.1)
    counts = Counter(zipf_choices(100, 50_000, random.Random(0)))
    assert [counts[0] / counts[place] for place in (1, 9)] == pytest.approx([2, 10], rel=0.1)


def test_the_summary_of_a_known_run():
    answers = [
        Answer(Request(0, [1] * 30, 4), 1.0, [(1.1, 1), (1.12, 1), (1.2, 2)]),
        Answer(Request(1, [1] * 10, 1), 2.0, [(2.3, 1)]),
    ]
    answers[0].reply, answers[1].reply = Reply(4, 16, Tier.DEVICE), Reply(1, 0, Tier.HOST)
    summary = summarise([Run(2.5, answers)])
    assert (summary.tokens_per_second, summary.adapter_device_hit_rate, summary.prefix_hit_rate) == (2, 0.5, 0.4)
    latencies = (summary.first_token_ms_p50, summary.first_token_ms_p99, summary.between_tokens_ms_p50)
    assert latencies == pytest.approx((200, 298, 40))
