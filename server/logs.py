"""Writes the log to standard error, as text or as JSON. A record's `fields` follow its message."""

import contextlib
import json
import logging
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime

from server.terminal import printable

MAX_UNWRITTEN_RECORDS = 20_000
# Records are written in batches, because waking the writer takes the GIL from the engine.
_WRITE_INTERVAL_SECONDS = 0.1
_LAST_WRITE_SECONDS = 2


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        fields = getattr(record, "fields", {}).items()
        pairs = "".join(f" {name}={_word(value)}" for name, value in fields if value is not None)
        traceback = "\n" + self.formatException(record.exc_info) if record.exc_info else ""
        return prefix + printable(record.getMessage().replace("\n", r"\n")) + printable(pairs + traceback)


def _word(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) and not re.fullmatch(r"[\w.-]+", value) else str(value)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def log_to_stderr(level: int | str, *, as_json: bool = False) -> None:
    """Logs our own records from `level` up, and the warnings of the libraries that we use."""
    from huggingface_hub.utils.logging import get_logger

    get_logger().handlers.clear()  # Otherwise the hub's warnings would be written twice.
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.root.handlers = [handler]
    logging.captureWarnings(True)
    logging.getLogger("lora_cache").setLevel(level)


class _Backlog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._records: deque[logging.LogRecord] = deque()
        self._dropped = 0
        self.ending = threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._records) < MAX_UNWRITTEN_RECORDS:
            self._records.append(record)
        else:
            self._dropped += 1

    def write_until_the_end(self, descriptor: int) -> None:
        while not self.ending.wait(_WRITE_INTERVAL_SECONDS):
            self._write(descriptor)
        self._write(descriptor)

    def _write(self, descriptor: int) -> None:
        records = [self._records.popleft() for _ in range(len(self._records))]
        with self.lock or contextlib.nullcontext():
            dropped, self._dropped = self._dropped, 0
        if dropped:
            message = f"{dropped} log records were dropped: standard error is read too slowly"
            records.append(logging.LogRecord("lora_cache", logging.WARNING, "", 0, message, None, None))
        data = memoryview("".join(map(self._line, records)).encode())
        # This bypasses sys.stderr, because a thread that is stuck while holding that stream's lock would abort the
        # exit.
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(descriptor, data) :]

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return self.format(record) + "\n"
        except Exception:  # A library's message and its arguments may not agree.
            return ""


@contextlib.contextmanager
def logging_in_background() -> Iterator[None]:
    """Moves the writing of the log to a thread, so that a full pipe or a slow disk stops nobody."""
    (direct,), backlog = logging.root.handlers, _Backlog()
    backlog.setFormatter(direct.formatter)
    writer = threading.Thread(target=backlog.write_until_the_end, args=[sys.stderr.fileno()], daemon=True)
    writer.start()
    logging.root.handlers = [backlog]
    try:
        yield
    finally:
        backlog.ending.set()
        writer.join(_LAST_WRITE_SECONDS)
        if not writer.is_alive():
            logging.root.handlers = [direct]
