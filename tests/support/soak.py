"""The soak test: ten minutes of badly behaved clients on a tiny model under tight budgets, then a tenfold overload.

    python -m tests.support.soak

Clients cancel, disconnect, replace, delete and send bad input. A sample of the answers is compared with PEFT, using
the adapter whose digest each answer names. A second server then gets the inputs of `hostile.py`, and SIGTERM.
The test prints its figures as JSON, and exits with 1 if a check fails.
"""

import argparse
import asyncio
import contextlib
import json
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Coroutine, Sequence
from pathlib import Path

import psutil
import torch
from peft import PeftModel

from lora_cache import AsyncClient, Client, Completion, LoraCacheError, Sampling, Tier
from lora_cache.adapters.files import AdapterFiles
from tests.support.health_watch import watching_health
from tests.support.hostile import Sizes, hostile_soak
from tests.support.serving import serve_process
from tests.support.tiny import VOCABULARY, load_model, make_adapter, make_model

RANKS = (2, 4, 8, 16)
SAMPLED_ANSWERS = 1000
LOGPROB_TOLERANCE = 1e-3
MOST_GROWTH = 0.05
SLOWEST_HEALTH_SECONDS = 1
BUSY = {"RESOURCE_EXHAUSTED", "NOT_FOUND"}  # what any call may get when budgets are tight and others delete
LONG = Sampling(max_tokens=200, ignore_eos=True)


def make_adapters(folder: Path, model: Path, count: int) -> list[Path]:
    return [make_adapter(folder / str(seed), model, seed, r=RANKS[seed % len(RANKS)]) for seed in range(count)]


