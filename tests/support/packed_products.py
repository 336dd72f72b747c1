"""Checks the Triton kernels for one quantised matrix against its dequantised values."""

from dataclasses import replace

import torch

from lora_cache.device import on_device
from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.packed_products import PackedProducts
from tests.support.kernel_cases import make_spec
from tests.support.packed import packed_spec, random_packed

PROCESSORS, MOST_IN_PLACE = 132, 70


def check_packing(name, dtype, device, capability, *, inputs=576, outputs=83, row_counts=(3, 19, 71)):
    """By default the columns are split, the last blocks are not full, and the matrix is unpacked in two parts."""
    spec = make_spec(hidden=inputs, heads=1, kv_heads=1, head_size=outputs, mlp=32, vocab=32, layers=1)
    spec = packed_spec(spec, name)
    matrix = random_packed(spec)(spec.layers[0].qkv[0])
    weights, columns = matrix.dequantised().to(dtype), matrix.packing.columns
    buffers = {
        "tables": torch.zeros(t.HEADER_ENTRIES + 8, dtype=torch.int64, device=device),
        "unpacked": torch.full((64 * columns * dtype.itemsize,), 0xFF, dtype=torch.uint8, device=device),
        "gathered": torch.zeros(80 * columns, dtype=dtype, device=device),
    }
    settings = replace(launch_settings(capability), in_place_rows=MOST_IN_PLACE)
    products = PackedProducts(dtype, settings, PROCESSORS, buffers)
    loaded = products.reordered(matrix).to(device)
    assert loaded.codes.nbytes + loaded.scales.nbytes == matrix.codes.nbytes + matrix.scales.nbytes

    def run(operation, rows, token_ids=()):
        tables = torch.zeros(len(buffers["tables"]), dtype=torch.int64)
        tables[t.ALL_ROWS_PART + t.ROWS.value], tables[t.TOKEN_IDS.value] = rows, t.HEADER_ENTRIES
        tables[t.HEADER_ENTRIES :][: len(token_ids)] = torch.tensor(token_ids)
        buffers["tables"].copy_(tables)
        with on_device(torch.device(device)):
            operation(t.StepShape(rows + 1, 0, False, False))  # A graph has more rows than its step.

    x = torch.randn(80, inputs, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = (x if matrix.order is None else x[:, matrix.order]).double() @ weights.double().T
    for rows in row_counts:
        out = torch.full((80, outputs), torch.nan, dtype=dtype, device=device)
        run(products.product(loaded, x.to(device), t.ALL_ROWS_PART, lambda shape: shape.rows, out), rows)
        # The sums are in float32, and are rounded once.
        torch.testing.assert_close(out.cpu()[:rows].double(), expected[:rows], rtol=torch.finfo(dtype).eps, atol=3e-5)
        assert out.cpu()[rows + 1 :].isnan().all()

    token_ids = [outputs - 1, 0, 5, 5]
    out = torch.full((8, columns), torch.nan, dtype=dtype, device=device)
    run(products.look_up(loaded, out), len(token_ids), token_ids)
    assert torch.equal(out.cpu()[: len(token_ids)], weights[token_ids])
    assert out.cpu()[len(token_ids) :].isnan().all()
