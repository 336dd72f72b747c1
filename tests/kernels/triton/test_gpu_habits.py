"""What would only go wrong on a GPU, and can be seen without one."""

import gc
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from lora_cache import InvalidArgumentError
from lora_cache.kernels.triton.backend import _check_gpu
from lora_cache.kernels.triton.program import without_garbage_collection
from tests.support.paths import ROOT
from tests.test_imports import imported_packages, loaded_packages

OURS = {"kv", "lora_cache", "tests", "gpu_model"}
# What a machine set up for deep learning has. `make gpu-check` installs nothing.
USUAL = {
    *("google", "grpc", "huggingface_hub", "jinja2", "llvmlite", "numba", "numpy", "peft", "psutil", "pytest"),
    *("regex", "rich", "safetensors", "sortedcontainers", "tokenizers", "torch", "transformers", "triton"),
}
# These are imported only for output formats and adapter sources.
ON_DEMAND = {"cachetools", "llguidance", "obstore"}


def test_an_engine_answers_without_the_packages_of_features_that_it_does_not_use(long_model):
    engine = f"lora_cache.Engine({str(long_model)!r}, device='cpu', kernels='reference', device_cache='8MiB')"
    loaded = loaded_packages(f"import lora_cache\nwith {engine} as engine: engine.generate('Hello')")
    assert "torch" in loaded and not loaded & ON_DEMAND


def test_gpu_check_needs_only_the_usual_packages():
    patterns = ["kv/*.py", "lora_cache/**/*.py", "benchmarks/gpu_*.py", "tests/gpu/*.py", "tests/kernels/triton/*.py"]
    patterns += ["scripts/gpu_check.py"]
    patterns += [f"tests/{name}.py" for name in ("conftest", "support/kernel_cases", "support/parity", "support/tiny")]
    packages = {name for pattern in patterns for path in ROOT.glob(pattern) for name in imported_packages(path)}
    assert packages - sys.stdlib_module_names - OURS - USUAL == ON_DEMAND


KEYS_OF_TWO_RELEASES = """
import sys
from lora_cache.step import limits

def cache_keys():
    for name in [name for name in sys.modules if name.startswith("lora_cache.kernels.triton")]:
        del sys.modules[name]
    from lora_cache.kernels.triton import attention, expand, norm, sgmv
    kernels = sgmv.shrink, expand.expand, expand.expand_heads, attention.attend, attention.merge, norm.add_and_normalise
    return {kernel.cache_key for kernel in kernels}

first = cache_keys()
assert cache_keys() == first
limits.BLOCK_TOKENS *= 2
assert not cache_keys() & first
"""


def test_kernels_cached_for_other_tables_are_not_reused():
    variables = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", KEYS_OF_TWO_RELEASES], cwd=ROOT, env=variables, check=True)


def test_garbage_waits_for_the_end_of_a_capture():
    with pytest.raises(ZeroDivisionError), without_garbage_collection():
        with without_garbage_collection():
            pass
        assert not gc.isenabled()
        raise ZeroDivisionError
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("setting", "value", "dtype"),
    [("fp32_precision", "tf32", torch.float32), ("allow_fp16_accumulation", True, torch.float16)],
)
def test_settings_that_change_the_answers_are_refused(setting, value, dtype, request):
    matmul = torch.backends.cuda.matmul
    _check_gpu("a GPU", (9, 0), dtype)
    request.addfinalizer(partial(setattr, matmul, setting, getattr(matmul, setting)))
    setattr(matmul, setting, value)
    with pytest.raises(InvalidArgumentError, match=setting):
        _check_gpu("a GPU", (9, 0), dtype)
    _check_gpu("a GPU", (9, 0), torch.bfloat16)
