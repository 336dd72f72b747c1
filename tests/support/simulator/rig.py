"""The real pool, catalog and scheduler, driven as the engine drives them, on the fake machine."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np

from lora_cache.adapters.layout import AdapterDescription, Layout
from lora_cache.catalog.catalog import Catalog
from lora_cache.messages import ModelStats
from lora_cache.scheduler.scheduler import Request, Scheduler
from lora_cache.step.limits import BatchLimits
from lora_cache.step.plan import ScheduledModel
from tests.support.simulator.invariants import WatchedPool, check_admissions, check_state
from tests.support.simulator.machine import Machine, next_state, output_alone, states_of, write

BLOCK = 32  # bytes
ALIGNMENT = 4
STEP_SECONDS = 0.01


def describe(version, pieces):
    """An adapter whose values are decided by `version`."""
    layout = Layout(np.zeros((1, 4), np.int64), np.ones(1, np.float32), tuple(pieces), len(pieces))
    return AdapterDescription(
        digest=f"{version}:{list(pieces)}", layout=layout, piece_bytes=tuple(pieces), target_modules=("q_proj",)
    )


def cells_of(description):
    seed = hash(tuple(description.digest.encode()))
    return [hash((seed, index)) for index in range(description.size_bytes)]


@dataclass(eq=False)
class Client:
    """What a request's sender knows, apart from the scheduler."""

    request: Request
    prompt_ids: list[int]
    salt: str
    adapter_cells: list[int]
    states: list[int]
    output: list[int] = field(default_factory=list)
    times_overtaken: int = 0
    ended: bool = False


