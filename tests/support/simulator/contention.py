"""Tenants that compete for a simulated server, and what each one gets. Everything is counted in steps and tokens."""

from collections import Counter
from itertools import count

from lora_cache.scheduler.tenant import Tenant
from tests.support.simulator.rig import Rig


class Contention:
    """Floods keep a number of calls under way. A call is a prompt that no other has, with one or more choices."""

    def __init__(self, **options):
        self.rig = Rig(**options)
        # A long life cannot afford every invariant at every event. Each step still checks the KV that it reads.
        self.rig.checks_state = False
        self.steps = 0
        self.tokens = Counter()  # the prompt and output tokens of each tenant's finished calls, and nothing recomputed
        self._floods, self._prompts = [], count(10)

    def call(self, tenant, prompt_tokens, max_tokens=1, choices=1, **sampling):
        prompt = [next(self._prompts)] * prompt_tokens
        if choices == 1:
            return [self.rig.submit(prompt, max_tokens=max_tokens, tenant=tenant, **sampling)]
        return self.rig.submit_choices(choices, prompt, max_tokens=max_tokens, tenant=tenant, **sampling)

    def flood(self, name, weight=1, *, calls, **shape):
        """Starts a flood, and returns its settings, which the caller may change."""
        flood = {"tenant": name and Tenant(name, weight), "calls": calls, "shape": shape, "under_way": []}
        self._floods.append(flood)
        return flood

    def step(self, steps=1):
        for _ in range(steps):
            for flood in self._floods:
                for clients in [each for each in flood["under_way"] if all(client.ended for client in each)]:
                    assert not any(client.error for client in clients)
                    flood["under_way"].remove(clients)
                    tokens = len(clients[0].prompt_ids) + sum(len(client.output) for client in clients)
                    self.tokens[clients[0].job.tenant_name] += tokens
                while len(flood["under_way"]) < flood["calls"]:
                    flood["under_way"].append(self.call(flood["tenant"], **flood["shape"]))
            self.rig.step()
            self.steps += 1

    def tokens_in(self, steps):
        before = self.tokens.copy()
        self.step(steps)
        return self.tokens - before

    def steps_until(self, condition, most):
        for steps in range(most + 1):
            if condition():
                return steps
            self.step()
        raise AssertionError("a request starves")

    def steps_to_first_token(self, tenant, prompt_tokens, max_tokens=1):
        """Sends one request, and lets it finish."""
        [client] = self.call(tenant, prompt_tokens, max_tokens)
        steps = self.steps_until(lambda: client.output, most=50)
        self.steps_until(lambda: client.ended, most=50 + max_tokens)
        return steps
