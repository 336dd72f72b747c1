"""The emulation's own promises, on kernels and streams small enough to read at a glance."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support.emulation.gpus import A100, H100, Fault
from tests.support.emulation.ptx import Kernel

SEEDS = range(12)


@pytest.fixture(autouse=True)
def forget_the_fault(machine):
    yield
    machine.reset(seed=0)


@triton.jit(do_not_specialize=["source_start", "target_start", "source_step", "target_step"])
def copy_blocks(source, target, source_start, target_start, source_step, target_step):
    """Each program copies 512 values, in vectors of four that it takes to be aligned."""
    values = tl.arange(0, 512)
    first = tl.multiple_of(source_start + tl.program_id(0) * source_step, 4)
    tl.store(target + target_start + tl.program_id(0) * target_step + values, tl.load(source + first + values))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ((1, 2048, 512, 512), "misaligned access of 16 bytes"),
        ((3076, 0, 512, 512), r"out of bounds .*ld\.global"),
        ((0, -1, 512, 512), r"out of bounds .*st\.global"),
        ((0, 2048, 512, 511), "two programs write the same bytes"),
        ((0, 1023, 512, 1024), "a program reads bytes that another writes"),
    ],
)
def test_a_bad_access_is_a_fault(offsets, message):
    values = torch.arange(4096, dtype=torch.int32, device=H100)
    copy_blocks[(2,)](values, values, 0, 1024, 512, 512)
    assert values[:2048].tolist() == [*range(1024)] * 2
    copy_blocks[(2,)](values, values, *offsets)
    with pytest.raises(Fault, match=message):
        torch.cuda.synchronize()


@pytest.mark.parametrize("device", ["cpu", A100])
def test_a_kernel_cannot_reach_pageable_memory_or_another_gpu(device):
    source, target = (torch.zeros(512, dtype=torch.int32, device=each) for each in (device, H100))
    with pytest.raises(RuntimeError, match="the emulation refused"):
        copy_blocks[(1,)](source, target, 0, 0, 0, 0)
    with pytest.raises(Fault, match="neither on the current GPU nor page-locked"):
        torch.cuda.synchronize()


def test_a_kernel_that_starts_early_must_wait_for_earlier_ones():
    values = torch.zeros(1024, dtype=torch.int32, device=H100)
    with pytest.raises(RuntimeError, match="the emulation refused"):
        copy_blocks[(1,)](values, values, 0, 512, 0, 0, launch_pdl=True)
    with pytest.raises(Fault, match="does not begin by waiting"):
        torch.cuda.synchronize()


def test_an_unknown_instruction_is_an_error_even_if_it_is_never_reached():
    with pytest.raises(Fault, match=r"unknown instruction add\.sat\.s32"):
        Kernel(".entry kernel()\n.reqntid 32\n{\nret;\nadd.sat.s32 %r1, %r2, %r3;\n}")


@triton.jit
def scan_and_reduce(logits, numbers, sums, best, quotients):
    row, columns = tl.program_id(0), tl.arange(0, 256)
    x = tl.load(logits + row * 256 + columns)
    logprobs = x - tl.log(tl.sum(tl.exp(x)))
    tl.store(sums + row * 256 + columns, tl.cumsum(logprobs.to(tl.float64)))
    tl.store(best + row, tl.argmax(tl.floor(x), 0))
    dividends = tl.load(numbers + row * 256 + columns)
    # The compiler branches on whether each thread's numbers fit 32 bits, so the threads of a program part ways.
    tl.store(quotients + row * 256 + columns, dividends // (dividends % 7 + 9))


def test_scans_reductions_and_threads_that_diverge_equal_torch():
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 256, generator=random)
    numbers = torch.randint(1 << 33, (3, 256), generator=random)
    sums, quotients = (torch.empty(3, 256, dtype=dtype, device=H100) for dtype in (torch.float64, torch.int64))
    best = torch.empty(3, dtype=torch.int64, device=H100)
    scan_and_reduce[(3,)](logits.to(H100), numbers.to(H100), sums, best, quotients)
    torch.testing.assert_close(sums.cpu(), logits.log_softmax(1).double().cumsum(1), rtol=1e-6, atol=0)
    assert torch.equal(best.cpu(), logits.floor().argmax(1))
    assert torch.equal(quotients.cpu(), numbers // (numbers % 7 + 9))


def test_a_download_arrives_only_when_the_host_waits_for_it():
    on_host = (torch.ones(4, device=H100) * 2).to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert on_host.isnan().all()
    event.synchronize()
    assert on_host.tolist() == [2] * 4


@pytest.mark.parametrize(("pinned", "uploaded"), [(True, 2), (False, 1)])
def test_an_upload_reads_page_locked_memory_late(pinned, uploaded):
    source = torch.ones(1, pin_memory=pinned)
    target = source.to(H100, non_blocking=True)
    source.fill_(2)
    assert target.item() == uploaded


def last_write(machine, seed, *, ordered, in_graph):
    """Two streams write one value, the side stream after the main one if `ordered`."""
    machine.reset(seed)
    value, main, side = torch.zeros(1, device=H100), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=main) if in_graph else torch.cuda.stream(main):
        side.wait_stream(main)
        value.fill_(1)
        if ordered:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            value.fill_(2)
        main.wait_stream(side)
    if in_graph:
        assert value.item() == 0, "a capture runs nothing"
        graph.replay()
    torch.cuda.synchronize()
    return value.item()


@pytest.mark.parametrize("in_graph", [False, True], ids=["streams", "graph"])
def test_work_runs_in_any_order_that_its_waits_allow(machine, in_graph):
    assert {last_write(machine, seed, ordered=False, in_graph=in_graph) for seed in SEEDS} == {1, 2}
    assert {last_write(machine, seed, ordered=True, in_graph=in_graph) for seed in SEEDS} == {2}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda value: value.item(), "waits for the GPU"),
        (lambda value: value.copy_(torch.ones(1), non_blocking=True), "pageable memory"),
        (lambda value: fork(value), "has not joined"),
    ],
)
def test_what_cuda_forbids_in_a_capture_is_a_fault(action, message):
    value = torch.zeros(1, device=H100)
    with pytest.raises(Fault, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        action(value)


def fork(value):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        value.fill_(1)
    return side


def test_a_tensor_freed_while_another_stream_uses_it_is_a_fault(machine):
    def use_and_free(seed, *, recorded):
        machine.reset(seed)
        value = torch.zeros(1, device=H100)
        side = fork(value)
        if recorded:
            value.record_stream(side)
        del value
        torch.ones(1, device=H100)
        torch.cuda.synchronize()

    for seed in SEEDS:
        use_and_free(seed, recorded=True)
    with pytest.raises(Fault, match="has been freed"):
        for seed in SEEDS:
            use_and_free(seed, recorded=False)


def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=H100) + torch.ones(2)
