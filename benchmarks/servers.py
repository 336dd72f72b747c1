"""Starts a server in its own process, on loopback, for the length of a `with` block."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from lora_cache.client.blocking import Client
from lora_cache.errors import UnauthenticatedError, UnavailableError

HOST = "127.0.0.1"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_START_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.05
_TURN_SECONDS = 0.1
# This program runs the command line of the checkout in its first argument. It stops if Python finds a package
# anywhere else, such as in an editable install of another checkout.
_RUN_FROM_TREE = """
import pathlib, runpy, sys
sys.path[0] = tree = sys.argv.pop(1)
for name in ("kv", "lora_cache", "server"):
    if pathlib.Path(__import__(name).__file__).parent != pathlib.Path(tree, name):
        sys.exit(f"{name} was not imported from {tree}")
runpy.run_module("server.cli", run_name="__main__")
"""


@dataclass(frozen=True)
class RunningServer:
    address: str
    pid: int
    ready_seconds: float  # This is the time from the start of the process to its first answer.

    def peak_resident_bytes(self) -> int:
        """Returns the process's peak resident memory. This works only on Linux."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])


def lora_cache_server(
    model: str, *flags: object, variables: Mapping[str, str] | None = None, tree: Path | None = None
) -> AbstractContextManager[RunningServer]:
    """Runs `lora-cache serve MODEL FLAGS` with extra environment variables, from the checkout at `tree` if given."""

    def is_ready(address: str) -> bool:
        try:
            with Client(address) as client:
                client.stats()
        except UnavailableError:
            return False
        except UnauthenticatedError:  # The server has tenants.
            return True
        return True

    port = free_port()
    program = ("-m", "server.cli") if tree is None else ("-c", _RUN_FROM_TREE, tree)
    command = [sys.executable, *program, "serve", model, "--host", HOST, "--port", port, "--http-port", 0]
    return server_process([*command, *flags], port, is_ready, variables or {})


@contextmanager
def server_process(
    command: Sequence[object], port: int, is_ready: Callable[[str], bool], variables: Mapping[str, str]
) -> Iterator[RunningServer]:
    # lora-cache and llama.cpp both read flags from variables, which would silently change what is measured.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LORA_CACHE_", "LLAMA_"))}
    address = f"{HOST}:{port}"
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env={**inherited, **variables}, stdout=log, stderr=log)
        try:
            while not (_is_listening(port) and is_ready(address)):
                if process.poll() is not None or time.perf_counter() - start > _START_TIMEOUT_SECONDS:
                    raise RuntimeError("the server did not start")
                time.sleep(_POLL_SECONDS)
            yield RunningServer(address, process.pid, time.perf_counter() - start)
        except Exception as error:
            log.seek(0)
            error.add_note(f"The end of the server's log:\n{log.read().decode(errors='replace')[-3000:]}")
            raise
        finally:
            process.terminate()
            try:
                process.wait(timeout=15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def time_in_turns(work: Mapping[int, Callable[[], object]]) -> dict[int, float]:
    """Runs a client of each server, given by process id, and returns the seconds that each server needed.

    The servers take short turns, and are suspended in between. So the machine's drift affects them all alike.
    """
    seconds = dict.fromkeys(work, 0.0)
    runs: dict[int, Future[object]] = {}
    with ThreadPoolExecutor(len(work)) as threads:
        try:
            for pid in work:
                os.kill(pid, signal.SIGSTOP)
            while unfinished := [pid for pid in work if pid not in runs or not runs[pid].done()]:
                for pid in unfinished:
                    start = time.perf_counter()
                    os.kill(pid, signal.SIGCONT)
                    if pid not in runs:
                        runs[pid] = threads.submit(work[pid])
                    wait([runs[pid]], _TURN_SECONDS)
                    os.kill(pid, signal.SIGSTOP)
                    seconds[pid] += time.perf_counter() - start
        finally:
            for pid in work:
                os.kill(pid, signal.SIGCONT)
    for run in runs.values():
        run.result()
    return seconds


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
