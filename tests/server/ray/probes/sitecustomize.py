"""Loaded by every Python process of the cluster. It lists the addresses tried, and breaks an engine on demand."""

import os
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(os.environ["TEST_FOLDER"])


def note_address(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with (FOLDER / "addresses").open("a") as addresses:
        print(host, file=addresses)


def break_engine_when_told():
    while not (FOLDER / f"break-{os.getpid()}").exists():
        time.sleep(0.5)
    sys.modules["lora_cache.executor.local"].LocalExecutor.launch = lambda *_: 1 / 0


sys.addaudithook(note_address)
threading.Thread(target=break_engine_when_told, daemon=True).start()
