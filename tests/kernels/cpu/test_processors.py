import os
import re
import subprocess
import sys

import pytest

from lora_cache.kernels.cpu.vectors import LANES


@pytest.mark.slow
@pytest.mark.parametrize(
    "target, lanes, vector_fma",
    [
        (("x86_64-linux-gnu", "skylake-avx512", "+avx512f"), 16, r"vfmadd\d+ps.*%zmm"),
        (("x86_64-linux-gnu", "haswell", "+avx"), 8, r"vfmadd\d+ps.*%ymm"),
        (("aarch64-linux-gnu", "neoverse-n1", "+neon"), 4, r"fmla\s+v\d+\.4s"),
    ],
    ids=["avx512", "avx2", "neon"],
)
def test_other_vector_widths_are_right_and_compile_to_their_instructions(target, lanes, vector_fma, tmp_path):
    if lanes == LANES:
        pytest.skip("every other test runs this width")
    command = [sys.executable, "-m", "tests.kernels.cpu.other_processor", *target]
    result = subprocess.run(
        command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"lanes: {lanes}\n")
    assert len(re.findall(vector_fma, result.stdout)) > 200


@pytest.mark.slow
@pytest.mark.parametrize(
    "target, dot_product",
    [
        (("x86_64-linux-gnu", "haswell", "+avx,+avx2"), r"vpmaddubsw.*%ymm"),
        (("x86_64-linux-gnu", "alderlake", "+avx,+avx2,+avxvnni"), r"\{vex\}\s+vpdpbusd.*%ymm"),
        (("x86_64-linux-gnu", "skylake-avx512", "+avx512f,+avx512bw"), r"vpmaddubsw.*%zmm"),
        (("x86_64-linux-gnu", "icelake-server", "+avx512f,+avx512bw,+avx512vnni,+avx512vbmi"), r"vpdpbusd.*%zmm"),
        (("aarch64-linux-gnu", "neoverse-n1", "+neon,+dotprod"), r"sdot\s+v\d+\.4s"),
        (("x86_64-linux-gnu", "nehalem", "+sse4.2"), r"pmul|pmadd"),
    ],
    ids=["avx2", "avx-vnni", "avx512", "avx512-vnni", "neon", "sse"],
)
def test_quantised_kernels_for_other_processors_are_right_and_use_their_dot_products(target, dot_product):
    command = [sys.executable, "-m", "tests.kernels.cpu.packed_processor", *target]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(dot_product, result.stdout)) > 100
