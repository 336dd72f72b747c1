"""Checks lora-cache on this machine's GPU: the benchmark first, and then each test in a process of its own.

python scripts/gpu_check.py [benchmark] [tests]

It installs and downloads nothing. A CUDA fault spoils its whole process, so no two tests share one.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
TESTS = ["tests/gpu", "tests/kernels/triton", "tests/sampling/test_device.py"]
NEEDS_NO_GPU = [
    f"tests/kernels/triton/test_{name}.py"
    for name in ("compiled", "compiled_sampler", "expert_sizes", "graphs", "pipelining", "promises", "tables")
]
NEEDS_THE_GPU_ALONE = ("tests/gpu/test_workspace.py", "tests/gpu/test_two_gpus.py")
BYTES_FOR_EACH_TEST = 5 << 30
TEST_SECONDS = 240

# Processes fork from one that has imported these and has never touched CUDA, so that each starts at once.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "torch"])


def run_benchmark() -> bool:
    return subprocess.run([sys.executable, "benchmarks/gpu_speed.py"]).returncode == 0


def run_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "--collect-only", "--verbosity=-1", *TESTS]
    listing = subprocess.run([*command, *(f"--ignore={path}" for path in NEEDS_NO_GPU)], capture_output=True, text=True)
    if listing.returncode:
        print(listing.stdout, listing.stderr)
        return False
    tests = [line for line in listing.stdout.splitlines() if "::" in line]
    alone = [test for test in tests if test.startswith(NEEDS_THE_GPU_ALONE)]
    room = torch.cuda.get_device_properties(0).total_memory // BYTES_FOR_EACH_TEST
    with ThreadPoolExecutor(max(min(len(os.sched_getaffinity(0)), room), 1)) as threads:
        outcomes = list(threads.map(run_test, [test for test in tests if test not in alone]))
    outcomes += map(run_test, alone)
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("passed", "skipped", "FAILED")))
    return "FAILED" not in outcomes


def run_test(test: str) -> str:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        process = processes.Process(target=_pytest_into, args=(test, Path(folder)))
        process.start()
        process.join(TEST_SECONDS)
        process.kill()
        process.join()
        log = Path(folder, "log").read_text()
    outcome = "FAILED" if process.exitcode else "skipped" if "\nSKIPPED" in log else "passed"
    details = f"\nIts process ended with status {process.exitcode}:\n{log}" if process.exitcode else ""
    print(f"{outcome:8}{time.monotonic() - started:4.0f} s  {test}{details}", flush=True)
    return outcome


def _pytest_into(test: str, folder: Path) -> None:
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    torch.set_num_threads(1)
    sys.exit(pytest.main([test, "-rs", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder / 'files'}"]))


def main() -> None:
    steps = {"benchmark": run_benchmark, "tests": run_tests}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="benchmark or tests; both by default")
    chosen = parser.parse_args().steps or list(steps)
    if unknown := set(chosen) - steps.keys():
        parser.error(f"there is no step named {min(unknown)!r}")
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=search_path, HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    if failed := [name for name in chosen if not steps[name]()]:
        sys.exit(f"gpu-check failed in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
