"""Runs in other processes the programs that users write: adapters' chat templates, and requests' grammars.

Jinja's sandbox keeps a template from reaching Python, but not from looping for ever or filling the memory. A process
can be limited in both, and holds no lock that the engine needs.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_cache.errors import InvalidArgumentError, UnavailableError

CPU_SECONDS = 2
MEMORY_BYTES = 512 << 20
MAX_WORKERS = 16
_MAX_IDLE_WORKERS = 2


class Sandbox:
    """The processes of one script, which answers requests through `sandbox_worker.serve`. Threads may share it."""

    def __init__(self, script: Path, purpose: str, cpu_seconds: float, max_workers: int) -> None:
        self._script, self._purpose, self._cpu_seconds = script, purpose, cpu_seconds
        self._idle: list[subprocess.Popen[bytes]] = []
        self._slots = threading.Semaphore(max_workers)
        os.register_at_fork(after_in_child=self._idle.clear)
        atexit.register(self._stop_idle_workers)

    def ask(self, request: bytes) -> dict[str, str]:
        """Sends a JSON object. The answer has a "text", or else an "error" that is the request's fault."""
        with self._slots:
            try:
                return self._exchange(request + b"\n")
            except OSError as error:
                raise UnavailableError(f"cannot run the sandbox for {self._purpose}: {error.strerror}") from None

    def _exchange(self, line: bytes) -> dict[str, str]:
        worker, answer = self._take_worker(), b""
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(line)
            worker.stdin.flush()
            if not (answer := worker.stdout.readline()).endswith(b"\n"):
                return {"error": self._explain(worker.wait())}
        finally:
            if answer.endswith(b"\n") and len(self._idle) < _MAX_IDLE_WORKERS:
                self._idle.append(worker)
            else:
                _stop(worker)
        return dict(json.loads(answer))

    def _explain(self, status: int) -> str:
        causes: dict[int, str] = {
            signal.SIGPROF: f"it took more than {self._cpu_seconds} s of processor time",
            signal.SIGSEGV: "it is nested too deeply",
            signal.SIGABRT: f"it needs more than {MEMORY_BYTES >> 20} MiB of memory",
        }
        return causes.get(-status, f"the sandbox ended with status {status}")

    def _take_worker(self) -> subprocess.Popen[bytes]:
        try:
            while (worker := self._idle.pop()).poll() is not None:
                _stop(worker)
        except IndexError:
            # The worker gets none of the server's other variables, which may hold keys.
            kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TZ") if name in os.environ}
            folders = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
            return subprocess.Popen(
                [sys.executable, "-B", "-P", self._script, str(self._cpu_seconds), str(MEMORY_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=kept | {"PYTHONPATH": os.pathsep.join(folders)},
                start_new_session=True,  # Ctrl-C must not end it while the server drains.
            )
        return worker

    def _stop_idle_workers(self) -> None:
        while self._idle:
            _stop(self._idle.pop())


def _stop(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.communicate()


_templates = Sandbox(Path(__file__).with_name("template_worker.py"), "chat templates", CPU_SECONDS, MAX_WORKERS)


def check_template(template: str, what: str) -> None:
    """Raises unless the template compiles. Compiling evaluates constant expressions, so it needs the sandbox too."""
    _ask(f"{what} cannot be used", template=template, variables=None, max_bytes=0)


def render_template(template: str, variables: Mapping[str, Any], max_bytes: int) -> str:
    failure = "the adapter's chat template refused the messages"
    return _ask(failure, template=template, variables=variables, max_bytes=max_bytes)


def _ask(failure: str, **request: Any) -> str:
    try:
        line = json.dumps(request).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"a chat may hold only JSON values: {error}") from None
    if "error" in (answer := _templates.ask(line)):
        raise InvalidArgumentError(f"{failure}: {answer['error']}")
    return answer["text"]
