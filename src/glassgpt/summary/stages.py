"""The stages between a prompt and its next token, and the axes of each."""

from dataclasses import dataclass

from glassgpt.config import ModelConfig

AXES = {
    "B": "sequences",
    "T": "tokens",
    "D": "embedding width",
    "H": "heads",
    "G": "key-value heads",
    "d": "head width",
    "F": "feed-forward width",
    "V": "vocabulary entries",
    "C": "labels",
}


@dataclass(frozen=True)
class Stage:
    axes: str
    shape: tuple[int, ...]


def stage_axes(config: ModelConfig) -> dict[str, str]:
    stages = {"token ids": "B × T", "token embeddings": "B × T × D"}
    if config.positions == "learned":
        stages["plus positions"] = "B × T × D"
    stages["input of the blocks"] = "B × T × D"
    if config.n_kv_heads == config.n_heads:
        stages["queries, keys, values"] = "B × H × T × d"
    else:
        stages |= {"queries": "B × H × T × d", "keys, values": "B × G × T × d"}
    outputs, choice = ("C", "label") if config.labels else ("V", "next token")
    return stages | {
        "attention output": "B × T × D",
        "feed-forward, widened": "B × T × F",
        "feed-forward, narrowed": "B × T × D",
        "block output": "B × T × D",
        "final norm": "B × T × D",
        "logits": f"B × T × {outputs}",
        "last position's logits": f"B × {outputs}",
        choice: "B × 1",
    }


def axis_sizes(config: ModelConfig, batch_size: int, tokens: int) -> dict[str, int]:
    heads = {"H": config.n_heads, "G": config.n_kv_heads, "d": config.head_dim}
    widths = {"D": config.emb_dim, "F": config.hidden_dim, "V": config.vocab_size, "C": len(config.labels)}
    return {"B": batch_size, "T": tokens, "1": 1} | heads | widths


def expected_shapes(config: ModelConfig, batch_size: int, tokens: int) -> dict[str, tuple[int, ...]]:
    sizes = axis_sizes(config, batch_size, tokens)
    return {name: tuple(sizes[axis] for axis in axes.split(" × ")) for name, axes in stage_axes(config).items()}


def find_stages(config: ModelConfig, batch_size: int, tokens: int) -> dict[str, Stage]:
    shapes = expected_shapes(config, batch_size, tokens)
    return {name: Stage(axes, shapes[name]) for name, axes in stage_axes(config).items()}


def product(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{size:,}" for size in shape)
