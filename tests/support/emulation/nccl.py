"""A stand-in for NCCL, so that the code around its calls can run. The collectives go through gloo, on loopback.

Every rank must set `machine.defers` to False: one that put off its part of a collective would block the others.
"""

from types import SimpleNamespace

import torch.distributed as distributed

from tests.support.emulation.tensors import queue


def install():
    distributed.ProcessGroupNCCL, distributed.all_reduce, distributed.gather = _Group, _all_reduce, _gather


class _Group:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        settings = distributed.ProcessGroupGloo._Options()
        settings._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        settings._timeout = options._timeout
        self.gloo = distributed.ProcessGroupGloo(store, rank, size, settings)

    def get_error(self):
        return SimpleNamespace(name="SUCCESS")

    def abort(self):
        pass


def _all_reduce(values, group):
    queue(values.device.index, lambda values: group.gloo.allreduce([values]).wait(), values)


def _gather(values, parts, group, group_dst):
    def gather(values, *parts):
        group.gloo.gather(list(parts), values, group_dst).wait()

    queue(values.device.index, gather, values, *parts or ())
