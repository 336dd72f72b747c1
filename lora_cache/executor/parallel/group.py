"""The collectives between the ranks. A group is its engine's own, so a program's default process group is untouched."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from lora_cache.errors import LoraCacheError
from lora_cache.models.spec import Shard
from lora_cache.models.tensor_file import scratch

# The ranks do equal work, so one that keeps the others waiting this long is stuck.
TIMEOUT_SECONDS = 120

# Torch's stubs leave out most of what the back ends have.
distributed: Any = torch.distributed

_NCCL_VARIABLES = {
    # Nothing listens beyond loopback.
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_COMM_ID": None,
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    # On a fault, torch ends the collective and not the process, which still has callers to answer.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


class Group(ABC):
    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self._rank, self._size, self._device = rank, size, device
        self._backend: Any = None

    def connect(self, folder: Path) -> None:
        """The ranks meet through a file, since torch's TCP store would listen on every interface."""
        store = distributed.FileStore(str(folder / "rendezvous"), self._size)
        store.set_timeout(timedelta(seconds=TIMEOUT_SECONDS))
        self._connect(store)

    @abstractmethod
    def _connect(self, store: Any) -> None: ...

    @abstractmethod
    def all_reduce(self, values: Tensor) -> None:
        """See `AllReduce`."""

    @abstractmethod
    def _gather(self, values: Tensor) -> Any:
        """On rank 0, every rank's values."""

    def gather_logits(self, logits: Tensor, shard: Shard) -> Tensor:
        """On rank 0, those of the whole vocabulary."""
        if not len(logits):
            return logits.new_empty(0, shard.whole_vocab_size)
        parts = self._gather(logits)
        if self._rank:
            return logits
        shape = len(logits), shard.whole_vocab_size
        whole = logits.new_empty(shape) if logits.is_cuda else scratch(shape, torch.float32)
        columns = whole if logits.is_cuda else whole.numpy()
        for rank, part in enumerate(parts):
            tokens = Shard(rank, shard.devices, shard.whole_vocab_size).tokens
            columns[:, tokens.start : tokens.stop] = part
        return whole

    @abstractmethod
    def check(self) -> None:
        """Raises if a collective has failed since it was queued."""

    @abstractmethod
    def abort(self) -> None:
        """From any thread, once the other ranks are dead: ends the collectives that wait for them."""

    def close(self) -> None:
        self._backend = None


class GlooGroup(Group):
    """Values are moved in numpy, and only by all-to-all: torch's own copies would wake OpenMP's spinning threads."""

    def _connect(self, store: Any) -> None:
        options = distributed.ProcessGroupGloo._Options()
        # By default it would listen at whatever the host's name resolves to.
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._threads, options._timeout = 1, timedelta(seconds=TIMEOUT_SECONDS)
        self._backend = distributed.ProcessGroupGloo(store, self._rank, self._size, options)

    def all_reduce(self, values: Tensor) -> None:
        """Adds in the order of the ranks. In gloo's ring, a row's sum would depend on its place in the batch."""
        if not len(values):
            return
        own = values.numpy()
        sent, received = own[None].repeat(self._size, axis=0), np.empty((self._size, *own.shape), np.float32)
        self._backend.alltoall_base(torch.from_numpy(received), torch.from_numpy(sent), [], []).wait()
        own[:] = received[0]
        with np.errstate(all="ignore"):  # sampling reports a row that is not finite
            for part in received[1:]:
                own += part

    def _gather(self, values: Tensor) -> Any:
        sent, is_root = np.ascontiguousarray(values.numpy()[None]), int(self._rank == 0)
        received = np.empty((self._size * is_root, *values.shape), np.float32)
        counts = [is_root] * self._size, [1] + [0] * (self._size - 1)
        self._backend.alltoall_base(torch.from_numpy(received), torch.from_numpy(sent), *counts).wait()
        return received

    def check(self) -> None:
        """A collective has ended, or raised, when its call returns."""

    def abort(self) -> None:
        """A dead rank's sockets close, and that ends them."""


class NcclGroup(Group):
    """Collectives are queued on the current stream, so a CUDA graph captures them."""

    _aborting: threading.Thread | None = None

    def _connect(self, store: Any) -> None:
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=TIMEOUT_SECONDS)
        with _variables(_NCCL_VARIABLES):
            self._backend = distributed.ProcessGroupNCCL(store, self._rank, self._size, options)
            # NCCL connects on first use.
            probe = torch.zeros(1, 1, device=self._device)
            self.all_reduce(probe)
            self._gather(probe)
            torch.cuda.synchronize(self._device)

    def all_reduce(self, values: Tensor) -> None:
        if len(values):
            distributed.all_reduce(values, group=self._backend)

    def _gather(self, values: Tensor) -> Any:
        parts = None if self._rank else list(values.new_empty(self._size, *values.shape))
        distributed.gather(values.contiguous(), parts, group=self._backend, group_dst=0)
        return parts

    def check(self) -> None:
        if (error := self._backend.get_error()).name != "SUCCESS":
            raise LoraCacheError(f"a collective between the ranks has failed: {error.name}")

    def abort(self) -> None:
        """NCCL frees its kernels at once, but returns only when every graph that holds a collective is gone."""
        if self._backend is not None and self._aborting is None:
            aborting = threading.Thread(target=self._backend.abort, name="lora-cache abort", daemon=True)
            aborting.start()
            self._aborting = aborting

    def close(self) -> None:
        if self._aborting:
            self._aborting.join(TIMEOUT_SECONDS)
        super().close()


def group_for(rank: int, size: int, device: torch.device) -> Group:
    return (NcclGroup if device.type == "cuda" else GlooGroup)(rank, size, device)


@contextlib.contextmanager
def _variables(values: dict[str, str | None]) -> Iterator[None]:
    def assign(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)
