"""A GPT you can see through, and the fastest exact way to run one on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glassgpt.api import Model as Model
    from glassgpt.config import GPT_CONFIG_124M as GPT_CONFIG_124M
    from glassgpt.config import ModelConfig as ModelConfig
    from glassgpt.edits import Edit as Edit
    from glassgpt.errors import GlassGPTError as GlassGPTError
    from glassgpt.errors import GlassGPTWarning as GlassGPTWarning
    from glassgpt.loading import load as load
    from glassgpt.server.notebook import explore as explore
    from glassgpt.summary import summarize as summarize
    from glassgpt.training import train as train

__version__ = "0.1.0"

# Names are imported on first use, so that a command pays only for the libraries it needs.
_HOMES = {
    "Edit": "edits",
    "GPT_CONFIG_124M": "config",
    "GlassGPTError": "errors",
    "GlassGPTWarning": "errors",
    "Model": "api",
    "ModelConfig": "config",
    "explore": "server.notebook",
    "load": "loading",
    "summarize": "summary",
    "train": "training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'glassgpt' has no attribute {name!r}")
    return getattr(import_module(f"glassgpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
