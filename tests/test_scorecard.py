"""The arithmetic behind `benchmarks/compare.py`. Nothing here is timed."""

import json

import pytest

from benchmarks.hardware import Hardware
from benchmarks.scorecard import BOUND, LIMIT, LLAMA, OURS, draw_chart, print_ratios
from lora_cache.models.checkpoint import read_spec
from server.bench.workloads import BATCH_WORKLOADS, Load, batch_adapters
from tests.server.commands.test_plan import CONFIGS


def test_the_limit_of_a_known_machine(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["small"]))
    hardware, spec = Hardware("", 2, flops=192e9, bytes_per_second=33e9), read_spec(str(tmp_path))
    limits = [hardware.limit(spec, batch_adapters(workload, 32), Load()) for workload in BATCH_WORKLOADS]
    assert limits == pytest.approx([109, 105, 394, 379, 379], abs=0.5)


def test_each_ratio_is_held_to_its_own_bar(capsys, tmp_path):
    figures = {
        "distinct": {OURS: [100, 200, 900], LLAMA: [50], LIMIT: [300]},
        "first-start": {OURS: [19]},
        "later-start": {OURS: [11]},
        "memory": {OURS: [50], BOUND: [100]},
    }
    print_ratios(figures)
    printed = " ".join(capsys.readouterr().out.split())
    for line in (
        "distinct, against llama.cpp 4x 4.5x 6.5x MISSED by 11.1%",
        "distinct, against PEFT 5x not measured",
        "distinct, against the limit 66.7% 60% 85% bar met",
        "first start 19 s 60 s 20 s goal met",
        "later start 11 s 10 s 5 s MISSED by 10.0%",
        "against its bound 50% 100% bar met",
    ):
        assert line in printed
    results = {"figures": figures, "load": {"users": 32}, "model": "org/name", "hardware": {"cores": 2}}
    draw_chart(results, tmp_path / "chart.svg")
    assert "<!-- 32 adapters -->" in (tmp_path / "chart.svg").read_text()
