"""The routes /tokenize and /detokenize, with the requests and replies that vLLM gives them."""

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from lora_cache.adapters.layout import AdapterDescription
from lora_cache.chat.history import for_template, texts_of
from lora_cache.engine import handle_of
from lora_cache.engine.prompts import MAX_PROMPT_BYTES_PER_TOKEN
from lora_cache.errors import InvalidArgumentError, NotFoundError
from lora_cache.units import MIB
from lora_cache.validation import check_digest, check_text, check_token_ids
from server.context import ServerContext
from server.http.body import parse_body, read_body
from server.http.openai.messages import ChatPrompt
from server.http.parameters import Parameters
from server.http.replies import BadRequestError, json_reply
from server.names import find_adapter, is_base_model

if TYPE_CHECKING:
    from lora_cache.engine.model import ServedModel
    from lora_cache.models.tokenizer import Tokenizer


class _TokenizeRequest(Parameters):
    model: str | None = None
    adapter_digest: str = ""
    return_token_strs: bool = False

    def token_ids(self, model: "ServedModel", tokenizer: "Tokenizer") -> list[int]:
        raise NotImplementedError


class _TokenizeTextRequest(_TokenizeRequest):
    prompt: str
    add_special_tokens: bool = True

    def token_ids(self, model: "ServedModel", tokenizer: "Tokenizer") -> list[int]:
        _check_size(model, "prompt", _size_bytes("prompt", self.prompt), "bytes")
        return tokenizer.encode(self.prompt, add_special_tokens=self.add_special_tokens)


class _TokenizeChatRequest(_TokenizeRequest, ChatPrompt):
    def token_ids(self, model: "ServedModel", tokenizer: "Tokenizer") -> list[int]:
        if len(self.messages) > (most := model.stats.max_model_len):
            raise BadRequestError(f"there are {len(self.messages):,} messages; the limit is {most:,}", "messages")
        chat = self.chat()
        size_bytes = sum(_size_bytes("messages", text) for text in texts_of(chat))
        _check_size(model, "messages", size_bytes, "bytes")
        return tokenizer.encode_chat(for_template(chat, tokenizer), 2 * _size_limit(model))


class _DetokenizeRequest(Parameters):
    model: str | None = None
    adapter_digest: str = ""
    tokens: list[Any]  # The ids are checked later, against the model's vocabulary.


_Body = TypeVar("_Body", _TokenizeRequest, _DetokenizeRequest)


class TokenizerRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context

    async def tokenize(self, request: Request) -> Response:
        return await self._answer(request, _parse_tokenize_request, _tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._answer(request, _DetokenizeRequest.parse, _detokenize)

    async def _answer(
        self,
        request: Request,
        parse: Callable[[object], _Body],
        reply: Callable[[_Body, "ServedModel", AdapterDescription | None], Response],
    ) -> Response:
        """Parses a request, and answers it off the event loop."""
        body = await parse_body(request, await read_body(request), parse)
        context, model_name, task_id = self._context, body.model or "", None
        if body.model is not None and not is_base_model(context.engine, body.model):
            adapter = await find_adapter(context, body.model)
            model_name, task_id = adapter.model, adapter.lora_task_id
        engine = handle_of(context.engine)
        description = engine.find_description(task_id, digest=check_digest(body.adapter_digest))
        if body.adapter_digest and not description:
            raise NotFoundError(f"the model {body.model!r:.200} has no version with the digest {body.adapter_digest}")
        call = functools.partial(reply, body, engine.find_model(model_name), description)
        if (lane := engine.template_lane(task_id)) is not None:
            return await asyncio.shield(await context.template_lanes.start(lane, call))
        return await context.run_tokenizer_call(call)


def _parse_tokenize_request(values: object) -> _TokenizeRequest:
    is_chat = isinstance(values, dict) and values.get("messages") is not None
    return (_TokenizeChatRequest if is_chat else _TokenizeTextRequest).parse(values)


def _tokenize(body: _TokenizeRequest, model: "ServedModel", adapter: AdapterDescription | None) -> Response:
    tokenizer = model.tokenizer_for(adapter)
    token_ids = body.token_ids(model, tokenizer)
    return json_reply(
        {
            "count": len(token_ids),
            "max_model_len": model.stats.max_model_len,
            "tokens": token_ids,
            "token_strs": [tokenizer.piece(each) for each in token_ids] if body.return_token_strs else None,
        }
    )


def _detokenize(body: _DetokenizeRequest, model: "ServedModel", adapter: AdapterDescription | None) -> Response:
    _check_size(model, "tokens", len(body.tokens), "ids")
    with _blaming("tokens"):
        token_ids = check_token_ids("tokens", body.tokens, model.vocab_size_for(adapter))
    return json_reply({"prompt": model.tokenizer_for(adapter).decode(token_ids, skip_special_tokens=False)})


def _size_bytes(param: str, text: str) -> int:
    with _blaming(param):
        return len(check_text(param, text).encode())


def _size_limit(model: "ServedModel") -> int:
    return max(MIB, MAX_PROMPT_BYTES_PER_TOKEN * model.stats.max_model_len)


def _check_size(model: "ServedModel", param: str, size: int, unit: str) -> None:
    """Refuses a huge input. The limit is well above the model's length, as clients ask in order to see what fits."""
    if size > (limit := _size_limit(model)):
        raise BadRequestError(f"there are {size:,} {unit} in {param}; the limit is {limit:,}", param)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    """Adds the parameter's name to a refusal from one of the engine's checks."""
    try:
        yield
    except InvalidArgumentError as error:
        raise BadRequestError(str(error), param) from None
