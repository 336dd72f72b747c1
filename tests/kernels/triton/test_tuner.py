"""Only a GPU can time the tuner's trials. This checks that it can set them up, on tensors that take no memory."""

import importlib

import pytest
import torch

from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.tables import max_partial_rows, max_table_entries
from tests.support.paths import ROOT
from tests.support.triton_rig import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="this needs no GPU")


def test_every_trial_has_launches_to_time_and_steps_that_fit_its_buffers(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tuner, start = importlib.import_module("gpu_tune"), launch_settings((9, 0))
    for name, group in tuner.GROUPS.items():
        trials = tuner.trials(group, start)
        assert trials[0] == start and len(trials) > 1
        if name == "sampler" or group.quantize:  # The first has no layer, and the others pack real weights.
            continue
        model = tuner.random_model(torch.device("meta"), 1, group)
        for settings in trials[1], trials[-1]:
            kernels = model.record(settings)
            assert tuner.operations_of(group, kernels)
            for step in group.steps:
                tiled = kernels.tiler.tile(model.batch(*tuner.STEPS[step]))
                assert len(tiled.tables) <= max_table_entries(model.limits, model.spec)
                assert tiled.partial_rows <= max_partial_rows(model.limits)
