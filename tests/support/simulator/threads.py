"""The threads around the loop, as greenlets. Each runs only when the simulator says so, until it next has to wait."""

from concurrent.futures import Future

from greenlet import getcurrent, greenlet

from lora_cache.engine.loop import Loop
from lora_cache.errors import LoraCacheError
from tests.support.simulator import invariants


def pause(reason):
    """Gives way to the simulator, and returns what it passes to `resume`."""
    return getcurrent().parent.switch(reason)


class Thread(Future):
    """A function that runs in pieces. It is also the future of that function's result."""

    def __init__(self, function, *args):
        super().__init__()
        self.waiting_for = "start"
        self._greenlet = greenlet(lambda _: self._run(function, args))

    def _run(self, function, args):
        try:
            self.set_result(function(*args))
        except LoraCacheError as error:
            self.set_exception(error)

    def resume(self, *, fail=False):
        """Runs to the next pause. With `fail`, the disk access or the write that it waits for goes wrong."""
        self.waiting_for = self._greenlet.switch(fail)

    def result(self):
        while not self.done():
            pause("another thread")
        return super().result()


class ThreadPool:
    """Stands in for the disk loader's `ThreadPoolExecutor`."""

    def __init__(self):
        self._threads = []

    @property
    def unfinished(self):
        self._threads = [thread for thread in self._threads if not thread.done()]
        return [*self._threads]

    def submit(self, function, *args):
        self._threads.append(thread := Thread(function, *args))
        return thread


class SimulatedLoop(Loop):
    """The real loop, on the rig's clock. A caller of `call` pauses where a real thread would block."""

    def __init__(self, rig):
        super().__init__(rig.scheduler, rig.machine, clock=lambda: rig.now)
        self._rig = rig

    def call(self, function):
        def checked(now):
            with invariants.refusals_change_nothing(self._rig):
                return function(now)

        pause("its turn")  # any number of steps may pass before the command is queued
        future = self.call_soon(checked)
        while not future.done():
            pause("the loop")
        return future.result()
