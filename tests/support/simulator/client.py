"""The sender of one request."""

import threading

from lora_cache.engine.generation import Generation
from lora_cache.engine.job import Job
from lora_cache.errors import LoraCacheError
from tests.support.simulator.adapters import cells_of, invocation_of
from tests.support.simulator.machine import adapter_hash, adapter_start, choose, next_state, score


class Client:
    """Reads its answer as a caller of the engine does, and knows which KV and which tokens to expect."""

    def __init__(self, rig, request_id, model, prompt_ids, lora_task_id, max_tokens, salt, timeout, sampling):
        self.prompt_ids, self.sampling, self.output, self.scores = prompt_ids, sampling, [], []
        self.salt = salt + "!" * model.index  # the simulated models differ as salts do
        self.deadline = None if timeout is None else rig.now + timeout
        self.request = None  # the scheduler's, once it is accepted
        self.times_overtaken = 0
        self.ended, self.error = False, None
        self.generation = Generation(request_id, model, prompt_ids, cancel=lambda: rig.loop.cancel(request_id))
        self.job = Job(
            request_id=request_id,
            model=model,
            prompt_ids=prompt_ids,
            lora_task_id=lora_task_id,
            salt=salt,
            sampling=sampling,
            max_tokens=max_tokens,
            ending_ids=frozenset(sampling.stop_token_ids),
            arrived_at=rig.now,
            deadline=self.deadline,
            decode=lambda token_ids: "x" * len(token_ids),
            generation=self.generation,
        )

    def accepted(self, request, acceptance):
        """Notes the scheduler's request, and how many were accepted before it."""
        self.request, self.acceptance = request, acceptance
        self.adapter_cells = cells_of(request.version.description) if request.version else []
        invocation = invocation_of(request.version.description) if request.version else ()
        self._adapter_start = adapter_start(self.prompt_ids, invocation)
        self.states = [hash(tuple(self.salt.encode()))]  # those that the request would have if it ran alone
        self.long_states = [self.states[0] + 1]  # the same, with longrope's long frequencies
        for token_id in self.prompt_ids:
            self._append(token_id)

    def cells_at(self, position):
        """Returns the weights that act on the token at this position."""
        return self.adapter_cells if position >= self._adapter_start else []

    def _append(self, token_id):
        adapter = adapter_hash(self.cells_at(len(self.states) - 1))
        for states in (self.states, self.long_states):
            states.append(next_state(states[-1], token_id, adapter))

    def _states_of(self, length):
        """Returns the states that a sequence of this many tokens has."""
        return self.long_states if length > (self.job.model.rope_switch_length or length) else self.states

    def read(self):
        """Takes what the loop has delivered, without waiting."""
        try:
            while not self.ended and (delta := self.generation._take(_NEVER_AWAITED, whole=False)):
                self.scores += delta.prompt_logprobs
                for token_id in delta.token_ids:
                    self.output.append(token_id)
                    self._append(token_id)
                self.ended = delta.finish_reason is not None
        except LoraCacheError as error:
            self.ended, self.error = True, error
        if self.ended and self.request:
            alone = [choose(self._states_of(each)[each]) for each in range(len(self.prompt_ids), len(self.states) - 1)]
            assert self.output == alone, "the output differs from that of the request run alone"
        if self.ended and not self.error:
            stops = [index + 1 for index, token in enumerate(self.output) if token in self.sampling.stop_token_ids]
            assert len(self.output) == min([*stops, self.request.max_tokens]), "an answer has the wrong length"
            scored = self.prompt_ids[1:] if self.sampling.prompt_logprobs else []
            states = self._states_of(len(self.prompt_ids))
            assert self.scores == list(map(score, states[1:], scored)), "the prompt's scores are wrong"


_NEVER_AWAITED = threading.Event()
