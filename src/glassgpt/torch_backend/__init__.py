"""The back ends that run glassgpt.nn's modules, or a user's own, on a GPU or wherever else PyTorch runs."""

from glassgpt.errors import require

require("torch", "torch", "the PyTorch back end")

from glassgpt.torch_backend.engine import TorchBackend  # noqa: E402
from glassgpt.torch_backend.module import ModuleBackend  # noqa: E402

__all__ = ["ModuleBackend", "TorchBackend"]
