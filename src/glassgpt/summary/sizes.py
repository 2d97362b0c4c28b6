"""Finding the config that a name stands for, and changing its sizes."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from glassgpt.checkpoint.reading import read_config
from glassgpt.config import GPT_CONFIG_124M, ModelConfig
from glassgpt.errors import GlassGPTError

# GPT_CONFIG_124M at GPT-2's four sizes.
PRESETS = {
    name: ModelConfig.of(GPT_CONFIG_124M | {"emb_dim": width, "n_heads": width // 64, "n_layers": layers})
    for name, width, layers in [("124M", 768, 12), ("355M", 1024, 24), ("774M", 1280, 36), ("1558M", 1600, 48)]
}
# OpenAI's models are those with every bias and a tied head. Knowing so saves downloading gigabytes.
PUBLISHED = {
    name: replace(preset, qkv_bias=True, out_bias=True, tie_weights=True)
    for name, preset in zip(["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"], PRESETS.values(), strict=True)
}
KNOWN = PRESETS | PUBLISHED | {"distilgpt2": replace(PUBLISHED["gpt2"], n_layers=6), "untrained": PRESETS["124M"]}


class OwnModule(NamedTuple):
    """A module that no config describes."""

    module: Any
    difference: str


def find_model(source: Any, heads: int | None) -> ModelConfig | OwnModule:
    if isinstance(source, Mapping | ModelConfig):
        return ModelConfig.of(source)
    if isinstance(source, str) and source in KNOWN and not Path(source).exists():
        return KNOWN[source]
    if isinstance(source, str | PathLike):
        return read_config(source, heads)
    if hasattr(source, "named_parameters"):  # opening a module as a checkpoint would copy its weights
        from glassgpt.nn.stock import difference, unwrap
        from glassgpt.nn.weights import current_config

        found = difference(source)
        return OwnModule(unwrap(source), found) if found else current_config(unwrap(source))  # type: ignore[arg-type]
    if hasattr(source, "backend"):  # what `glassgpt.load` returns
        found = source.checkpoint.difference
        return OwnModule(source.backend.module, found) if found else source.config
    raise GlassGPTError(f"a model is a name, a path, a config or a PyTorch module, not {type(source).__name__}")


def resize(config: ModelConfig, changes: dict[str, Any]) -> ModelConfig:
    """Sizes that follow from others in this model go on following them, even if a file spelled them out."""
    following = {
        "head_dim": config.attention_dim == config.emb_dim,
        "hidden_dim": config.hidden_dim == 4 * config.emb_dim,
        "n_kv_heads": config.n_kv_heads == config.n_heads,
    }
    return ModelConfig.of(asdict(config) | {name: 0 for name, follows in following.items() if follows} | changes)
