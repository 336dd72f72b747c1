"""One request to generate or classify, as both clients send it and read its answers."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lora_cache import wire
from lora_cache.client.common import Target, too_old
from lora_cache.messages import Chat, Completion, Prompt, Sampling, deadline_seconds
from lora_cache.v1 import lora_cache_pb2 as pb
from lora_cache.validation import REQUEST_ID_HEADER, check_choices, check_request_id

# The fields of `Sampling` and `Chat` that every release has taken. Only later ones send a `system_fingerprint`.
_ALWAYS_TAKEN = {
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "seed", "stop", "stop_token_ids", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprobs", "top_logprobs", "logit_bias"),
    "messages",
}


class Request:
    """Send `message` with the keywords in `options`, and give the responses to `decode` or `join`."""

    def __init__(
        self,
        target: Target,
        prompt: Prompt,
        adapter: int | str | None,
        sampling: Sampling | None,
        model: str,
        cache_salt: str,
        timeout: float | None,
        digest: str,
        n: int | None,
        request_id: str,
    ) -> None:
        self.message = wire.encode_request(prompt, adapter, sampling, model, cache_salt, digest)
        self.message.n = 0 if n is None else check_choices(n)
        # The id is chosen here and not by the server, so that a call that never gets an answer has one too.
        self.id = check_request_id(request_id) or os.urandom(16).hex()
        metadata = (*target.metadata, (REQUEST_ID_HEADER, self.id))
        self.options: dict[str, Any] = {"timeout": deadline_seconds(timeout), "metadata": metadata}
        self._is_by_name, self._ended_answers = isinstance(adapter, str), 0
        self._prompt, self._sampling = prompt, sampling

    def checked(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        """Checks each response as it comes, so that an answer to less than was asked never passes for the right one."""
        if self._is_by_name and not response.adapter_digest:
            raise too_old("an adapter's name in place of its id")
        if not response.system_fingerprint and (settings := self._later_settings()):
            raise too_old(", ".join(settings))
        if response.finish_reason:
            self._ended_answers += 1
        return response

    def _later_settings(self) -> list[str]:
        """Names what the request sets that a server of the first release would pass over."""
        chat = self._prompt if isinstance(self._prompt, Chat) else Chat(())
        given = vars(self._sampling or Sampling()) | vars(chat) | {"add_generation_prompt": chat.opens_answer}
        defaults = vars(Sampling()) | vars(Chat((), add_generation_prompt=True))
        names = [name for name in given if name not in _ALWAYS_TAKEN and (given[name] or 0) != (defaults[name] or 0)]
        return names + ["adapter_digest"] * bool(self.message.adapter_digest)

    def check_end(self) -> None:
        if self._ended_answers < self.message.n:
            raise too_old("n")

    def decode(self, response: pb.GenerateResponse) -> Completion:
        return wire.decode_completion(response, self.id)

    def join(self, responses: Sequence[pb.GenerateResponse]) -> Any:
        """Joins a stream's messages into the whole answer or, if the request has an `n`, the list of them."""
        if not responses:
            raise RuntimeError("this generation has already been read to its end")
        by_index = defaultdict(list)
        for response in responses:
            by_index[response.index].append(response)
        answers = [self._join_answer(by_index[index]) for index in range(self.message.n or 1)]
        return answers if self.message.n else answers[0]

    def _join_answer(self, deltas: Sequence[pb.GenerateResponse]) -> Completion:
        """Protobuf's merge appends lists, but the texts must be joined here."""
        whole = pb.GenerateResponse()
        for delta in deltas:
            whole.MergeFrom(delta)
        text, reasoning = "".join(each.text for each in deltas), "".join(each.reasoning for each in deltas)
        return replace(self.decode(whole), text=text, reasoning=reasoning)
