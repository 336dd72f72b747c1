"""A worker's process. It guards its own life before it imports anything slow.

Its arguments are its rank, the engine's process id, three descriptors (its connection, a pipe for the reason of its
death, and its host tier) and the folder of the rendezvous.
"""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from lora_cache.errors import LoraCacheError

_PARENT_POLL_SECONDS = 0.2
_BLAME_SECONDS = 1  # if another rank's death caused a fault here, that is reported first, and this one never


def main() -> NoReturn:
    rank, parent, connection_file, last_words_file, host_file = map(int, sys.argv[1:6])
    folder = Path(sys.argv[6])
    # A terminal or a service manager signals every process, and the engine needs its ranks while it drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    for file in (connection_file, last_words_file, host_file):
        os.set_inheritable(file, False)  # or a compiler that this process starts would hide its death

    def leave_if_orphaned() -> None:
        if os.getppid() != parent:
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)

    def watch_parent() -> None:
        while True:
            leave_if_orphaned()
            time.sleep(_PARENT_POLL_SECONDS)

    threading.Thread(target=watch_parent, daemon=True).start()
    try:
        connection = Connection(connection_file)
        start = connection.recv_bytes()  # now, so that the engine need not wait for the imports
        from lora_cache.executor.parallel.rank import follow

        follow(rank, connection, host_file, folder, *pickle.loads(start))
    except LoraCacheError as error:
        reason = type(error), str(error), ""
    except BaseException as fault:
        reason = LoraCacheError, repr(fault), traceback.format_exc()
        time.sleep(_BLAME_SECONDS)
    with contextlib.suppress(OSError):
        Connection(last_words_file).send(reason)
    leave_if_orphaned()
    os._exit(1)  # destructors might wait for the other ranks


if __name__ == "__main__":
    main()
