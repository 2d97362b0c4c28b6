"""Whether a format can hold a model.

A format says which config its reader would end up with. It holds a model only if that is the model's own config, so a
new switch is refused until a format learns to store it.
"""

from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields, replace
from typing import Any, Protocol, TypeVar

from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError

BIAS_FLAGS = ("qkv_bias", "out_bias", "ff_bias", "norm_bias")  # a format may add these, as zeros


class Format(Protocol):
    @property
    def stored(self) -> Callable[[ModelConfig], ModelConfig]: ...


F = TypeVar("F", bound=Format)


def keeping(*names: str, **fixed: Any) -> Callable[[ModelConfig], ModelConfig]:
    """For a format that stores the five sizes and the fields named, and has the others built in."""
    kept = [*(field.name for field in fields(ModelConfig) if field.default is MISSING), "drop_rate", *names]
    return lambda config: ModelConfig(**{name: getattr(config, name) for name in kept} | fixed)


def obstacles(config: ModelConfig, stored: Callable[[ModelConfig], ModelConfig]) -> list[str]:
    """What would be lost."""
    try:
        held = stored(config)
    except GlassGPTError as error:
        return [f"a model in which {error}"]
    lost = [field.name for field in fields(config) if getattr(config, field.name) != getattr(held, field.name)]
    return [f"{name}={getattr(config, name)!r:.60}" for name in lost if name not in added_biases(config, held)]


def added_biases(config: ModelConfig, held: ModelConfig) -> list[str]:
    return [flag for flag in BIAS_FLAGS if getattr(held, flag) and not getattr(config, flag)]


def nearest(config: ModelConfig, formats: Iterable[F]) -> F:
    """The first of the formats that loses least and, of those that lose nothing, adds the fewest biases."""

    def distance(format: F) -> tuple[float, int]:
        try:
            return len(obstacles(config, format.stored)), len(added_biases(config, format.stored(config)))
        except GlassGPTError:
            return float("inf"), 0

    return min(formats, key=distance)


def check_expressible(target: str, lost: list[str]) -> None:
    """Refuse to export a model to a program that would compute something else."""
    if lost:
        raise GlassGPTError(f"{target} cannot express {', nor '.join(lost)}; `to='hf'` keeps every model")


def with_derived_sizes(config: ModelConfig) -> ModelConfig:
    """Files state every size. Those that follow from the others should go on following them."""
    usual = {
        "head_dim": config.emb_dim / config.n_heads,
        "hidden_dim": 4 * config.emb_dim,
        "n_kv_heads": config.n_heads,
    }
    derived: dict[str, Any] = {name: 0 for name, size in usual.items() if getattr(config, name) == size}
    return replace(config, **derived)
