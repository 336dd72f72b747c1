"""Handles one inference request, from its message to its last response."""

import contextlib
import hashlib
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING

from cachetools import LRUCache

from lora_cache.adapters.files import tensorrt_files
from lora_cache.engine import handle_of
from lora_cache.errors import InvalidArgumentError
from lora_cache.wire import MAX_REQUEST_BYTES
from server.context import ServerContext
from server.kserve import kserve_pb2 as pb
from server.kserve.answer import Answer
from server.kserve.models import VERSION, Model, find_model
from server.kserve.request import Request, read_request, wanted_outputs
from server.kserve.tensors import TOO_LARGE, Array, add_output, parse_request, read_inputs
from server.limits import SMALL_BODY_BYTES, release_body

if TYPE_CHECKING:
    from lora_cache import Engine
    from lora_cache.engine.generation import Generation

MAX_ID_CHARACTERS = 1024  # The id is limited because every response repeats it.
_REMEMBERED_WEIGHTS = 16_384


class SharedState:
    """The state that all KServe requests share: the requests under way, and the weights that were sent before."""

    def __init__(self, context: ServerContext) -> None:
        self.context = context
        # Clients choose ids such as "1", so a stop reaches only the requests that came from its tenant and host.
        self.by_host_and_id: dict[tuple[str, str, str], set[Exchange]] = {}
        self._digests_by_hash: LRUCache[bytes, str] = LRUCache(_REMEMBERED_WEIGHTS)
        self._lock = threading.Lock()

    def submit_with_weights(self, engine: "Engine", request: Request, weights: Array, table: Array) -> "Generation":
        """Submits a request that carries its weights. Weights that were sent before are hashed, but not converted."""
        hashed = hashlib.sha256(repr([(array.dtype.str, array.shape) for array in (weights, table)]).encode())
        for array in (weights, table):
            hashed.update(array.reshape(-1).view("u1").data)
        with self._lock:
            digest = self._digests_by_hash.get(hashed.digest())
        assert request.lora_task_id is not None
        generation, digest = handle_of(engine).submit_with_adapter(
            request.prompt, request.sampling, request.lora_task_id, tensorrt_files(weights, table), digest
        )
        with self._lock:
            self._digests_by_hash[hashed.digest()] = digest
        return generation


class Exchange:
    def __init__(self, shared: SharedState, message: bytes, authorization: str | None, peer: str) -> None:
        self._shared, self._message, self._authorization = shared, message, authorization
        self._host = peer.rpartition(":")[0]
        self._header = pb.InferResponse()
        self._wants_empty_final = False
        self._generation: Generation | None = None
        self._stopped = False

    async def responses(self, on_start: Callable[[], None] | None) -> AsyncGenerator[pb.InferResponse, None]:
        """Yields the request's responses.

        A streaming call passes `on_start`, which is called once the engine has the request. A unary call passes None,
        and gets one response.
        """
        with contextlib.ExitStack() as held:
            answer = await self._start(held, on_stream=on_start is not None)
            if on_start:
                on_start()
            if answer:
                async with contextlib.aclosing(answer.outputs()) as responses:
                    async for outputs, last in responses:
                        response = pb.InferResponse()
                        for name, values in outputs.items():
                            add_output(response, name, self._request.outputs[name].datatype, values)
                        yield self.labelled(response, final=last and not self._wants_empty_final)
            if answer is None or self._wants_empty_final:
                yield self.labelled(pb.InferResponse(), final=True)

    def labelled(self, response: pb.InferResponse, *, final: bool) -> pb.InferResponse:
        response.MergeFrom(self._header)
        response.parameters["triton_final_response"].bool_param = final
        return response

    def stop(self) -> None:
        self._stopped = True
        if self._generation:
            self._generation.cancel()

    async def _start(self, held: contextlib.ExitStack, *, on_stream: bool) -> Answer | None:
        """Submits the request and returns its answer, or returns None if the message only stops another request.

        Nothing of the message outlives this call, because the message may be very large.
        """
        context, message_bytes = self._shared.context, len(self._message)
        if message_bytes <= SMALL_BODY_BYTES:
            model, inputs, wanted = self._read_message(on_stream)
        else:
            # Weights may be larger than the whole budget, so no message counts for more than a request without them.
            held.enter_context(context.bodies.claim()).resize(min(message_bytes, MAX_REQUEST_BYTES))
            model, inputs, wanted = await context.run_codec(lambda: self._read_message(on_stream))
        tenant = context.access.check(self._authorization, admin=False)
        key, by_key = (tenant, self._host, self._header.id), self._shared.by_host_and_id
        if "stop" in inputs and inputs["stop"].dtype == bool and inputs["stop"].any():
            if not self._header.id:
                raise InvalidArgumentError("a stop needs the id of the request that it is for")
            for exchange in by_key.get(key, ()):
                exchange.stop()
            return None
        uploads = "lora_weights" in inputs
        if message_bytes - (inputs["lora_weights"].nbytes if uploads else 0) > MAX_REQUEST_BYTES:
            raise InvalidArgumentError(TOO_LARGE)
        engine = held.enter_context(context.call(self._authorization, admin=uploads))
        by_key.setdefault(key, set()).add(self)
        held.callback(self._end, key)

        def submit() -> "Generation":
            excludes_input = context.options.exclude_input_in_output
            self._request = read_request(model, inputs, wanted, engine, excludes_input=excludes_input)
            if self._request.streaming and not on_stream:
                raise InvalidArgumentError("streaming needs ModelStreamInfer: ModelInfer has one response")
            self._generation = generation = self._submit(engine, self._request, inputs)
            if self._stopped:  # The stop came while this thread was submitting.
                generation.cancel()
            return generation

        # The inputs have not been checked yet, so this may be of any type.
        task_id = next(inputs["lora_task_id"].flat, None) if "lora_task_id" in inputs else None
        task_id = int(task_id) if isinstance(task_id, Integral) else None
        generation = await (context.run_upload(submit) if uploads else context.submit(submit, message_bytes, task_id))
        release_body()
        return Answer(self._request, generation)

    def _read_message(self, on_stream: bool) -> tuple[Model, dict[str, Array], list[str]]:
        encoded, self._message = self._message, b""
        message, raw_contents = parse_request(encoded)
        if len(message.id) > MAX_ID_CHARACTERS:
            raise InvalidArgumentError(f"a request's id may have {MAX_ID_CHARACTERS:,} characters")
        self._header.id = message.id
        model = find_model(message.model_name, message.model_version)
        self._header.model_name, self._header.model_version = model.name, VERSION
        self._wants_empty_final = on_stream and message.parameters["triton_enable_empty_final_response"].bool_param
        return model, read_inputs(message.inputs, raw_contents), wanted_outputs(message)

    def _submit(self, engine: "Engine", request: Request, inputs: Mapping[str, Array]) -> "Generation":
        if "lora_weights" in inputs:
            return self._shared.submit_with_weights(engine, request, inputs["lora_weights"], inputs["lora_config"])
        return request.submit(engine)

    def _end(self, key: tuple[str, str, str]) -> None:
        self.stop()
        by_key = self._shared.by_host_and_id
        by_key[key].remove(self)
        if not by_key[key]:
            del by_key[key]
