"""Works out what has limited throughput over the last few seconds."""

from collections import Counter, deque
from enum import Enum, auto

from lora_cache.messages import Bottleneck
from lora_cache.step.limits import BatchLimits

WINDOW_SECONDS = 3.0
_BUCKET_SECONDS = 0.25
SHORTEST_STEP_SECONDS = 1e-6  # so that a step counts even if the clock did not tick


class StepBottleneck(Enum):
    """Why one step did no more than it did."""

    DEVICE_BYTES = auto()
    WATERMARK = auto()
    BATCH_SIZE = auto()
    BATCH_TOKENS = auto()
    OUTPUT_ROWS = auto()
    BUSY = auto()
    COPIES = auto()
    DISK = auto()
    FEW_REQUESTS = auto()


_VERDICTS = {
    StepBottleneck.DEVICE_BYTES: (
        Bottleneck.DEVICE_CACHE,
        "Requests waited or were preempted for room in the device tier {share}. Raise --device-cache{unpin}.",
    ),
    StepBottleneck.WATERMARK: (
        Bottleneck.DEVICE_CACHE,
        "Requests that would have fitted waited for the watermark {share}. Lower --watermark or raise --device-cache.",
    ),
    StepBottleneck.BATCH_SIZE: (
        Bottleneck.BATCH_LIMIT,
        "Requests waited behind a full batch of {limits.max_batch_size} {share}. Raise --max-batch-size.",
    ),
    StepBottleneck.BATCH_TOKENS: (
        Bottleneck.COMPUTE,
        "Steps computed their full {limits.max_batch_tokens} tokens {share}. A faster "
        "--device would help, and a higher --max-batch-tokens may.",
    ),
    StepBottleneck.OUTPUT_ROWS: (
        Bottleneck.BATCH_LIMIT,
        "Prompts waited to be scored, at {limits.max_output_rows} tokens a step, {share}. Raise --max-batch-size.",
    ),
    StepBottleneck.BUSY: (
        Bottleneck.COMPUTE,
        "Enough requests ran to keep the device busy, and none waited, {share}. A faster --device would help.",
    ),
    StepBottleneck.COPIES: (
        Bottleneck.ADAPTER_LOADING,
        "Most requests were waiting for adapters or KV to cross between the tiers {share}. Raise --device-cache, or "
        "pin the busiest adapters.",
    ),
    StepBottleneck.DISK: (
        Bottleneck.ADAPTER_LOADING,
        "Most requests were waiting for adapters to come from the store {share}. Raise --host-cache, or pin the "
        "busiest adapters.",
    ),
    StepBottleneck.FEW_REQUESTS: (
        Bottleneck.LOW_CONCURRENCY,
        "Low concurrency: too few requests ran to fill a batch, and none waited, {share}. "
        "Send more requests at once. To answer each one sooner, try --speculate and "
        "--quantize.",
    ),
}


class Diagnosis:
    """Weighs each step's limit by how long the step took."""

    def __init__(self, limits: BatchLimits, busy_rows: int) -> None:
        self.bottleneck: StepBottleneck | None = None  # of the step under way
        self._step_began = 0.0
        self._limits = limits
        self._busy_rows = max(2, min(busy_rows, -(-limits.max_batch_size // 2)))
        self._buckets: deque[tuple[float, dict[StepBottleneck, float]]] = deque(
            maxlen=int(WINDOW_SECONDS / _BUCKET_SECONDS) + 1
        )

    def of_batch(self, tokens: int, output_rows: int, *, ready: int, running: int, on_disk: int) -> StepBottleneck:
        """Returns what limited a step that kept nobody waiting for room, from its size and the counts of requests."""
        if tokens == self._limits.max_batch_tokens:
            return StepBottleneck.BATCH_TOKENS
        if on_disk > running:
            return StepBottleneck.DISK
        if 2 * ready <= running:
            return StepBottleneck.COPIES
        return StepBottleneck.BUSY if max(ready, output_rows) >= self._busy_rows else StepBottleneck.FEW_REQUESTS

    def record(self, now: float) -> None:
        """Charges the time since the last call to `bottleneck`, and clears that."""
        if limit := self.bottleneck:
            if not self._buckets or now - self._buckets[-1][0] >= _BUCKET_SECONDS:
                self._buckets.append((now, {}))
            seconds = self._buckets[-1][1]
            seconds[limit] = seconds.get(limit, 0.0) + max(now - self._step_began, SHORTEST_STEP_SECONDS)
        self.bottleneck, self._step_began = None, now

    def verdict(self, now: float, *, has_requests: bool, explicit_pin_bytes: int) -> tuple[Bottleneck, str]:
        seconds: Counter[StepBottleneck] = Counter()
        for at, bucket in self._buckets:
            if now - at <= WINDOW_SECONDS:
                seconds.update(bucket)
        if not seconds:
            if has_requests:
                return Bottleneck.LOW_CONCURRENCY, "Requests have only just arrived; nothing has limited them yet."
            return Bottleneck.IDLE, f"No request has run in the last {WINDOW_SECONDS:g} seconds."
        [(limit, its_seconds)] = seconds.most_common(1)
        bottleneck, advice = _VERDICTS[limit]
        return bottleneck, advice.format(
            share=f"for {its_seconds / seconds.total():.0%} of recent step time",
            unpin=f", or unpin adapters, which hold {explicit_pin_bytes} bytes of it" if explicit_pin_bytes else "",
            limits=self._limits,
        )
