"""The limits that the fronts apply to requests before the engine sees them, and the share of open files each gets."""

import asyncio
import resource
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from lora_cache.engine import handle_of
from lora_cache.errors import DeadlineExceededError, ResourceExhaustedError
from lora_cache.units import MIB, format_bytes
from server.caller import current_tenant

if TYPE_CHECKING:
    from lora_cache import Engine

BODY_SECONDS = 60
# A body up to this size is parsed on the event loop, and is never refused for the sake of other bodies.
SMALL_BODY_BYTES = 64 << 10
MAX_HELD_BODY_BYTES = 256 * MIB
_SPARE_ITEMS = 1 << 16  # This leaves room for an adapter's added tokens, and for the rest of a request.
_KEPT_FILES = 384  # These are for 256 uploads, the adapter store, and the process's own files.


@asynccontextmanager
async def body_time_limit() -> AsyncIterator[None]:
    """Ends a request whose body or message takes too long to arrive."""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            yield
    except TimeoutError:
        raise DeadlineExceededError(f"the body did not arrive within {BODY_SECONDS} seconds") from None


class BodyBudget:
    """Bounds the bytes of all the large requests that have begun to arrive, and that the engine does not have yet."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self.bytes_by_tenant: Counter[str] = Counter()

    @contextmanager
    def claim(self) -> Iterator["BodyClaim"]:
        """Opens the claim of the current call, which `current_claim` then returns."""
        current_claim.set(claim := BodyClaim(self))
        try:
            yield claim
        finally:
            claim.resize(0)


class BodyClaim:
    """One request's part of the budget."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget, self._bytes, self._tenant = budget, 0, ""

    def resize(self, size_bytes: int) -> None:
        """Counts the request at this size, or raises if there is no room. A tenant must leave as much as it holds."""
        budget, growth = self._budget, max(0, size_bytes - SMALL_BODY_BYTES) - self._bytes
        if not self._bytes:
            self._tenant = current_tenant.get("")
        free_bytes = MAX_HELD_BODY_BYTES - budget.held_bytes - growth
        if growth > 0 and self._tenant and budget.bytes_by_tenant[self._tenant] + growth > free_bytes:
            raise ResourceExhaustedError("this tenant may send no more large requests at once: retry later")
        if growth > 0 and free_bytes < 0:
            raise ResourceExhaustedError(
                f"the large requests that are arriving take {format_bytes(MAX_HELD_BODY_BYTES)} together, "
                "which is the limit: retry later"
            )
        budget.held_bytes += growth
        budget.bytes_by_tenant[self._tenant] += growth
        self._bytes += growth


current_claim: ContextVar[BodyClaim] = ContextVar("current_claim")


def release_body() -> None:
    """Takes the current call's request out of the budget. Call it once the engine's queue counts the request."""
    if claim := current_claim.get(None):
        claim.resize(0)


class RequestSizes(NamedTuple):
    """Rough bounds on a request that any served model could accept. They refuse a huge one before it is decoded.

    The engine makes the exact checks. The defaults are for a Ray front, which has no model.
    """

    max_model_len: int = 1 << 20
    vocab_size: int = 1 << 18

    @classmethod
    def of(cls, engine: "Engine | None") -> "RequestSizes":
        if engine is None:
            return cls()
        models = handle_of(engine).models
        longest = max(model.stats.max_model_len for model in models)
        return cls(longest, max(model.checkpoint.spec.vocab_size for model in models))

    @property
    def json_strings(self) -> int:
        """The most strings and keys in a JSON body. A chat's message has four, and a bias has one."""
        return 4 * self.max_model_len + self.vocab_size + _SPARE_ITEMS

    @property
    def list_items(self) -> int:
        """The most items in one list or map of a gRPC message."""
        return self.max_model_len + self.vocab_size + _SPARE_ITEMS

    @property
    def message_bytes(self) -> int:
        """The size of a gRPC message with the longest chat, and with every token biased, allowed and a stop."""
        return max(8 * MIB, 48 * self.max_model_len + 28 * self.vocab_size + MIB)

    def describe(self) -> str:
        return (
            f"a prompt or chat may have {self.max_model_len:,} tokens (--max-model-len), "
            f"and logit_bias an entry for each of the {self.vocab_size:,} in the vocabulary"
        )


class ConnectionLimits(NamedTuple):
    http: int
    grpc: int

    @classmethod
    def from_open_files(cls) -> "ConnectionLimits":
        """Divides the process's limit on open files. HTTP gets more, because it needs a connection for each request."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = 1 << 20 if files == resource.RLIM_INFINITY else files
        spare = max(files - _KEPT_FILES, files // 2)
        return cls(http=spare - spare // 4, grpc=spare // 4)
