"""The routes of OpenAI's API: completions, chats and the list of models."""

import functools
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from lora_cache.engine import handle_of
from lora_cache.messages import Adapter
from lora_cache.wire import MAX_PAGE_SIZE
from server.context import ServerContext
from server.http.body import parse_body, read_body
from server.http.openai.answers import Answer
from server.http.openai.choices import ChatChoice, Choice, CompletionChoice
from server.http.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from server.http.openai.spelling import Spelling
from server.http.replies import json_reply
from server.names import find_adapter, model_name_of

_SPELLINGS = 16  # The spellings of this many adapters' tokenizers are remembered.


class OpenAiRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._bases = {model.name: model for model in handle_of(context.operators_engine).models}
        self._spellings = functools.lru_cache(_SPELLINGS + len(self._bases))(Spelling)
        self._started_at = int(time.time())

    async def complete(self, request: Request) -> Answer:
        return await self._answer(request, CompletionRequest, CompletionChoice)

    async def chat(self, request: Request) -> Answer:
        return await self._answer(request, ChatRequest, ChatChoice)

    async def _answer(self, request: Request, kind: type[GenerationRequest], choice_kind: type[Choice]) -> Answer:
        body = await read_body(request)
        parsed = await parse_body(request, body, kind.parse)
        return Answer(self._context, parsed, len(body), choice_kind, self._spellings)

    async def list_models(self, request: Request) -> Response:
        context, models = self._context, list(map(self._describe_base, self._bases))
        # The adapters are fetched in pages, because no step runs while the engine's thread lists them.
        page, warnings = await context.list_adapters(after=None, limit=MAX_PAGE_SIZE)
        while page:
            models += map(self._describe_adapter, page)
            page, _ = await context.list_adapters(after=page[-1].lora_task_id, limit=MAX_PAGE_SIZE)
        return json_reply({"object": "list", "data": models} | ({"warnings": warnings} if warnings else {}))

    async def get_model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) in self._bases:
            return json_reply(self._describe_base(name))
        return json_reply(self._describe_adapter(await find_adapter(self._context, name)))

    def _describe_base(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "lora-cache",
            "root": self._bases[name].checkpoint.name,  # vLLM's benchmark loads its tokenizer from here.
            "parent": None,
            "max_model_len": self._bases[name].stats.max_model_len,
        }

    def _describe_adapter(self, adapter: Adapter) -> dict[str, Any]:
        name = model_name_of(self._context.engine, adapter)
        if not adapter.model:  # It has not been fetched from its source, and could be for any of several models.
            return self._describe_base(next(iter(self._bases))) | {"id": name, "root": None, "max_model_len": None}
        return self._describe_base(adapter.model) | {"id": name, "parent": adapter.model}
