"""The worker processes, as the engine's process sees them."""

import contextlib
import logging
import os
import pickle
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError, wait
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from lora_cache.errors import LoraCacheError, ResourceExhaustedError
from lora_cache.machine import usable_cores

logger = logging.getLogger("lora_cache")

_EXPLANATION_SECONDS = 3  # a rank's death breaks a connection a moment before its cause is known


class Workers:
    """Ranks 1 and up. When one ends, the others are killed, and `failure` gives the reason.

    They are new interpreters: a fork would not survive CUDA or threads, and `multiprocessing` would run the user's
    script again. One thread at a time may talk to them.
    """

    def __init__(self, devices: int, timeout_seconds: int) -> None:
        self.failure: Future[LoraCacheError] = Future()
        self.host_files: list[int] = []  # the memory of each one's host tier
        self._timeout_seconds, self._killed = timeout_seconds, False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection[Any, Any]] = []
        self._watchers: list[threading.Thread] = []
        self._resources = contextlib.ExitStack()
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            try:
                self.folder = Path(tempfile.mkdtemp(prefix="lora-cache-ranks-"))
                self._resources.callback(shutil.rmtree, self.folder, ignore_errors=True)
                for rank in range(1, devices):
                    self._spawn(rank, devices)
            except OSError as error:
                raise ResourceExhaustedError(f"cannot start the ranks of --tensor-parallel: {error}") from None
            undo.pop_all()

    def send(self, *message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for rank, connection in enumerate(self._connections, 1):
            try:
                connection.send_bytes(data)
            except BlockingIOError:
                raise self._stuck(rank) from None

    def receive(self, *, without_timeout: bool = False) -> list[Any]:
        """Returns the next answer of each worker."""
        for rank, connection in enumerate(self._connections, 1):
            if not connection.poll(None if without_timeout else self._timeout_seconds):
                raise self._stuck(rank)
        return [connection.recv() for connection in self._connections]

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Raises a rank's failure in place of the broken connection, or the wrong result, that it leads to."""
        try:
            yield
        except (EOFError, OSError, RuntimeError):
            if not wait([self.failure], _EXPLANATION_SECONDS).done:
                raise
        if self.failure.done():
            raise self.failure.result()

    def kill(self) -> None:
        """Kills the workers, which hold nothing that needs saving."""
        self._killed = True
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        self.kill()
        for watcher in self._watchers:
            watcher.join()
        for process in self._processes:
            process.wait()
        self._resources.close()

    def _spawn(self, rank: int, devices: int) -> None:
        self.host_files.append(host_file := _file_in_memory())
        self._resources.callback(os.close, host_file)
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever default timeout the program has set
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", self._timeout_seconds, 0))
        self._connections.append(self._resources.enter_context(Connection(ours.detach())))
        hearing, speaking = Pipe(duplex=False)
        self._resources.enter_context(hearing)
        with theirs, speaking:
            theirs.setblocking(True)
            files = theirs.fileno(), speaking.fileno(), host_file
            arguments = map(str, (rank, os.getpid(), *files, self.folder))
            threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // devices))}
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lora_cache.executor.parallel.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                env=threads | os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._processes.append(process)
        watcher = threading.Thread(None, self._watch, "lora-cache ranks", (rank, process, hearing), daemon=True)
        watcher.start()
        self._watchers.append(watcher)

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]", last_words: "Connection[Any, Any]") -> None:
        try:
            error_type, cause, trace = last_words.recv()
        except (EOFError, OSError):
            code = process.wait()
            ending = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            error_type, cause, trace = LoraCacheError, f"its process, {process.pid}, {ending}", ""
        if not self._killed:
            if trace:
                logger.error("rank %d has failed:\n%s", rank, trace)
            with contextlib.suppress(InvalidStateError):
                self.failure.set_result(error_type(f"rank {rank}: {cause}"))
            self.kill()

    def _stuck(self, rank: int) -> LoraCacheError:
        return LoraCacheError(f"rank {rank} has not answered for {self._timeout_seconds} s")


def _file_in_memory() -> int:
    """Not in /dev/shm, which is tiny in a container."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("lora-cache host tier")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
