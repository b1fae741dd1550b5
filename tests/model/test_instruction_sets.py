"""The op tests again, compiled for each x86 instruction set that is narrower than this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvlens.model.ops.cpu import jit

FILES = "ops", "attention", "experts", "mamba", "int8"
AVX2 = ["avx", "avx2", "fma"]
TARGETS = {
    "avx512f": ("skylake-avx512", [*AVX2, "avx512f", "avx512bw", "avx512vl", "avx512dq"]),
    "avx2": ("haswell", AVX2),
}


@pytest.mark.parametrize("name", [pytest.param("avx512f", marks=pytest.mark.sweep), "avx2"])
def test_ops_on(name):
    processor, features = TARGETS[name]
    if name == jit.INSTRUCTIONS or not jit.FEATURES.issuperset(features):
        pytest.skip(f"{name} is not narrower than this processor's {jit.INSTRUCTIONS}")
    target = {
        "NUMBA_CPU_NAME": processor,
        "NUMBA_CPU_FEATURES": ",".join(f"+{f}" for f in features),
    }
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in FILES]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cpu and bfloat16", *tests]
    subprocess.run(command, env=os.environ | target, check=True)
