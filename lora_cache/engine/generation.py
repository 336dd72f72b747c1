"""The caller's end of a request."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lora_cache.engine.outputs.classification import classification_of
from lora_cache.errors import LoraCacheError
from lora_cache.messages import Classification, Completion, FinishReason, Usage
from lora_cache.step.result import Choice

if TYPE_CHECKING:
    from lora_cache.chat.reader import ReplyReader
    from lora_cache.engine.model import ServedModel
    from lora_cache.models.tokenizer import Tokenizer

Waiter = threading.Event | asyncio.Future[None]
_DIGEST_CHARACTERS = 12  # A system fingerprint has this much of the adapter's digest.


class Piece(NamedTuple):
    """What one sampled token adds to an answer."""

    adapter_digest: str
    choice: Choice | None  # None if the request generates nothing
    text: str
    prompt_scores: list[Choice] | None  # only in the first piece
    finish_reason: FinishReason | None  # this and `usage` are only in the last piece
    usage: Usage | None


class _Unread:
    """The pieces that the reader has not taken, joined as they come.

    Keeping an object for each token would make Python's garbage collector pause the engine.
    """

    def __init__(self, first: Piece) -> None:
        self._prompt_scores = first.prompt_scores or ()
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []

    def add(self, piece: Piece) -> None:
        self._digest, choice, text, _, self._finish_reason, self._usage = piece
        if choice is not None:
            self._texts.append(text)
            self._token_ids.append(choice.token_id)
            if choice.logprob is not None:
                self._logprobs.append(choice.logprob)
            if choice.top_logprobs is not None:
                self._top_logprobs.append(choice.top_logprobs)

    def completion(self, generation: "Generation") -> Completion:
        scores, model = self._prompt_scores, generation.model
        return Completion(
            text="".join(self._texts),
            token_ids=self._token_ids,
            logprobs=self._logprobs,
            top_logprobs=self._top_logprobs,
            finish_reason=self._finish_reason,
            usage=self._usage,
            adapter_digest=self._digest,
            system_fingerprint=model.system_fingerprint + (self._digest and f"-{self._digest[:_DIGEST_CHARACTERS]}"),
            prompt_logprobs=[score.logprob for score in scores if score.logprob is not None],
            prompt_top_logprobs=[score.top_logprobs for score in scores if score.top_logprobs is not None],
            index=generation.index,
            request_id=generation.call_id,
        )


class Generation:
    """A request under way, for one reader. Iterate over it, with `for` or `async for`, or wait for its result.

    The engine never waits for the reader: what it has not read is joined into one message. A reader that stops early
    cancels the request.
    """

    # It is the adapter's own. Like `prompt_ids`, it changes if the adapter is replaced before the request is accepted.
    tokenizer: "Tokenizer"
    index, call_id = 0, ""  # Each `Completion` repeats these, as its `index` and `request_id`.

    def __init__(
        self, request_id: int, model: "ServedModel", prompt_ids: list[int], cancel: Callable[[], None]
    ) -> None:
        self.request_id = request_id
        self.model = model
        self.prompt_ids = prompt_ids
        self.label_logits: list[float] = []  # A classifier's answer is put here before the request ends.
        self.reply_reader: ReplyReader | None = None  # It takes apart an answer that may have a thought or calls.
        self._cancel = cancel
        self._lock = threading.Lock()
        self._unread: _Unread | None = None
        self._error: LoraCacheError | None = None
        self._ended = False
        self._waiter: Waiter | None = None
        self._wants_whole = False

    def __iter__(self) -> Generator[Completion, None, None]:
        try:
            while (delta := self._read(whole=False)).finish_reason is None:
                yield delta
            yield delta
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncGenerator[Completion, None]:
        try:
            while (delta := await self._read_async(whole=False)).finish_reason is None:
                yield delta
            yield delta
        finally:
            self.cancel()

    def result(self) -> Completion:
        try:
            return self._read(whole=True)
        finally:
            self.cancel()

    async def result_async(self) -> Completion:
        try:
            return await self._read_async(whole=True)
        finally:
            self.cancel()

    def classification(self) -> Classification:
        """Waits for the answer to a request that `submit_classification` started."""
        ended = self.result()
        return classification_of(self.label_logits, ended)

    async def classification_async(self) -> Classification:
        ended = await self.result_async()
        return classification_of(self.label_logits, ended)

    def cancel(self) -> None:
        """Frees all that the request holds. Does nothing once it has ended."""
        if not self._ended:
            self._cancel()

    def _read(self, *, whole: bool) -> Completion:
        while (output := self._take(event := threading.Event(), whole)) is None:
            event.wait()
        return output

    async def _read_async(self, *, whole: bool) -> Completion:
        while (output := self._take(future := asyncio.get_running_loop().create_future(), whole)) is None:
            await future
        return output

    def _take(self, waiter: Waiter, whole: bool) -> Completion | None:
        """Returns what is unread. If that is not enough, returns None and keeps `waiter` to be woken later."""
        with self._lock:
            if self._error is not None and (whole or not self._unread):
                raise self._error
            if not self._ended and (whole or not self._unread):
                self._waiter, self._wants_whole = waiter, whole
                return None
            unread, self._unread = self._unread, None
        if unread is None:
            raise RuntimeError("this generation has already been read to its end")
        completion = unread.completion(self)
        return self.reply_reader.read(completion) if self.reply_reader else completion


class Generations:
    """The `n` answers to one prompt, read as a `Generation` is. Each piece's `index` says which answer it is of.

    The result is the list of the answers. If one of them fails, the others are cancelled.
    """

    def __init__(self, generations: Sequence[Generation]) -> None:
        self._generations = generations

    def __iter__(self) -> Generator[Completion, None, None]:
        with self._reading() as unfinished:
            while unfinished:
                yield from self._take(unfinished, event := threading.Event())
                if self._all_wait_for(unfinished, event):
                    event.wait()

    async def __aiter__(self) -> AsyncGenerator[Completion, None]:
        with self._reading() as unfinished:
            while unfinished:
                for delta in self._take(unfinished, future := asyncio.get_running_loop().create_future()):
                    yield delta
                if self._all_wait_for(unfinished, future):
                    await future

    def result(self) -> list[Completion]:
        with self._reading() as unfinished:
            return [generation.result() for generation in unfinished]

    async def result_async(self) -> list[Completion]:
        with self._reading() as unfinished:
            return [await generation.result_async() for generation in unfinished]

    def cancel(self) -> None:
        """Frees all that the request holds. Does nothing once it has ended."""
        for generation in self._generations:
            generation.cancel()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[list[Generation]]:
        try:
            yield list(self._generations)
        finally:
            self.cancel()

    @staticmethod
    def _take(unfinished: list[Generation], waiter: Waiter) -> Iterator[Completion]:
        """Gives what each answer has unread, and removes those that end. One that has nothing keeps the waiter."""
        for generation in list(unfinished):
            if delta := generation._take(waiter, whole=False):
                if delta.finish_reason:
                    unfinished.remove(generation)
                yield delta

    @staticmethod
    def _all_wait_for(unfinished: list[Generation], waiter: Waiter) -> bool:
        """Whether the reader may sleep, because the next piece of any answer would wake it."""
        return bool(unfinished) and all(generation._waiter is waiter for generation in unfinished)


class Outbox:
    """The engine's end of the generations. It wakes their readers together, when the engine does not need the GIL."""

    def __init__(self) -> None:
        self._waiters: list[Waiter] = []

    def send(self, generation: Generation, output: Piece | LoraCacheError) -> None:
        with generation._lock:
            if isinstance(output, Piece):
                generation._unread = unread = generation._unread or _Unread(output)
                unread.add(output)
                generation._ended = output.finish_reason is not None
            else:
                generation._error, generation._ended = output, True
            if generation._waiter is not None and (generation._ended or not generation._wants_whole):
                self._waiters.append(generation._waiter)
                generation._waiter = None

    def wake_readers(self) -> None:
        futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        for waiter in self._waiters:
            if isinstance(waiter, threading.Event):
                waiter.set()
            else:
                futures[waiter.get_loop()].append(waiter)
        self._waiters = []
        for loop, waiting in futures.items():
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                loop.call_soon_threadsafe(_resolve, waiting)


def _resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
