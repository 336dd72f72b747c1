"""One request to generate or classify, as both clients send it and read its answers."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lora_cache import wire
from lora_cache.client.common import Target, too_old
from lora_cache.messages import Completion, Prompt, Sampling, deadline_seconds
from lora_cache.v1 import lora_cache_pb2 as pb
from lora_cache.validation import REQUEST_ID_HEADER, check_choices, check_request_id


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

    def checked(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        """Checks each response as it comes, so that the base model's answer never passes for an adapter's."""
        if self._is_by_name and not response.adapter_digest:
            raise too_old("an adapter's name in place of its id")
        if response.finish_reason:
            self._ended_answers += 1
        return response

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
