"""The engine on the CUDA path: tensor parallelism, refusals at start, and the benchmark of `make gpu-check`."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from lora_cache import Engine, InvalidArgumentError
from lora_cache.executor.cuda_tiers import CudaTiers
from lora_cache.kernels.triton import backend
from tests.emulation.rigs import EmulatedRig
from tests.executor.parallel.models import make_case
from tests.support import emulation
from tests.support.emulation import torch_cuda
from tests.support.emulation.gpus import A100, GPUS, H100, SECOND_H100
from tests.support.paths import ROOT

SMALL = {"device_cache": "1MiB", "host_cache": "1MiB", "max_model_len": 64, "max_batch_size": 4}


def test_two_gpus_equal_peft_in_float32(tmp_path, machine, monkeypatch):
    machine.defers = False
    monkeypatch.syspath_prepend(Path(emulation.__file__).with_name("worker_startup"))
    case = make_case(tmp_path, "gpt2")
    with Engine(case.model, device=H100, tensor_parallel=2, dtype="float32", max_batch_tokens=24, **SMALL) as engine:
        case.assert_equal_to_peft(engine)


def test_the_benchmark_runs_at_a_toy_size(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["gpu_speed.py", "--toy"])
    runpy.run_path(str(ROOT / "benchmarks/gpu_speed.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "floor" in printed and "top-p" in printed and "of the bandwidth" in printed
    assert "nf4" in printed and "KV in int8" in printed and "mixture of experts" in printed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": f"cuda:{len(GPUS)}"}, "There is no cuda:3"),
        ({"device": A100, "tensor_parallel": 2}, "needs cuda:2 to cuda:3"),
        ({"device": SECOND_H100, "tensor_parallel": 2}, "to be of one kind"),
        ({"device": "cuda", "host_cache": "1000000GiB"}, "The host tier needs"),
        ({"device": "auto", "device_cache": "100%"}, "cuda:0"),
    ],
)
def test_a_plan_that_the_gpus_cannot_hold_is_refused(model, settings, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Engine(model, **SMALL | settings)


def test_an_old_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: GPUS[0]._replace(major=7, minor=5))
    with pytest.raises(InvalidArgumentError, match=r"compute capability 7\.5"):
        EmulatedRig()


@pytest.mark.parametrize(
    ("setting", "value", "dtype"),
    [("fp32_precision", "tf32", torch.float32), ("allow_fp16_accumulation", True, torch.float16)],
)
def test_torch_settings_that_change_the_answers_are_refused(setting, value, dtype, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, setting, getattr(matmul, setting)))
    setattr(matmul, setting, value)
    with pytest.raises(InvalidArgumentError, match=setting):
        EmulatedRig(dtype=dtype)


def test_the_interpreter_is_refused_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backend, "INTERPRETED", True)
    with pytest.raises(InvalidArgumentError, match="TRITON_INTERPRET to be unset"):
        EmulatedRig()


def test_running_out_of_memory_gives_figures(monkeypatch):
    with pytest.raises(InvalidArgumentError, match=r"cuda:0 has no room for the device tier \(.*iB\): .* is free"):
        CudaTiers(81 << 30, 4096, torch.device(H100))

    monkeypatch.setattr(torch.cuda, "mem_get_info", fails_with("CUDA error: out of memory"))
    with pytest.raises(InvalidArgumentError, match="too full to open a CUDA context"):
        CudaTiers(81 << 30, 4096, torch.device(H100))


def test_another_cuda_error_is_not_taken_for_a_lack_of_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", fails_with("CUDA error: unknown error"))
    with pytest.raises(RuntimeError, match="unknown error"):
        CudaTiers(4096, 4096, torch.device(H100))


def test_a_host_tier_that_cannot_be_page_locked_is_refused(monkeypatch):
    monkeypatch.setattr(torch_cuda.runtime, "cudaHostRegister", lambda *arguments: 2)
    with pytest.raises(InvalidArgumentError, match="cannot be page-locked: CUDA error 2"):
        CudaTiers(4096, 4096, torch.device(H100))


def fails_with(message):
    def fail(*arguments, **options):
        raise RuntimeError(message)

    return fail
