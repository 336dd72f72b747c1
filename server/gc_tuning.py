"""Keeps Python's garbage collector from slowing the start and pausing the steps."""

import gc

# This threshold is above the number of objects that a full batch makes and drops in one step. A collection in the
# middle of a step would find them alive, and such survivors lead to slow full collections.
_YOUNG_OBJECTS = 5000
_YOUNG_OBJECTS_AT_START = 200_000


def tune_gc_for_startup() -> None:
    """Makes collections rare. Imports leave little garbage, yet looking for it takes an eighth of the start-up time."""
    gc.set_threshold(_YOUNG_OBJECTS_AT_START)


def tune_gc_for_serving() -> None:
    """Sets the collector up for serving. Call it once the model is loaded.

    It changes the whole process, so an embedded engine leaves this decision to the program that embeds it.
    """
    gc.collect()
    gc.freeze()  # Otherwise each full collection would walk all of torch's objects.
    gc.set_threshold(_YOUNG_OBJECTS)
