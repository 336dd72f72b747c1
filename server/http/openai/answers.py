"""Runs a request's generations, and sends what they give as one JSON object or as server-sent events."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.types import Receive, Scope, Send

from lora_cache.engine import handle_of
from lora_cache.messages import Completion
from server.context import ServerContext
from server.http.large_replies import send_json, to_json_in_steps
from server.http.openai.choices import Choice
from server.http.openai.requests import GenerationRequest
from server.http.openai.spelling import Spelling
from server.http.replies import BadRequestError, error_ending, to_json
from server.http.streams import STREAM_HEADERS
from server.limits import SMALL_BODY_BYTES, release_body
from server.names import find_task_id, is_base_model

if TYPE_CHECKING:
    from lora_cache.engine.generation import Generation
    from lora_cache.engine.job import Job
    from lora_cache.models.tokenizer import Tokenizer

T = TypeVar("T")
ToJson = Callable[[Any], str]

# A reply that repeats its prompts can be thousands of times larger than its request. This limits the prompts' tokens
# and their alternatives, over all the choices. It leaves room for 131,072 tokens with 20 alternatives each.
MAX_PROMPT_ENTRIES = 3_000_000
_INLINE_SCORED_TOKENS = 8  # The log-probabilities of more tokens than this are encoded off the event loop.


class Answer:
    """The reply to one completion or chat request, as an ASGI application."""

    def __init__(
        self,
        context: ServerContext,
        request: GenerationRequest,
        request_bytes: int,
        choice_kind: type[Choice],
        spellings: Callable[["Tokenizer"], Spelling],
    ) -> None:
        self._context, self._request, self._request_bytes = context, request, request_bytes
        self._choice_kind, self._spellings = choice_kind, spellings
        self._repeats_prompt = request.echoes_prompt or request.prompt_logprobs is not None
        self._choices: list[Choice] = []
        self._streaming = False
        self._opened: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)  # by the choice's index
        self._encoding = asyncio.Lock()
        self._created = int(time.time())

    @cached_property
    def _envelope(self) -> str:
        """The fields that every event repeats, as an object that is left open. It needs a choice's first delta."""
        request, kind = self._request, self._choice_kind
        envelope = {
            "id": kind.id_prefix + (request.request_id or secrets.token_hex(12)),
            "object": kind.event_object if request.stream else kind.whole_object,
            "created": self._created,
            "model": request.model,
            "system_fingerprint": max(choice.system_fingerprint for choice in self._choices),
        }
        return to_json(envelope).removesuffix("}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the reply. An error before the first token is raised, and no generation outlives this call."""
        watcher = None
        try:
            await self._submit()
            release_body()
            watcher = asyncio.create_task(self._cancel_at_disconnect(receive))
            if self._request.stream:
                scope["state"]["sends_events"] = True
                await self._stream(scope, send)
            else:
                await send_json(await self._whole(), send)
        finally:
            self._cancel()
            if watcher:
                watcher.cancel()

    async def _submit(self) -> None:
        engine, request = self._context.engine, self._request
        if self._request_bytes <= SMALL_BODY_BYTES:
            prompts, sampling = request.prompts(), request.sampling()
        else:
            prompts, sampling = await self._context.run_codec(lambda: (request.prompts(), request.sampling()))
        task_id = None if is_base_model(engine, request.model) else await find_task_id(engine, request.model)
        handle, model = handle_of(engine), request.model if task_id is None else ""
        jobs: list[Job] = []

        def prepare() -> "Generation":
            jobs.extend(
                handle.make_choices(
                    prompts, request.n, task_id, sampling, model, request.cache_salt, request.adapter_digest
                )
            )
            return jobs[0].generation

        await self._context.submit(prepare, self._request_bytes, task_id)
        if self._repeats_prompt:
            self._check_prompt_entries(sum(len(job.prompt_ids) for job in jobs) * (1 + sampling.top_logprobs))
        for index, job in enumerate(jobs):
            prompt = prompts[index // request.n]
            self._choices.append(self._choice_kind(index, request, prompt, job.generation, self._spellings))
        handle.submit_jobs(jobs)

    def _check_prompt_entries(self, entries: int) -> None:
        if entries > MAX_PROMPT_ENTRIES:
            raise BadRequestError(
                f"the reply would list more than {MAX_PROMPT_ENTRIES:,} prompt tokens and alternatives, which is the "
                "limit: send fewer prompts, or ask for fewer choices or alternatives",
                "echo" if self._request.echoes_prompt else "prompt_logprobs",
            )

    def _cancel(self) -> None:
        for choice in self._choices:
            choice.generation.cancel()

    async def _cancel_at_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    async def _encode(self, encode: Callable[[Choice, Completion, ToJson], T], choice: Choice, delta: Completion) -> T:
        """Encodes a delta. One that repeats the prompt, or has many log-probabilities, leaves the event loop."""
        if self._repeats_prompt and not choice.has_begun:
            run = self._context.run_tokenizer_call
        elif len(delta.logprobs) > _INLINE_SCORED_TOKENS:
            run = self._context.run_codec
        else:
            return encode(choice, delta, to_json)
        async with self._encoding:  # The thread gets one choice at a time, so that other requests have their turns.
            return await run(lambda: encode(choice, delta, to_json_in_steps))

    async def _whole(self) -> list[str]:
        """Returns the reply in parts."""

        def encode(choice: Choice, completion: Completion, dump: ToJson) -> tuple[str, str]:
            members = (f",{to_json(name)}:{dump(value)}" for name, value in choice.reply_fields(completion).items())
            return "," * bool(choice.index) + dump(choice.describe(completion)), "".join(members)

        async def finish(choice: Choice) -> tuple[str, str]:
            choice.count(completion := await choice.generation.result_async())
            # Each choice is encoded as soon as it ends: as objects, log-probabilities take several times the memory.
            return await self._encode(encode, choice, completion)

        choices, members = zip(*await _all(map(finish, self._choices)), strict=True)
        return [f'{self._envelope},"choices":[', *choices, f'],"usage":{to_json(self._usage())}', *members, "}"]

    async def _stream(self, scope: Scope, send: Send) -> None:
        try:
            await _all(self._stream_choice(choice, send) for choice in self._choices)
            wants_usage = self._request.stream_options.include_usage
            last = self._event({"choices": [], "usage": self._usage()}) if wants_usage else ""
            last += "data: [DONE]\n\n"
        except Exception as error:
            if not self._streaming:
                raise
            self._cancel()
            last = error_ending(error, scope)
        await send({"type": "http.response.body", "body": last.encode()})

    async def _stream_choice(self, choice: Choice, send: Send) -> None:
        """Sends an event for each delta. This loop runs for every token, and shares the GIL with the engine."""
        template = None
        async for delta in self._deltas(choice):
            choice.count(delta)
            if template and not (delta.finish_reason or delta.reasoning or delta.tool_calls):
                event = to_json(delta.text).join(template)
            elif choice.has_begun:
                event = await self._encode(self._delta_event, choice, delta)
            else:
                event = await self._encode(self._delta_event, choice, delta)
                template = self._event_template(choice)
            if not self._streaming:
                # The headers wait for the first delta, because a refusal comes in its place and needs its own status.
                self._streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            await send({"type": "http.response.body", "body": event.encode(), "more_body": True})

    async def _deltas(self, choice: Choice) -> AsyncIterator[Completion]:
        """Gives a choice's deltas, after its opening if its kind has one. The openings come in the choices' order."""
        async for delta in choice.generation:
            if not choice.has_begun and (opening := choice.opening(delta)):
                if choice.index:
                    await self._opened[choice.index - 1].wait()
                yield opening
                self._opened[choice.index].set()
            yield delta

    def _event_template(self, choice: Choice) -> tuple[str, str] | None:
        """Returns what stands before and after the text in a choice's middle events, if only their text differs."""
        request = self._request
        if (
            request.alternatives is not None
            or request.return_token_ids
            or request.stream_options.continuous_usage_stats
        ):
            return None
        before, _, after = self._delta_event(choice, Completion(text="\0")).rpartition(to_json("\0"))
        return before, after

    def _delta_event(self, choice: Choice, delta: Completion, dump: ToJson = to_json) -> str:
        fields = {} if choice.has_begun else choice.reply_fields(delta)
        fields["choices"] = [choice.describe(delta)]
        options = self._request.stream_options
        if options.continuous_usage_stats or options.include_usage:
            fields["usage"] = self._usage() if options.continuous_usage_stats else None
        return self._event(fields, dump)

    def _event(self, fields: dict[str, Any], dump: ToJson = to_json) -> str:
        return f"data: {self._envelope},{dump(fields)[1:]}\n\n"

    def _usage(self) -> dict[str, Any]:
        firsts = self._choices[:: self._request.n]  # A prompt counts once, however many answers it has.
        prompt_tokens = sum(len(choice.generation.prompt_ids) for choice in firsts)
        output_tokens = sum(choice.output_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }


async def _all(steps: Iterable[Awaitable[T]]) -> list[T]:
    """Runs the steps side by side, as `gather` does, but cancels the rest when one fails."""
    tasks = list(map(asyncio.ensure_future, steps))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
