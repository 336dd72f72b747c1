"""Calls a packing's machine code directly, and compares it with arithmetic on the dequantised matrix."""

import ctypes

import numpy as np
import torch

from lora_cache.device import allocate_ram
from lora_cache.kernels.cpu import records
from lora_cache.kernels.cpu.packed import LISTED_PREFETCHES, in_panels, packed_kernels
from lora_cache.kernels.cpu.tiles import PANEL_COLUMNS
from lora_cache.kernels.reference import rounded_inputs
from tests.support.kernel_cases import make_spec
from tests.support.packed import PACKINGS, packed_spec, random_packed

_SPEC = make_spec(hidden=256, heads=2, kv_heads=1, head_size=32, mlp=70, vocab=50, layers=1)
_FLOAT_TABLES = ("nf4", "fp4", "e4m3")
CASES = [(name, False) for name in PACKINGS]
CASES += [(name, True) for name, fields in PACKINGS.items() if fields.get("table") not in _FLOAT_TABLES]


def example_matrix(name):
    """Its first two rows hold only the lowest and only the highest code, which give the largest sums."""
    spec = packed_spec(_SPEC, name)
    matrix = random_packed(spec)(spec.layers[0].mlp.up[0])
    if matrix.packing.table != "e4m3":  # Its highest code is NaN.
        matrix.codes[0], matrix.codes[1] = 0, 255
    return matrix


def _call(address, *arguments):
    numbers = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(numbers))(address)(*numbers)


def check_functions(name, in_integers):
    matrix = example_matrix(name)
    packing, outputs, panels = matrix.packing, len(matrix.codes), in_panels(matrix, allocate_ram)
    functions, record = packed_kernels(packing, in_integers), np.zeros(1, records.PACKED)
    record["groups"] = packing.groups
    for table in ("codes", "scales", "zeros", "order"):
        record[table] = 0 if getattr(panels, table) is None else getattr(panels, table).data_ptr()

    def multiplied(x):
        prepared, y = torch.empty(len(x), packing.columns), torch.empty(len(x), len(panels.codes), PANEL_COLUMNS)
        for source, target in zip(x, prepared, strict=True):
            _call(functions.prepare_input, record.ctypes.data, source, target)
        lines = torch.zeros(LISTED_PREFETCHES, dtype=torch.int64)
        for panel in range(len(panels.codes)):
            rows = len(x), prepared, prepared.stride(0), y[0, panel], y.stride(0)
            _call(functions.multiply, record.ctypes.data, panel, *rows, lines, 0)
        return y.flatten(1)[:, :outputs]

    # There are more rows than one pass over a panel takes.
    x = torch.randn(143, _SPEC.hidden_size, generator=torch.Generator().manual_seed(0))
    x[0], x[1], x[2], x[3, 40] = 1, -1, 0, 300
    inputs = x if matrix.order is None else x[:, matrix.order]
    inputs, weights = (rounded_inputs(inputs) if in_integers else inputs).double(), matrix.dequantised().double()
    y = multiplied(x)
    assert ((y - inputs @ weights.T).abs() <= 2e-6 * (inputs.abs() @ weights.abs().T)).all()
    for rows in (1, 2, 5):
        assert torch.equal(multiplied(x[-rows:]), y[-rows:])
    x[0, 3] = torch.nan
    assert multiplied(x[:1]).isnan().all()

    row = torch.empty(packing.columns)
    for index in (0, 21, outputs - 1):
        _call(functions.read_row, record.ctypes.data, index, row)
        assert torch.equal(row, weights[index].float())
