"""The pipeline card: the summary's stages and counts, for whichever block a model has."""

from glassgpt.config import ModelConfig
from glassgpt.server.responses import Object
from glassgpt.summary.counts import count_parameters
from glassgpt.summary.stages import expected_shapes

NORMS = {"layer": "LayerNorm", "rms": "RMSNorm"}
ACTIVATIONS = {"gelu_tanh": "GELU", "gelu_erf": "GELU", "relu": "ReLU", "silu": "SiLU"}


def pipeline(config: ModelConfig, tokens: int) -> Object:
    """Each step's output shape for one sequence, and its parameters. Those inside the blocks count one block."""
    shapes, parameters = expected_shapes(config, 1, tokens), count_parameters(config)
    parts = parameters.components | parameters.block

    def step(name: str, stage: str, counted: list[str], notes: dict[str, bool]) -> Object:
        return {
            "name": name,
            "shape": shapes[stage][1:],
            "parameters": sum(parts[part].count for part in counted),
            "arithmetic": " + ".join(parts[part].arithmetic for part in counted),
            "note": "; ".join(note for note, holds in notes.items() if holds),
        }

    learned = config.positions == "learned"
    tables = ["token embedding", "position embedding"] if learned else ["token embedding"]
    attention = {
        "rotary positions": not learned,
        f"{config.n_heads} heads share {config.n_kv_heads} sets of keys": config.n_kv_heads < config.n_heads,
        "normed queries and keys": config.qk_norm,
    }
    widen = {
        ACTIVATIONS[config.activation]: True,
        "gated": config.gated,
        "reads the block's input, beside attention": config.parallel_residual,
    }
    return {
        "before": [step("Embed", "input of the blocks", tables, {"learned positions": learned})],
        "block": [
            step("Attention", "attention output", ["attention"], attention),
            step("Widen", "feed-forward, widened", ["widen"], widen),
            step("Narrow", "feed-forward, narrowed", ["narrow"], {}),
        ],
        "block_parameters": sum(part.count for part in parameters.block.values()),
        "parallel": config.parallel_residual,
        "after": [
            step("Final norm", "final norm", ["final norm"], {NORMS[config.norm]: True}),
            step("Head", "logits", ["head"], {}),
            step("Softmax", "last position's logits", [], {}),
        ],
    }