class Rig:
    """Every invariant is checked after every event."""

    def __init__(
        self,
        device_bytes=64 * BLOCK,
        host_bytes=64 * BLOCK,
        *,
        watermark_bytes=0,
        max_batch_size=8,
        max_batch_tokens=256,
        max_waiting=100,
        block_bytes=(BLOCK,),
    ):
        self.limits = BatchLimits(max_batch_size=max_batch_size, max_batch_tokens=max_batch_tokens, max_model_len=4096)
        self.watermark_bytes = watermark_bytes
        self.pool = WatchedPool(device_bytes, host_bytes, ALIGNMENT)
        self.models = [
            ScheduledModel(index, f"model {index}", size, self.limits) for index, size in enumerate(block_bytes)
        ]
        self.catalog = Catalog(self.pool, self.models)
        self.scheduler = Scheduler(self.pool, self.catalog, watermark_bytes=watermark_bytes, max_waiting=max_waiting)
        self.machine = Machine(device_bytes, host_bytes)
        self.step_seconds = [STEP_SECONDS] * len(block_bytes)
        self.now = 0.0
        self.clients = {}  # those still live
        self.uploads = []  # those begun and not ended
        self.acknowledged = {}  # id -> the description last uploaded
        self.pins = {}  # id -> tier
        self.trace = []
        self._request_ids = count()

    def check(self):
        check_state(self)

    def stats(self):
        fixed = dict.fromkeys(("weight_bytes", "kv_bytes_per_token", "kv_block_tokens", "max_model_len"), 0)
        return self.scheduler.stats(self.now, [ModelStats(name=each.name, dtype="", **fixed) for each in self.models])

    def ids(self):
        return [adapter.lora_task_id for adapter in self.catalog.list()]

    def begin_upload(self, lora_task_id, pieces=(64,), *, version=None, name="", replace=False, model=0):
        description = describe(lora_task_id if version is None else version, pieces)
        upload = self.catalog.begin_upload(
            description, self.models[model], lora_task_id=lora_task_id, name=name, replace=replace, now=self.now
        )
        cells = cells_of(description)
        for offset, size in upload.extents:
            write(self.machine.host, offset, cells[:size])
            del cells[:size]
        self.uploads.append(upload)
        self.check()
        return upload

    def finish_upload(self, upload):
        self.uploads.remove(upload)
        adapter = self.catalog.finish_upload(upload, self.now)
        self.acknowledged[adapter.lora_task_id] = upload.weights.description
        self.check()
        return adapter

    def abort_upload(self, upload):
        self.uploads.remove(upload)
        self.catalog.abort_upload(upload)
        if upload.lora_task_id not in self.ids():
            self.pins.pop(upload.lora_task_id, None)
        self.check()

    def upload(self, *args, **options):
        return self.finish_upload(self.begin_upload(*args, **options))

    def delete(self, lora_task_id):
        self.catalog.delete(lora_task_id, self.now)
        self.pins.pop(lora_task_id, None)
        self.check()

    def pin(self, lora_task_id, tier):
        adapter = self.catalog.pin(lora_task_id, tier, self.now)
        self.pins[lora_task_id] = tier
        self.check()
        return adapter

    def submit(self, prompt_ids, lora_task_id=None, *, max_tokens=1, salt="", model=0):
        prompt_ids = list(prompt_ids)
        request = self.scheduler.add(
            next(self._request_ids),
            prompt_ids,
            model=self.models[model],
            max_tokens=max_tokens,
            lora_task_id=lora_task_id,
            salt=salt,
            now=self.now,
        )
        cells = [] if lora_task_id is None else cells_of(self.acknowledged[lora_task_id])
        salt += "!" * model  # the fake models differ as salts do
        client = Client(request, prompt_ids, salt, cells, states_of(cells, salt, prompt_ids))
        self.clients[request.request_id] = client
        self.check()
        return client

    def finish(self, client):
        assert not client.ended, "a request ended twice"
        client.ended = True
        del self.clients[client.request.request_id]
        self.scheduler.finish(client.request.request_id)
        alone = output_alone(client.adapter_cells, client.salt, client.prompt_ids, len(client.output))
        assert client.output == alone, "the output differs from that of the request run alone"

    def cancel(self, client):
        self.finish(client)
        self.check()

    def prepare(self):
        were_running, preemptions = set(self.scheduler.running), self.scheduler.preemptions
        transfers = self.scheduler.prepare(self.now)
        self.machine.start(transfers)
        self.trace.append((transfers.moves, [copy.runs for copy in transfers.copies]))
        check_admissions(self, were_running, preempted=self.scheduler.preemptions > preemptions)
        self.check()
        return transfers

    def end_copy(self, copy):
        self.machine.end(copy)
        self.scheduler.copy_finished(copy)
        self.check()

    def end_copies(self):
        for copy in list(self.machine.in_flight):
            self.end_copy(copy)

    def execute(self, fails=lambda: False):
        plan = self.scheduler.plan()
        self.now += self.step_seconds[plan.model.index]
        if not plan.spans:
            return plan
        assert sum(len(span.token_ids) for span in plan.spans) <= self.limits.max_batch_tokens, "too many tokens"
        assert len(plan.spans) <= self.limits.max_batch_size, "too many requests"
        choices = {
            span.request_id: self.machine.execute(plan.model, span, self.clients[span.request_id])
            for span in plan.spans
        }
        sampling = [span.request_id for span in plan.spans if span.samples]
        sampled = {request_id: choices[request_id] for request_id in sampling if not fails()}
        self.trace.append([(span.request_id, span.first_position, list(span.block_offsets)) for span in plan.spans])

        self.scheduler.commit(plan, sampled, self.now)
        for request_id in sampling:
            client = self.clients[request_id]
            if request_id in sampled:
                client.output.append(sampled[request_id])
                client.states.append(next_state(client.states[-1], sampled[request_id]))
            if request_id not in sampled or len(client.output) == client.request.max_tokens:
                self.finish(client)
        self.check()
        return plan

    def step(self):
        """As on a CPU, where every copy ends at once."""
        self.prepare()
        self.end_copies()
        return self.execute()

    def drain(self, max_steps=5000):
        for _ in range(max_steps):
            if self.scheduler.idle:
                assert not self.clients, "the scheduler is idle with requests unanswered"
                return
            self.step()
        raise AssertionError("the scheduler hangs")

    def generate(self, *args, **options):
        """Returns the finished request."""
        client = self.submit(*args, **options)
        self.drain()
        return client.request
