"""The stages between a prompt and its next token, and the axes of each."""

from dataclasses import dataclass

from glassgpt.config import ModelConfig

AXES = {
    "B": "sequences",
    "T": "tokens",
    "D": "embedding width",
    "H": "heads",
    "d": "head width",
    "F": "feed-forward width",
    "V": "vocabulary entries",
}
STAGES = {
    "token ids": "B × T",
    "token embeddings": "B × T × D",
    "plus positions": "B × T × D",
    "input of the blocks": "B × T × D",
    "queries, keys, values": "B × H × T × d",
    "attention output": "B × T × D",
    "feed-forward, widened": "B × T × F",
    "feed-forward, narrowed": "B × T × D",
    "block output": "B × T × D",
    "final norm": "B × T × D",
    "logits": "B × T × V",
    "last position's logits": "B × V",
    "next token": "B × 1",
}


@dataclass(frozen=True)
class Stage:
    axes: str
    shape: tuple[int, ...]


def axis_sizes(config: ModelConfig, batch_size: int, tokens: int) -> dict[str, int]:
    widths = config.emb_dim, config.n_heads, config.head_dim, config.hidden_dim, config.vocab_size
    return dict(zip(AXES, (batch_size, tokens, *widths), strict=True))


def expected_shapes(config: ModelConfig, batch_size: int, tokens: int) -> dict[str, tuple[int, ...]]:
    """The shapes that the axes imply, for callers that have no PyTorch to trace with."""
    sizes = axis_sizes(config, batch_size, tokens) | {"1": 1}
    return {name: tuple(sizes[axis] for axis in axes.split(" × ")) for name, axes in STAGES.items()}


def product(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{size:,}" for size in shape)
