"""The Numba kernels against the reference."""

from dataclasses import replace

import pytest
import torch

from lora_cache.kernels.cpu import backend
from lora_cache.kernels.cpu.backend import CpuKernels
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BatchLimits
from lora_cache.step.plan import Span
from tests.support.kernel_cases import (
    PUNICA_SHAPES,
    SPECS,
    RandomAdapter,
    Request,
    Rig,
    Workload,
    feature_requests,
    make_spec,
    plain_layout,
    punica_requests,
    saved_requests,
    varied_layout,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LONG = BatchLimits(max_batch_size=8, max_batch_tokens=200, max_model_len=1024)


@pytest.fixture
def make_rig():
    rigs = []

    def make(*arguments, **options):
        rigs.append(Rig(CpuKernels, *arguments, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.mark.parametrize("int8_kv", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SPECS)
def test_equal_to_the_reference(make_rig, name, dtype, int8_kv):
    rig = make_rig(replace(SPECS[name], int8_kv=int8_kv), dtype)
    for shape in PUNICA_SHAPES:
        rig.check(punica_requests(rig.spec, shape))
    rig.check(feature_requests(rig.spec))
    rig.check(saved_requests(rig.spec))
    rig.check([Request(RandomAdapter(varied_layout(rig.spec, (2, 7))), 1, 3)])


def test_ranks_past_one_chunk(make_rig):
    rig = make_rig(SPECS["odd"], torch.float32)
    rig.check(feature_requests(rig.spec, ranks=(63, 64, 65, 200, 513)))


@pytest.mark.parametrize("heads, kv_heads, window", [(3, 1, None), (2, 2, 300), (7, 1, 17), (50, 1, 256)])
def test_contexts_past_one_chunk(make_rig, heads, kv_heads, window):
    spec = make_spec(hidden=24, heads=heads, kv_heads=kv_heads, head_size=6, mlp=20, vocab=50, windows=(window,))
    make_rig(spec, torch.float32, LONG).check([Request(None, 700), Request(None, 255, 3)])


def test_int8_kv_past_one_chunk(make_rig):
    spec = make_spec(hidden=24, heads=2, kv_heads=1, head_size=6, mlp=20, vocab=50, layers=1, windows=(300,))
    make_rig(replace(spec, int8_kv=True), torch.float32, LONG).check([Request(None, 700), Request(None, 255, 3)])


def test_wide_matrices_in_several_row_blocks(make_rig):
    spec = make_spec(hidden=70, heads=1, kv_heads=1, head_size=80, mlp=1400, vocab=300, layers=2)
    make_rig(spec, torch.float32, LONG).check([Request(RandomAdapter(plain_layout(spec, 5)), 197), Request(None, 2, 4)])


def test_offsets_past_two_gibibytes(make_rig):
    rig = make_rig(SPECS["plain"], torch.float32, first_byte=2**32)
    rig.check(feature_requests(rig.spec))


@pytest.mark.parametrize("threads", [1, 5])
def test_any_number_of_threads(make_rig, monkeypatch, threads):
    monkeypatch.setattr(backend, "usable_cores", lambda: threads)
    rig = make_rig(SPECS["plain"], torch.float32)
    rig.check(punica_requests(rig.spec, "distinct"))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_saved_head_gives_a_row_the_same_bits_in_any_company(make_rig, dtype):
    kernels, random = make_rig(SPECS["plain"], dtype).kernels, torch.Generator().manual_seed(0)
    x, weight = torch.randn(29, 300, generator=random)[:, :203], torch.randn(133, 203, generator=random).to(dtype)
    together = kernels.multiply_saved(x, weight)
    torch.testing.assert_close(together, x @ weight.float().T, atol=1e-4, rtol=0)
    assert torch.equal(together, torch.cat([kernels.multiply_saved(row[None], weight) for row in x]))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", ["odd", "every_feature"])
@pytest.mark.parametrize("int8_kv", [False, True])
def test_logits_are_the_same_to_the_bit_in_any_batch_and_any_chunks(make_rig, name, dtype, int8_kv):
    rig = make_rig(replace(SPECS[name], int8_kv=int8_kv), dtype, LONG)
    requests = [Request(RandomAdapter(varied_layout(rig.spec, (3, 9), seed)), 300) for seed in range(2)]
    workload = Workload(rig.spec, dtype, requests, LONG)
    workload.write_to(rig.kernels.arena)
    own, other = workload.steps[0][0], workload.steps[1][1]
    tokens = [(7 * index) % rig.spec.vocab_size for index in range(300)]

    def last_logits(chunks, company):
        position = 0
        for count in chunks:
            span = Span(0, tokens[position : position + count], position, own.block_offsets, own.adapter, True)
            logits = rig.kernels.run(build_batch([*company, span]))[-1].clone()
            position += count
        return logits

    alone = last_logits([1] * 300, [])
    assert torch.equal(alone, last_logits([200, 100], []))
    assert torch.equal(alone, last_logits([37, 1, 190, 2, 70], [other._replace(token_ids=tokens[:5], output_rows=1)]))
