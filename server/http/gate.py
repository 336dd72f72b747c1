"""The first stop of every HTTP request. It can answer while the model is still loading."""

import asyncio
import ipaddress
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lora_cache.errors import LoraCacheError, PermissionDeniedError, UnavailableError
from lora_cache.security import is_loopback
from server.caller import REQUEST_ID_HEADER, take_request_id
from server.context import ServerContext
from server.http.replies import BadRequestError, error_reply, json_reply, returning_request_id
from server.kserve.models import find_model

MAX_HEADER_BYTES = 64 << 10  # The limit is on the request line and the headers together.
# These are our health check and KServe's. They need no key.
_PROBES = re.compile(
    "/health|/v2/health/(ready|(?P<live>live))|/v2/models/(?P<model>[^/]+)(/versions/(?P<version>[^/]+))?/ready"
)


class Gate:
    """Answers health checks, keeps other sites' pages out, and hands the rest to the app."""

    def __init__(self, context: ServerContext, host: str) -> None:
        self._context = context
        self._trusts_this_machine = is_loopback(host) and not context.access.needs_key(admin=False)
        self._app: ASGIApp | None = None
        self._loading_app = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            _check_header_size(scope)
            if probe := _PROBES.fullmatch(scope["path"]):
                app: ASGIApp = self._health(probe)
            else:
                headers = Headers(scope=scope)
                send = returning_request_id(send, take_request_id(headers.get(REQUEST_ID_HEADER)))
                self._check_site(scope["method"], headers)
                app = self._app or await self._load_app()
        except LoraCacheError as error:
            app = error_reply(error, scope["path"])
        scope["state"]["context"] = self._context
        with self._context.bodies.claim():
            await app(scope, receive, send)

    def _health(self, probe: re.Match[str]) -> Response:
        if probe["model"]:
            find_model(probe["model"], probe["version"] or "")
        if not (self._context.alive if probe["live"] else self._context.serving):
            raise UnavailableError("the server is starting or stopping")
        return json_reply({"status": "ok"})

    def _check_site(self, method: str, headers: Headers) -> None:
        """Refuses a request that another site's page has made through the operator's browser.

        Such a page can reach loopback by submitting a form, or by pointing its own name there (DNS rebinding).
        """
        host = headers.get("host", "localhost")
        if self._trusts_this_machine and not _cannot_be_rebound(host):
            raise PermissionDeniedError(
                f"a server without --api-key answers to localhost and IP addresses, not to {host!r:.80}: "
                "set a key, or have the proxy rewrite the Host header"
            )
        # A browser sends a bearer key to another site only after a CORS preflight, and this server approves none.
        if method in ("GET", "HEAD") or headers.get("authorization", "").lower().startswith("bearer "):
            return
        if "sec-fetch-site" in headers:
            is_foreign = headers["sec-fetch-site"] not in ("same-origin", "none")
        else:
            is_foreign = "origin" in headers and headers["origin"].partition("://")[2] != host
        if is_foreign:
            raise PermissionDeniedError("a page of another site may not call this server")

    async def _load_app(self) -> ASGIApp:
        if relay := self._context.relay:
            return relay.http_app
        _ = self._context.operators_engine  # This raises while the model loads.
        async with self._loading_app:
            if self._app is None:
                self._app = await asyncio.to_thread(self._build_app)
            return self._app

    def _build_app(self) -> ASGIApp:
        # The routes are imported at the first request, because their pydantic models would slow the server's start.
        from server.http.app import build_app

        return build_app(self._context)


def headers_too_large() -> BadRequestError:
    message = f"the request's line and headers have more than {MAX_HEADER_BYTES:,} bytes, which is the limit"
    return BadRequestError(message, code="request_too_large", http=431)


def _check_header_size(scope: Scope) -> None:
    """Refuses large headers that arrived in one piece. H11 applies its limit only while it waits for the rest."""
    header_bytes = sum(len(name) + len(value) + len(": \r\n") for name, value in scope["headers"])
    if len(scope["raw_path"]) + len(scope["query_string"]) + header_bytes > MAX_HEADER_BYTES:
        raise headers_too_large()


def _cannot_be_rebound(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return is_loopback(name) or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
