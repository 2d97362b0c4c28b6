"""Parameters, bytes and floating-point operations, each with the sum that gives it."""

import math
from dataclasses import dataclass
from itertools import groupby

from glassgpt.config import ModelConfig
from glassgpt.summary.stages import product

FLOAT_BYTES = 4
BLOCK_PARTS = {"attention": "attn", "widen": "ff.layers.0", "narrow": "ff.layers.2", "two norms": "norm"}


@dataclass(frozen=True)
class Count:
    count: int
    arithmetic: str


@dataclass(frozen=True)
class Parameters:
    total: int
    tied: int  # the total if the head shares the token embedding's matrix
    untied: int
    components: dict[str, Count]  # these add up to the total
    block: dict[str, Count]  # the parts of one block


@dataclass(frozen=True)
class Costs:
    weight_bytes: Count
    cache_bytes: Count
    matrix_flops: Count  # for one token
    attention_flops: Count  # for the last token, which looks at all the others


def count_parameters(config: ModelConfig) -> Parameters:
    shapes = config.tensor_shapes()

    def under(prefix: str) -> Count:
        return _add([shape for name, shape in shapes.items() if name.startswith(prefix)])

    one_block = under("trf_blocks.0.").count
    head = under("out_head")
    if config.tie_weights:
        head = Count(head.count, "tied to the token embedding" + (f" + {head.arithmetic}" if head.count else ""))
    components = {
        "token embedding": under("tok_emb"),
        "position embedding": under("pos_emb"),
        "blocks": Count(config.n_layers * one_block, product((config.n_layers, one_block))),
        "final norm": under("final_norm"),
        "head": head,
    }
    block = {name: under(f"trf_blocks.0.{prefix}") for name, prefix in BLOCK_PARTS.items()}
    total, shared = sum(part.count for part in components.values()), components["token embedding"].count
    tied = total if config.tie_weights else total - shared
    return Parameters(total, tied, tied + shared, components, block)


def count_costs(config: ModelConfig, batch_size: int, tokens: int) -> Costs:
    """Memory in float32, and two operations for each multiply-add. Norms, biases and softmax add too few to count."""
    shapes = config.tensor_shapes()
    in_blocks = sum(math.prod(shape) for name, shape in shapes.items() if "blocks" in name and len(shape) == 2)
    in_head = config.vocab_size * config.emb_dim  # the head multiplies whether or not it is tied
    total = config.parameter_count
    keys_and_values = (2, config.n_layers, tokens, config.attention_dim)
    cache, attention = (batch_size, *keys_and_values), (2, *keys_and_values)
    return Costs(
        Count(total * FLOAT_BYTES, f"{total:,} × {FLOAT_BYTES} bytes"),
        Count(math.prod(cache) * FLOAT_BYTES, f"{product(cache)} × {FLOAT_BYTES} bytes"),
        Count(2 * (in_blocks + in_head), f"2 × ({in_blocks:,} + {in_head:,})"),
        Count(math.prod(attention), product(attention)),
    )


def _add(shapes: list[tuple[int, ...]]) -> Count:
    """Matrices first, and equal shapes as one term: 4 × 768 × 768 + 4 × 768."""
    runs = [(len(list(run)), shape) for shape, run in groupby(sorted(shapes, key=len, reverse=True))]
    terms = [shape if copies == 1 else (copies, *shape) for copies, shape in runs]
    return Count(sum(map(math.prod, terms)), " + ".join(map(product, terms)))
