"""The simulated hardware: tiers of integer cells, copies that end when told to, and a model that hashes."""

from itertools import count
from math import inf

from lora_cache.step.limits import BLOCK_TOKENS

VOCABULARY = 4  # so small that sequences often meet
STALE = -1


def next_state(state, token_id, adapter):
    """A token's KV. It depends on everything before it, and on the hash of the adapter that acts on it."""
    return hash((state, token_id, adapter))


def adapter_hash(adapter_cells):
    return hash(tuple(adapter_cells))


def adapter_start(prompt_ids, invocation):
    """The first position at which an adapter acts, found the slow way."""
    starts = [at for at in range(len(prompt_ids)) if tuple(prompt_ids[at : at + len(invocation)]) == invocation]
    return max(starts, default=inf) if invocation else 0


def choose(state):
    return (state >> 20) % VOCABULARY


def score(state, token_id):
    """Stands for the log-probability of this token after this state."""
    return float(hash((state, token_id)) % 1000)


class Machine:
    """A cell stands for a byte. While a copy is in flight its target holds a mark, and its source must not change."""

    def __init__(self, device_bytes, host_bytes):
        self.device, self.host = [STALE] * device_bytes, [STALE] * host_bytes
        self.in_flight = {}
        self.moved_bytes = 0
        self._marks = count(-2, -1)

    def start(self, transfers):
        for source, target, size in transfers.moves:
            cells = read(self.device, source, size)
            write(self.device, source, [STALE] * size)
            write(self.device, target, cells)
            self.moved_bytes += size
        for copy in transfers.copies:
            sources, targets = self._ends(copy)
            mark = next(self._marks)
            self.in_flight[copy] = mark, [read(sources, source, size) for source, _, size in copy.runs]
            for _, target, size in copy.runs:
                write(targets, target, [mark] * size)

    def end(self, copy):
        sources, targets = self._ends(copy)
        mark, snapshots = self.in_flight.pop(copy)
        for (source, target, size), cells in zip(copy.runs, snapshots, strict=True):
            assert read(sources, source, size) == cells, "a copy's source changed while it was read"
            assert read(targets, target, size) == [mark] * size, "a copy's target was written by something else"
            write(targets, target, cells)

    def compute(self, model, span, client):
        """Reads the adapter and the context, writes the span's KV, and returns the state after each of its tokens."""
        assert model is client.request.model, "a step ran a request of another model"
        adapter_cells = []
        if span.adapter:
            for offset, size in zip(span.adapter.piece_offsets, span.adapter.layout.piece_values, strict=True):
                adapter_cells += read(self.device, offset, size)
        for position in (span.first_position, span.end_position - 1):
            assert adapter_cells == client.cells_at(position), "a step read other weights than the request's"

        width = model.block_bytes // BLOCK_TOKENS
        cells = [cell for offset in span.block_offsets for cell in read(self.device, offset, BLOCK_TOKENS * width)]
        expected = client.long_states if span.is_long else client.states
        context = [expected[0], *cells[width - 1 : span.first_position * width : width]]
        assert context == expected[: span.first_position + 1], "a step read other KV than the request's"

        states, adapter = context[-1:], adapter_hash(adapter_cells)
        for position, token_id in enumerate(span.token_ids, span.first_position):
            states.append(state := next_state(states[-1], token_id, adapter))
            block, slot = divmod(position, BLOCK_TOKENS)
            write(self.device, span.block_offsets[block] + slot * width, [state] * width)
        return states[1:]

    def _ends(self, copy):
        return (self.host, self.device) if copy.to_device else (self.device, self.host)


def read(tier, offset, size):
    assert 0 <= offset <= len(tier) - size, "a read left the tier"
    return tier[offset : offset + size]


def write(tier, offset, cells):
    assert 0 <= offset <= len(tier) - len(cells), "a write left the tier"
    tier[offset : offset + len(cells)] = cells
