"""Runs uvicorn on the fronts' event loop."""

import asyncio
import contextlib
import errno
import socket

import uvicorn

from server.access import Tls
from server.context import ServerContext
from server.http.connections import Connections
from server.http.gate import MAX_HEADER_BYTES, Gate
from server.limits import ConnectionLimits

_LAST_WRITE_SECONDS = 1.0  # This is how long the last bytes of the replies may take to leave when the server stops.


class HttpFront:
    def __init__(self, context: ServerContext, host: str, port: int, tls: Tls | None = None) -> None:
        self.port = port  # If this is 0, `start` replaces it with the port that was picked.
        self._host = host
        self._config = uvicorn.Config(
            Gate(context, host),
            interface="asgi3",
            http="h11",  # The faster httptools would buffer headers of any size.
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",  # Uvicorn warns of bad requests, with which any stranger could fill the log.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=context.options.http_keep_alive,
            ssl_context_factory=None if tls is None else lambda *_: tls.server_context(),
        )
        self._config.load()

    async def start(self) -> None:
        """Starts listening, or raises OSError."""
        self._connections = Connections(self._config, self._bind(), ConnectionLimits.from_open_files().http)

    async def stop(self, grace_seconds: float) -> None:
        """Stops listening. A request that is still under way after the grace period ends with an error."""
        connections, state = self._connections, self._connections.state
        connections.stop_accepting()
        for connection in list(state.connections):
            if not connection.transport.is_closing():  # A TLS transport that is closed twice cannot be aborted.
                connection.shutdown()
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=grace_seconds)
        for answering in list(connections.open):
            await answering.cut_off()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                while any(each.is_sending for each in connections.open):
                    await asyncio.sleep(0.01)
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.gather(*state.tasks)

    def _bind(self) -> list[socket.socket]:
        """Returns a socket for each of the host's addresses that this machine has, all on one port."""
        listeners: list[socket.socket] = []
        found = dict.fromkeys(socket.getaddrinfo(self._host, self.port, type=socket.SOCK_STREAM))
        for family, _, _, _, (address, _port, *scope) in found:
            try:
                both = address == "::"  # For gRPC too, "::" means both IPv4 and IPv6.
                listeners.append(socket.create_server((address, self.port, *scope), family=family, dualstack_ipv6=both))
                self.port = listeners[0].getsockname()[1]
                # Asyncio sets TCP_NODELAY on each connection only if the socket names its protocol, and these do not.
                listeners[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            except OSError as error:
                failure = error
                if error.errno == errno.EADDRINUSE:
                    while listeners:
                        listeners.pop().close()
                    raise
        if not listeners:
            raise failure
        return listeners
