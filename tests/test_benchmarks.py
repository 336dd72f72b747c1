"""Runs the benchmarks as commands, and checks their arithmetic. No test here depends on a time."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.server.commands.test_plan import CONFIGS
from tests.support.paths import ROOT


def run_benchmark(name, *arguments, status=0, runner=()):
    """Returns the benchmark's output, with each run of white space as one space."""
    command = [sys.executable, *runner, ROOT / "benchmarks" / name, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return " ".join((done.stderr if status else done.stdout).split())


def test_the_limit_of_a_known_machine(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["small"]))
    printed = run_benchmark("hardware.py", "--model", tmp_path, "--assume", 192, 33)
    assert printed.endswith("single-base 109 single 105 base 394 identical 379 distinct 379")


def test_a_saved_comparison_is_printed_and_drawn(tmp_path):
    figures = {
        "distinct": {"lora-cache": [100, 200, 900], "llama.cpp": [50], "limit": [300]},
        "first-start": {"lora-cache": [19]},
        "memory": {"lora-cache": [50], "bound": [100]},
    }
    results = {"figures": figures, "load": {"users": 32}, "model": "org/name", "hardware": {"cores": 2}}
    results["options"] = {"quantize": None}
    (tmp_path / "results.json").write_text(json.dumps(results))
    printed = run_benchmark("scorecard.py", tmp_path / "results.json", tmp_path / "chart.svg")
    for line in (
        "distinct, against llama.cpp 4x",
        "distinct, against PEFT not measured",
        "distinct, against the limit 66.7%",
        "first start 19 s",
        "against its bound 50%",
    ):
        assert line in printed
    assert "<!-- 32 adapters -->" in (tmp_path / "chart.svg").read_text()


@pytest.mark.slow
def test_a_comparison_runs_the_other_checkouts_own_code(long_model, tmp_path):
    shutil.copytree(ROOT / "server", tmp_path / "server")
    arguments = ("against.py", tmp_path, "--model", long_model, "--users", 2, "--seconds", 0.1)
    # This copy lacks two packages, and Python would otherwise take the installed ones.
    assert f"kv was not imported from {tmp_path}" in run_benchmark(*arguments, status=1)


@pytest.mark.slow
def test_the_overlap_benchmark_runs(long_model):
    printed = run_benchmark("overlap.py", "--model", long_model, "--rounds", 1, "--output-tokens", 3)
    assert printed.count(" overlap: busy ") == 6


@pytest.mark.slow
def test_activated_adapters_reuse_the_context_and_plain_ones_do_not(long_model):
    """The benchmark exits with an error if any request reuses another number of tokens."""
    printed = run_benchmark("activation.py", "--model", long_model, "--context-tokens", 40, "--adapters", 2)
    assert "First tokens of 2 rank-16 adapters, after the base read 40 tokens" in printed


@pytest.mark.slow
def test_the_host_time_of_the_gpu_sampler_is_measured_without_a_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    runner = ["-m", "tests.support.emulation.idle_gpu"]
    assert "A step takes" in run_benchmark("sampler_host_time.py", "--steps", 2, runner=runner)


@pytest.mark.slow
def test_the_speculation_benchmark_gets_the_same_answers_from_both_servers(long_model):
    arguments = ("--model", long_model, "--rounds", 1, "--workloads", "edit", "4-stories", "--most-tokens", 20)
    printed = run_benchmark("speculation.py", *arguments)
    assert " edit " in printed and " 4-stories " in printed
