"""Decides which requests run in each step, and which wait or give way."""

from bisect import insort
from collections.abc import Sequence
from operator import attrgetter

from kv.entry import Entry
from kv.pool import Outcome, Pool, unpinned_bytes
from kv.transfers import Copy, Transfers
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.version import AdapterVersion
from lora_cache.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from lora_cache.messages import CacheStats, ModelStats
from lora_cache.scheduler.advice import cache_advice
from lora_cache.scheduler.diagnosis import SHORTEST_STEP_SECONDS, Diagnosis, StepBottleneck
from lora_cache.scheduler.disk_queue import MAX_OVERTAKES, DiskQueue
from lora_cache.scheduler.fairness import Fairness, offers
from lora_cache.scheduler.group import ChoiceTokens, Group
from lora_cache.scheduler.lanes import Lanes
from lora_cache.scheduler.request import Request
from lora_cache.scheduler.rope_switch import RopeSwitch
from lora_cache.scheduler.speculation import Speculation
from lora_cache.scheduler.stats import count_adapter_lookup, count_admission, model_stats, tier_stats
from lora_cache.scheduler.tenant import NO_TENANT, Tenant
from lora_cache.scheduler.victims import Claim, victim_of_growth
from lora_cache.step.limits import BLOCK_TOKENS, blocks_for
from lora_cache.step.plan import Output, ScheduledModel, Span, StepPlan
from lora_cache.step.result import StepResult

__all__ = ["MAX_OVERTAKES", "Request", "Scheduler"]

_by_age = attrgetter("arrival")


