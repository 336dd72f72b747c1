"""Checkpoints that their own libraries wrote, against PEFT on the weights that those libraries dequantise."""

import pytest

from lora_cache.models.checkpoint import read_spec
from tests.models.formats.cases import CASES
from tests.support.parity import assert_equal_to_peft, small_engine
from tests.support.tiny import make_adapter


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_equals_peft_on_its_dequantised_weights(tmp_path, checkpoint_of, case):
    _, (folder, dequantised) = checkpoint_of(case)
    spec = read_spec(str(folder))
    assert (spec.weight_format, sum(bool(each.packing) for each in spec.targets)) == CASES[case][3:]
    with small_engine(folder) as engine:
        assert_equal_to_peft(engine, dequantised, [make_adapter(tmp_path, dequantised, use_dora=True)], tokens=3)
