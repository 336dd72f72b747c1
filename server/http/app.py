"""The table of HTTP routes, and the key that each one needs. The routes only translate: the engine decides."""

from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from server.context import ServerContext
from server.http.adapters import AdapterRoutes
from server.http.classification import ClassifierRoutes
from server.http.kserve import MODEL_PATHS, GenerateRoutes
from server.http.openai.responses.items import STATELESS
from server.http.openai.responses.route import ResponseRoutes
from server.http.openai.routes import OpenAiRoutes
from server.http.replies import BadRequestError, error_reply
from server.http.status import StatusRoutes, page_routes
from server.http.tokenization import TokenizerRoutes

Handler = Callable[[Request], Awaitable[ASGIApp]]


def build_app(context: ServerContext) -> Router:
    openai, tokenizer = OpenAiRoutes(context), TokenizerRoutes(context)
    adapters, status, kserve = AdapterRoutes(context), StatusRoutes(context), GenerateRoutes(context)

    def route(method: str, path: str, handler: Handler, *, admin: bool = False) -> Route:
        return Route(path, _Endpoint(context, handler, admin), methods=[method])

    routes = [
        # Routes are tried in order, and a load balancer may scrape this one twenty times a second.
        route("GET", "/metrics", status.metrics),
        route("POST", "/v1/completions", openai.complete),
        route("POST", "/v1/chat/completions", openai.chat),
        route("POST", "/v1/responses", ResponseRoutes(context).create),
        route("GET", "/v1/models", openai.list_models),
        route("GET", "/v1/models/{name:path}", openai.get_model),
        *(route("POST", f"{path}/generate", kserve.generate) for path in MODEL_PATHS),
        *(route("POST", f"{path}/generate_stream", kserve.generate_stream) for path in MODEL_PATHS),
        route("POST", "/classify", ClassifierRoutes(context).classify),
        route("POST", "/tokenize", tokenizer.tokenize),
        route("POST", "/detokenize", tokenizer.detokenize),
        route("GET", "/v1/adapters", adapters.list),
        route("GET", "/v1/adapters/{name:path}/history", adapters.history),
        route("GET", "/v1/adapters/{name:path}", adapters.get),
        route("POST", "/v1/adapters", adapters.upload, admin=True),
        route("POST", "/v1/adapters/{name:path}/rollback", adapters.rollback, admin=True),
        route("POST", "/v1/adapters/{name:path}/rename", adapters.rename, admin=True),
        route("DELETE", "/v1/adapters/{name:path}", adapters.delete, admin=True),
        route("POST", "/v1/load_lora_adapter", adapters.load, admin=True),
        route("POST", "/v1/unload_lora_adapter", adapters.unload, admin=True),
        route("GET", "/v1/usage", status.usage),
        route("GET", "/status", status.page_data),
        *page_routes(),
    ]
    return _App(routes, redirect_slashes=False)


class _App(Router):
    """A router that answers an unknown path or method with an error in OpenAI's shape.

    A full `Starlette` application could do that too, but every streamed token would pass through its middleware.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # With this set, Starlette raises its 404 or 405 instead of sending it as plain text.
        try:
            await super().__call__(scope, receive, send)
        except HTTPException as error:
            message = f"this server has no {scope['method']} {scope['path']!r:.200}"
            if scope["path"].startswith(("/v1/responses/resp", "/v1/conversations")):
                message += f", which {STATELESS}"
            reply = error_reply(BadRequestError(message, code="unknown_url", http=error.status_code), scope["path"])
            reply.headers.update(error.headers or {})
            await reply(scope, receive, send)


class _Endpoint:
    """Runs a route's handler, and turns what it raises into a reply.

    The key is checked before the body is read. The call counts as under way until the reply's last byte is sent.
    """

    def __init__(self, context: ServerContext, handler: Handler, admin: bool) -> None:
        self._context, self._handler, self._admin = context, handler, admin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            scrape = scope["path"] == "/metrics"
            with self._context.call(request.headers.get("authorization"), admin=self._admin, scrape=scrape):
                reply = await self._handler(request)
                await reply(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_reply(error, scope["path"])(scope, receive, send)
