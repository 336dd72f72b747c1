"""Runs an order's generations, and writes what they give as one JSON object or as server-sent events."""

import asyncio
import functools
import secrets
import time
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lora_cache.messages import Completion
from server.context import ServerContext
from server.http.openai.logprobs import Logprobs, Spelling
from server.http.openai.requests import Order
from server.http.parameters import find_task_id
from server.http.replies import describe_error, to_json

if TYPE_CHECKING:
    from lora_cache.engine.generation import Generation

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


@dataclass
class _Choice:
    index: int
    generation: "Generation"
    logprobs: Logprobs | None
    output_tokens: int = 0
    cached_tokens: int = 0


class Answer:
    def __init__(self, context: ServerContext, order: Order, spellings: Mapping[str, Spelling]) -> None:
        self._context, self._order, self._spellings = context, order, spellings
        self._choices: list[_Choice] = []
        self._streaming = False
        kind = ("chat.completion.chunk" if order.stream else "chat.completion") if order.is_chat else "text_completion"
        envelope = {
            "id": ("chatcmpl-" if order.is_chat else "cmpl-") + secrets.token_hex(12),
            "object": kind,
            "created": int(time.time()),
            "model": order.model,
        }
        self._envelope = to_json(envelope).removesuffix("}")  # encoded once, and left open for what each event adds

    async def run(self, request_bytes: int, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises what goes wrong before the first token. However it ends, nothing is left running."""
        watcher = None
        try:
            await self._submit(request_bytes)
            watcher = asyncio.create_task(self._cancel_at_disconnect(receive))
            if self._order.stream:
                await self._stream(send)
            else:
                choices = await _all(self._whole(choice) for choice in self._choices)
                whole = f'{self._envelope},"choices":[{",".join(choices)}],"usage":{to_json(self._usage())}}}'
                await Response(whole, media_type="application/json")(scope, receive, send)
        finally:
            self._cancel()
            if watcher:
                watcher.cancel()

    async def _submit(self, request_bytes: int) -> None:
        engine, order, seed = self._context.engine, self._order, self._order.sampling.seed
        task_id = None if order.model in self._spellings else await find_task_id(engine, order.model)
        base = order.model if task_id is None else ""
        for prompt in order.prompts:
            for repeat in range(order.n):
                submit = functools.partial(
                    engine.submit,
                    self._choices[-1].generation.prompt_ids if repeat else prompt,
                    lora_task_id=task_id,
                    model=base,
                    # With one seed, all the answers to a prompt would be the same.
                    sampling=order.sampling if seed is None else replace(order.sampling, seed=seed ^ (repeat << 48)),
                    cache_salt=order.cache_salt,
                )
                generation = await self._context.submit(submit, request_bytes, task_id)
                logprobs = Logprobs(self._spellings[generation.model.name]) if order.sampling.logprobs else None
                self._choices.append(_Choice(len(self._choices), generation, logprobs))

    def _cancel(self) -> None:
        for choice in self._choices:
            choice.generation.cancel()

    async def _cancel_at_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    async def _whole(self, choice: _Choice) -> str:
        """Encoded at once: as objects, log-probabilities take several times the memory."""
        return to_json(self._describe(choice, await choice.generation.result_async()))

    async def _stream(self, send: Send) -> None:
        try:
            await _all(self._relay(choice, send) for choice in self._choices)
            last = self._event({"choices": [], "usage": self._usage()}) if self._order.usage_at_end else b""
        except Exception as error:
            if not self._streaming:
                raise
            self._cancel()
            last = f"data: {to_json(describe_error(error)[1])}\n\n".encode()
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    async def _relay(self, choice: _Choice, send: Send) -> None:
        """This loop runs for every token, on cores that it shares with the kernels."""
        order = self._order
        async for delta in choice.generation:
            if not self._streaming:  # not sooner: a refusal comes with the first read, and needs its own status
                self._streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            fields: dict[str, Any] = {"choices": [self._describe(choice, delta)]}
            if order.usage_in_each_chunk or order.usage_at_end:
                fields["usage"] = self._usage() if order.usage_in_each_chunk else None
            await send({"type": "http.response.body", "body": self._event(fields), "more_body": True})

    def _event(self, fields: dict[str, Any]) -> bytes:
        return f"data: {self._envelope},{to_json(fields)[1:]}\n\n".encode()

    def _describe(self, choice: _Choice, delta: Completion) -> dict[str, Any]:
        order, is_first = self._order, not choice.output_tokens
        choice.output_tokens += len(delta.token_ids)
        if delta.usage:
            choice.cached_tokens = delta.usage.cached_prompt_tokens
        described: dict[str, Any] = {"index": choice.index}
        if order.is_chat:
            message = {"role": "assistant", "content": delta.text} if is_first else {"content": delta.text}
            described["delta" if order.stream else "message"] = message
            described["logprobs"] = choice.logprobs and choice.logprobs.for_chat(delta)
        else:
            described["text"] = delta.text
            described["logprobs"] = choice.logprobs and choice.logprobs.for_completion(delta)
        described["finish_reason"] = delta.finish_reason
        if order.return_token_ids:
            described["token_ids"] = delta.token_ids
            if is_first:
                described["prompt_token_ids"] = choice.generation.prompt_ids
        return described

    def _usage(self) -> dict[str, Any]:
        firsts = self._choices[:: self._order.n]  # a prompt counts once, however many answers it has
        prompt_tokens = sum(len(choice.generation.prompt_ids) for choice in firsts)
        output_tokens = sum(choice.output_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }


async def _all(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    """Like `gather`, but the first failure ends the others."""
    tasks = list(map(asyncio.ensure_future, steps))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
