"""One kernel source serves every instruction set. Numba's target is fixed at import, so each needs a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from glassgpt.cpu import target

AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt"
TARGETS = {
    "generic": ("generic", "", "4 False"),
    "avx2": ("haswell", AVX2, "8 False"),
    "avx-vnni": ("haswell", f"{AVX2},+avxvnni", "8 True"),
    "avx512": ("skylake-avx512", f"{AVX2},+avx512f,+avx512bw", "16 False"),
}
SCRIPT = """
import sys, pytest
from glassgpt.cpu import target
print("target:", target.LANES, target.VNNI)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


@pytest.mark.parametrize("name", TARGETS)
def test_the_engine_on_another_target(name):
    cpu, features, expected = TARGETS[name]
    if name not in ("generic", "avx2") and not os.environ.get("GLASSGPT_ALL_TARGETS"):
        pytest.skip("set GLASSGPT_ALL_TARGETS=1")
    host = binding.get_host_cpu_features()
    if not all(host.get(feature[1:]) for feature in features.split(",") if feature):
        pytest.skip(f"this CPU cannot run {name}")
    if expected == f"{target.LANES} {target.VNNI}":
        pytest.skip("the other tests run on this target")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [
        sys.executable,
        "-c",
        SCRIPT,
        *(Path(__file__).with_name(f"test_{name}.py") for name in ("kernels", "tiles")),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"target: {expected}" in result.stdout
