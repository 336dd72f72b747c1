"""The pool alone, against a model that knows only lists and sums."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kv.blocks import root_key
from kv.entry import Entry
from kv.pool import Outcome
from kv.transfers import Run, join_runs
from tests.support.simulator.invariants import WatchedPool, check_pool
from tests.support.simulator.machine import Machine, read, write

ALIGNMENT = 4
SETTINGS = settings(
    max_examples=200,
    stateful_step_count=60,
    deadline=None,
    derandomize=True,
    report_multiple_bugs=False,
    phases=(Phase.generate, Phase.shrink),
)

sizes = st.integers(1, 8).map(lambda units: units * ALIGNMENT)
shapes = st.lists(sizes, min_size=1, max_size=4)


def total(entries):
    return sum(entry.size_bytes for entry in entries)


class Bench:
    """A pool on a machine whose copies end at once. Each entry's bytes are its own, wherever they go."""

    def __init__(self, device_bytes, host_bytes):
        self.pool = WatchedPool(device_bytes, host_bytes, ALIGNMENT)
        self.machine = Machine(device_bytes, host_bytes)
        self.cells = {}

    def new(self, pieces, *, is_adapter):
        entry = Entry(pieces, is_adapter=is_adapter)
        self.cells[entry] = [1000 * len(self.cells) + index for index in range(entry.size_bytes)]
        return entry

    def store(self, pieces):
        adapter = self.new(pieces, is_adapter=True)
        self.pool.store(adapter)
        cells = self.cells[adapter]
        for offset, size in adapter.extents:
            write(self.machine.host, offset, cells[:size])
            cells = cells[size:]
        self.pool.host.unpin(adapter)
        return adapter

    def acquire(self, entry):
        is_new = not entry.is_adapter and entry.key is None
        while (outcome := self.pool.acquire([entry])) is Outcome.DEFERRED:
            assert self.settle(), "deferred with no copy to wait for"
        if entry.is_adapter and outcome is Outcome.GRANTED:
            self.pool.host.pin(entry)  # as a request does
        self.settle()
        if is_new and outcome is Outcome.GRANTED:
            write(self.machine.device, entry.offsets[0], self.cells[entry])
            self.pool.publish(entry, str(self.cells[entry][0]).encode())
        return outcome

    def release(self, entry):
        self.pool.release([entry])
        if entry.is_adapter:
            self.pool.host.unpin(entry)

    def use(self, entry):
        assert self.acquire(entry) is Outcome.GRANTED
        self.release(entry)

    def settle(self):
        transfers = self.pool.take_transfers()
        self.machine.start(transfers)
        for copy in transfers.copies:
            self.machine.end(copy)
            self.pool.copy_finished(copy)
        return transfers.copies

    def check(self):
        check_pool(self.pool)
        for entry in self.pool.entries:
            places = (
                (self.machine.host, entry.extents),
                (self.machine.device, list(zip(entry.offsets, entry.piece_bytes, strict=True)) * entry.on_device),
            )
            for tier, ranges in places:
                if ranges:
                    assert [cell for offset, size in ranges for cell in read(tier, offset, size)] == self.cells[entry]