class Soak:
    """Task id n only ever holds adapter n or the next one."""

    def __init__(self, address: str, http_address: str, adapters: Sequence[Path]) -> None:
        self._address, self._http_address, self._adapters = address, http_address, adapters
        self._random = random.Random(0)
        self._prefixes = [self._tokens(40) for _ in range(4)]
        self._answers = 0
        self._sample: list[tuple[list[int], Completion]] = []
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        with Client(address) as client:
            self._digests = [client.upload_adapter(each, lora_task_id=n).digest for n, each in enumerate(adapters)]

    async def run(self, clients: int, seconds: float, beat_seconds: float) -> None:
        """The clients all act on one beat, so that the queue fills however fast the server is."""
        # Each action's weight, and the statuses that it may end with.
        actions = {
            self.generate: (50, {"OK", *BUSY}),
            self.cancel: (10, {"OK", *BUSY}),
            self.disconnect: (5, {"CANCELLED", "UNAVAILABLE", "OK", *BUSY}),
            self.time_out: (4, {"DEADLINE_EXCEEDED", "OK", *BUSY}),
            self.replace: (8, {"OK", "RESOURCE_EXHAUSTED"}),
            self.abandon_upload: (2, {"OK", "RESOURCE_EXHAUSTED"}),
            self.delete: (1, {"OK", "NOT_FOUND"}),
            self.pin: (1, {"OK", *BUSY}),
            self.bad_request: (5, {"INVALID_ARGUMENT"}),
            self.bad_upload: (3, {"INVALID_ARGUMENT"}),
            self.http_disconnect: (5, {"OK"}),
        }
        end = time.monotonic() + seconds

        async def act() -> None:
            async with AsyncClient(self._address) as client:
                while time.monotonic() < end:
                    (action,) = self._random.choices(list(actions), [weight for weight, _ in actions.values()])
                    status, cause = "OK", ""
                    try:
                        await asyncio.wait_for(action(client, self._random.randrange(len(self._adapters))), 120)
                    except LoraCacheError as error:
                        status, cause = error.status, str(error)
                    self.outcomes[f"{action.__name__} {status}"] += 1
                    if status not in actions[action][1]:
                        self.faults[f"{action.__name__} ended with {status}: {cause}"] += 1
                    await asyncio.sleep(-time.monotonic() % beat_seconds)

        await asyncio.gather(*(act() for _ in range(clients)))

    async def generate(self, client: AsyncClient, task_id: int) -> None:
        prompt, is_base = self._prompt(), self._random.random() < 0.1
        sampling = Sampling(max_tokens=self._random.randint(1, 48), ignore_eos=True, logprobs=True)
        generation = client.submit(prompt, lora_task_id=None if is_base else task_id, sampling=sampling)
        answer = await generation.result_async()
        allowed = [""] if is_base else [self._digests[(task_id + n) % len(self._digests)] for n in (0, 1)]
        if answer.adapter_digest not in allowed or len(answer.token_ids) != sampling.max_tokens:
            self.faults["an answer had another task's digest, or the wrong length"] += 1
        self._answers += 1
        if len(self._sample) < SAMPLED_ANSWERS:
            self._sample.append((prompt, answer))
        elif (place := self._random.randrange(self._answers)) < SAMPLED_ANSWERS:
            self._sample[place] = prompt, answer

    async def cancel(self, client: AsyncClient, task_id: int) -> None:
        generation = client.submit(self._prompt(), lora_task_id=task_id, sampling=LONG)
        await asyncio.sleep(self._random.uniform(0, 0.3))
        generation.cancel()

    async def disconnect(self, _: AsyncClient, task_id: int) -> None:
        async with AsyncClient(self._address) as client:
            async for _delta in client.stream(self._prompt(), lora_task_id=task_id, sampling=LONG):
                await client.close()

    async def time_out(self, client: AsyncClient, task_id: int) -> None:
        await client.generate(self._prompt(), lora_task_id=task_id, sampling=LONG, timeout=self._random.uniform(0, 0.3))

    async def replace(self, client: AsyncClient, task_id: int) -> None:
        folder = self._adapters[(task_id + self._random.randrange(2)) % len(self._adapters)]
        await client.upload_adapter(folder, lora_task_id=task_id, replace=True)

    async def abandon_upload(self, client: AsyncClient, task_id: int) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.replace(client, task_id), self._random.uniform(0, 0.1))

    async def delete(self, client: AsyncClient, task_id: int) -> None:
        await client.delete_adapter(task_id)

    async def pin(self, client: AsyncClient, task_id: int) -> None:
        await client.pin_adapter(task_id, self._random.choice([Tier.DEVICE, Tier.HOST]))
        await client.unpin_adapter(task_id)

    async def bad_request(self, client: AsyncClient, task_id: int) -> None:
        mistakes = [("", {}), ([VOCABULARY], {}), ("x" * 600, {}), ("x" * 200_000, {}), ("x", {"top_p": 7})]
        prompt, sampling = self._random.choice(mistakes)
        await client.generate(prompt, lora_task_id=task_id, sampling=Sampling(**sampling))

    async def bad_upload(self, client: AsyncClient, task_id: int) -> None:
        folder = self._adapters[task_id]
        config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        mistakes = [(b"{", weights), (b'{"r": 3}', weights), (config.read_bytes(), config)]
        await client.upload_adapter(AdapterFiles(*self._random.choice(mistakes)), lora_task_id=task_id, replace=True)

    async def http_disconnect(self, _: AsyncClient, task_id: int) -> None:
        request = {"model": str(task_id), "prompt": self._prompt(), "max_tokens": 200, "stream": True}
        body = self._random.choice([json.dumps(request)] * 4 + ["{"])
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {self._http_address}\r\nContent-Type: application/json\r\n"
        reader, writer = await asyncio.open_connection(*self._http_address.split(":"))
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        status = int((await reader.readline()).split()[1])
        writer.transport.abort()
        if status not in ((400,) if body == "{" else (200, 404, 429)):
            self.faults[f"HTTP answered {status}"] += 1

    def compare_with_peft(self, model: Path) -> dict[str, float]:
        """Each token must be PEFT's likeliest after those before it, with PEFT's log-probability."""
        by_digest, wrong, worst = defaultdict(list), 0, 0.0
        for prompt, answer in self._sample:
            by_digest[answer.adapter_digest].append((prompt, answer))
        for digest, answers in by_digest.items():
            oracle = load_model(model)
            if digest:
                oracle = PeftModel.from_pretrained(oracle, str(self._adapters[self._digests.index(digest)])).eval()
            for prompt, answer in answers:
                with torch.no_grad():
                    logits = oracle(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
                logprobs = logits.log_softmax(-1)
                expected = torch.stack([logprobs[range(len(logits)), answer.token_ids], logprobs.amax(-1)])
                difference = float((expected - torch.tensor(answer.logprobs)).abs().max())
                wrong, worst = wrong + (not difference <= LOGPROB_TOLERANCE), max(worst, difference)
        return {"compared": len(self._sample), "digests": len(by_digest), "wrong": wrong, "worst_difference": worst}

    def _prompt(self) -> list[int]:
        return self._random.choice(self._prefixes)[: self._random.randrange(41)] + self._tokens(9)

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(3, VOCABULARY), k=count)


