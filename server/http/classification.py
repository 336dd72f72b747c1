"""The route /classify, with the requests and replies that vLLM gives it. A reply also has the logits."""

import secrets
import time
from typing import TYPE_CHECKING, Any

from pydantic import field_validator
from starlette.requests import Request
from starlette.responses import Response

from lora_cache.engine import handle_of
from lora_cache.messages import Classification, Prompt
from server.context import ServerContext
from server.http.body import parse_body, read_body
from server.http.openai.messages import ChatPrompt
from server.http.parameters import Label, NeutralValues, Parameters, StringOrArray
from server.http.replies import BadRequestError, json_reply
from server.http.streams import cancelling_at_disconnect
from server.limits import release_body
from server.names import find_task_id, is_base_model

if TYPE_CHECKING:
    from lora_cache.engine.generation import Generation
    from lora_cache.engine.job import Job

MAX_INPUTS = 256


class _ClassifyRequest(Parameters):
    model: str
    use_activation: bool = True  # Without it, `probs` holds the logits.
    adapter_digest: str = ""
    cache_salt: str = ""
    user: Label = ""
    request_id: Label = ""

    def neutral_values(self) -> NeutralValues:
        return {"priority": (0,)}

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError


class _ClassifyTextRequest(_ClassifyRequest):
    input: StringOrArray[Any]
    add_special_tokens: bool = True

    @field_validator("input")
    @classmethod
    def _as_list_of_prompts(cls, given: str | list[Any]) -> list[Any]:
        prompts = given if given and isinstance(given, list) and isinstance(given[0], str | list) else [given]
        if len(prompts) > MAX_INPUTS:
            raise BadRequestError(f"there are {len(prompts):,} inputs; the limit is {MAX_INPUTS}", "input")
        if any(not isinstance(each, str | list) or (each and isinstance(each[0], dict)) for each in prompts):
            raise BadRequestError("input must be a string, token ids, or an array of either", "input")
        return prompts

    def prompts(self) -> list[Prompt]:
        return list(self.input)


class _ClassifyChatRequest(_ClassifyRequest, ChatPrompt):
    def neutral_values(self) -> NeutralValues:
        return {**super().neutral_values(), **ChatPrompt.neutral_values(self)}

    def prompts(self) -> list[Prompt]:
        return [self.chat()]


class ClassifierRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context

    async def classify(self, request: Request) -> Response:
        content, engine = await read_body(request), self._context.engine
        body = await parse_body(request, content, _parse)
        task_id = None if is_base_model(engine, body.model) else await find_task_id(engine, body.model)
        handle = handle_of(engine)
        jobs: list[Job] = []

        def prepare() -> "Generation":
            adds = not isinstance(body, _ClassifyTextRequest) or body.add_special_tokens
            jobs.extend(
                handle.make_classifications(
                    body.prompts(), task_id, "", body.cache_salt, body.adapter_digest, add_special_tokens=adds
                )
            )
            return jobs[0].generation

        await self._context.submit(prepare, len(content), task_id)
        handle.submit_jobs(jobs)
        release_body()
        with cancelling_at_disconnect(request.receive, [job.generation for job in jobs]):
            results = [await job.generation.classification_async() for job in jobs]
        return json_reply(_reply(body, results))


def _parse(values: object) -> _ClassifyRequest:
    is_chat = isinstance(values, dict) and values.get("messages") is not None
    return (_ClassifyChatRequest if is_chat else _ClassifyTextRequest).parse(values)


def _reply(body: _ClassifyRequest, results: list[Classification]) -> dict[str, Any]:
    """Describes the results. PEFT saves no names for the labels, so they get those that transformers makes up."""
    data = [
        {
            "index": index,
            "label": f"LABEL_{result.logits.index(max(result.logits))}",
            "probs": result.probabilities if body.use_activation else result.logits,
            "logits": result.logits,
            "num_classes": len(result.logits),
        }
        for index, result in enumerate(results)
    ]
    tokens = sum(result.usage.prompt_tokens for result in results)
    return {
        "id": f"classify-{secrets.token_hex(12)}",
        "object": "list",
        "created": int(time.time()),
        "model": body.model,
        "data": data,
        "usage": {
            "prompt_tokens": tokens,
            "completion_tokens": 0,
            "total_tokens": tokens,
            "prompt_tokens_details": {"cached_tokens": sum(result.usage.cached_prompt_tokens for result in results)},
        },
    }