class Scheduler:
    """A step is `prepare`, `plan` and, once it has run, `commit`.

    The next step may be prepared and planned before this one is committed, unless this one has drafts; but never the
    one after that. Requests may come and go at any time, even while a step of theirs runs.
    """

    def __init__(
        self,
        pool: Pool,
        catalog: Catalog,
        *,
        watermark_bytes: int,
        max_waiting: int,
        busy_rows: int = 128,
        max_drafts: int = 0,
    ) -> None:
        self.waiting: list[Request] = []  # this list and the next are ordered from the oldest
        self.running: list[Request] = []
        self.disk_queue = DiskQueue(self._enqueue, catalog.pins)  # requests wait here first, for a disk read
        self.preemptions = 0
        self._pool = pool
        self._catalog, self._forecast = catalog, catalog.forecast
        self._lanes = Lanes(catalog.models)
        self._limits = limits = catalog.models[0].limits  # models differ only in their length
        self._watermark_bytes = watermark_bytes
        self.fairness = Fairness(catalog.models, max_waiting)
        self._places = min(limits.max_batch_size, limits.max_batch_tokens)  # in each model's batch
        self._just_preempted: set[Request] = set()  # since this step's `prepare` began
        self._requests: dict[int, Request] = {}
        self._diagnosis = Diagnosis(limits, busy_rows)
        self._speculation = Speculation(max_drafts, limits, busy_rows)
        self._rope_switch = RopeSwitch()

    @property
    def idle(self) -> bool:
        """Whether nothing can happen until a request comes or leaves `disk_queue`."""
        return not (self.waiting or self.running or self._pool.copies or self._catalog.pins.to_load)

    @property
    def waiting_requests(self) -> int:
        return len(self.waiting) + len(self.disk_queue.requests)

    # The ways in and out.

    def add(
        self,
        request_id: int,
        prompt_ids: list[int],
        *,
        model: ScheduledModel,
        max_tokens: int,
        lora_task_id: int | None,
        salt: str,
        now: float,
        digest: str = "",
        scores_prompt: bool = False,
        tenant: Tenant | None = None,
        group: Group | None = None,
    ) -> Request:
        """Accepts a request that is sure to finish, or raises. `max_tokens` is lowered to what the tier can hold."""
        if not prompt_ids:
            raise InvalidArgumentError("the prompt has no tokens")
        version = self._find_version(lora_task_id, digest, now)
        if version and version.model is not model:
            raise InvalidArgumentError(
                f"adapter {lora_task_id} belongs to the model {version.model.name!r}, not {model.name!r}"
            )
        room_tokens = self._check_prompt_fits(len(prompt_ids), model, version)
        self.fairness.check_room(tenant or NO_TENANT, model)

        # The last token sampled is never fed back, so it needs no KV.
        max_tokens = min(max_tokens, room_tokens - len(prompt_ids) + 1)
        kv_bytes = blocks_for(len(prompt_ids) + max_tokens - 1) * model.block_bytes
        found_in = count_adapter_lookup(self._pool, self._forecast, version.lora_task_id, version) if version else None
        request = self._requests[request_id] = Request(
            request_id=request_id,
            model=model,
            arrival=self._lanes.take_place(model),
            share=self.fairness.join(tenant or NO_TENANT, model),
            group=group,
            prompt_ids=prompt_ids,
            token_ids=ChoiceTokens(prompt_ids) if group else [*prompt_ids],
            max_tokens=max_tokens,
            next_output_position=0 if scores_prompt else len(prompt_ids) - 1,
            salt=salt,
            lease=self._catalog.residency.lease(version, kv_bytes),
            adapter_found_in=found_in,
        )
        self._rope_switch.add(request)
        self.disk_queue.add(request)
        return request

    def _enqueue(self, request: Request) -> None:
        """Queues a request whose adapter is in the host tier. Before that, its digest and layout may be unknown."""
        if request.version:
            self._catalog.residency.retain(request.version)
        request.make_ready(self._pool)
        insort(self.waiting, request, key=_by_age)

    def finish(self, request_id: int) -> None:
        """Releases all that a request holds, whatever its state. It does nothing the second time."""
        request = self._requests.pop(request_id, None)
        if request is None:
            return
        if request in self.disk_queue.requests:
            self.disk_queue.remove(request)
        else:
            if request.table.blocks:
                self._leave_device(request)
            else:
                self.waiting.remove(request)
            if request.version:
                self._catalog.residency.release(request.version)
        self._rope_switch.remove(request)
        self._catalog.residency.end_lease(request.lease)
        self._lanes.of[request.model].requests -= 1
        self.fairness.leave(request.share)
        if request.group:
            request.group.leave(request)
        if not self._requests:
            self._diagnosis.bottleneck = None

    # A step.

    def prepare(self, now: float) -> Transfers:
        """Finds device bytes for running requests first, then for new pins, waiting requests and drafts."""
        self._diagnosis.record(now)  # An empty plan has had no commit to do this.
        self._just_preempted.clear()
        for request in self._rope_switch.take_crossed():
            self._start_again(request)
        bottleneck = self._grow(now)
        if self._just_preempted:
            self._admit(now, only_claims=True)
        self._diagnosis.bottleneck = bottleneck or self._load_pins(now) or self._admit(now)
        # At most, every running request needs one more block in the next step.
        growth_bytes = sum(lane.running * model.block_bytes for model, lane in self._lanes.of.items())
        if not (self.waiting or self._diagnosis.bottleneck):
            draft_bytes = self._speculation.reserve(self.running, self._pool, self._watermark_bytes + growth_bytes)
            self._catalog.note_evictions("the KV of drafts", None, draft_bytes, now)
        self._pool.save_ahead(growth_bytes)
        return self._pool.take_transfers()

    def copy_finished(self, copy: Copy) -> None:
        self._pool.copy_finished(copy)

    def plan(self) -> StepPlan:
        """Shares a step's tokens and output rows among one model's ready requests."""
        decodes: list[Request] = []
        prefills: list[Request] = []
        for request in self.running:
            unscheduled = request.num_tokens - request.num_scheduled_tokens
            is_loading = request.loading and request.is_loading()
            if unscheduled and request.num_tokens <= request.table.capacity_tokens and not is_loading:
                (decodes if unscheduled == 1 else prefills).append(request)

        ready = decodes + prefills
        model = self._lanes.choose({request.model for request in ready}) if ready else self._catalog.models[0]
        spans: list[Span] = []
        tokens, output_rows, max_output_rows = 0, 0, self._limits.max_output_rows
        if len(self._lanes.of) > 1:
            decodes, prefills = ([each for each in part if each.model is model] for part in (decodes, prefills))
        for request, granted_tokens in self.fairness.divide(model, decodes, prefills):
            for span in request.schedule(granted_tokens, max_output_rows - output_rows):
                spans.append(span)
                tokens += len(span.token_ids)
                output_rows += span.output_rows

        if self._requests and not self._diagnosis.bottleneck:
            self._diagnosis.bottleneck = self._diagnosis.of_batch(
                tokens, output_rows, ready=len(ready), running=len(self.running), on_disk=len(self.disk_queue.requests)
            )
        has_drafts = self._speculation.add_drafts(spans, self._requests, tokens, output_rows)
        return StepPlan(model, spans, has_drafts)

    def commit(self, plan: StepPlan, result: StepResult, seconds: float, now: float) -> None:
        """Takes the tokens of a step that ran for `seconds`, and publishes the blocks that it filled.

        It passes over requests that have ended since the plan, and those that failed: their last KV must not be kept.
        """
        self._lanes.charge(plan.model, max(seconds, SHORTEST_STEP_SECONDS))
        self._diagnosis.record(now)
        for request_id, token_ids, first_position, _, _, output_rows, output, _ in plan.spans:
            request = self._requests.get(request_id)
            if request is None or request_id in result.failed:
                continue
            computed = first_position + len(token_ids)
            if output_rows and output is Output.SAMPLE:
                for choice in (choices := result.sampled[request_id]):
                    request.token_ids.append(choice.token_id)
                if output_rows > 1:
                    self._speculation.settle(request, drafted=output_rows - 1, accepted=len(choices) - 1)
                    computed -= output_rows - len(choices)
            if request.table.blocks:  # otherwise it has been preempted since
                request.num_computed_tokens = computed
                if computed // BLOCK_TOKENS > request.table.published:
                    request.table.publish(computed)

    # The policy. Each stage returns what stopped it, if anything did, and then the later ones are skipped.

    def _grow(self, now: float) -> StepBottleneck | None:
        """Gives a block to each request that has filled its last one, preempting others if it must."""
        bottleneck = None
        growing = [request for request in self.running if request.num_tokens > request.table.capacity_tokens]
        needed_bytes = sum(request.model.block_bytes for request in growing)
        while needed_bytes > self._pool.device.ledger.reclaimable_bytes:
            victim = victim_of_growth(self.running)
            if victim in growing:
                growing.remove(victim)
                needed_bytes -= victim.model.block_bytes
            self._preempt(victim)
            bottleneck = StepBottleneck.DEVICE_BYTES
        if not growing:
            return bottleneck

        blocks = [request.table.new_block() for request in growing]
        outcome = self._pool.acquire(blocks, urgent=True)
        self._catalog.note_evictions("the KV of running requests", None, needed_bytes, now)
        if outcome is Outcome.DEFERRED:
            return bottleneck or StepBottleneck.COPIES
        for request, block in zip(growing, blocks, strict=True):
            request.table.append(block)
        return bottleneck

    def _preempt(self, request: Request) -> None:
        """Sends a request back to wait. Its blocks stay cached, so it resumes from whatever either tier still has."""
        self._leave_device(request)
        request.was_preempted = True
        request.preempted_at_tokens = max(request.preempted_at_tokens, request.num_scheduled_tokens)
        request.needed_bytes = 0
        self._just_preempted.add(request)
        insort(self.waiting, request, key=_by_age)
        self.preemptions += 1

    def _start_again(self, request: Request) -> None:
        """Sends a request back to wait with a new table. Unlike after a preemption, its tenant pays for the work."""
        if request.table.blocks:  # otherwise it was preempted while its last step ran
            self._leave_device(request)
            insort(self.waiting, request, key=_by_age)
        request.was_preempted, request.preempted_at_tokens, request.needed_bytes = True, -1, 0
        request.make_ready(self._pool)

    def _load_pins(self, now: float) -> StepBottleneck | None:
        outcome = self._catalog.load_pins(now)
        if outcome is Outcome.GRANTED or not self.waiting:
            return None
        return StepBottleneck.DEVICE_BYTES if outcome is Outcome.REFUSED else StepBottleneck.COPIES

    def _admit(self, now: float, *, only_claims: bool = False) -> StepBottleneck | None:
        """Admits requests in the order that `fairness` gives. Those that fit may pass one that does not, up to a bound.

        With `only_claims`, it admits only requests that have a claim on the room of running ones.
        """
        if not self.waiting:
            return None
        turns = self.fairness.lines(self.waiting, self.running)
        passed: list[Request] = []
        bottleneck = None
        for line, request in offers(turns):
            room = self._pool.device.ledger.reclaimable_bytes
            watermark = self._watermark_bytes if self.running else 0
            # A step's limits hold for each model by itself, so one whose batch is full does not hold up the others.
            is_full = self._lanes.of[request.model].running >= self._places
            # Looking up a prefix costs time, so behind the first in line a recent refusal stands.
            refused_lately = passed and request.needed_bytes + watermark > room
            outcome = Outcome.REFUSED
            if request not in self._just_preempted:  # such a request may still have a step under way
                if not (is_full or only_claims or refused_lately):
                    outcome = self._try_to_admit(request, watermark, now)
                if outcome is Outcome.REFUSED and line.claims_left:
                    if claim := self.fairness.claim(request, self.running):
                        outcome = self._try_to_admit(request, watermark, now, claim)
                    line.claims_left -= outcome is Outcome.REFUSED

            if outcome is Outcome.DEFERRED:
                return bottleneck or StepBottleneck.COPIES
            if outcome is Outcome.GRANTED:
                line.note_admission(request)
                for earlier in passed:
                    earlier.times_overtaken += _overtakes(request, earlier)
                if any(earlier.times_overtaken >= MAX_OVERTAKES for earlier in passed):
                    break
            elif is_full:
                by_size = self._places == self._limits.max_batch_size
                bottleneck = bottleneck or (StepBottleneck.BATCH_SIZE if by_size else StepBottleneck.BATCH_TOKENS)
                line.close()
            else:
                bottleneck = bottleneck or (
                    StepBottleneck.WATERMARK if request.needed_bytes <= room else StepBottleneck.DEVICE_BYTES
                )
                line.note_refusal(request)
                passed.append(request)
                if request.times_overtaken >= MAX_OVERTAKES:
                    break
        if not bottleneck and any(line.tokens.is_full for lines in turns for line in lines):
            return StepBottleneck.BATCH_TOKENS
        if not bottleneck and any(line.scores.is_full for lines in turns for line in lines):
            by_rows = self._limits.max_output_rows < self._limits.max_batch_tokens
            return StepBottleneck.OUTPUT_ROWS if by_rows else StepBottleneck.BATCH_TOKENS
        return bottleneck

    def _try_to_admit(self, request: Request, watermark_bytes: int, now: float, claim: Claim | None = None) -> Outcome:
        """Takes the adapter, the cached prefix and blocks for the other known tokens, together or not at all.

        With a `claim`, it first preempts the requests that must give way, provided that this makes enough room.
        """
        if request.group:
            request.group.follow_leader(request)
        cached = request.table.cached_prefix(request.reusable_blocks)
        blocks = cached + [request.table.new_block() for _ in range(blocks_for(request.num_tokens) - len(cached))]
        entries: list[Entry] = [request.version, *blocks] if request.version else blocks
        if claim:
            is_full = self._lanes.of[request.model].running >= self._places
            missing_bytes = unpinned_bytes(entries) + watermark_bytes - self._pool.device.ledger.reclaimable_bytes
            if (victims := claim.victims(is_full, entries, missing_bytes)) is None:
                return Outcome.REFUSED
            for victim in victims:
                self._preempt(victim)
            watermark_bytes = watermark_bytes if self.running else 0
        was_on_device = [block.on_device for block in cached]
        absent_bytes = sum(entry.size_bytes for entry in entries if not entry.on_device)

        # A claimant does not wait for offloads, because those that gave way would take their room back meanwhile.
        outcome = self._pool.acquire(entries, spare_bytes=watermark_bytes, urgent=bool(claim))
        work = "a request for" if request.version else "a request for the base model"
        self._catalog.note_evictions(work, request.version, absent_bytes, now)
        if outcome is Outcome.REFUSED:
            request.needed_bytes = unpinned_bytes(entries)
        if outcome is not Outcome.GRANTED:
            return outcome

        for block in blocks:
            request.table.append(block)
        request.loading = [entry for entry in entries if entry.loading]
        request.num_scheduled_tokens = request.num_computed_tokens = len(cached) * BLOCK_TOKENS
        if not request.was_preempted:
            request.num_cached_prompt_tokens = request.num_computed_tokens
        count_admission(self._pool, self._forecast, request, was_on_device)
        self.waiting.remove(request)
        insort(self.running, request, key=_by_age)
        self._lanes.note_admission(request.model, request.arrival)
        request.count_as_running(1)
        return outcome

    def _leave_device(self, request: Request) -> None:
        self.running.remove(request)
        self._lanes.of[request.model].running -= 1
        request.count_as_running(-1)
        blocks = request.table.blocks
        request.table.release()
        if request.version:
            self._pool.release([request.version])  # after the blocks, which are of no use without it
        self._forecast.release(request.version, blocks)

    # Acceptance.

    def _find_version(self, lora_task_id: int | None, digest: str, now: float) -> AdapterVersion | None:
        if lora_task_id is None:
            return None
        try:
            return self._catalog.usable_version(lora_task_id, now, digest)
        except NotFoundError:
            if not self._catalog.names.version(lora_task_id):  # No cache would have had a digest that is wrong.
                self.count_miss(lora_task_id)
            raise

    def count_miss(self, lora_task_id: int) -> None:
        """Counts a request that is refused because its adapter is not here."""
        count_adapter_lookup(self._pool, self._forecast, lora_task_id, None)

    def _check_prompt_fits(self, prompt_tokens: int, model: ScheduledModel, version: AdapterVersion | None) -> int:
        """Returns how many tokens the request can hold when it runs alone, or raises if its prompt does not fit."""
        needed = blocks_for(prompt_tokens)
        without_pins = self._pool.device.ledger.capacity_bytes - (version.size_bytes if version else 0)
        with_pins = self._catalog.pins.kv_bytes_beside(version)
        if needed * model.block_bytes <= with_pins:
            return with_pins // model.block_bytes * BLOCK_TOKENS

        never = needed * model.block_bytes > without_pins
        held = max(without_pins if never else with_pins, 0) // model.block_bytes
        figures = (
            f"a prompt of {prompt_tokens} tokens needs {needed} KV blocks, but the device tier holds {held} "
            f"({held * BLOCK_TOKENS} tokens)" + (f" beside the adapter's {version.size_bytes} bytes" if version else "")
        )
        if never:
            raise InvalidArgumentError(f"{figures}: shorten it, or raise --device-cache")
        raise ResourceExhaustedError(
            f"{figures} while pinned adapters take {self._catalog.pins.device_bytes} bytes: unpin one"
        )

    # Statistics.

    def stats(self, now: float, models: Sequence[ModelStats]) -> CacheStats:
        bottleneck, advice = self._diagnosis.verdict(
            now, has_requests=bool(self._requests), explicit_pin_bytes=self._catalog.pins.device_bytes
        )
        pool, forecast = self._pool, self._forecast
        device = tier_stats(pool.device.ledger, pool.device_pinned_bytes(), forecast.device.hit_rates())
        host = tier_stats(pool.host.ledger, pool.host.ledger.pinned_bytes, forecast.host.hit_rates())
        return CacheStats(
            device=device,
            host=host,
            models=tuple(
                model_stats(fixed, lane, self._pool)
                for fixed, lane in zip(models, self._lanes.of.values(), strict=True)
            ),
            running_requests=len(self.running),
            waiting_requests=self.waiting_requests,
            preemptions=self.preemptions,
            draft_tokens=(drafted := self._speculation.draft_tokens),
            accepted_draft_tokens=(accepted := self._speculation.accepted_tokens),
            draft_acceptance_rate=accepted / max(drafted, 1),
            bottleneck=bottleneck,
            advice=f"{advice} {cache_advice(device, host, forecast.in_memory_rates())}".strip(),
            adapter_evictions=self._catalog.departures.evictions(now),
        )


def _overtakes(admitted: Request, passed: Request) -> bool:
    """Says whether an admission counts against the bound. It does not while the passed request's group is running."""
    is_later = admitted.share is not passed.share or admitted.arrival > passed.arrival
    return is_later and not (passed.group and passed.group.running)
