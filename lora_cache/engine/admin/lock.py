"""How a change to the adapters is kept whole."""

import contextlib
import threading
from collections.abc import Iterator
from signal import SIGINT, getsignal, signal


@contextlib.contextmanager
def uninterrupted(lock: threading.RLock) -> Iterator[None]:
    """Holds the lock, and puts off Ctrl-C until the end.

    A change makes several calls to the engine's thread. If it stopped between two, its id would be unusable for ever.
    """
    with lock, contextlib.ExitStack() as afterwards:
        if threading.current_thread() is threading.main_thread() and callable(handler := getsignal(SIGINT)):
            deferred = afterwards.enter_context(contextlib.ExitStack())
            afterwards.callback(signal, SIGINT, handler)
            signal(SIGINT, lambda *arguments: deferred.callback(handler, *arguments))
        yield
