"""Random lives of a small server. One seed gives one trace.

For a longer run than the tests': python -m tests.support.simulator.simulation FIRST_SEED COUNT
"""

import sys
from random import Random

from lora_cache.catalog.catalog import CopiesInFlightError
from lora_cache.errors import LoraCacheError, ResourceExhaustedError
from lora_cache.messages import Tier
from tests.support.simulator.machine import VOCABULARY
from tests.support.simulator.rig import BLOCK, Rig

EVENTS = 400
TASK_IDS = range(6)
# Each model's block. Sizes that do not divide each other leave holes that fit neither.
MODELS = ((BLOCK,), (BLOCK,), (BLOCK, 48), (48, 16), (BLOCK, BLOCK, 64))
ROW_BYTES = (4, 12, 20, 32, 44)


class Simulation:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.rig = Rig(
            device_bytes=random.randrange(2 * BLOCK, random.choice((8, 16, 40)) * BLOCK),
            host_bytes=random.randrange(2 * BLOCK, random.choice((8, 40, 80)) * BLOCK),
            watermark_bytes=random.choice((0, 0, BLOCK, 3 * BLOCK)),
            max_batch_size=random.choice((1, 3, 8, 8)),
            max_batch_tokens=random.choice((3, 16, 50, 200)),
            max_waiting=random.choice((4, 40)),
            block_bytes=random.choice(MODELS),
        )
        self.copy_end_chance = random.choice((1.0, 0.5, 0.15))  # in each step; 1 is a CPU
        self.row_bytes = random.sample(ROW_BYTES, random.choice((1, 3)))
        self.openings = [self.tokens(80) for _ in range(3)]
        self.events = {
            self.step: random.choice((15, 60, 120)),
            self.submit: 12,
            self.cancel: 2,
            self.begin_upload: 4,
            self.end_upload: 8,
            self.delete: 1,
            self.pin: 2,
        }

    def run(self):
        for event in self.random.choices(list(self.events), list(self.events.values()), k=EVENTS):
            before = None if event == self.step else self.snapshot()
            try:
                event()
            except LoraCacheError as refusal:
                assert self.snapshot() == before, "a refusal changed something"
                self.rig.trace.append(str(refusal))
        self.wind_down()
        return self.rig

    def wind_down(self):
        rig = self.rig
        while rig.uploads:
            self.end_upload()
        rig.drain()  # with the pins in place: they must not strand a request
        for lora_task_id in rig.ids():
            rig.delete(lora_task_id)
        for tier in (rig.stats().device, rig.stats().host):
            assert tier.pinned_bytes == tier.adapter_bytes == 0, "bytes stayed pinned or taken"

    def snapshot(self):
        pool = self.rig.pool
        places = {entry: (entry.on_device, entry.extents, *entry.offsets) for entry in pool.entries}
        order = [*pool.device.idle(), *pool.host.idle_blocks, *pool.host.idle_adapters]
        return places, order, self.rig.catalog.list(), self.rig.catalog.room.claimed_bytes

    def tokens(self, count):
        return self.random.choices(range(VOCABULARY), k=count)

    def step(self):
        rig, random = self.rig, self.random
        on_cpu = self.copy_end_chance == 1
        rig.prepare()
        for copy in random.sample(list(rig.machine.in_flight), len(rig.machine.in_flight)):
            if random.random() < self.copy_end_chance:
                rig.end_copy(copy)
        running = [request.model for request in rig.scheduler.running]
        plan = rig.execute(fails=lambda: random.random() < 0.005)
        if on_cpu and sum(len(span.token_ids) for span in plan.spans) < rig.limits.max_batch_tokens:
            assert len(plan.spans) == running.count(plan.model) >= bool(running), (
                "a running request lost a step although copies end at once"
            )

    def submit(self):
        random = self.random
        held = {upload.lora_task_id for upload in self.rig.uploads}  # the engine holds their requests back
        ids = [lora_task_id for lora_task_id in (*self.rig.ids(), random.choice(TASK_IDS)) if lora_task_id not in held]
        opening = random.choice(self.openings)[: random.choice((0, 15, 31, 32, 47, 80))]
        lora_task_id = random.choice([None, *ids])
        self.rig.submit(
            opening + self.tokens(random.choice((1, 1, 9))),
            lora_task_id,
            model=self.model_for(lora_task_id),
            max_tokens=random.choice((1, 2, 5, 20, 40)),
            salt=random.choice(("", "", "", "tenant")),
        )

    def model_for(self, lora_task_id):
        """Mostly the id's own, and now and then another, which must be refused."""
        any_model = self.random.randrange(len(self.rig.models))
        own = self.rig.catalog.known_model(lora_task_id)
        return own.index if own and self.random.random() < 0.9 else any_model

    def cancel(self):
        if self.rig.clients:
            self.rig.cancel(self.random.choice(list(self.rig.clients.values())))

    def begin_upload(self):
        random, rig = self.random, self.rig
        lora_task_id = random.choice(TASK_IDS)
        pieces = [random.choice(self.row_bytes)] * random.choice((1, 2, 4)) + random.choice(([], [], [], [8]))
        try:
            rig.begin_upload(
                lora_task_id,
                pieces,
                model=self.model_for(lora_task_id),
                version=random.randrange(2),
                name=random.choice(("", "", "a", "b")),
                replace=random.random() < 0.8,
            )
        except ResourceExhaustedError as refusal:
            if isinstance(refusal, CopiesInFlightError):
                assert rig.pool.copies, "an upload was told to wait for no copy"
            elif "host tier" in str(refusal):
                host = rig.stats().host
                assert host.pinned_bytes + sum(pieces) > host.capacity_bytes, "an upload that fits was refused"
            raise

    def end_upload(self):
        if self.rig.uploads:
            end = self.rig.abort_upload if self.random.random() < 0.1 else self.rig.finish_upload
            end(self.random.choice(self.rig.uploads))

    def delete(self):
        self.rig.delete(self.random.choice(TASK_IDS))

    def pin(self):
        self.rig.pin(self.random.choice(TASK_IDS), self.random.choice((Tier.DEVICE, Tier.HOST, None, None)))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            Simulation(seed).run()
        except Exception as failure:
            failure.add_note(f"seed {seed}")
            raise
    print(f"{count} seeds passed")
