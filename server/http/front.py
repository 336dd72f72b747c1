"""Runs uvicorn on the fronts' event loop."""

import asyncio
import errno
import socket

import uvicorn

from server.access import Tls
from server.context import ServerContext
from server.http.gate import Gate

# This is longer than clients and load balancers usually keep an idle connection, so that we do not close one just as
# they reuse it.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096


class HttpFront:
    def __init__(self, context: ServerContext, host: str, port: int, tls: Tls | None = None) -> None:
        self.port = port  # If this is 0, `start` replaces it with the port that was picked.
        self._host = host
        config = uvicorn.Config(
            Gate(context, host),
            interface="asgi3",
            http="h11",  # The faster httptools would buffer headers of any size.
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",  # Uvicorn warns of bad requests, with which any stranger could fill the log.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            backlog=_BACKLOG,
            ssl_context_factory=None if tls is None else lambda *_: tls.server_context(),
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def start(self) -> None:
        """Starts listening, or raises OSError.

        It avoids uvicorn's own `Server.serve`, which would take over the signals and exit the process on an error.
        """
        await self._server.startup(self._bind())

    async def stop(self, grace_seconds: float) -> None:
        """Stops listening. Connections still busy after the grace period are closed, which cancels their requests."""
        state = self._server.server_state
        for listener in self._server.servers:
            listener.close()
        for connection in list(state.connections):
            connection.shutdown()
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=grace_seconds)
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
