"""Triton Inference Server's `generate` routes. Each member of their JSON is one of the tensors in `server.kserve`."""

import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

import numpy as np
from starlette.requests import Request
from starlette.types import ASGIApp

from lora_cache.errors import InvalidArgumentError
from lora_cache.validation import check_integer, check_text
from server.context import ServerContext
from server.http.body import parse_body, read_body
from server.http.replies import json_reply, to_json
from server.http.streams import EventStream, cancelling_at_disconnect
from server.kserve.answer import Answer, Outputs
from server.kserve.exchange import MAX_ID_CHARACTERS
from server.kserve.models import VERSION, Model, Spec, find_model
from server.kserve.request import read_request
from server.kserve.tensors import MAX_INPUTS, Array
from server.limits import release_body

if TYPE_CHECKING:
    from lora_cache.engine.generation import Generation

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")


class GenerateRoutes:
    def __init__(self, context: ServerContext) -> None:
        self._context = context

    async def generate(self, request: Request) -> ASGIApp:
        labels, answer = await self._start(request, on_stream=False)
        with cancelling_at_disconnect(request.receive, [answer.generation]):
            (outputs,) = [outputs async for outputs, _ in answer.outputs()]
        return json_reply(labels | _members(outputs))

    async def generate_stream(self, request: Request) -> ASGIApp:
        labels, answer = await self._start(request, on_stream=True)

        async def events() -> AsyncGenerator[str, None]:
            async with contextlib.aclosing(answer.outputs()) as responses:
                async for outputs, _ in responses:
                    yield f"data: {to_json(labels | _members(outputs))}\n\n"

        return EventStream(events(), [answer.generation])

    async def _start(self, request: Request, *, on_stream: bool) -> tuple[dict[str, str], Answer]:
        """Submits the request, and returns the members that every response repeats, and the answer."""
        context, engine = self._context, self._context.engine
        model = find_model(request.path_params["name"], request.path_params.get("version", ""))
        body = await read_body(request)
        labels, inputs = await parse_body(request, body, lambda values: _parse(model, values))
        task_id = check_integer("lora_task_id", inputs["lora_task_id"].item(0)) if "lora_task_id" in inputs else None
        answers: list[Answer] = []

        def submit() -> "Generation":
            asked = read_request(model, inputs, [], engine, excludes_input=context.options.exclude_input_in_output)
            if asked.streaming and not on_stream:
                raise InvalidArgumentError("streaming needs /generate_stream: /generate has one response")
            generation = asked.submit(engine)
            answers.append(Answer(asked, generation))
            return generation

        await context.submit(submit, len(body), task_id)
        release_body()
        return labels, answers[0]


def _parse(model: Model, body: object) -> tuple[dict[str, str], dict[str, Array]]:
    """Returns the responses' labels and the inputs. An input may stand at the top level or under `parameters`."""
    if not isinstance(body, dict) or not isinstance(nested := body.pop("parameters", None) or {}, dict):
        raise InvalidArgumentError("the body and its parameters must be JSON objects")
    labels = {"model_name": model.name, "model_version": VERSION}
    if (request_id := body.pop("id", None)) is not None:
        if len(check_text("id", request_id)) > MAX_ID_CHARACTERS:
            raise InvalidArgumentError(f"a request's id may have {MAX_ID_CHARACTERS:,} characters")
        labels["id"] = request_id
    if len(body) + len(nested) > MAX_INPUTS:
        raise InvalidArgumentError(f"the request has {len(body) + len(nested):,} inputs; the limit is {MAX_INPUTS}")
    if twice := [name for name in body.keys() & nested.keys() if body[name] != nested[name]]:
        raise InvalidArgumentError(f"the input {min(twice)!r:.80} has one value at the top and another in parameters")
    given = {name: value for name, value in (body | nested).items() if value not in (None, [])}
    if given.keys() & {"lora_weights", "lora_config"}:
        raise InvalidArgumentError("JSON cannot carry lora_weights: upload the adapter, and send only its lora_task_id")
    if given.get("stop", False) is not False:
        raise InvalidArgumentError("the input 'stop' is for gRPC: send stop_words, or close the connection to cancel")
    return labels, {name: _tensor(name, value, model.inputs.get(name)) for name, value in given.items()}


def _tensor(name: str, value: object, spec: Spec | None) -> Array:
    """Turns a value, or a flat array of them, into a tensor with as much of the input's shape as it fits."""
    items: list[Any] = value if isinstance(value, list) else [value]
    kinds = set(map(type, items))
    if kinds == {str}:
        array = np.array([check_text(name, item).encode() for item in items], object)
    elif not (kinds == {bool} or kinds <= {int, float}) or (array := np.array(items)).dtype == object:
        raise InvalidArgumentError(
            f"the input {name!r:.80} must be text, a 64-bit number, true or false, or a flat array of one of them"
        )
    with contextlib.suppress(ValueError):  # If the shape does not fit, `read_request` says so.
        return array.reshape((1, *spec.dims) if spec and -1 in spec.dims else (-1, 1))
    return array


def _members(outputs: Outputs) -> dict[str, Any]:
    """Writes each tensor as Triton Inference Server does: as a flat array, or without one if it has one value."""
    flat = {name: [value] if isinstance(value, str) else np.ravel(value).tolist() for name, value in outputs.items()}
    return {name: values[0] if len(values) == 1 else values for name, values in flat.items()}
