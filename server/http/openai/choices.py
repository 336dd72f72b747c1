"""Writes what one generation gives as one of a reply's `choices`, in the shape of a completion or of a chat."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from lora_cache.messages import Completion, Prompt
from server.http.openai import logprobs
from server.http.openai.requests import CompletionRequest, GenerationRequest
from server.http.openai.spelling import Spelling, TextCursor, offsets_in_decoded, offsets_in_text

if TYPE_CHECKING:
    from lora_cache.engine.generation import Generation
    from lora_cache.models.tokenizer import Tokenizer


class Choice:
    """One answer to one prompt. It is described either whole, or a delta at a time and in order."""

    # The start of the reply's `id`, and the `object` of a whole reply and of a stream's event.
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(
        self,
        index: int,
        request: GenerationRequest,
        prompt: Prompt,
        generation: "Generation",
        spellings: Callable[["Tokenizer"], Spelling],
    ) -> None:
        self.index, self.generation = index, generation
        self.output_tokens = self.cached_tokens = 0
        self.system_fingerprint = ""
        self.has_begun = False
        self._request, self._prompt, self._spellings = request, prompt, spellings

    @cached_property
    def _spelling(self) -> Spelling:
        spelling = self._spellings(self.generation.tokenizer)
        return spelling.by_id() if self._request.return_tokens_as_token_ids else spelling

    def count(self, delta: Completion) -> None:
        """Adds a delta to the choice's usage."""
        self.output_tokens += len(delta.token_ids)
        self.system_fingerprint = delta.system_fingerprint
        if delta.usage:
            self.cached_tokens = delta.usage.cached_prompt_tokens

    def describe(self, delta: Completion) -> dict[str, Any]:
        described = {"index": self.index, **self._content(delta), "finish_reason": delta.finish_reason}
        if self._request.return_token_ids:
            described["token_ids"] = delta.token_ids
            if not self.has_begun:
                described["prompt_token_ids"] = self.generation.prompt_ids
        self.has_begun = True
        return described

    def opening(self, first_delta: Completion) -> Completion | None:
        """Returns a delta that a stream must send before the first one, if there is any."""
        return None

    def reply_fields(self, first_delta: Completion) -> dict[str, Any]:
        """Returns the fields that this choice adds to the top level of the reply, or of its first event."""
        return {}

    def _content(self, delta: Completion) -> dict[str, Any]:
        raise NotImplementedError

    def _prompt_logprobs(self, first_delta: Completion) -> dict[str, Any]:
        if (alternatives := self._request.prompt_logprobs) is None:
            return {}
        scores = logprobs.prompt_scores(self.generation.prompt_ids, first_delta, alternatives)
        return {"prompt_logprobs": logprobs.for_prompt(self._spelling, scores)}


class CompletionChoice(Choice):
    id_prefix, whole_object, event_object = "cmpl-", "text_completion", "text_completion"
    _request: CompletionRequest

    def _content(self, delta: Completion) -> dict[str, Any]:
        if self.has_begun:
            return {"text": delta.text, "logprobs": self._logprobs(delta, with_prompt=False)}
        echoes = self._request.echoes_prompt
        echo = self._prompt_text() if echoes else ""
        self._cursor = TextCursor(len(echo))
        content = {"text": echo + delta.text, "logprobs": self._logprobs(delta, with_prompt=echoes)}
        return content | self._prompt_logprobs(delta)

    def _logprobs(self, delta: Completion, *, with_prompt: bool) -> dict[str, Any] | None:
        if (alternatives := self._request.alternatives) is None:
            return None
        scores = logprobs.answer_scores(delta, alternatives)
        tokens, skips = map(self._spelling.token, delta.token_ids), self._request.skip_special_tokens
        offsets = [self._cursor.advance(b"" if token.is_special and skips else token.utf8) for token in tokens]
        if not with_prompt:
            return logprobs.for_completion(self._spelling, scores, offsets)
        prompt_ids = self.generation.prompt_ids
        scores = logprobs.prompt_scores(prompt_ids, delta, alternatives) + scores
        return logprobs.for_completion(self._spelling, scores, self._prompt_offsets() + offsets, prompt_ids[:1])

    def _prompt_text(self) -> str:
        if isinstance(self._prompt, str) and not self._request.truncate_prompt_tokens:
            return self._prompt
        return self._spelling.tokenizer.decode(self.generation.prompt_ids, skip_special_tokens=False)

    def _prompt_offsets(self) -> list[int]:
        if isinstance(self._prompt, str) and not self._request.truncate_prompt_tokens:
            adds = self._request.add_special_tokens
            return offsets_in_text(self._spelling.tokenizer, self._prompt, add_special_tokens=adds)
        return offsets_in_decoded(self._spelling, self.generation.prompt_ids)


class ChatChoice(Choice):
    id_prefix, whole_object, event_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _calls_given = 0

    def opening(self, first_delta: Completion) -> Completion:
        # In a choice's first event, OpenAI's client overlooks a finish reason, and counts log-probabilities twice.
        return Completion(
            system_fingerprint=first_delta.system_fingerprint,
            prompt_logprobs=first_delta.prompt_logprobs,
            prompt_top_logprobs=first_delta.prompt_top_logprobs,
        )

    def reply_fields(self, first_delta: Completion) -> dict[str, Any]:
        # A chat has only one prompt, so vLLM gives its tokens and log-probabilities once, beside the choices.
        if self.index:
            return {}
        token_ids = {"prompt_token_ids": self.generation.prompt_ids} if self._request.return_token_ids else {}
        return token_ids | self._prompt_logprobs(first_delta)

    def _content(self, delta: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {} if self.has_begun else {"role": "assistant"}
        message["content"] = delta.text or (None if delta.tool_calls else "")
        if delta.reasoning:  # Clients know it by one name or the other.
            message["reasoning_content"] = message["reasoning"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = calls = delta.message()["tool_calls"]
            if self._request.stream:
                message["tool_calls"] = [
                    {"index": index, **call} for index, call in enumerate(calls, self._calls_given)
                ]
                self._calls_given += len(calls)
        return {"delta" if self._request.stream else "message": message, "logprobs": self._logprobs(delta)}

    def _logprobs(self, delta: Completion) -> dict[str, Any] | None:
        if (alternatives := self._request.alternatives) is None:
            return None
        return logprobs.for_chat(self._spelling, logprobs.answer_scores(delta, alternatives))
