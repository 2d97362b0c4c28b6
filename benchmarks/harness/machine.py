"""The machine: what it is, how fast it reads memory, and how to hold it to AVX2."""

import os
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np

from glassgpt.errors import GlassGPTError

AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+popcnt,+sse4.2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


def describe():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def cores():
    return len(os.sched_getaffinity(0))


def bandwidth(threads):
    """Bytes a second that these threads read from memory: the best of several passes over a gigabyte."""
    parts = np.array_split(np.ones(1 << 27, np.int64), threads)
    places, times = cycle(os.sched_getaffinity(0)), []
    # Pinned, because Linux may otherwise leave threads that run so briefly on one core.
    with ThreadPoolExecutor(threads, initializer=lambda: os.sched_setaffinity(0, [next(places)])) as pool:
        for _ in range(30):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return sum(part.nbytes for part in parts) / min(times)


def check_llama_cpp(avx2):
    """Its instructions are fixed when it is compiled, so a build can be unfair in either direction."""
    import llama_cpp

    features = llama_cpp.llama_print_system_info().decode()
    if avx2 and ("AVX512" in features or "VNNI" in features):
        raise GlassGPTError("this llama.cpp uses more than AVX2; set LLAMA_CPP_LIB_PATH to a build that does not")
    if platform.machine() == "x86_64" and "AVX2" not in features:
        raise GlassGPTError("this llama.cpp was built without AVX2; let pip compile llama-cpp-python here")
