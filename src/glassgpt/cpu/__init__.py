"""The CPU engine: Numba kernels behind the back-end interface. forward.py is the place to start reading."""

from glassgpt.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
