"""Stand-ins for CUDA's streams, events and graphs, which run nothing until the host waits for it.

Queued work forms a graph of dependencies. A wait runs what it depends on, in a seeded order that respects only those
dependencies. It may also let other streams run ahead, as a GPU would.
"""

import contextlib
import itertools
import random
import threading
import time
import weakref
from collections import deque

import torch

from tests.support.emulation.gpus import GPUS, Fault


class Work:
    def __init__(self, action, after):
        self.action, self.after, self.done = action, after, False


def _in_some_order(last):
    """What is still to do of this work and of all that it depends on."""
    order, seen, stack = [], set(), [(work, False) for work in machine.rng.sample(last, len(last))]
    while stack:
        work, is_ready = stack.pop()
        if is_ready:
            order.append(work)
        elif not work.done and work not in seen:
            seen.add(work)
            stack += [(work, True), *((each, False) for each in machine.rng.sample(work.after, len(work.after)))]
    return order


class Machine:
    """The state that all threads and GPUs share."""

    def __init__(self):
        self.lock = threading.RLock()
        self.streams = weakref.WeakValueDictionary()  # by handle
        self.frees = deque()  # of (stream, action), since a finalizer can run at any moment and must queue nothing
        self._busy_streams = {}
        self.reset(seed=0)

    def reset(self, seed):
        """Forgets the queued work and any fault."""
        for stream in self._busy_streams:
            for work in _in_some_order(stream.last):
                work.done = True  # an event that outlives a test may still be polled
            stream.last = []
        self._busy_streams = {}  # used as a set that keeps its order
        self.rng, self.fault = random.Random(seed), None
        self.engine_copies = []  # the stream of each copy between the host and a GPU that took a copy engine
        self.defers, self.forbids_waits, self._is_running = True, False, False

    def queue(self, stream, action):
        with self.lock:
            for _ in range(0 if thread.capture else len(self.frees)):
                self._append(*self.frees.popleft())
            self._append(stream, action)
            if not self.defers and not stream.capture:
                self._run(stream.last)

    def _append(self, stream, action):
        stream.last = [Work(action, stream.last)]
        self._busy_streams[stream] = None

    def wait_for(self, work):
        if self.forbids_waits:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.finish(work)

    def finish(self, work):
        if thread.capture:
            raise Fault("the host waits for the GPU, or polls it, while it captures a graph")
        with self.lock:
            ahead = [each for stream in self.busy_streams() if self.rng.random() < 0.25 for each in stream.last]
            self._run(work + ahead)

    def busy_streams(self):
        return [stream for stream in list(self._busy_streams) if not stream.capture]

    def _run(self, last):
        """A fault is raised again by every later wait, as CUDA's errors are."""
        if self._is_running:  # the garbage collector has interrupted some work with a finalizer that waits
            return
        self._is_running = True
        try:
            for work in [] if self.fault else _in_some_order(last):
                work.action()
                work.action, work.after, work.done = None, [], True
        except Exception as error:
            self.fault = error
        finally:
            self._is_running = False
        if self.fault:
            raise self.fault


class _ThreadState(threading.local):
    def __init__(self):
        self.gpu, self.streams, self.capture = 0, {}, None


machine, thread = Machine(), _ThreadState()
_handles = itertools.count(1)


def gpu_index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return thread.gpu if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.cuda_stream = torch.device("cuda", gpu_index(device)), next(_handles)
        self.last, self.capture = [], None  # what its next work comes after, and the graph that it records into
        machine.streams[self.cuda_stream] = self

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with machine.lock:
            if event.capture and not self.capture:
                event.capture.join(self)
            if event.capture is not self.capture:
                raise Fault("a stream that is being captured waits for an event from outside the capture")
            self.last = self.last + event.last

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return self.record_event().query(polled_before=True)

    def synchronize(self):
        machine.wait_for(self.last)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.last, self.capture, self._was_polled = [], None, False

    def record(self, stream=None):
        stream, reached = stream or current_stream(), []
        machine.queue(stream, lambda: reached.append(time.perf_counter()))
        self.last, self.capture, self._was_polled, self._reached = stream.last, stream.capture, False, reached

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self, polled_before=False):
        """The first poll never forces the work, and each later one does so with an even chance."""
        runs = (self._was_polled or polled_before) and machine.rng.random() < 0.5
        self._was_polled = True
        machine.finish(self.last if runs else [])
        return all(work.done for work in self.last)

    def synchronize(self):
        machine.finish(self.last)  # torch's sync debug mode lets this wait through

    def elapsed_time(self, end):
        return 1e3 * (end._reached[0] - self._reached[0])


class CUDAGraph:
    """A replay repeats the captured work, with the addresses and scalars that it had then."""

    def __init__(self):
        self.pool_tensors = []  # what was allocated during the capture lives as long as the graph
        self._outside = {}  # for each captured stream, the work that it had before

    def join(self, stream):
        self._outside[stream], stream.last, stream.capture = stream.last, [], self

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if current_stream() in _DEFAULT_STREAMS or thread.capture:
            raise Fault("a graph is captured on the default stream, or inside another capture")
        thread.capture = self
        self.join(current_stream())

    def capture_end(self):
        self._last, thread.capture = current_stream().last, None
        ends = {work for stream in self._outside for work in stream.last}
        for stream, last in self._outside.items():
            stream.last, stream.capture = last, None
        if not ends <= set(_in_some_order(self._last)):
            raise Fault("a stream that forked from a capture has not joined it again")

    def replay(self):
        last = self._last
        machine.queue(current_stream(), lambda: [work.action() for work in _in_some_order(last)])


_DEFAULT_STREAMS = [Stream(index) for index in range(len(GPUS))]


def default_stream(device=None):
    return _DEFAULT_STREAMS[gpu_index(device)]


def current_stream(device=None):
    return thread.streams.get(gpu_index(device)) or default_stream(device)


def synchronize(device=None):
    streams = [stream for stream in machine.busy_streams() if stream.device.index == gpu_index(device)]
    machine.wait_for([work for stream in streams for work in stream.last])


@contextlib.contextmanager
def on_gpu(device):
    before, thread.gpu = thread.gpu, gpu_index(device)
    try:
        yield
    finally:
        thread.gpu = before


@contextlib.contextmanager
def on_stream(stream):
    before = thread.streams
    thread.streams = before | {stream.device.index: stream}
    try:
        with on_gpu(stream.device):
            yield
    finally:
        thread.streams = before


@contextlib.contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    with on_stream(stream or Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
