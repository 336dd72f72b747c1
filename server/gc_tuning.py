"""Keeps Python's garbage collector from slowing the start and pausing the steps."""

import gc

# Above what a full batch makes and drops in a step. Objects that a collection finds alive lead to full collections.
_YOUNG_OBJECTS = 5000
_YOUNG_OBJECTS_AT_START = 200_000


def tune_gc_for_startup() -> None:
    """Until `tune_gc_for_serving`. Imports make little garbage, and looking for it takes an eighth of a start."""
    gc.set_threshold(_YOUNG_OBJECTS_AT_START)


def tune_gc_for_serving() -> None:
    """Call once the model is loaded. It changes the whole process, so an embedded engine leaves it to its owner."""
    gc.collect()
    gc.freeze()  # or each full collection would walk all of torch's objects
    gc.set_threshold(_YOUNG_OBJECTS)
