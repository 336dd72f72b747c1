"""The routes that list, upload and change adapters: ours under /v1/adapters, and vLLM's two."""

from typing import Annotated, Any

from starlette.requests import Request
from starlette.responses import Response

from lora_cache.engine import handle_of
from lora_cache.messages import Adapter
from lora_cache.validation import parse_task_id
from lora_cache.wire import DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE
from server.context import ServerContext
from server.http.body import parse_body, read_body
from server.http.parameters import Integer, Parameters, between
from server.http.replies import json_reply, with_task_id_as_text
from server.http.uploads import LoadRequest, upload_form, upload_path
from server.names import find_adapter, find_task_id, model_name_of

_PLAIN_TEXT = {"content-type": "text/plain; charset=utf-8", "x-content-type-options": "nosniff"}


class _ListQuery(Parameters):
    after: Integer | None = None
    limit: Annotated[Integer, between(1, MAX_PAGE_SIZE)] = DEFAULT_PAGE_SIZE


class _UnloadRequest(Parameters):
    lora_name: str
    lora_int_id: Integer = 0  # This is vLLM's own number for the adapter. There too, only the name decides.


class _RollbackRequest(Parameters):
    digest: str = ""


class _RenameRequest(Parameters):
    name: str
    replace: bool = False


class AdapterRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context

    async def list(self, request: Request) -> Response:
        context, texts = self._context, dict(request.query_params)
        numbers = {name: number for name, text in texts.items() if (number := parse_task_id(text)) is not None}
        query = _ListQuery.parse(texts | numbers)
        found, warnings = await context.list_adapters(after=query.after, limit=query.limit + 1)
        page = [self._describe(adapter) for adapter in found[: query.limit]]
        reply = {"object": "list", "data": page, "has_more": len(found) > query.limit}
        return json_reply(reply | {"warnings": warnings} if warnings else reply)

    async def get(self, request: Request) -> Response:
        return json_reply(self._describe(await find_adapter(self._context, request.path_params["name"])))

    async def upload(self, request: Request) -> Response:
        Parameters.parse(dict(request.query_params))  # An upload's fields belong in its form, so a query is refused.
        return json_reply(self._describe(await upload_form(self._context, request)))

    async def delete(self, request: Request) -> Response:
        name = request.path_params["name"]
        await self._delete(name)
        return json_reply({"id": name, "object": "adapter", "deleted": True})

    async def history(self, request: Request) -> Response:
        engine, name = self._context.engine, request.path_params["name"]
        if handle_of(engine).known_task_id(whole := f"{name}/history") is not None:  # An adapter has this very name.
            return json_reply(self._describe(await find_adapter(self._context, whole)))
        task_id = await find_task_id(engine, name, latest=True)
        versions = await self._context.run_adapter_call(engine.adapter_history, task_id)
        return json_reply({"object": "list", "data": [{"object": "version"} | vars(each) for each in versions]})

    async def rollback(self, request: Request) -> Response:
        Parameters.parse(dict(request.query_params))  # A digest in the query must not be passed over.
        content, engine = await read_body(request), self._context.engine
        body = await parse_body(request, content, _RollbackRequest.parse) if content else _RollbackRequest()
        task_id = await find_task_id(engine, request.path_params["name"], latest=True)
        adapter = await self._context.run_adapter_call(engine.rollback_adapter, task_id, digest=body.digest)
        return json_reply(self._describe(adapter))

    async def rename(self, request: Request) -> Response:
        body, engine = await _RenameRequest.read(request), self._context.engine
        task_id = await find_task_id(engine, request.path_params["name"], latest=True)
        adapter = await self._context.run_adapter_call(engine.rename_adapter, task_id, body.name, replace=body.replace)
        return json_reply(self._describe(adapter))

    async def load(self, request: Request) -> Response:
        body = await LoadRequest.read(request)
        await upload_path(self._context, body)
        return Response(f"Success: LoRA adapter '{body.lora_name}' added successfully.", headers=_PLAIN_TEXT)

    async def unload(self, request: Request) -> Response:
        body = await _UnloadRequest.read(request)
        await self._delete(body.lora_name)
        return Response(f"Success: LoRA adapter '{body.lora_name}' removed successfully.", headers=_PLAIN_TEXT)

    async def _delete(self, name: str) -> None:
        engine = self._context.engine
        await self._context.run_adapter_call(engine.delete_adapter, await find_task_id(engine, name, latest=True))

    def _describe(self, adapter: Adapter) -> dict[str, Any]:
        name = model_name_of(self._context.engine, adapter)
        return {"id": name, "object": "adapter"} | with_task_id_as_text(vars(adapter))
