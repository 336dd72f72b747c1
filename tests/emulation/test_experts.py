"""Mixtures of experts, as compiled for real GPUs."""

from dataclasses import replace
from pathlib import Path

from lora_cache import Engine
from lora_cache.kernels.triton import backend
from tests.emulation.rigs import EmulatedRig
from tests.executor.parallel.models import Case
from tests.support import emulation
from tests.support.emulation.gpus import H100
from tests.support.expert_choices import following_choices, noting_choices
from tests.support.kernel_cases import (
    LIMITS,
    RandomAdapter,
    Request,
    expert_requests,
    fused_layout,
    make_spec,
    with_packed_experts,
)
from tests.support.tiny import make_adapter, make_model, on_experts

# Its other kernels are those of PLAIN. Rows take so many experts that short steps reach each size of block.
SPEC = make_spec(
    hidden=64, heads=4, kv_heads=2, head_size=16, mlp=96, vocab=128,
    mixtures=({"count": 8, "active": 6, "renormalised": False},),
)  # fmt: skip


def mixture_rig(spec, limits, **options):
    return following_choices(EmulatedRig(spec, limits=limits, backend=noting_choices(backend.TritonKernels), **options))


def test_every_form_of_adapter_in_each_size_of_block_at_offsets_past_32_bits():
    """In the first step an expert's list takes several turns to write, and to cut into runs."""
    rig = mixture_rig(SPEC, replace(LIMITS, max_batch_tokens=400), graphs=False, first_byte=2**32)
    first, *others = (request._replace(decode_steps=0) for request in expert_requests(SPEC))
    requests = [first._replace(prompt_tokens=390), *others, Request(first.adapter, 9, 1)]
    assert [len(batch.token_ids) for batch in rig.place(requests)] == [400, 22, 1]
    rig.check(requests)


def test_packed_experts_that_each_gather_their_inputs_replay_graphs():
    spec = with_packed_experts(SPEC, "int4-gathered")
    rig = mixture_rig(spec, replace(LIMITS, max_batch_size=2, max_batch_tokens=20))
    rig.check([Request(RandomAdapter(fused_layout(spec, 3)), 18, 1), Request(None, 1, 2)])


def test_two_gpus_replay_graphs_and_equal_peft_in_float32(tmp_path, machine, monkeypatch):
    machine.defers = False
    monkeypatch.syspath_prepend(Path(emulation.__file__).with_name("worker_startup"))
    model = make_model(tmp_path / "model", "granitemoe")
    case = Case(model, [make_adapter(tmp_path / "adapter", model, r=3, **on_experts("granitemoe"))])
    sizes = {"device_cache": "1MiB", "host_cache": "1MiB", "max_model_len": 64, "max_batch_size": 2}
    with Engine(model, device=H100, tensor_parallel=2, dtype="float32", max_batch_tokens=32, **sizes) as engine:
        monkeypatch.setattr(backend, "run_eagerly", None)
        case.assert_equal_to_peft(engine)
