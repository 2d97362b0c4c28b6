"""The machine: what it is, and how to hold it to AVX2."""

import os
import platform
import re
from pathlib import Path

import psutil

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
    """A virtual machine often gives only a brand, so the family and the widest instructions are added."""
    name = cpu_field("model name") or platform.machine()
    family = f"family {cpu_field('cpu family')}, model {cpu_field('model')}" if cpu_field("cpu family") else ""
    flags = cpu_field("flags").split()
    widest = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else ""
    details = ", ".join(filter(None, [family, widest, "VNNI" if has_vnni() else ""]))
    return f"{name} ({details})" if details else name


def cpu_field(name):
    found = re.search(rf"^{name}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def has_vnni():
    return bool({"avx512_vnni", "avx_vnni"} & set(cpu_field("flags").split()))


def cores():
    """Physical ones, which is what llama.cpp and glassgpt take by default."""
    return min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or os.cpu_count())


def check_llama_cpp(avx2):
    """Its instructions are fixed when it is compiled, so a build can be unfair in either direction."""
    import llama_cpp

    features = llama_cpp.llama_print_system_info().decode()
    if avx2 and ("AVX512" in features or "VNNI" in features):
        raise GlassGPTError("this llama.cpp uses more than AVX2; set LLAMA_CPP_LIB_PATH to a build that does not")
    if platform.machine() == "x86_64" and "AVX2" not in features:
        raise GlassGPTError("this llama.cpp was built without AVX2; let pip compile llama-cpp-python here")
