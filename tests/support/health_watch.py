"""Asks a server for /health twenty times a second, from a process that the test's own work cannot hold up."""

import http.client
import json
import select
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager


@contextmanager
def watching_health(http_address):
    """Yields a dict. After the block, it has the count of each status, and the slowest answer's time and start."""
    figures = {}
    with subprocess.Popen([sys.executable, "-P", __file__, http_address], stdin=-1, stdout=-1, text=True) as watcher:
        watcher.stdout.readline()
        yield figures
        figures |= json.loads(watcher.communicate()[0])


def _ask(http_address):
    """Each probe opens its own connection, as a load balancer's does."""
    try:
        with closing(http.client.HTTPConnection(http_address, timeout=60)) as connection:
            connection.request("GET", "/health")
            return str(connection.getresponse().status)
    except OSError as error:
        return type(error).__name__


def _watch(http_address):
    statuses, slowest = Counter(), (0.0, 0.0)
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        start = time.monotonic()
        statuses[_ask(http_address)] += 1
        slowest = max(slowest, (time.monotonic() - start, start))
    print(json.dumps({"statuses": statuses, "slowest_seconds": round(slowest[0], 3), "slowest_at": slowest[1]}))


if __name__ == "__main__":
    _watch(sys.argv[1])
