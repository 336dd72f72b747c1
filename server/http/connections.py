"""Accepts HTTP connections, keeps their number within a limit, and closes those that send no request."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Sequence
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from lora_cache.errors import UnavailableError
from server.http.gate import MAX_HEADER_BYTES, headers_too_large
from server.http.replies import error_ending, error_reply

logger = logging.getLogger("lora_cache")

BACKLOG = 4096
_LEAST_IDLE_SECONDS = 0.25  # A connection is safe for this long from being closed to make room for another.
_RETRY_SECONDS = 0.02
_SWEEP_SECONDS = 1.0
_WARNING_INTERVAL_SECONDS = 600


class Connections:
    """Accepts in place of asyncio, which would go on until no file is left, and log a traceback for each failure.

    At the limit, the connection that has been idle longest makes room. If none is idle, new ones wait in the backlog.
    """

    def __init__(self, config: uvicorn.Config, listeners: Sequence[socket.socket], limit: int) -> None:
        self.state = ServerState()
        self.open: set[Connection] = set()
        self.idle_since: dict[Connection, float] = {}  # The one that has been idle longest comes first.
        self._config, self._listeners, self._limit = config, listeners, limit
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._next_warning_at = 0.0
        self._timers: dict[object, asyncio.TimerHandle] = {}
        for listener in listeners:
            listener.setblocking(False)
            listener.listen(BACKLOG)
            self._watch(listener)
        self._sweep()

    def stop_accepting(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        for handshake in self._handshakes:
            handshake.cancel()
        for listener in self._listeners:
            self._loop.remove_reader(listener)
            listener.close()

    def forget(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.idle_since.pop(connection, None)

    def _watch(self, listener: socket.socket) -> None:
        self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        if len(self.open) >= self._limit:
            self._warn(f"{self._limit:,} HTTP connections are open, which is all that `ulimit -Hn` leaves room for")
            if not self._close_idle(_LEAST_IDLE_SECONDS, most=1):
                self._pause(listener)
            return
        for _ in range(min(BACKLOG, self._limit - len(self.open))):
            try:
                accepted, _address = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._warn(f"cannot accept an HTTP connection: {error.strerror}")
                return self._pause(listener)
            self.open.add(connection := Connection(self, accepted, self._config))
            self.idle_since[connection] = time.monotonic()
            self._handshakes.add(task := self._loop.create_task(self._connect(connection)))
            task.add_done_callback(self._handshakes.discard)

    async def _connect(self, connection: "Connection") -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, connection.socket, ssl=self._config.ssl)
        except OSError:  # The TLS handshake has failed, or has taken more than asyncio's 60 seconds.
            connection.socket.close()
            self.forget(connection)

    def _pause(self, listener: socket.socket) -> None:
        self._loop.remove_reader(listener)
        self._timers[listener] = self._loop.call_later(_RETRY_SECONDS, self._watch, listener)

    def _sweep(self) -> None:
        self._close_idle(self._config.timeout_keep_alive, most=len(self.open))
        self._timers[self] = self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _close_idle(self, seconds: float, most: int) -> bool:
        """Closes connections that have been idle for this long, and returns whether there were any."""
        closing: list[Connection] = []
        for connection, since in self.idle_since.items():
            if len(closing) == most or time.monotonic() - since < seconds:
                break
            if not connection.is_sending:
                closing.append(connection)
        for connection in closing:
            del self.idle_since[connection]
            connection.hang_up()
        return bool(closing)

    def _warn(self, problem: str) -> None:
        if (now := time.monotonic()) >= self._next_warning_at:
            self._next_warning_at = now + _WARNING_INTERVAL_SECONDS
            logger.warning("%s. Idle connections are closed early, and new ones may wait", problem)


class Connection(H11Protocol):
    """Uvicorn's HTTP/1.1 connection, which also reports when it is idle.

    Uvicorn's own timer starts only after a reply, and any byte of an unfinished request stops it.
    """

    def __init__(self, owner: Connections, accepted: socket.socket, config: uvicorn.Config) -> None:
        super().__init__(config, owner.state, {})
        self._owner, self.socket = owner, accepted

    @property
    def is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def is_sending(self) -> bool:
        return self.transport is not None and self.transport.get_write_buffer_size() > 0

    def hang_up(self) -> None:
        """Ends an idle connection. Closing its transport instead would wait for a TLS client to agree."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    async def cut_off(self) -> None:
        """Ends the request under way with a 503 or an error event, and tells its handler that the client has left."""
        if not self.is_answering or self.flow.write_paused:
            return
        cycle, error = self.cycle, UnavailableError("the server has shut down before the answer was complete: retry")
        send: Any = cycle.send
        if not cycle.response_started:
            await error_reply(error, cycle.scope["path"])(dict(cycle.scope), self._receive_nothing, send)
        elif cycle.scope["state"].get("sends_events"):
            await send({"type": "http.response.body", "body": error_ending(error, dict(cycle.scope)).encode()})
        cycle.disconnected = True

    async def _receive_nothing(self) -> dict[str, Any]:
        return {"type": "http.disconnect"}

    def handle_events(self) -> None:
        super().handle_events()
        if self.is_answering:
            self._owner.idle_since.pop(self, None)

    def on_response_complete(self) -> None:
        if self in self._owner.open:
            self._owner.idle_since[self] = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.forget(self)
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        """Refuses what h11 cannot parse. Headers that are too large get the same reply as `Gate` gives them."""
        if len(self.conn.trailing_data[0]) <= MAX_HEADER_BYTES or self.is_answering:
            return super().send_400_response(msg)
        body = error_reply(headers_too_large()).body
        head = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
        self.transport.write(head + b"connection: close\r\ncontent-length: %d\r\n\r\n" % len(body) + body)
        self.transport.close()