class PoolAgainstModel(RuleBasedStateMachine):
    """The model is `held`, a list of pins, and `device` and `host`, lists of what is resident, least recent first."""

    @initialize(
        device_bytes=st.integers(8, 300),
        host_bytes=st.integers(0, 400),
        block_sizes=st.lists(sizes, min_size=1, max_size=2),
        row_sizes=st.lists(sizes, min_size=1, max_size=3),
    )
    def start(self, device_bytes, host_bytes, block_sizes, row_sizes):
        self.bench = Bench(device_bytes, host_bytes)
        self.device_bytes, self.host_bytes = device_bytes, host_bytes
        self.block_sizes, self.row_sizes = block_sizes, row_sizes
        self.held, self.device, self.host = [], [], []

    @rule(choice=st.integers(0, 2), rank=st.integers(1, 5))
    def upload(self, choice, rank):
        pieces = [self.row_sizes[choice % len(self.row_sizes)]] * rank
        fits = total({entry for entry in self.held if entry.is_adapter}) + sum(pieces) <= self.host_bytes
        assert self.bench.pool.ask_to_store(sum(pieces)) is (Outcome.GRANTED if fits else Outcome.REFUSED)
        if fits:
            self.host.append(self.bench.store(pieces))
            while total(self.host) > self.host_bytes:  # KV is not in this list: it must make no difference
                self.forget(next(entry for entry in self.host if entry not in self.held))

    @rule(choice=st.integers(0, 1))
    def write_block(self, choice):
        self.acquire(self.bench.new([self.block_sizes[choice % len(self.block_sizes)]], is_adapter=False))

    @precondition(lambda self: self.host or self.bench.pool.published)
    @rule(data=st.data())
    def use_again(self, data):
        self.acquire(data.draw(st.sampled_from([*self.host, *self.bench.pool.published.values()])))

    @precondition(lambda self: self.held)
    @rule(data=st.data(), count=st.integers(1, 3))
    def release(self, data, count):
        for _ in self.held[:count]:
            entry = self.held.pop(data.draw(st.integers(0, len(self.held) - 1)))
            self.bench.release(entry)
            for order in (self.device, self.host):
                if entry in order:
                    order.append(order.pop(order.index(entry)))

    @precondition(lambda self: set(self.host) - set(self.held))
    @rule(data=st.data())
    def delete(self, data):
        adapter = data.draw(st.sampled_from([entry for entry in self.host if entry not in self.held]))
        self.bench.pool.discard(adapter)
        self.forget(adapter)

    def forget(self, adapter):
        self.host.remove(adapter)
        self.device = [entry for entry in self.device if entry is not adapter]

    def acquire(self, entry):
        fits = total({*self.held, entry}) <= self.device_bytes
        assert self.bench.acquire(entry) is (Outcome.GRANTED if fits else Outcome.REFUSED)
        if not fits:
            return
        self.held.append(entry)
        if entry not in self.device:
            self.device.append(entry)
        idle = [other for other in self.device if other not in self.held]
        while total(self.device) > self.device_bytes:
            self.device.remove(idle.pop(0))
        # Only unequal pieces within one kind can leave holes that cost the next victims their place too.
        while len({*self.row_sizes}) + len({*self.block_sizes}) > 2 and idle and not idle[0].on_device:
            self.device.remove(idle.pop(0))

    @invariant()
    def agrees(self):
        self.bench.check()
        entries = self.bench.pool.entries
        assert {entry for entry in entries if entry.on_device} == set(self.device)
        assert {entry for entry in entries if entry.on_host and entry.is_adapter} == set(self.host)


TestPoolAgainstModel = PoolAgainstModel.TestCase
TestPoolAgainstModel.settings = SETTINGS


@SETTINGS
@given(
    shape=shapes,
    multiple=st.integers(1, 24),
    off_by=st.sampled_from((-1, 0, 1)),
    churn=st.lists(shapes | sizes, max_size=30),
    tier=st.sampled_from(("device", "host")),
)
def test_a_tier_holds_exactly_budget_over_size_after_any_churn(shape, multiple, off_by, churn, tier):
    budget = multiple * sum(shape) + off_by
    bench = Bench(budget, 10_000) if tier == "device" else Bench(10_000, budget)
    for pieces in churn:
        if isinstance(pieces, int):
            if pieces <= budget:
                bench.use(bench.new([pieces], is_adapter=False))
        elif sum(pieces) <= budget:
            bench.use(bench.store(pieces))

    adapters = []
    for _ in range(budget // sum(shape) + 2 if sum(shape) <= budget else 0):
        adapters.append(bench.store(shape))
        bench.use(adapters[-1])
        expected = adapters[-(budget // sum(shape)) :]
        assert [adapter for adapter in adapters if getattr(adapter, f"on_{tier}")] == expected
    bench.check()


def test_an_adapter_loads_as_one_run_when_there_is_room():
    bench = Bench(1000, 1000)
    bench.pool.acquire([bench.store([12, 12, 12, 8])])
    [copy] = bench.pool.take_transfers().copies
    assert copy.runs == [Run(0, 1000 - 44, 44)]


def test_runs_join_only_where_both_ends_continue():
    assert join_runs([Run(4, 14, 4), Run(0, 10, 4), Run(8, 30, 4)]) == [Run(0, 10, 8), Run(8, 30, 4)]


def test_no_part_of_a_root_key_can_pass_for_another():
    parts = [("m", "d"), ("md", ""), ("", "md"), ("m", "d\0")]
    parts += [("m", "\N{GRINNING FACE}"), ("m", "\ud83d\ude00")]
    assert len({root_key(*each) for each in parts}) == len(parts)
