"""A real `lora-cache serve` for the crash test. The fork server imports this once, which is most of a start's cost."""

import os
import signal
import sys

from transformers import LlamaConfig, PreTrainedModel  # noqa: F401  (loading a tokenizer would import them)

import lora_cache.engine.engine
import lora_cache.kernels.reference  # noqa: F401
import server.fronts  # noqa: F401
from lora_cache.store.shared import SharedStore
from lora_cache.store.store import Store
from server.cli import main

_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
_SUMMARY = ("model", "model_fingerprint", "values", "max_rank", "target_modules", "warnings", "digests")


def die_at(fatal_event, store):
    """From now on, the process kills itself just before that file operation in the store."""
    events = 0

    def count(event, details):
        nonlocal events
        if event in _FILE_EVENTS and (str(details[0]).startswith(store) or event in ("os.remove", "os.rmdir")):
            events += 1
            if events == fatal_event:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


def serve(arguments, ready_pipe, log, store, fatal_event):
    def arm(*_):
        die_at(fatal_event, store)
        ready_pipe.send("armed")

    signal.signal(signal.SIGUSR1, arm)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main(["serve", *arguments]))


def change_shared_store(folder, kind, fatal_event):
    """One change to adapter 1, by a store without an engine, which starts fast enough to die at every operation."""
    store = SharedStore(folder)
    old, other = store.records[1], store.records[2]
    files = store.files(other)
    summary = {name: getattr(other, name) for name in _SUMMARY}
    die_at(fatal_event, str(folder))
    with store.turn():
        if kind == "delete":
            store.delete(1)
        elif kind == "rollback":
            return store.roll_back(old.earlier[0], [old.version_fields])
        elif kind == "rename":
            return store.amend(1, name=other.name)
        else:
            store.put(files, files.stamp(), 1, other.name, **summary)
        store.remove_folder(old.folder)


def open_store(folder, shared, fatal_event):
    die_at(fatal_event, str(folder))
    (SharedStore if shared else Store)(folder)
