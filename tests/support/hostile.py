"""The soak's second half: clients that each ask too much of one server, beside an ordinary one, and then SIGTERM."""

import http.client
import itertools
import json
import selectors
import signal
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil

from lora_cache import Client, LoraCacheError
from lora_cache.models.tokenizer import Tokenizer
from lora_cache.v1 import lora_cache_pb2 as pb
from server.commands.serve import allow_many_connections
from tests.support.health_watch import watching_health
from tests.support.serving import exactly, open_channel, serve_process, wait_until
from tests.support.tiny import make_adapter, make_model

MIB = 1 << 20
# The command, in a process that may open only 1,024 files.
FEW_FILES = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
from server.cli import main
sys.exit(main())
"""
GAVE_UP = "the client left"  # This is the outcome of a request that is meant to outlast its client's patience.


class Sizes(NamedTuple):
    vocabulary: int = 128_256
    positions: int = 131_072
    long_prompt: int = 32_000
    answer: int = 1000
    large_message_mib: int = 320
    patience_seconds: float = 3


SMALL = Sizes(vocabulary=2000, positions=4096, long_prompt=1000, answer=20, large_message_mib=40, patience_seconds=0.3)


class Hostile:
    """Each method sends one kind of input, and returns how it ended."""

    def __init__(self, server, model: Path, adapter: Path, sizes: Sizes, stack: ExitStack) -> None:
        self._server, self._model, self._adapter, self._sizes = server, str(model), adapter, sizes
        self._client = stack.enter_context(Client(server.address))
        self._channel = stack.enter_context(open_channel(server.address))
        grpc.channel_ready_future(self._channel).result(60)
        self._client.upload_adapter(adapter, lora_task_id=1)
        self._letter_a, *_, self._stray_byte = Tokenizer(model).encode("a語", add_special_tokens=False)
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._spans: list[tuple[str, float, float]] = []

    def under_way_at(self, moment: float) -> list[str]:
        return [name for name, start, end in self._spans if start <= moment <= end]

    def run(self, seconds: float, senders: int = 3) -> None:
        """Sends every input at least once, a few at a time, while an ordinary client works."""
        # Each input, and how it may end. Any of them may also find the queue or the budget for bodies full.
        inputs = {
            self.large_whole_answer: {200},
            self.long_prompt: {200, GAVE_UP},
            self.many_choices: {200, GAVE_UP},
            self.bias_for_every_token: {200},
            self.longest_prompt_many_times: {200, GAVE_UP},
            self.huge_chat: {400},
            self.huge_bias_map: {400},
            self.huge_grpc_chat: {"INVALID_ARGUMENT"},
            self.large_scored_prompt: {200},
            self.overlapping_stop_strings: {200},
            self.stray_bytes: {200},
            self.unfinished_bodies: {429},
            self.large_grpc_message: {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"},
            self.silent_connections: {"OK"},
            self.large_headers: {431},
            self.persian_name: {"OK"},
        }
        end, turns = time.monotonic() + seconds, enumerate(itertools.cycle(inputs))

        def send_in_turn() -> None:
            for turn, send in turns:
                if turn >= len(inputs) and time.monotonic() > end:
                    return
                self._record(send, inputs[send])

        with ThreadPoolExecutor(senders) as threads:
            sending = [threads.submit(send_in_turn) for _ in range(senders)]
            while not all(each.done() for each in sending):
                self._record(self.ordinary_request, {"OK"})
                time.sleep(0.05)
        for each in sending:
            each.result()

    def _record(self, send, allowed) -> None:
        start = time.monotonic()
        try:
            outcome = send()
        except LoraCacheError as error:
            outcome = error.status
        except grpc.RpcError as error:
            outcome = error.code().name
        except OSError as error:
            outcome = type(error).__name__
        self._spans.append((send.__name__, start, time.monotonic()))
        self.outcomes[f"{send.__name__} {outcome}"] += 1
        if outcome not in {*allowed, 429, "RESOURCE_EXHAUSTED"}:
            self.faults[f"{send.__name__} ended with {outcome}"] += 1

    def ordinary_request(self):
        self._client.generate("Hello", lora_task_id=1, sampling=exactly(5), timeout=120)
        return "OK"

    def long_prompt(self):
        return self._complete(prompt=[5] * self._sizes.long_prompt, max_tokens=1, impatient=True)

    def many_choices(self):
        return self._complete(prompt="Hi", n=256, max_tokens=self._sizes.answer, impatient=True)

    def bias_for_every_token(self):
        return self._complete(prompt="Hi", n=64, logit_bias=dict.fromkeys(range(self._sizes.vocabulary), 1))

    def longest_prompt_many_times(self):
        return self._complete(prompt=[6] * (self._sizes.positions - 72), n=256, impatient=True)

    def huge_chat(self):
        messages = b",".join([b'{"role":"user","content":""}'] * 650_000)
        return self._post("/v1/chat/completions", b'{"model":"1","messages":[%s]}' % messages)

    def huge_bias_map(self):
        biases = b",".join(b'"%d":1' % token for token in range(1_900_000))
        return self._post("/v1/completions", b'{"model":"1","prompt":"Hi","logit_bias":{%s}}' % biases)

    def huge_grpc_chat(self):
        # Protobuf merges messages that follow each other, so this is one chat of four million messages.
        chat = pb.GenerateRequest(chat=pb.Chat(messages=[pb.Chat.Message()] * 1000)).SerializeToString()
        return self._generate(chat * 4000)

    def large_whole_answer(self):
        options = {"n": 32, "max_tokens": self._sizes.answer, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
        request = {"model": "1", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0} | options
        return self._post("/v1/chat/completions", json.dumps(request).encode())

    def large_scored_prompt(self):
        return self._complete(prompt=[7] * (self._sizes.long_prompt // 4), echo=True, logprobs=20, prompt_logprobs=20)

    def overlapping_stop_strings(self):
        stops = [stop for n in range(992, 1024) for stop in ("a" * n + "b", "a" + "b" * n)]
        return self._repeat(self._letter_a, stop=stops)

    def stray_bytes(self):
        return self._repeat(self._stray_byte)

    def unfinished_bodies(self):
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (32 * MIB)
        with ExitStack() as held:
            connections = []
            for _ in range(20):
                connections.append(held.enter_context(_connect(self._server.http_address)))
                with suppress(ConnectionError):  # After its refusal, a connection is idle and may be closed.
                    connections[-1].sendall(head + bytes(31 * MIB))
            replies = held.enter_context(selectors.DefaultSelector())
            for connection in connections:
                replies.register(connection, selectors.EVENT_READ)
            refused = replies.select(60)
            return int(refused[0][0].fileobj.recv(12).split()[1]) if refused else "no refusal"

    def large_grpc_message(self):
        return self._generate(bytes(self._sizes.large_message_mib * MIB))

    def silent_connections(self):
        """The store must still have files to work with, and HTTP must still answer."""
        with ExitStack() as held:
            for address in [self._server.http_address] * 1100 + [self._server.address] * 1100:
                with suppress(ConnectionResetError):
                    held.enter_context(_connect(address))
            self._client.delete_adapter(self._client.upload_adapter(self._adapter).lora_task_id)
            return "OK" if (status := self._complete(prompt="Hi", max_tokens=1)) == 200 else status

    def large_headers(self):
        return self._post("/v1/completions", b"", headers={"x-padding": "x" * 70_000})

    def persian_name(self):
        self._client.upload_adapter(self._adapter, name="\u0645\u06cc\u200c\u0631\u0648\u0645\u3000a")
        return "OK"

    def _repeat(self, token_id, **options):
        return self._complete(prompt="Hi", max_tokens=2 * self._sizes.answer, logit_bias={token_id: 100}, **options)

    def _complete(self, *, impatient=False, **options):
        body = json.dumps({"model": self._model, "ignore_eos": True, "temperature": 0} | options).encode()
        return self._post("/v1/completions", body, impatient=impatient)

    def _post(self, path, body, *, headers=None, impatient=False):
        with closing(http.client.HTTPConnection(self._server.http_address, timeout=600)) as connection:
            connection.request("POST", path, body, headers or {})
            if impatient:
                connection.sock.settimeout(self._sizes.patience_seconds)
            try:
                (response := connection.getresponse()).read()
            except TimeoutError:
                return GAVE_UP if impatient else "no answer"
            return response.status

    def _generate(self, encoded):
        self._channel.unary_unary(f"/{pb.DESCRIPTOR.services_by_name['LoraCache'].full_name}/Generate")(encoded)
        return "OK"

    def stop_under_load(self, callers: int = 32) -> Counter[str]:
        """Sends SIGTERM while threads call in a loop, and returns how their calls ended until the server had gone."""
        outcomes: list[str] = []

        def call() -> None:
            while self._server.poll() is None:
                try:
                    outcomes.append(self.ordinary_request())
                except LoraCacheError as error:
                    outcomes.append(error.status)

        with ThreadPoolExecutor(callers) as threads:
            calls = [threads.submit(call) for _ in range(callers)]
            try:
                wait_until(lambda: outcomes.count("OK") > callers)
                self._server.send_signal(signal.SIGTERM)
                self._server.wait(120)
            finally:
                self._server.kill()
        for each in calls:
            each.result()
        return Counter(outcomes)


def _connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), timeout=60)


@contextmanager
def _server_with_few_files(model: Path, store: Path, *more_flags: str):
    """Yields the process, with `http_address`, and with `log`, a list that gains its warnings and errors."""
    flags = ["--device=cpu", "--device-cache=256MiB", "--host-cache=16MiB", "--adapter-store", store]
    with serve_process(model, *flags, *more_flags, command=[sys.executable, "-c", FEW_FILES]) as server:
        server.http_address = next(line for line in server.stderr if line.startswith("HTTP is on")).split("//")[1][:-1]
        server.log = []
        lines = (line for line in server.stderr if not line.startswith(("request ", "adapter ", "Calls under way")))
        reader = threading.Thread(target=server.log.extend, args=[lines], daemon=True)
        reader.start()
        yield server
        reader.join(10)


def hostile_soak(folder: Path, seconds: float, sizes: Sizes, *flags: str) -> tuple[dict, dict[str, bool]]:
    """Returns the figures, and the checks that do not depend on the machine's speed."""
    allow_many_connections()
    model = make_model(folder / "large", vocab_size=sizes.vocabulary, max_position_embeddings=sizes.positions)
    adapter = make_adapter(folder / "large-adapter", model)
    with _server_with_few_files(model, folder / "large-store", *flags) as server, ExitStack() as stack:
        clients = Hostile(server, model, adapter, sizes, stack)
        with watching_health(server.http_address) as health:
            clients.run(seconds)
        resident_mib = psutil.Process(server.pid).memory_info().rss // MIB
        stopping = clients.stop_under_load()
    figures = {
        "outcomes": dict(sorted(clients.outcomes.items())),
        "faults": clients.faults,
        "health": health,
        "under_way_at_the_slowest_health": clients.under_way_at(health["slowest_at"]),
        "resident_mib": resident_mib,
        "sigterm": stopping,
        "log": server.log[:20],
    }
    checks = {
        "every hostile call ended as it may": not clients.faults,
        "/health always answers 200": set(health["statuses"]) == {"200"},
        "the log has one line, about the connections": ["connections are open" in each for each in server.log]
        == [True],
        "SIGTERM gives answers or UNAVAILABLE": set(stopping) == {"OK", "UNAVAILABLE"} and server.returncode == 0,
    }
    return figures, checks
