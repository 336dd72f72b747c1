"""How the simulator drives a step. The real loop calls the scheduler and the executor here, which check what passes."""

from concurrent.futures import Future
from itertools import count

from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.step.result import Choice
from tests.support.simulator import invariants
from tests.support.simulator.machine import Machine

IDLE_SECONDS = 0.01  # how long a turn takes when it computes nothing


def turn(rig, ending_copies, sample_fails):
    """Turns the loop once, and returns the step's plan.

    `ending_copies(in_flight)` chooses the copies that end in this turn, and `sample_fails()` says whether the next
    row's logits are not finite.
    """
    rig.machine.ending_copies, rig.machine.sample_fails = ending_copies, sample_fails
    began = rig.now
    if not rig.loop.turn():
        rig.now += IDLE_SECONDS
    rig.check()
    assert all(client.deadline is None or client.deadline > began for client in rig.clients.values()), (
        "a request outlived its deadline"
    )
    return rig.scheduler.last_plan


class WatchedScheduler(Scheduler):
    """The real scheduler, which also tells each client of its acceptance, and checks each admission and plan."""

    def __init__(self, rig, **options):
        super().__init__(rig.pool, rig.catalog, **options)
        self.last_plan = None
        self._rig = rig
        self._acceptances = count()

    def add(self, request_id, *args, **options):
        with invariants.refusals_change_nothing(self._rig):
            request = super().add(request_id, *args, **options)
        self._rig.admin.check_version(request)
        self._rig.clients[request_id].accepted(request, next(self._acceptances))
        return request

    def prepare(self, now):
        rig, were_running, preemptions = self._rig, set(self.running), self.preemptions
        transfers = super().prepare(now)
        rig.trace.append((transfers.moves, [copy.runs for copy in transfers.copies]))
        invariants.check_admissions(rig, were_running, preempted=self.preemptions > preemptions)
        rig.check()
        return transfers

    def plan(self):
        rig = self._rig
        self.last_plan = plan = super().plan()
        tokens = sum(len(span.token_ids) for span in plan.spans)
        assert tokens <= rig.limits.max_batch_tokens, "too many tokens"
        assert len(plan.spans) <= rig.limits.max_batch_size, "too many requests"
        if rig.machine.copies_end_at_once and tokens < rig.limits.max_batch_tokens:
            running = [request.model for request in self.running]
            assert len(plan.spans) == running.count(plan.model) >= bool(running), (
                "a running request lost a step although copies end at once"
            )
        rig.trace.append([(span.request_id, span.first_position, list(span.block_offsets)) for span in plan.spans])
        return plan


class MachineExecutor(Machine):
    """The machine, with the methods that the loop calls on an executor and on its tiers."""

    def __init__(self, rig, device_bytes, host_bytes):
        super().__init__(device_bytes, host_bytes)
        self.tiers, self.failure = self, Future()
        self.ending_copies = self.sample_fails = None  # `turn` sets both
        self.copies_end_at_once = True  # as on a CPU, in every turn so far
        self._rig = rig

    def host_views(self, extents):
        return list(extents)

    def finished_copies(self):
        ended = self.ending_copies(list(self.in_flight))
        for copy in ended:
            self.end(copy)
        self.copies_end_at_once &= not self.in_flight
        return ended

    def execute(self, model_index, batch, states):
        rig, plan = self._rig, self._rig.scheduler.last_plan
        rig.now += rig.step_seconds[model_index]
        model = rig.models[model_index]
        tokens = {span.request_id: self.compute(model, span, rig.clients[span.request_id]) for span in plan.spans}
        return [None if self.sample_fails() else Choice(tokens[each]) for each in batch.sampled_request_ids]
