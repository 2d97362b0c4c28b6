"""What the code generator's instruction set offers, and the register tile that suits it."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

# Numba's own answer, because it turns AVX off on some virtual machines.
FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

X86 = platform.machine().lower() in ("x86_64", "amd64")
ARM = platform.machine().lower() in ("aarch64", "arm64")
LANES = 16 if {"avx512f", "avx512bw"} <= _enabled else 8 if "avx2" in _enabled else 4  # floats in a register
HALF_FLOATS = ARM or "f16c" in _enabled  # whether an instruction widens float16

# How bytes are multiplied. With none of these, they are widened to 16 bits first.
VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in _enabled
SHORT_SUMS = X86 and LANES > 4 and not VNNI  # products are added in 16 bits: see tile.py
# LLVM lists no features for Apple's chips, which all have Arm's dot product.
DOT_PRODUCT = ARM and ("dotprod" in _enabled or (platform.system() == "Darwin" and config.CPU_NAME is None))

# A tile's sums stay in registers: 6 × 4 of the 32 that AVX-512 and NEON have, or 6 × 2 of AVX2's 16.
VECTORS = 2 if X86 and LANES < 16 else 4
ROWS = 6
BYTE_ROWS = ROWS if VNNI or SHORT_SUMS or DOT_PRODUCT else 4  # widening the bytes takes registers

PANEL = LANES * VECTORS  # the columns of a tile; their weights lie together in memory
BLOCK = 64  # the floats in a Vector. Every width is padded to a multiple of it.


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK
