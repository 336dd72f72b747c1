"""Simulated adapters, and the simulated models that prepare them and read them from the disk."""

import contextlib
import errno
from types import SimpleNamespace

import numpy as np

from lora_cache.adapters.layout import AdapterDescription, Layout
from lora_cache.step.plan import ScheduledModel
from tests.support.simulator.machine import read, write
from tests.support.simulator.threads import pause


def describe(version, pieces, invocation=()):
    """Describes an adapter whose values are decided by `version`. With an invocation, it is an activated one."""
    layout = Layout(np.zeros((1, 4), np.int64), np.ones(1, np.float32), tuple(pieces), len(pieces))
    return AdapterDescription(
        digest=f"{version}:{list(pieces)}" + "".join(map(str, invocation)),
        layout=layout,
        piece_bytes=tuple(pieces),
        target_modules=("q_proj",),
        invocation_tokens=invocation,
    )


def invocation_of(description):
    """Reads the invocation from the digest, which is all that is known of an adapter that is still on disk."""
    return tuple(map(int, description.digest.partition("]")[2]))


def cells_of(description):
    seed = hash(tuple(description.digest.encode()))
    return [hash((seed, index)) for index in range(description.size_bytes)]


class Prepared:
    """Stands in for a `PreparedAdapter`. An adapter's files are simulated by its description."""

    source_stamp = None

    def __init__(self, rig, description):
        self.description, self._rig = description, rig

    def write_to(self, extents):
        """Fills the extents with a mark, pauses, and then writes the adapter's cells or fails."""
        host, mark = self._rig.machine.host, object()
        for offset, size in extents:
            write(host, offset, [mark] * size)
        fails = pause("the write")
        if any(read(host, offset, size) != [mark] * size for offset, size in extents):
            self._rig.violations.append("the bytes of an upload or a disk read were written by something else")
        if fails:
            raise OSError(errno.EIO, "the simulated write failed")
        cells = cells_of(self.description)
        for offset, size in extents:
            write(host, offset, cells[:size])
            del cells[:size]


class Model(ScheduledModel):
    """Stands in for a `ServedModel`, on one device and with values of one byte."""

    dtype = SimpleNamespace(itemsize=1)
    stats = SimpleNamespace(dtype="cells")
    system_fingerprint = ""
    memory = SimpleNamespace(spec=SimpleNamespace(weight_format=None, devices=1))

    def __init__(self, rig, index, block_bytes):
        super().__init__(index, f"model {index}", block_bytes, rig.limits, rig.rope_switch_length)
        self.fingerprint, self._rig = str(index), rig

    def digest_key(self, has_dora):
        return self.stats.dtype

    def values_by_devices(self, layout):
        return {1: sum(layout.piece_values)}

    def prepare_adapter(self, description):
        return contextlib.nullcontext(Prepared(self._rig, description))

    def read_adapter(self, description, extents):
        Prepared(self._rig, description).write_to(extents)
        return description
