"""What the code generator's instruction set offers, and the register tile that suits it."""

import os
import platform

from llvmlite import binding

_setting = os.environ.get("NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else None)
FEATURES = binding.get_host_cpu_features().flatten() if _setting is None else _setting
_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

X86 = platform.machine().lower() in ("x86_64", "amd64")
LANES = 16 if {"avx512f", "avx512bw"} <= _enabled else 8 if "avx2" in _enabled else 4  # floats in a register
VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in _enabled

# A tile's sums stay in registers: 6 × 4 of the 32 that AVX-512 and NEON have, or 6 × 2 of AVX2's 16.
VECTORS = 2 if X86 and LANES < 16 else 4
ROWS = 6
INT_ROWS = ROWS if VNNI else 4  # without VNNI, widening the bytes takes registers

PANEL = LANES * VECTORS  # the columns of a tile; their weights lie together in memory
BLOCK = 64  # the floats in a Vector. Every width is padded to a multiple of it.


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK
