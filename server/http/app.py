"""The routes. They only translate: every decision is the engine's."""

import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lora_cache.messages import Adapter
from lora_cache.validation import parse_task_id
from lora_cache.wire import MAX_PAGE_SIZE
from server.context import ServerContext
from server.http.metrics import CONTENT_TYPE, Metrics
from server.http.openai.answers import Answer
from server.http.openai.logprobs import Spelling
from server.http.openai.requests import Order, parse_chat, parse_completion
from server.http.parameters import REQUIRED, Parameters, find_task_id, read_parameters
from server.http.replies import BadRequestError, error_reply, json_reply
from server.http.uploads import upload_form, upload_path

if TYPE_CHECKING:
    from lora_cache import Engine

_DEFAULT_PAGE_SIZE = 100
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
_PLAIN_TEXT = {"content-type": "text/plain; charset=utf-8", "x-content-type-options": "nosniff"}

Handler = Callable[[Request], Awaitable[ASGIApp]]


class _App(FastAPI):
    """A router scrapes twenty times a second, so those calls skip the middleware, which they do not need."""

    @functools.cached_property
    def _metrics(self) -> Route:
        return next(route for route in self.routes if isinstance(route, Route) and route.path == "/metrics")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_scrape = scope["path"] == self._metrics.path and scope["method"] == "GET"
        await (self._metrics.handle if is_scrape else super().__call__)(scope, receive, send)


def build_app(context: ServerContext) -> FastAPI:
    # The documentation pages would load scripts from elsewhere, and telemetry would send what it sees elsewhere.
    quiet: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    app = _App(openapi_url=None, redirect_slashes=False, telemetry=quiet, exception_handlers={HTTPException: _no_route})
    api = _Api(context)
    for method, path, handler, admin in (
        ("GET", "/metrics", api.metrics, False),
        ("POST", "/v1/completions", functools.partial(api.generate, parse_completion), False),
        ("POST", "/v1/chat/completions", functools.partial(api.generate, parse_chat), False),
        ("GET", "/v1/models", api.list_models, False),
        ("GET", "/v1/models/{name:path}", api.get_model, False),
        ("GET", "/v1/adapters", api.list_adapters, False),
        ("GET", "/v1/adapters/{name:path}", api.get_adapter, False),
        ("POST", "/v1/adapters", api.upload_adapter, True),
        ("DELETE", "/v1/adapters/{name:path}", api.delete_adapter, True),
        ("POST", "/v1/load_lora_adapter", api.load_adapter, True),
        ("POST", "/v1/unload_lora_adapter", api.unload_adapter, True),
        ("GET", "/status", api.status, False),
    ):
        app.router.routes.append(Route(path, _Endpoint(context, handler, admin), methods=[method]))
    for path, (name, media_type) in _PAGE_FILES.items():
        content = (files("server.http") / "static" / name).read_bytes()
        app.router.routes.append(Route(path, Response(content, 200, _PAGE_HEADERS, media_type), methods=["GET"]))
    return app


async def _no_route(request: Request, error: Any) -> Response:
    message = f"this server has no {request.method} {request.scope['path']!r:.200}"
    reply = error_reply(BadRequestError(message, code="unknown_url", http=error.status_code))
    reply.headers.update(error.headers or {})
    return reply


