"""The back end that runs glassgpt.nn's own modules, on a GPU or wherever else PyTorch runs."""

from glassgpt.errors import require

require("torch", "torch", "the PyTorch back end")

from glassgpt.torch_backend.engine import TorchBackend  # noqa: E402

__all__ = ["TorchBackend"]
