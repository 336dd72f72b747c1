"""The routes that report on the server: /metrics, usage, and the status page with the data behind it."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lora_cache.engine import handle_of
from lora_cache.engine.timings import Timings
from lora_cache.messages import TenantUsage
from server.context import ServerContext
from server.http.metrics import CONTENT_TYPE, Metrics
from server.http.parameters import Parameters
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
        self._metrics_by_tenant: dict[str, Metrics] = {}

    @property
    def _metrics(self) -> Metrics:
        """The current caller's metrics. Each tenant has its own snapshots."""
        engine = handle_of(self._context.engine)
        if engine.tenant not in self._metrics_by_tenant:
            self._metrics_by_tenant[engine.tenant] = Metrics(engine)
        return self._metrics_by_tenant[engine.tenant]

    async def usage(self, request: Request) -> Response:
        Parameters.parse(dict(request.query_params))  # There is no filter, so a query is refused.
        engine = self._context.engine
        return await asyncio.to_thread(
            lambda: json_reply({"object": "list", "data": [*map(_describe, engine.usage())]})
        )

    async def metrics(self, request: Request) -> Response:
        return Response(await self._metrics.render(), media_type=CONTENT_TYPE)

    async def page_data(self, request: Request) -> Response:
        """Returns the figures that the status page draws. This route is not part of the public API."""
        activity = await self._metrics.activity()
        stats, engine = asdict(activity.stats), handle_of(self._context.engine)
        timings = engine.timings
        if engine.tenant:  # Latencies are measured for the whole server only.
            timings = Timings(output_tokens=engine.usage_totals()[engine.tenant].output_tokens)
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


def _describe(usage: TenantUsage) -> dict[str, Any]:
    rows = [vars(each) if each.lora_task_id is None else with_task_id_as_text(vars(each)) for each in usage.adapters]
    return vars(usage) | {"adapters": rows}
