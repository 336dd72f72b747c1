"""The routes that report on the server: /metrics, and the status page with the data behind it."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lora_cache.engine import handle_of
from server.context import ServerContext
from server.http.metrics import CONTENT_TYPE, Metrics
from server.http.replies import json_reply, with_task_id_as_text

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/static/status.css": ("status.css", "text/css"),
    "/static/status.js": ("status.js", "text/javascript"),
    "/static/icon.svg": ("icon.svg", "image/svg+xml"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def page_routes() -> Iterator[Route]:
    """Yields a route for each of the status page's files. They hold no data, so they need no key."""
    for path, (name, media_type) in _PAGE_FILES.items():
        content = (files("server.http") / "static" / name).read_bytes()
        yield Route(path, Response(content, 200, _PAGE_HEADERS, media_type), methods=["GET"])


class StatusRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._metrics = Metrics(context)

    async def metrics(self, request: Request) -> Response:
        return Response(await self._metrics.render(), media_type=CONTENT_TYPE)

    async def page_data(self, request: Request) -> Response:
        """Returns the figures that the status page draws. This route is not part of the public API."""
        activity = await self._metrics.activity()
        stats, timings = asdict(activity.stats), handle_of(self._context.engine).timings
        stats["adapter_evictions"] = list(map(with_task_id_as_text, stats["adapter_evictions"]))
        for tier, size_bytes in activity.pinned_kv_bytes.items():
            stats[tier]["pinned_kv_bytes"] = size_bytes
        totals = {
            "seconds": time.monotonic(),
            "output_tokens": timings.output_tokens,
            "first_tokens": sum(timings.first_token.counts),
            "wait_seconds": timings.first_token.total_seconds,
        }
        return json_reply(stats | {"totals": totals})
