"""How a model takes its weights from a checkpoint, and what it notes in a state dict."""

from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from glassgpt.checkpoint import Checkpoint
from glassgpt.checkpoint.reading import read_checkpoint
from glassgpt.config import GPT_CONFIG_124M, TOKEN_TABLE, ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.nn.comparing import differences, has_hooks
from glassgpt.tokenizer import Tokenizer


class Pretrained(nn.Module):
    """The base of GPTModel. It computes nothing."""

    cfg: ModelConfig

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(record_config)

    @classmethod
    def from_pretrained(
        cls, source: PathLike | nn.Module, tokenizer: Tokenizer | PathLike | None = None, heads: int | None = None
    ) -> Self:
        """The weights of a hub id, a short name, a folder, a file, a model or "untrained", as a model in eval mode."""
        if isinstance(source, nn.Module):
            return cls._copy_of(source)
        if source == "untrained":
            with torch.random.fork_rng(devices=[]):  # the caller's random state is left alone
                torch.default_generator.manual_seed(123)
                return cls(GPT_CONFIG_124M).eval()  # type: ignore[call-arg]
        return cls.from_checkpoint(read_checkpoint(source, tokenizer, heads))

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Build a model in eval mode, without spending time or random numbers on an initialisation."""
        state = {name: torch.tensor(checkpoint.array(name)).contiguous() for name in checkpoint.tensors}
        return cls._holding(checkpoint.config, state)

    @classmethod
    def _copy_of(cls, module: nn.Module) -> Self:
        module = getattr(module, "_orig_mod", module)  # inside torch.compile
        model: Any = getattr(module, "gpt", module)  # inside a LanguageModel
        found = structural_difference(model) if isinstance(model, Pretrained) else "this one is no GPTModel"
        if found or any(map(has_hooks, module.modules())):
            raise GlassGPTError(f"from_pretrained builds a stock model, and {found or 'this one has a hook'}")
        state = {name: value.detach().to("cpu", torch.float32, copy=True) for name, value in model.named_parameters()}
        return cls._holding(replace(model.cfg, tie_weights="out_head.weight" not in state), state)

    @classmethod
    def _holding(cls, config: ModelConfig, tensors: dict[str, torch.Tensor]) -> Self:
        model, state = cls.skeleton(config), {name: nn.Parameter(tensor) for name, tensor in tensors.items()}
        state.setdefault("out_head.weight", state[TOKEN_TABLE])
        model.load_state_dict(state, assign=True)
        return model.eval()

    @classmethod
    def skeleton(cls, config: ModelConfig) -> Self:
        """A model whose parameters have shapes and no values."""
        with torch.device("meta"), NoInitialisation():
            return cls(config)  # type: ignore[call-arg]


class NoInitialisation(TorchFunctionMode):
    """The first random fill of a meta tensor makes PyTorch import its compiler, which takes seconds."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(function, "__module__", "") == "torch.nn.init" else function(*args, **kwargs or {})


def structural_difference(model: Pretrained) -> str | None:
    """The first part of a model, hooks aside, that is not as its config describes."""
    if not isinstance(getattr(model, "cfg", None), ModelConfig):
        return "the model's cfg is not a ModelConfig"
    stock = next(kind for kind in reversed(type(model).__mro__) if Pretrained in kind.__bases__)
    return next(differences(model, stock.skeleton(model.cfg)), None)  # type: ignore[attr-defined]


def record_config(model: Pretrained, state: Any, *_: Any) -> None:
    """Note beside a state dict's tensors what their shapes do not tell: the config, whether it holds, and any hook."""
    if hasattr(state, "_metadata"):
        difference = structural_difference(model)
        hooked = next((name or "the model" for name, part in model.named_modules() if has_hooks(part)), None)
        state._metadata["glassgpt"] = (
            {"difference": difference} if difference else asdict(model.cfg) | {"hooked": hooked}
        )
