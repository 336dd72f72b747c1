"""How the simulator drives a step. The real loop calls the scheduler and the executor here, which check what passes."""

from concurrent.futures import Future
from itertools import count

from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.step.plan import LAST_SAMPLE, Output
from lora_cache.step.result import Choice, StepResult
from tests.support.simulator import invariants
from tests.support.simulator.machine import Machine, choose, score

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
        rig, job = self._rig, self._rig.clients[request_id].job
        with invariants.refusals_change_nothing(rig), invariants.limits_count_only_the_tenants_own(rig, job):
            request = super().add(request_id, *args, **options)
        self._rig.admin.check_version(request)
        self._rig.clients[request_id].accepted(request, next(self._acceptances))
        return request

    def prepare(self, now):
        rig, were_running = self._rig, set(self.running)
        were_short = {request for request in were_running if not request.is_long}
        transfers = super().prepare(now)
        were_running -= {request for request in were_short if request.is_long}  # These left to start again.
        rig.trace.append((transfers.moves, [copy.runs for copy in transfers.copies]))
        invariants.check_admissions(rig, were_running)
        rig.check()
        return transfers

    def plan(self):
        rig = self._rig
        self.last_plan = plan = super().plan()
        tokens = sum(len(span.token_ids) for span in plan.spans)
        assert tokens <= rig.limits.max_batch_tokens, "too many tokens"
        output_rows, requests = sum(span.output_rows for span in plan.spans), {span.request_id for span in plan.spans}
        assert output_rows <= rig.limits.max_output_rows, "too many output rows"
        assert len(requests) <= rig.limits.max_batch_size, "too many requests"
        assert len(plan.spans) <= rig.limits.max_spans, "too many spans"
        has_room = tokens < rig.limits.max_batch_tokens and output_rows < rig.limits.max_output_rows
        if rig.machine.copies_end_at_once and has_room:
            # Only a request whose last token is being sampled has nothing to do.
            unfinished = [each for each in self.running if each.request_id in requests or each.num_unscheduled_tokens]
            assert len(requests) == [each.model for each in unfinished].count(plan.model) >= bool(unfinished), (
                "a running request lost a step although copies end at once"
            )
        rig.trace.append([(span.request_id, span.first_position, list(span.block_offsets)) for span in plan.spans])
        return plan


class MachineExecutor(Machine):
    """The machine, with the methods that the loop calls on an executor and on its tiers.

    A device works in the order of the calls, so a step is computed as it is launched. Only its result comes later.
    """

    def __init__(self, rig, device_bytes, host_bytes, overlaps):
        super().__init__(device_bytes, host_bytes)
        self.overlaps, self.last_step = overlaps, None
        self.fed_back_tokens = self.drafts_after_fed_back_tokens = self.rows_of_ended_requests = 0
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

    def launch(self, plan):
        self.last_step = MachineStep(self._rig, plan, self.last_step)
        return self.last_step


class MachineStep:
    def __init__(self, rig, plan, previous):
        assert previous is None or previous.outputs is not None, "a step was launched before the last one sampled"
        self._rig, self._seconds, self.outputs = rig, rig.step_seconds[plan.model.index], None
        self._rows = []  # each span with outputs, and the state after each of its output rows
        self.device_tokens = {}
        for span in plan.spans:
            if span.token_ids[0] == LAST_SAMPLE:
                assert span.request_id in previous.device_tokens, "a step asked for a token that was not sampled"
                span = span._replace(token_ids=[previous.device_tokens[span.request_id], *span.drafts])
                rig.machine.drafts_after_fed_back_tokens += len(span.drafts)
                rig.machine.fed_back_tokens += 1
            states = rig.machine.compute(plan.model, span, rig.clients[span.request_id])
            if span.output_rows:
                self._rows.append((span, states[-span.output_rows :]))

    def sample(self, sampling_states, masks=None):
        self.outputs = outputs = StepResult()
        for span, states in self._rows:
            request_id, sampling_state = span.request_id, sampling_states.get(span.request_id)
            if self._rig.machine.sample_fails():
                outputs.failed.add(request_id)
            if span.output is Output.SAMPLE:
                chosen = list(map(choose, states))
                kept = next(row for row, draft in enumerate([*span.drafts, None]) if draft != chosen[row]) + 1
                self.device_tokens[request_id] = chosen[-1]
                outputs.sampled[request_id] = list(map(Choice, chosen[:kept]))
            if sampling_state is None:
                self._rig.machine.rows_of_ended_requests += 1
            elif span.output is Output.SAMPLE:
                earlier_tokens = span.end_position - len(span.drafts) - len(self._rig.clients[request_id].prompt_ids)
                assert sampling_state.output_tokens == earlier_tokens, "penalties would miss a token"
            else:
                positions = range(span.end_position - span.output_rows + 1, span.end_position + 1)
                token_ids = [sampling_state.prompt_token(position).token_id for position in positions]
                scores = map(score, states, token_ids)
                outputs.scored.setdefault(request_id, []).extend(map(Choice, token_ids, scores))

    def result(self):
        self._rig.now += self._seconds
        return self.outputs
