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
