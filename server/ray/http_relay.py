"""The HTTP API at a front: it finds a request's adapter, and passes the bytes to a replica and back."""

import asyncio
import contextlib
import functools
import json
import socket
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from lora_cache.errors import UnavailableError
from server.caller import REQUEST_ID_HEADER, current_request_id
from server.context import ServerContext
from server.http.body import parse_body, read_body
from server.http.metrics import CONTENT_TYPE
from server.http.replies import EVENT_END, BadRequestError, error_ending, error_reply, json_reply, send_events
from server.ray.affinity import Addresses
from server.ray.replicas import Replicas
from server.ray.totals import from_each, labelled_metrics, total_usage

_PATHS_OUTSIDE_V1 = ("/classify", "/tokenize", "/detokenize")
# The paths that take a POST with the API key. Every other POST changes adapters, and needs the admin key.
_INFERENCE_PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/responses", *_PATHS_OUTSIDE_V1)
# For each path whose body is JSON, this gives the parameter that names the adapter.
_ADAPTER_PARAMETERS = dict.fromkeys(_INFERENCE_PATHS, "model") | dict.fromkeys(
    ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"), "lora_name"
)
_REQUEST_HEADERS = ("authorization", "content-length", "content-type")
_HEADERS_OF_THE_HOP = (b"connection", b"date", b"keep-alive", b"transfer-encoding", REQUEST_ID_HEADER.encode())
# A lost machine closes no connection, so TCP must probe it, and here gives up after 40 seconds. Probes are sent only on
# an idle connection. TCP_USER_TIMEOUT, in milliseconds, covers a connection in the middle of an upload.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 40_000}
_CONNECT_SECONDS = 10


class HttpRelay:
    def __init__(self, context: ServerContext, replicas: Replicas) -> None:
        self._context, self._replicas = context, replicas

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        """The HTTP client. It is made at the first request, because it needs the fronts' event loop."""
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_kept_alive_socket)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        admin = request.method not in ("GET", "HEAD") and not (path in _INFERENCE_PATHS or path.startswith("/v2/"))
        try:
            if not path.startswith(("/v1/", "/v2/")) and path not in ("/metrics", *_PATHS_OUTSIDE_V1):
                message = (
                    "a Ray front has /v1, /v2, /classify, /tokenize, /detokenize, /health and /metrics, "
                    f"not {path!r:.200}. Each replica has its own status page"
                )
                raise BadRequestError(message, code="unknown_url", http=404)
            with self._context.admitted(request.headers.get("authorization"), admin=admin, scrape=path == "/metrics"):
                if path == "/metrics":
                    page = await asyncio.to_thread(labelled_metrics, await self._get_from_each(request))
                    await Response(page, media_type=CONTENT_TYPE)(scope, receive, send)
                elif path == "/v1/usage" and request.method == "GET" and not scope["query_string"]:
                    reply = await asyncio.to_thread(_usage_reply, await self._get_from_each(request))
                    await reply(scope, receive, send)
                else:
                    await self._relay(request, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_reply(error, path)(scope, receive, send)

    async def _relay(self, request: Request, send: Send) -> None:
        path = request.scope["path"]
        parameter = "lora_task_id" if path.startswith("/v2/") else _ADAPTER_PARAMETERS.get(path)
        if request.method != "POST" or parameter is None:
            # Any name is in the path, as in /v1/adapters/NAME. An upload's body is passed on as it arrives.
            body = request.stream() if request.method == "POST" else None
            return await self._pass(request, "".join(path.split("/", 3)[3:]), body, send)
        whole = await read_body(request)
        adapter = await parse_body(request, whole, lambda values: _adapter_named_in(values, parameter))
        passing = asyncio.create_task(self._pass(request, adapter, whole, send))
        leaving = asyncio.ensure_future(request.receive())  # After the body, only a disconnect can arrive.
        try:
            await asyncio.wait([passing, leaving], return_when=asyncio.FIRST_COMPLETED)
            if passing.done():
                passing.result()
        finally:
            passing.cancel()  # This closes the connection, which cancels the request on the replica.
            leaving.cancel()

    async def _pass(self, request: Request, adapter: str | None, body: object, send: Send) -> None:
        target = request.scope["raw_path"] + b"?" * bool(query := request.scope["query_string"]) + query
        headers = _headers(request, _REQUEST_HEADERS if request.method == "POST" else ("authorization",))
        async with self._replicas.choose(adapter) as (replica, addresses):
            url = URL(addresses.http_url + target.decode(), encoded=True)
            async with self._request(replica, request.method, url, headers=headers, data=body) as reply:
                kept = [(name, value) for name, value in reply.raw_headers if name.lower() not in _HEADERS_OF_THE_HOP]
                start = {"type": "http.response.start", "status": reply.status, "headers": kept}
                is_stream = request.state.sends_events = reply.content_type == "text/event-stream"
                last = b"" if is_stream else await reply.read()
                await send(start)
                try:
                    if is_stream:
                        await pass_events(reply.content.iter_any(), request.scope, send)
                except (aiohttp.ClientError, OSError):
                    last = error_ending(_lost(replica), request.scope).encode()
        await send({"type": "http.response.body", "body": last})

    async def _get_from_each(self, request: Request) -> dict[str, str]:
        async def ask(replica: str, addresses: Addresses) -> str:
            url, headers = URL(addresses.http_url + request.scope["path"]), _headers(request, ("authorization",))
            async with self._request(replica, "GET", url, headers=headers) as reply:
                reply.raise_for_status()
                return await reply.text()

        return await from_each(self._replicas.running, ask)

    @contextlib.asynccontextmanager
    async def _request(
        self, replica: str, method: str, url: URL, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as reply:
                yield reply
        except (aiohttp.ClientError, OSError):
            raise _lost(replica) from None


def _adapter_named_in(values: object, parameter: str) -> str | None:
    """Returns the name or id that a JSON body gives. If the body has the wrong shape, any replica can refuse it."""
    if not isinstance(values, dict):
        return None
    if (found := values.get(parameter)) is None and isinstance(nested := values.get("parameters"), dict):
        found = nested.get(parameter)  # KServe's inputs may stand here.
    return str(found) if isinstance(found, str | int) else None


def _usage_reply(pages: dict[str, str]) -> Response:
    tenants = (tenant for page in pages.values() for tenant in json.loads(page)["data"])
    return json_reply({"object": "list", "data": total_usage(tenants)})


def _lost(replica: str) -> UnavailableError:
    return UnavailableError(f"replica {replica} was lost during the request: retry")


def _headers(request: Request, names: tuple[str, ...]) -> dict[str, str]:
    passed = {name: request.headers[name] for name in names if name in request.headers}
    return passed | {REQUEST_ID_HEADER: current_request_id.get()}


def _kept_alive_socket(found: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(*found[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


async def pass_events(pieces: AsyncIterator[bytes], scope: Scope, send: Send) -> None:
    """Passes on only whole events, so that an error can follow them if the replica is lost in the middle of one."""
    held = bytearray()
    async for piece in pieces:
        searched = max(0, len(held) - 1)
        held += piece
        if (found := held.rfind(EVENT_END, searched)) >= 0:
            end = found + len(EVENT_END)
            await send_events(bytes(held[:end]), scope, send)
            del held[:end]
