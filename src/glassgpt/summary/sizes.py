"""Finding the config that a name stands for, and changing its sizes."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from glassgpt.config import GPT_CONFIG_124M, ModelConfig
from glassgpt.sources import open_checkpoint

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


def find_config(source: Any, heads: int | None) -> ModelConfig:
    if isinstance(source, str) and source in KNOWN and not Path(source).exists():
        return KNOWN[source]
    if isinstance(getattr(source, "config", None), ModelConfig):
        return source.config
    if hasattr(source, "modules"):  # opening a model in memory as a checkpoint would copy its weights
        from glassgpt.nn.weights import GPTModel, current_config

        for module in source.modules():
            if isinstance(module, GPTModel):
                return current_config(module)
    return open_checkpoint(source, heads=heads).config


def resize(config: ModelConfig, changes: dict[str, Any]) -> ModelConfig:
    """Head and feed-forward widths that followed from the embedding width go on following it."""
    fields = asdict(config)
    if config.attention_dim == config.emb_dim:
        fields["head_dim"] = 0
    if config.hidden_dim == 4 * config.emb_dim:
        fields["hidden_dim"] = 0
    return ModelConfig.of(fields | changes)
