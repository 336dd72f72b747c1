"""The main loop of a sandbox's process.

It reads one JSON request from each line of its input, and answers each with one line. The operating system ends it
when a request has used up its processor time.
"""

import contextlib
import json
import resource
import signal
import sys
from collections.abc import Callable


def serve(answer: Callable[..., dict[str, str]]) -> None:
    """Calls `answer` with each request's members. The limits on time and memory come from the command line."""
    cpu_seconds, memory_bytes = float(sys.argv[1]), int(sys.argv[2])
    limits = {
        resource.RLIMIT_AS: memory_bytes,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: 0,
        resource.RLIMIT_NPROC: 0,
    }
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # A lower limit is in force already, or macOS has no such limit.
            resource.setrlimit(kind, (limit, limit))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(answer(**json.loads(line))), flush=True)
