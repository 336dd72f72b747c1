"""The simulated hardware: tiers of integer cells, copies that end when told to, and a model that hashes."""

from itertools import count

from lora_cache.step.limits import BLOCK_TOKENS

VOCABULARY = 4  # so small that sequences often meet
STALE = -1


def next_state(state, token_id):
    """A token's KV. It depends on everything before it, starting from `first_state`."""
    return hash((state, token_id))


def first_state(adapter_cells, salt):
    return hash((*adapter_cells, -2, *salt.encode()))


def states_of(adapter_cells, salt, token_ids):
    states = [first_state(adapter_cells, salt)]
    for token_id in token_ids:
        states.append(next_state(states[-1], token_id))
    return states


def choose(state):
    return (state >> 20) % VOCABULARY


def score(state):
    """Stands for the log-probability of the token that led to this state."""
    return float(state % 1000)


def output_alone(adapter_cells, salt, prompt_ids, tokens):
    """What the request gives with no cache and no neighbours."""
    state, output = states_of(adapter_cells, salt, prompt_ids)[-1], []
    for _ in range(tokens):
        output.append(choose(state))
        state = next_state(state, output[-1])
    return output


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
        assert adapter_cells == client.adapter_cells, "a step read other weights than the request was accepted with"

        width = model.block_bytes // BLOCK_TOKENS
        cells = [cell for offset in span.block_offsets for cell in read(self.device, offset, BLOCK_TOKENS * width)]
        context = [client.states[0], *cells[width - 1 : span.first_position * width : width]]
        assert context == client.states[: span.first_position + 1], "a step read other KV than the request's"

        states = context[-1:]
        for position, token_id in enumerate(span.token_ids, span.first_position):
            states.append(state := next_state(states[-1], token_id))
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
