"""The network fronts, and the thread whose event loop runs them."""

import asyncio
import errno
import ipaddress
import socket
import threading
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Self

from lora_cache.errors import InvalidArgumentError
from lora_cache.security import Tls
from server.context import ServerContext
from server.grpc.front import DEFAULT_MAX_MESSAGE_BYTES, GrpcFront, join_address
from server.kserve import add_kserve

if TYPE_CHECKING:
    from lora_cache import Engine
    from server.http.front import HttpFront

_FLUSH_SECONDS = 1.0  # This is how long complete answers may take to be sent when the server stops.


class Fronts:
    """Runs the gRPC front and, if there is an `http_port`, the HTTP front.

    Both listen from the start, so that a port in use is an error before any weights load. Calls get UNAVAILABLE until
    `serve` hands over the engine.
    """

    def __init__(
        self,
        host: str,
        port: int,
        *,
        http_port: int | None = None,
        context: ServerContext | None = None,
        tls: Tls | None = None,
        max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES,
    ) -> None:
        self._host = host.strip("[]")
        self.context = context or ServerContext()
        if port and port == http_port:
            raise InvalidArgumentError(f"--port and --http-port are both {port}")
        self._grpc = GrpcFront(self.context, self._host, port, tls, max_message_bytes)
        self._ports = {"--port": port}
        self._http: HttpFront | None = None
        if http_port is not None:
            from server.http import front  # Uvicorn is slow to import.

            self._http = front.HttpFront(self.context, self._host, http_port, tls)
            self._ports["--http-port"] = http_port
        self._scheme = "https" if tls else "http"

    @property
    def address(self) -> str:
        """The gRPC front's HOST:PORT. If port 0 was asked for, it has the port that was picked."""
        return join_address(self._host, self._grpc.port)

    @property
    def http_url(self) -> str | None:
        return f"{self._scheme}://{join_address(self._host, self._http.port)}" if self._http else None

    def __enter__(self) -> Self:
        for flag, port in self._ports.items():
            _check_free(self._host, port, flag)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="lora-cache-fronts", daemon=True)
        self._thread.start()
        try:
            self._run(self._start())
        except BaseException:
            self._stop_loop()
            raise
        return self

    def serve(self, engine: "Engine") -> None:
        self.context.loaded_engine = engine
        self.report_health()

    def report_health(self) -> None:
        self._run(self._grpc.set_health(serving=self.context.serving))

    def drain(self, grace_seconds: float) -> int:
        """Refuses new calls, waits for those under way, and returns how many are left. Health checks still work."""
        deadline = time.monotonic() + grace_seconds
        self.context.draining = True
        self.report_health()
        while (calls := self.context.calls or self._grpc.intake.held_calls) and time.monotonic() < deadline:
            time.sleep(0.02)
        return calls

    def __exit__(self, *exception: object) -> None:
        """Stops the fronts. Any calls still under way end with UNAVAILABLE."""
        self._run(self._stop())
        self._stop_loop()

    async def _start(self) -> None:
        await self._grpc.start([add_kserve])
        try:
            if self._http:
                await self._http.start()
        except OSError as error:
            await self._grpc.stop()
            raise InvalidArgumentError(f"cannot listen on {self.http_url}: {error.strerror}") from None

    async def _stop(self) -> None:
        grace_seconds = _FLUSH_SECONDS if self.context.draining and not self.context.calls else 0
        await asyncio.gather(self._grpc.stop(), *([self._http.stop(grace_seconds)] if self._http else []))
        # Handlers that were cancelled still have requests to cancel and files to remove.
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        await asyncio.to_thread(self.context.close)
        await self._loop.shutdown_asyncgens()
        await self._loop.shutdown_default_executor()

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def is_only_loopback(host: str) -> bool:
    """Tells whether every address that the host's name resolves to is a loopback address."""
    return all(ipaddress.ip_address(found[-1][0]).is_loopback for found in _resolve(host.strip("[]"), 0))


def _resolve(host: str, port: int) -> list[tuple[Any, ...]]:
    try:
        return list(socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot listen on {host!r}: {error}") from None


def _check_free(host: str, port: int, flag: str) -> None:
    """Raises if the port cannot be used.

    gRPC would not say why it cannot listen, and it reports success if it can bind any one of a name's addresses.
    """
    failures, address = [_try_to_bind(found) for found in _resolve(host, port)], join_address(host, port)
    if any(failure and failure.errno == errno.EADDRINUSE for failure in failures):
        raise InvalidArgumentError(f"{address} is already in use: stop what listens there, or change {flag}")
    if all(failures) and (failure := failures[0]):
        raise InvalidArgumentError(f"cannot listen on {address}: {failure.strerror}")


def _try_to_bind(found: tuple[Any, ...]) -> OSError | None:
    family, *_, address = found
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        return error
    return None
