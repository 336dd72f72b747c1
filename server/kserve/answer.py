"""Turns a generation into the tensors that TensorRT-LLM would send."""

import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from lora_cache.errors import NotFoundError, RequestCancelledError
from lora_cache.messages import Completion, FinishReason
from lora_cache.models.detokenizer import Detokenizer
from server.kserve.request import Request

if TYPE_CHECKING:
    from lora_cache.engine.generation import Generation

Outputs = dict[str, Any]  # Each tensor is nested lists of numbers, or one string.

# Clients match this text word for word.
_MISS = "LoRA task {} not found in cache. Please send LoRA weights with request"


class Answer:
    """The responses to one request. Unlike the engine, TensorRT-LLM leaves the end token out and keeps a stop word."""

    def __init__(self, request: Request, generation: "Generation") -> None:
        self._request, self.generation, self._decode = request, generation, generation.tokenizer.decode
        sampling = request.sampling
        eos_ids = generation.model.checkpoint.eos_token_ids | generation.tokenizer.end_token_ids
        self._end_ids = sampling.stop_token_ids if sampling.ignore_eos else eos_ids
        has_text_to_redo = "text_output" in request.outputs and (sampling.stop or request.stop_sequences)
        self._detokenizer = Detokenizer(self._decode, generation.prompt_ids) if has_text_to_redo else None
        self._token_ids: list[int] = []
        self._sent_tokens = 0
        self._total_logprob = 0.0
        self._unsent_logprobs: list[float] = []
        self._unsent_text = ""

    async def outputs(self) -> AsyncGenerator[tuple[Outputs, bool], None]:
        """Yields each response's outputs, and whether it is the last. A stopped request ends with what it has."""
        generation, request = self.generation, self._request
        try:
            if not (request.streaming or request.stop_sequences):
                with contextlib.suppress(RequestCancelledError):  # If it is stopped, its tokens are read below.
                    self._add(await generation.result_async())
                    yield self._take_outputs(), True
                    return
            with contextlib.suppress(RequestCancelledError):
                async with contextlib.aclosing(generation.__aiter__()) as deltas:
                    async for delta in deltas:
                        if self._add(delta):
                            break
                        if request.streaming:
                            yield self._take_outputs(), False
        except NotFoundError:
            if request.adapter_digest:  # Sending the weights would replace the current version.
                raise
            raise NotFoundError(_MISS.format(request.lora_task_id)) from None
        yield self._take_outputs(), True

    def _add(self, delta: Completion) -> bool:
        """Takes in a delta, and returns whether the answer is over."""
        new_ids, over = delta.token_ids, delta.finish_reason is not None
        if delta.finish_reason is FinishReason.STOP and new_ids[-1] in self._end_ids:
            new_ids = new_ids[:-1]
        for count, token_id in enumerate(new_ids, 1):
            self._token_ids.append(token_id)
            stops = (stop for stop in self._request.stop_sequences if stop[-1] == token_id)
            if any(self._token_ids[-len(stop) :] == stop for stop in stops):
                new_ids, over = new_ids[:count], True
                break
        self._unsent_logprobs += delta.logprobs[: len(new_ids)]
        if detokenizer := self._detokenizer:
            self._unsent_text += "".join(map(detokenizer.push, new_ids)) + (detokenizer.flush() if over else "")
        else:
            self._unsent_text += delta.text
        return over

    def _take_outputs(self) -> Outputs:
        prompt_ids, new_ids = self.generation.prompt_ids, self._token_ids[self._sent_tokens :]
        repeated_ids = prompt_ids if self._request.includes_prompt else []
        self._total_logprob += sum(self._unsent_logprobs)
        values: Outputs = {
            "text_output": (self._decode(repeated_ids) if repeated_ids else "") + self._unsent_text,
            "output_ids": [[repeated_ids + new_ids]],
            "sequence_length": [[len(repeated_ids) + len(new_ids)]],
            "cum_log_probs": [[self._total_logprob]],
            "output_log_probs": [[self._unsent_logprobs]],
            "num_input_tokens": [[len(prompt_ids)]],
            "num_output_tokens": [[len(new_ids)]],
            "batch_index": [[0]],
            "sequence_index": [[0]],
        }
        self._sent_tokens, self._unsent_logprobs, self._unsent_text = len(self._token_ids), [], ""
        return {name: values[name] for name in self._request.outputs}