class _Endpoint:
    """Checks the key before it reads the body, and counts as a call until the last byte of the reply."""

    def __init__(self, context: ServerContext, handler: Handler, admin: bool) -> None:
        self._context, self._handler, self._admin = context, handler, admin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            with self._context.call(request.headers.get("authorization"), admin=self._admin):
                reply = await self._handler(request)
                await reply(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_reply(error)(scope, receive, send)


class _Api:
    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._metrics = Metrics(context)
        self._bases = {model.name: model for model in context.engine.models}
        self._spellings = {name: Spelling(model.tokenizer) for name, model in self._bases.items()}
        self._started_at = int(time.time())

    @property
    def _engine(self) -> "Engine":
        return self._context.engine

    async def generate(self, parse: Callable[[Parameters], Order], request: Request) -> ASGIApp:
        body, size_bytes = await read_parameters(request)
        return functools.partial(Answer(self._context, parse(body), self._spellings).run, size_bytes)

    async def list_models(self, request: Request) -> Response:
        models, after = list(map(self._model, self._bases)), None
        # In pages, because no step runs while the engine's thread lists.
        while page := await self._context.in_turn(self._engine.list_adapters, after=after, limit=MAX_PAGE_SIZE):
            models += map(self._model, page)
            after = page[-1].lora_task_id
        return json_reply({"object": "list", "data": models})

    async def get_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        return json_reply(self._model(name if name in self._bases else await self._find(request)))

    def _model(self, base_or_adapter: str | Adapter) -> dict[str, Any]:
        adapter = None if isinstance(base_or_adapter, str) else base_or_adapter
        base = self._bases[adapter.model if adapter else str(base_or_adapter)].stats
        return {
            "id": base.name if adapter is None else self._label(adapter),
            "object": "model",
            "created": self._started_at,
            "owned_by": "lora-cache",
            "parent": adapter and base.name,
            "max_model_len": base.max_model_len,
        }

    def _label(self, adapter: Adapter) -> str:
        """What a request's `model` calls it. A base model's name always means that model."""
        return str(adapter.lora_task_id) if not adapter.name or adapter.name in self._bases else adapter.name

    async def list_adapters(self, request: Request) -> Response:
        digits = {name: parse_task_id(text) for name, text in request.query_params.items()}
        query = Parameters(
            {name: request.query_params[name] if value is None else value for name, value in digits.items()}
        )
        after, limit = query.take("after", int), query.take_count("limit", 1, MAX_PAGE_SIZE, _DEFAULT_PAGE_SIZE)
        query.refuse_the_rest()
        found = await self._context.in_turn(self._engine.list_adapters, after=after, limit=limit + 1)
        page = [self._adapter(adapter) for adapter in found[:limit]]
        return json_reply({"object": "list", "data": page, "has_more": len(found) > limit})

    async def get_adapter(self, request: Request) -> Response:
        return json_reply(self._adapter(await self._find(request)))

    async def upload_adapter(self, request: Request) -> Response:
        Parameters(dict(request.query_params)).refuse_the_rest()
        return json_reply(self._adapter(await upload_form(self._context, request)))

    async def delete_adapter(self, request: Request) -> Response:
        name = request.path_params["name"]
        await self._delete(name)
        return json_reply({"id": name, "object": "adapter", "deleted": True})

    async def _delete(self, name: str) -> None:
        await self._context.in_turn(self._engine.delete_adapter, await find_task_id(self._engine, name, latest=True))

    async def _find(self, request: Request) -> Adapter:
        task_id = await find_task_id(self._engine, request.path_params["name"], latest=True)
        return await self._context.in_turn(self._engine.get_adapter, task_id)

    def _adapter(self, adapter: Adapter) -> dict[str, Any]:
        return {"id": self._label(adapter), "object": "adapter"} | _with_text_id(vars(adapter))

    async def load_adapter(self, request: Request) -> Response:
        body, _ = await read_parameters(request)
        name = await upload_path(self._context, body)
        return Response(f"Success: LoRA adapter '{name}' added successfully.", headers=_PLAIN_TEXT)

    async def unload_adapter(self, request: Request) -> Response:
        body, _ = await read_parameters(request)
        name = body.take("lora_name", str, default=REQUIRED)
        body.refuse_the_rest()
        await self._delete(name)
        return Response(f"Success: LoRA adapter '{name}' removed successfully.", headers=_PLAIN_TEXT)

    async def metrics(self, request: Request) -> Response:
        return Response(await self._metrics.render(), media_type=CONTENT_TYPE)

    async def status(self, request: Request) -> Response:
        """For the status page alone, and no part of the public API."""
        activity = await self._metrics.activity()
        stats, timings = asdict(activity.stats), self._engine.timings
        stats["adapter_evictions"] = list(map(_with_text_id, stats["adapter_evictions"]))
        for tier, size_bytes in activity.pinned_kv_bytes.items():
            stats[tier]["pinned_kv_bytes"] = size_bytes
        totals = {"seconds": time.monotonic(), "output_tokens": timings.output_tokens}
        first_token = {
            "first_tokens": sum(timings.first_token.counts),
            "wait_seconds": timings.first_token.total_seconds,
        }
        return json_reply(stats | {"totals": totals | first_token})


def _with_text_id(fields: dict[str, Any]) -> dict[str, Any]:
    """JavaScript would round a 64-bit task id."""
    return fields | {"lora_task_id": str(fields["lora_task_id"])}
