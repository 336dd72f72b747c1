"""What CUDA graphs and the compiler take on trust, checked in the interpreter."""

import re
from pathlib import Path

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import lora_cache.kernels.triton
from lora_cache.kernels.triton.program import run_eagerly
from lora_cache.kernels.triton.sgmv import shrink
from tests.support.kernel_cases import SPECS, RandomAdapter, Request, plain_layout, varied_layout
from tests.support.triton_rig import DEVICE, triton_rig

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these watch the interpreter")
PLAIN = SPECS["plain"]


class Recording(TorchDispatchMode):
    """Freezes what a CUDA graph would: each kernel's grid, scalars and addresses, and each torch call. Runs nothing."""

    def __init__(self, monkeypatch, action):
        super().__init__()
        self.calls = []
        with monkeypatch.context() as patch, self:
            kernel_class = triton.runtime.interpreter.InterpretedFunction
            run = kernel_class.run
            patch.setattr(kernel_class, "run", lambda *args, **options: self.calls.append((run, args, options)))
            action()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.is_view:
            return function(*args, **kwargs or {})
        assert "out" in kwargs, f"{function} allocates, or reads a value back"
        self.calls.append((function, args, kwargs))
        return kwargs["out"]

    def replay(self):
        for function, args, options in self.calls:
            function(*args, **options)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_recorded_step_replays_with_any_other_adapter_mix(monkeypatch):
    rig = triton_rig(PLAIN)
    kernels = rig.kernels

    def stage(batch):
        return kernels.stage(kernels.tiler.tile(batch))

    shape = stage(rig.place([Request(RandomAdapter(plain_layout(PLAIN, 2)), 1, 0)] * 4)[0])
    recording = Recording(monkeypatch, lambda: run_eagerly(kernels.operations, shape))

    varied, wide = RandomAdapter(varied_layout(PLAIN, (1, 9))), RandomAdapter(plain_layout(PLAIN, 20))
    # Each mix has less work than the one before, whose tables it must not see.
    for seed, (adapters, decode_steps) in enumerate([((varied, None, wide, wide), 1), ((None, wide, None), 0)]):
        for batch in rig.place([Request(adapter, 1, decode_steps) for adapter in adapters], seed):
            assert stage(batch) == shape
            recording.replay()
            rig.compare(kernels.logits(batch), batch)


def test_prepare_launches_every_kernel_that_a_step_does_and_leaves_the_arena_alone(monkeypatch):
    """Triton compiles again when an argument changes its type, its constant value or its alignment."""
    kernel_class, launched = triton.runtime.interpreter.InterpretedFunction, set()
    run = kernel_class.run

    def note(kernel, *args, **options):
        launched.add((kernel, *((each.data_ptr(), each.dtype) if torch.is_tensor(each) else each for each in args)))
        run(kernel, *args, **options)

    monkeypatch.setattr(kernel_class, "run", note)
    rig = triton_rig(PLAIN)
    assert (rig.kernels.arena == 0xFF).all()
    prepared = set(launched)
    launched.clear()
    rig.check([Request(RandomAdapter(plain_layout(PLAIN, 2)), 12, 0), Request(None, 1, 0)])
    assert launched == prepared


def test_a_step_without_adapters_launches_no_shrink(monkeypatch):
    rig = triton_rig(PLAIN)

    def shrinks(adapter):
        (batch,) = rig.place([Request(adapter, 20, 0), Request(None, 1, 0)])
        shape = rig.kernels.stage(rig.kernels.tiler.tile(batch))
        recording = Recording(monkeypatch, lambda: run_eagerly(rig.kernels.operations, shape))
        return sum(args[0] is shrink for _, args, _ in recording.calls)

    assert shrinks(RandomAdapter(plain_layout(PLAIN, 2))) == 2 + 4 * len(PLAIN.layers)
    assert shrinks(None) == 0


def test_aligned_is_the_only_hint():
    """The interpreter checks each use of it, so every parity test shows that the hints are true."""
    for source in Path(lora_cache.kernels.triton.__file__).parent.glob("*.py"):
        assert not re.search(r"(multiple_of|max_contiguous|max_constancy|assume)\(", source.read_text()), source


@pytest.mark.parametrize("table", ["piece_offsets", "block_offsets"])
def test_a_false_hint_is_caught(table, monkeypatch):
    monkeypatch.setattr("lora_cache.kernels.triton.backend._check_alignment", lambda *arguments: None)
    rig = triton_rig(PLAIN)
    (batch,) = rig.place([Request(RandomAdapter(plain_layout(PLAIN, 2)), 1, 0)])
    getattr(batch, table)[0] += rig.dtype.itemsize
    with pytest.raises(triton.runtime.errors.InterpreterError, match="promised to be a multiple of 8"):
        rig.kernels.run(batch)
