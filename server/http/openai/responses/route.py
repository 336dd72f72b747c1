"""The route /v1/responses. It runs a request as a chat, and sends the response whole or as events."""

import bisect
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from lora_cache.engine import handle_of
from lora_cache.messages import Chat, Completion, FinishReason, Sampling
from server.context import ServerContext
from server.http.body import parse_body, read_body
from server.http.openai.responses.output import Output, new_id
from server.http.openai.responses.request import ResponseRequest, repeated_members
from server.http.replies import BadRequestError, to_json
from server.http.streams import EventStream, cancelling_at_disconnect
from server.limits import release_body
from server.names import find_task_id, is_base_model

if TYPE_CHECKING:
    from lora_cache.engine.generation import Generation
    from lora_cache.engine.job import Job


class _Parsed(NamedTuple):
    body: ResponseRequest
    chat: Chat
    sampling: Sampling
    repeated: str


class ResponseRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context

    async def create(self, request: Request) -> ASGIApp:
        content, engine = await read_body(request), self._context.engine
        body, chat, sampling, repeated = await parse_body(request, content, _parse)
        task_id = None if is_base_model(engine, body.model) else await find_task_id(engine, body.model)
        handle, model = handle_of(engine), body.model if task_id is None else ""
        jobs: list[Job] = []

        def prepare() -> "Generation":
            jobs.append(handle.make_job(chat, task_id, sampling, model, body.cache_salt, digest=body.adapter_digest))
            return jobs[0].generation

        generation = await self._context.submit(prepare, len(content), task_id)
        _check_effort(body.reasoning.effort, jobs[0])
        handle.submit_jobs(jobs)
        release_body()
        writer = _Writer(self._context, jobs[0], repeated)
        if body.stream:
            return EventStream(writer.events(), [generation])
        with cancelling_at_disconnect(request.receive, [generation]):
            return Response(await writer.whole(), media_type="application/json")


def _parse(values: Any) -> _Parsed:
    body = ResponseRequest.parse(values)
    return _Parsed(body, body.chat(), body.sampling(), repeated_members(values))


def _check_effort(effort: str | None, job: "Job") -> None:
    """Refuses an effort that the chat template would pass over. Medium is OpenAI's default, so any model has it."""
    if effort in (None, "medium"):
        return
    template = job.generation.tokenizer.template(with_tools=job.reply.tools is not None)
    if "reasoning_effort" in template or (effort == "none" and job.reply.thought is None):
        return
    if effort == "none":
        raise BadRequestError("this chat template has no enable_thinking to turn reasoning off", "reasoning.effort")
    raise BadRequestError(
        f'this chat template has no reasoning_effort, so reasoning.effort may be "none" or "medium", not "{effort}"',
        "reasoning.effort",
    )


class _Writer:
    """Reads one answer, and writes it as a response."""

    def __init__(self, context: ServerContext, job: "Job", repeated: str) -> None:
        self._context, self._generation, self._thought = context, job.generation, job.reply.thought
        self._fixed = f'"id":"{new_id("resp")}","object":"response","created_at":{int(time.time())},{repeated}'
        self._output = Output()
        self._token_ids: list[int] = []
        self._sequence = itertools.count()

    async def whole(self) -> str:
        answer = await self._generation.result_async()
        self._token_ids = answer.token_ids
        self._output.add(answer)
        return await self._final_response(answer)

    async def events(self) -> AsyncGenerator[str, None]:
        """Yields the events of each delta together."""
        has_begun = False
        async with contextlib.aclosing(self._generation.__aiter__()) as deltas:
            async for delta in deltas:
                text = ""
                if not has_begun:
                    response, has_begun = self._response(delta, "in_progress"), True
                    text = self._response_event("created", response) + self._response_event("in_progress", response)
                self._token_ids += delta.token_ids
                text += "".join(self._event(each["type"], to_json(each)) for each in self._output.add(delta))
                if delta.finish_reason:
                    text += self._response_event(_status(delta), await self._final_response(delta))
                if text:
                    yield text

    def _event(self, kind: str, members: str) -> str:
        return f'event: {kind}\ndata: {{"sequence_number":{next(self._sequence)},{members[1:]}\n\n'

    def _response_event(self, change: str, response: str) -> str:
        return self._event(f"response.{change}", f'{{"type":"response.{change}","response":{response}}}')

    def _response(self, delta: Completion, status: str, usage: dict[str, Any] | None = None) -> str:
        members = {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "error": None,
            "store": False,
            "system_fingerprint": delta.system_fingerprint,
            "output": self._output.items,
            "usage": usage,
        }
        return f"{{{self._fixed},{to_json(members)[1:]}"

    async def _final_response(self, last: Completion) -> str:
        assert last.usage is not None
        has_reasoned = self._output.items[0]["type"] == "reasoning"
        reasoning_tokens = await self._context.run_tokenizer_call(self._reasoning_tokens) if has_reasoned else 0
        usage = {
            "input_tokens": last.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": last.usage.cached_prompt_tokens, "cache_write_tokens": 0},
            "output_tokens": last.usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": last.usage.prompt_tokens + last.usage.output_tokens,
        }
        return self._response(last, _status(last), usage)

    def _reasoning_tokens(self) -> int:
        """Counts the answer's tokens up to the one that closes its thought, or all of them if none does."""
        token_ids, decode, thought = self._token_ids, self._generation.tokenizer.decode_all, self._thought

        def is_closed(count: int) -> bool:
            return thought is not None and thought.closer in decode(token_ids[:count])

        return bisect.bisect_left(range(len(token_ids)), True, key=is_closed)


def _status(last: Completion) -> str:
    return "incomplete" if last.finish_reason is FinishReason.LENGTH else "completed"
