"""Random lives of a small server. One seed gives one trace.

For a longer run than the tests': python -m tests.support.simulator.simulation FIRST_SEED COUNT
"""

import logging
import sys
from random import Random

from lora_cache.errors import LoraCacheError
from lora_cache.messages import Tier
from lora_cache.scheduler.tenant import Tenant
from tests.support.simulator.machine import VOCABULARY
from tests.support.simulator.rig import BLOCK, Rig
from tests.support.simulator.store import MemoryStore

EVENTS = 400
TASK_IDS = range(6)
# Each id's invocation. A prompt has the short one near its end, and the long one anywhere or not at all.
INVOCATIONS = ((), (), (), (), (1, 2), (3, 0, 1))
# Each model's block. Sizes that do not divide each other leave holes that fit neither.
MODELS = ((BLOCK,), (BLOCK,), (BLOCK, 48), (48, 16), (BLOCK, BLOCK, 64))
TENANTS = (None, Tenant("a"), Tenant("b", weight=3), Tenant("c", weight=0.1, max_requests=3))
ROW_BYTES = (4, 12, 20, 32, 44)


class Simulation:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.options = {
            "device_bytes": random.randrange(2 * BLOCK, random.choice((8, 16, 40)) * BLOCK),
            "host_bytes": random.randrange(2 * BLOCK, random.choice((8, 40, 80)) * BLOCK),
            "watermark_bytes": random.choice((0, 0, BLOCK, 3 * BLOCK)),
            "max_batch_size": random.choice((1, 3, 8, 8)),
            "max_batch_tokens": random.choice((3, 16, 50, 200)),
            "max_waiting": random.choice((4, 40)),
            "block_bytes": random.choice(MODELS),
            "store": MemoryStore() if seed % 2 else None,
            "overlaps": seed % 3 > 0,
            "max_drafts": (0, 0, 0, 0, 1, 4, 20)[seed % 7],
            "rope_switch_length": {8: 16, 9: 35, 10: 49}.get(seed % 11),
        }
        self.rig = Rig(**self.options)
        self.failure_chance = random.choice((0, 0.05, 0.2))  # of each write and each access to the disk
        self.copy_end_chance = random.choice((1.0, 0.5, 0.15))  # in each step; 1 is a CPU
        self.row_bytes = random.sample(ROW_BYTES, random.choice((1, 3)))
        self.upload_bytes = None  # of the change under way, if it is an upload
        # Some lives have tenants, and some have requests with several choices.
        self.tenants = TENANTS if seed % 5 > 2 else (None,)
        self.choices_chance = 0.3 if seed % 5 in (2, 3) else 0
        self.openings = [self.tokens(80) for _ in range(3)]
        self.events = {
            self.step: random.choice((15, 60, 120)),
            self.submit: random.choice((12, 12, 40)),
            self.cancel: 2,
            self.change: 12,
            self.continue_change: random.choice((30, 60)),
            self.continue_disk_work: random.choice((5, 40)) if seed % 2 else 0,
        }

    def run(self):
        if self.options["store"]:
            self.fill_store_and_restart()
        for event in self.random.choices(list(self.events), list(self.events.values()), k=EVENTS):
            try:
                event()
            except LoraCacheError as refusal:
                self.rig.trace.append(str(refusal))
        self.wind_down()
        return self.rig

    def fill_store_and_restart(self):
        """Gives the new server adapters that are only on disk, and pins to restore."""
        for change in (*[self.upload] * 8, self.pin, self.pin):
            change()
            self.rig.drain()
        self.rig = Rig(**self.options)

    def wind_down(self):
        rig = self.rig
        # The pins are still in place, and must leave every accepted request room to finish. Longrope doubles the work.
        rig.drain(max_steps=6000 if rig.rope_switch_length else 3000)
        rig.admin.check_at_rest()
        for lora_task_id in rig.ids():
            rig.delete(lora_task_id)
        for tier in (rig.stats().device, rig.stats().host):
            assert tier.pinned_bytes == tier.adapter_bytes == 0, "bytes stayed pinned or taken"

    def tokens(self, count):
        return self.random.choices(range(VOCABULARY), k=count)

    def step(self):
        random = self.random

        def ending_copies(in_flight):
            return [copy for copy in random.sample(in_flight, len(in_flight)) if random.random() < self.copy_end_chance]

        self.rig.step(ending_copies, sample_fails=lambda: random.random() < 0.005)

    def submit(self):
        random = self.random
        ids = [*self.rig.ids(), random.choice(TASK_IDS)]
        opening = random.choice(self.openings)[: random.choice((0, 15, 31, 32, 47, 80))]
        lora_task_id = random.choice([None, *ids])
        tenant = random.choice(self.tenants)
        if random.random() < self.choices_chance:
            self.rig.submit_choices(
                random.choice((2, 3, 9)),
                opening + self.tokens(1),
                lora_task_id,
                model=self.model_for(lora_task_id),
                max_tokens=random.choice((1, 5, 20)),
                tenant=tenant,
                prompt_logprobs=random.random() < 0.3,
            )
            return
        self.rig.submit(
            opening + self.tokens(random.choice((1, 1, 9))),
            lora_task_id,
            model=self.model_for(lora_task_id),
            max_tokens=random.choice((1, 2, 5, 20, 40)),
            tenant=tenant,
            salt=random.choice(("", "", "", "tenant")),
            timeout=random.choice((*[None] * 9, 0.1)),
            stop_token_ids=random.choice(((), (), (), (0,))),
            prompt_logprobs=random.random() < 0.15,
        )

    def model_for(self, lora_task_id):
        """Mostly the id's own, and now and then another, which must be refused."""
        any_model = self.random.randrange(len(self.rig.models))
        own = self.rig.catalog.known_model(lora_task_id)
        return own.index if own and self.random.random() < 0.9 else any_model

    def cancel(self):
        if self.rig.clients:
            self.rig.cancel(self.random.choice(list(self.rig.clients.values())))

    def change(self):
        if not self.rig.admin.busy:
            self.upload_bytes = None
            self.random.choices((self.upload, self.delete, self.pin), (4, 1, 2))[0]()

    def continue_change(self):
        admin = self.rig.admin
        if admin.busy:
            self.resume(admin.change)
            if self.upload_bytes and not admin.busy:
                admin.check_refusal(self.upload_bytes)

    def continue_disk_work(self):
        """Moves one of the disk loader's threads on, so reads end late and in any order."""
        if threads := self.rig.admin.disk_threads.unfinished:
            self.resume(self.random.choice(threads))

    def resume(self, thread):
        self.rig.resume(thread, fail=self.random.random() < self.failure_chance)

    def upload(self):
        random = self.random
        lora_task_id = random.choice(TASK_IDS)
        pieces = [random.choice(self.row_bytes)] * random.choice((1, 2, 4)) + random.choice(([], [], [], [8]))
        self.upload_bytes = sum(pieces)
        self.rig.begin_upload(
            lora_task_id,
            pieces,
            model=self.model_for(lora_task_id),
            version=random.randrange(2),
            invocation=INVOCATIONS[lora_task_id],
            name=random.choice(("", "", "a", "b")),
            replace=random.random() < 0.8,
        )

    def delete(self):
        self.rig.admin.delete(self.random.choice(TASK_IDS))

    def pin(self):
        self.rig.admin.pin(self.random.choice(TASK_IDS), self.random.choice((Tier.DEVICE, Tier.HOST, None, None)))


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # every failed disk read is logged
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            Simulation(seed).run()
        except Exception as failure:
            failure.add_note(f"seed {seed}")
            raise
    print(f"{count} seeds passed")
