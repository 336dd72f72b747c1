"""Runs adapters' chat templates in other processes, because anyone who uploads an adapter can write one.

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

_idle: list[subprocess.Popen[bytes]] = []
_slots = threading.Semaphore(MAX_WORKERS)
os.register_at_fork(after_in_child=_idle.clear)


def check_template(template: str, what: str) -> None:
    """Raises unless the template compiles. Compiling evaluates constant expressions, so it needs the sandbox too."""
    _ask(f"{what} cannot be used", template=template, variables=None, max_bytes=0)


def render_template(template: str, variables: Mapping[str, Any], max_bytes: int) -> str:
    failure = "the adapter's chat template refused the messages"
    return _ask(failure, template=template, variables=variables, max_bytes=max_bytes)


def _ask(failure: str, **request: Any) -> str:
    try:
        line = json.dumps(request).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"a chat may hold only JSON values: {error}") from None
    with _slots:
        try:
            answer = _exchange(line)
        except OSError as error:
            raise UnavailableError(f"cannot run the sandbox for chat templates: {error.strerror}") from None
    if "error" in answer:
        raise InvalidArgumentError(f"{failure}: {answer['error']}")
    return answer["text"]


def _exchange(line: bytes) -> dict[str, str]:
    worker, answer = _take_worker(), b""
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(line)
        worker.stdin.flush()
        if not (answer := worker.stdout.readline()).endswith(b"\n"):
            if worker.wait() == -signal.SIGPROF:
                return {"error": f"it took more than {CPU_SECONDS} s of processor time"}
            return {"error": f"the sandbox ended with status {worker.returncode}"}
    finally:
        if answer.endswith(b"\n") and len(_idle) < _MAX_IDLE_WORKERS:
            _idle.append(worker)
        else:
            _stop(worker)
    return dict(json.loads(answer))


def _take_worker() -> subprocess.Popen[bytes]:
    try:
        while (worker := _idle.pop()).poll() is not None:
            _stop(worker)
    except IndexError:
        script = Path(__file__).with_name("sandbox_worker.py")
        # The worker gets none of the server's other variables, which may hold keys.
        kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TZ") if name in os.environ}
        return subprocess.Popen(
            [sys.executable, "-B", "-P", script, str(CPU_SECONDS), str(MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=kept | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C must not end it while the server drains.
        )
    return worker


def _stop(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.communicate()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _stop(_idle.pop())
