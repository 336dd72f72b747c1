"""Faults planted in the product's code or tables, each of which the emulation must catch."""

from dataclasses import replace
from types import FunctionType

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from kv.transfers import Copy, Run, Transfers
from lora_cache import LoraCacheError, device
from lora_cache.device import Download, upload
from lora_cache.executor.cuda_tiers import CudaTiers
from lora_cache.kernels.triton import backend
from tests.emulation.rigs import PLAIN, EmulatedRig
from tests.support.emulation.gpus import H100, Fault
from tests.support.emulation.streams import Event, Stream
from tests.support.kernel_cases import LIMITS, RandomAdapter, Request, plain_layout

ADAPTER = RandomAdapter(plain_layout(PLAIN, 4))
SEEDS = range(8)


@pytest.fixture(autouse=True)
def forget_the_fault(machine):
    yield
    machine.reset(seed=0)


def saves_what_the_step_wrote(machine, seed):
    machine.reset(seed)
    tiers = CudaTiers(4096, 4096, torch.device(H100))
    tiers.device.fill_(7)
    tiers.start(Transfers([], [Copy(False, [Run(0, 0, 4096)])]))
    while not tiers.finished_copies():
        pass
    tiers.close()
    return bool((tiers.host == 7).all())


def test_a_copy_that_misses_its_event_wait(machine, monkeypatch):
    assert all(saves_what_the_step_wrote(machine, seed) for seed in SEEDS)
    monkeypatch.setattr(Stream, "wait_event", lambda stream, event: None)
    assert not all(saves_what_the_step_wrote(machine, seed) for seed in SEEDS)


def test_a_download_that_misses_its_event_wait(monkeypatch):
    monkeypatch.setattr(device, "_KEPT_WITHOUT_ASKING", 1 << 30)  # asking may let the stand-in GPU run
    assert Download(torch.ones(1, device=H100)).wait() == 1
    monkeypatch.setattr(Event, "synchronize", lambda event: None)
    assert Download(torch.ones(1, device=H100)).wait().isnan()


def test_an_upload_whose_host_memory_is_freed_too_soon(monkeypatch):
    for place in ("cpu", H100):
        targets = [upload(np.full(3, value), torch.empty(3, dtype=torch.int64, device=place)) for value in range(40)]
        assert torch.stack(targets).tolist() == [[value] * 3 for value in range(40)]
    monkeypatch.setattr(device, "_keep_for_the_gpu", lambda tensor: None)
    with pytest.raises(Fault, match="page-locked argument has been freed"):
        upload(np.full(3, 1), targets[0]).cpu()


@triton.jit
def store_without_the_mask(pointers, values, mask):
    tl.store(pointers, values.to(pointers.dtype.element_ty))


def test_a_missing_mask(monkeypatch):
    """The norm's last program has more rows than the buffer. Its extra rows change no result."""
    kernel = backend.add_and_normalise
    planted = FunctionType(kernel.fn.__code__, kernel.fn.__globals__ | {"store": store_without_the_mask})
    planted.__annotations__ = kernel.fn.__annotations__
    limits = replace(LIMITS, max_batch_tokens=3)
    EmulatedRig(limits=limits, graphs=False).check([Request(None, 3, 0)])
    monkeypatch.setattr(backend, "add_and_normalise", triton.jit(planted, do_not_specialize=kernel.do_not_specialize))
    with pytest.raises(Fault, match=r"add_and_normalise: access out of bounds .*st\.global"):
        EmulatedRig(limits=limits, graphs=False)


def test_a_race_between_two_requests_that_share_a_kv_block():
    rig = EmulatedRig(graphs=False)
    (batch,) = rig.place([Request(ADAPTER, 1, 0), Request(None, 1, 0)])
    batch.block_offsets[0] = batch.block_offsets[1]
    with pytest.raises(Fault, match="expand_heads: race: two programs write the same bytes"):
        rig.kernels.run(batch).cpu()


@pytest.mark.parametrize("table", ["piece_offsets", "block_offsets"])
def test_a_misaligned_offset(table):
    """Compiled kernels round an offset down, so no access is misaligned. The product's own check must catch it."""
    rig = EmulatedRig(graphs=False)
    (batch,) = rig.place([Request(ADAPTER, 2, 0)])
    getattr(batch, table)[0] += rig.dtype.itemsize
    with pytest.raises(LoraCacheError, match="not a multiple of 16 bytes"):
        rig.kernels.run(batch)


class WithAnInputMadeAnewForEachStep(backend.TritonKernels):
    """It multiplies the logits by a new tensor of ones. That is right when launched, and stale in a graph."""

    def record(self, forward):
        super().record(forward)
        self.ones = torch.ones(1, device=self.device)
        self.operations.append(lambda shape: self._buffers["logits"].mul_(self.ones))

    def run(self, *arguments):
        self.ones = torch.ones(1, device=self.device)
        return super().run(*arguments)


def test_a_stale_graph_input():
    options = {"backend": WithAnInputMadeAnewForEachStep, "limits": replace(LIMITS, max_batch_tokens=1)}
    EmulatedRig(graphs=False, **options).check([Request(ADAPTER, 1, 0)])
    with pytest.raises(Fault, match="memory that has been freed"):
        EmulatedRig(graphs=True, **options).check([Request(ADAPTER, 1, 0)])
