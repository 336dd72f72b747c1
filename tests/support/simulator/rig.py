"""The real loop, scheduler, pool, catalog, admin and disk loader, on a simulated machine, disk and clock."""

from itertools import count

from lora_cache.catalog.catalog import Catalog
from lora_cache.messages import ModelStats, Sampling
from lora_cache.scheduler.group import Group
from lora_cache.step.limits import BatchLimits
from tests.support.simulator import stepping
from tests.support.simulator.adapters import Model, describe
from tests.support.simulator.admin import Administrator
from tests.support.simulator.client import Client
from tests.support.simulator.invariants import WatchedPool, check_state
from tests.support.simulator.threads import SimulatedLoop

BLOCK = 32  # bytes
ALIGNMENT = 4
STEP_SECONDS = 0.01


class Rig:
    """A small server that checks every invariant after every event. `store` is a `MemoryStore`, or None."""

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
        store=None,
        overlaps=False,
        max_drafts=0,
        busy_rows=128,
        rope_switch_length=None,
    ):
        self.now = 0.0
        self.step_seconds = [STEP_SECONDS] * len(block_bytes)
        self.clients = {}  # those that have not had their whole answer, by request id
        self.trace, self.checks_state = [], True
        self.violations = store.violations if store else []  # found where the product would catch an assertion
        self._request_ids = count()

        self.limits = BatchLimits(max_batch_size=max_batch_size, max_batch_tokens=max_batch_tokens, max_model_len=4096)
        self.watermark_bytes, self.max_waiting = watermark_bytes, max_waiting
        self.rope_switch_length = rope_switch_length
        self.pool = WatchedPool(device_bytes, host_bytes, ALIGNMENT)
        self.models = [Model(self, index, size) for index, size in enumerate(block_bytes)]
        self.catalog = Catalog(self.pool, self.models)
        self.scheduler = stepping.WatchedScheduler(
            self, watermark_bytes=watermark_bytes, max_waiting=max_waiting, max_drafts=max_drafts, busy_rows=busy_rows
        )
        self.machine = stepping.MachineExecutor(self, device_bytes, host_bytes, overlaps)
        self.loop = SimulatedLoop(self)
        self.admin = Administrator(self, store)
        self.complete(self.admin.open())

    def check(self):
        """Lets every client read, and then checks the invariants."""
        for request_id, client in [*self.clients.items()]:
            client.read()
            if client.ended:
                del self.clients[request_id]
        assert not self.violations, self.violations[0]
        if self.checks_state:
            check_state(self)
        self.admin.check()

    def stats(self):
        fixed = dict.fromkeys(("weight_bytes", "kv_bytes_per_token", "kv_block_tokens", "max_model_len"), 0)
        return self.scheduler.stats(self.now, [ModelStats(name=each.name, dtype="", **fixed) for each in self.models])

    def ids(self):
        return [adapter.lora_task_id for adapter in self.catalog.list()]

    # The loop.

    def step(self, ending_copies=lambda in_flight: in_flight, sample_fails=lambda: False):
        """Turns the loop once, and returns the plan. By default every copy ends at once, as on a CPU."""
        return stepping.turn(self, ending_copies, sample_fails)

    def step_with_slow_copies(self):
        return self.step(ending_copies=lambda in_flight: [])

    def drain(self, max_steps=3000):
        """Runs the loop and the other threads until every request is answered and nothing is under way."""
        for _ in range(max_steps):
            if self.scheduler.idle and not (self.clients or self.admin.threads):
                self.loop.before_step(self.now)  # it may find a pin to read or files to remove
                if not self.admin.threads:
                    return
            for thread in self.admin.threads:
                self.resume(thread)
            self.step()
        raise AssertionError("the engine hangs")

    # The other threads.

    def resume(self, thread, *, fail=False):
        """Lets a thread run to its next pause. If that is a call to the loop, the loop answers it without a step."""
        thread.resume(fail=fail)
        while thread.waiting_for == "the loop":
            self.loop.run_commands()
            self.check()
            thread.resume()

    def complete(self, change, until=None):
        """Runs a change to its end, or until it waits for `until`, with no step in between."""
        for _ in range(100):
            if change.done():
                self.check()
                return change.result()
            if change.waiting_for == until:
                return None
            for thread in self.admin.threads if change.waiting_for == "another thread" else [change]:
                self.resume(thread)
        raise AssertionError("the change waits for a step")

    def begin_upload(self, lora_task_id, pieces=(64,), *, version=None, name="", replace=False, model=0, invocation=()):
        description = describe(lora_task_id if version is None else version, pieces, invocation)
        return self.admin.upload(self.models[model], description, lora_task_id, name, replace)

    def upload(self, *args, **options):
        return self.complete(self.begin_upload(*args, **options))

    def delete(self, lora_task_id):
        self.complete(self.admin.delete(lora_task_id))

    def pin(self, lora_task_id, tier):
        return self.complete(self.admin.pin(lora_task_id, tier))

    # Requests.

    def submit(
        self, prompt_ids, lora_task_id=None, *, max_tokens=1, salt="", model=0, timeout=None, tenant=None, **sampling
    ):
        """Returns the request's client, or raises the loop's refusal."""
        request_id = next(self._request_ids)
        client = Client(
            self,
            request_id,
            self.models[model],
            list(prompt_ids),
            lora_task_id,
            max_tokens,
            salt,
            timeout,
            Sampling(**sampling),
        )
        self.clients[request_id], client.job.tenant = client, tenant
        self.loop.submit(client.job)
        self.loop.run_commands()
        self.check()
        if client.error:
            raise client.error
        return client

    def submit_choices(self, choices, prompt_ids, lora_task_id=None, *, max_tokens=1, model=0, tenant=None, **sampling):
        """Submits several answers to one prompt as one group, and returns their clients. Some may be refused."""
        arguments = self.models[model], list(prompt_ids), lora_task_id, max_tokens, "", None, Sampling(**sampling)
        clients = [Client(self, next(self._request_ids), *arguments) for _ in range(choices)]
        clients[0].job.tenant, clients[0].job.group = tenant, Group()
        for index, client in enumerate(clients[1:], 1):
            client.job = clients[0].job.another_choice(client.generation, index)
        self.clients |= {client.job.request_id: client for client in clients}
        self.loop.submit(*(client.job for client in clients))
        self.loop.run_commands()
        self.check()
        return clients

    def cancel(self, client):
        client.generation.cancel()
        self.loop.run_commands()
        self.check()
        assert client.ended, "a cancelled request was not answered"

    def generate(self, *args, **options):
        """Returns the finished request."""
        client = self.submit(*args, **options)
        self.drain()
        assert client.error is None
        return client.request