async def overload(address: str, requests: int) -> Counter[str]:
    async def ask(client: AsyncClient) -> str:
        try:
            answer = await client.generate("Hello", sampling=LONG, timeout=240)
        except LoraCacheError as error:
            return error.status
        return "OK" if len(answer.token_ids) == LONG.max_tokens else "SHORT"

    async with AsyncClient(address) as client:
        return Counter(await asyncio.gather(*(ask(client) for _ in range(requests))))


def bytes_left_pinned(address: str) -> int:
    deadline = time.monotonic() + 10
    with Client(address) as client:
        while True:
            stats = client.stats()
            if not (pinned := stats.device.pinned_bytes + stats.host.pinned_bytes) or time.monotonic() > deadline:
                return pinned
            time.sleep(0.05)


async def watch_memory(soaking: Coroutine[None, None, None], pid: int, every_seconds: float) -> list[int]:
    task, resident = asyncio.create_task(soaking), []
    while not task.done():
        await asyncio.wait([task], timeout=every_seconds)
        resident.append(psutil.Process(pid).memory_info().rss)
    await task
    return resident


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="memory is first read after a tenth of them")
    parser.add_argument("--hostile-seconds", type=float, default=120, help="each input is sent at least once")
    parser.add_argument("--max-message-size", default="1GiB", help="of the server that gets the hostile inputs")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--beat-seconds", type=float, default=2, help="how often each client acts, at most")
    parser.add_argument("--no-store", action="store_true", help="run without --adapter-store")
    arguments = parser.parse_args()
    batch_size, queue_length = 16, 112
    with socket.create_server(("127.0.0.1", 0)) as listener:
        http_port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="lora-cache-soak-") as folder:
        model = make_model(Path(folder, "model"))
        adapters = make_adapters(Path(folder), model, 24)  # 1.3 MiB in all
        flags = ["--device", "cpu", "--device-cache", "512KiB", "--host-cache", "1MiB", "--http-port", http_port]
        flags += ["--max-batch-size", batch_size, "--max-waiting-requests", queue_length]
        flags += [] if arguments.no_store else ["--adapter-store", Path(folder, "store")]
        with serve_process(model, *flags) as server:
            # The log is read and dropped. Otherwise it would wait in the server's memory, and look like a leak.
            threading.Thread(target=deque, args=(server.stderr, 0), daemon=True).start()
            soak = Soak(server.address, f"127.0.0.1:{http_port}", adapters)
            soaking = soak.run(arguments.clients, arguments.seconds, arguments.beat_seconds)
            with watching_health(f"127.0.0.1:{http_port}") as health:
                resident = asyncio.run(watch_memory(soaking, server.pid, arguments.seconds / 10))
            pinned_bytes = bytes_left_pinned(server.address)
            overloaded = asyncio.run(overload(server.address, 10 * (batch_size + queue_length)))
            pinned_bytes += bytes_left_pinned(server.address)
            with Client(server.address) as client:
                stats = client.stats()
        comparison = soak.compare_with_peft(model)
        message_limit = f"--max-message-size={arguments.max_message_size}"
        hostile, hostile_checks = hostile_soak(Path(folder), arguments.hostile_seconds, Sizes(), message_limit)
    slowest_health = max(health["slowest_seconds"], hostile["health"]["slowest_seconds"])
    growth = resident[-1] / resident[0] - 1
    checks = {
        "every call ended as it may": not soak.faults,
        "answers equal PEFT's": comparison["compared"] > 0 and comparison["wrong"] == 0,
        "nothing is left pinned": pinned_bytes == 0,
        "memory is steady": abs(growth) <= MOST_GROWTH,
        "overload is refused, and the rest finish": set(overloaded) == {"OK", "RESOURCE_EXHAUSTED"},
        **hostile_checks,
        "/health answers within a second": slowest_health <= SLOWEST_HEALTH_SECONDS
        and [*health["statuses"]] == ["200"],
    }
    figures = {
        "outcomes": dict(sorted(soak.outcomes.items())),
        "faults": soak.faults,
        "preemptions": stats.preemptions,
        "adapter_evictions": {"device": stats.device.adapters.evictions, "host": stats.host.adapters.evictions},
        "comparison": comparison,
        "pinned_bytes": pinned_bytes,
        "resident_mib": [round(each / 2**20, 1) for each in resident],
        "resident_growth": round(growth, 4),
        "overload": overloaded,
        "health": health,
        "hostile": hostile,
        "slowest_health_seconds": slowest_health,
        "checks": checks,
    }
    print(json.dumps(figures, indent=2))
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
