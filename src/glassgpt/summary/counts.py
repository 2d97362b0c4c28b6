"""Parameters, bytes and floating-point operations, each with the sum that gives it."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from glassgpt.config import ModelConfig, Norm, Projection
from glassgpt.summary.stages import product

FLOAT_BYTES = 4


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
    matrices, norms = config.matrices, config.norms
    two_norms = norms.pop("norm1"), norms.pop("norm2")  # any others are inside attention
    block = {
        "attention": _count(matrices["qkv"], matrices["out_proj"], *norms.values()),
        "widen": _count(matrices["widen"]),
        "narrow": _count(matrices["narrow"]),
        "two norms": _count(*two_norms),
    }
    one_block = sum(part.count for part in block.values())
    table, head = _add([(config.vocab_size, config.emb_dim)]), _count(config.head)
    if config.tie_weights:
        bias = head.count - table.count
        head = Count(bias, "tied to the token embedding" + (f" + {bias:,}" if bias else ""))
    positions = _add([(config.context_length, config.emb_dim)])
    components = {
        "token embedding": table,
        "position embedding": positions if config.positions == "learned" else Count(0, "none: positions are rotary"),
        "blocks": Count(config.n_layers * one_block, product((config.n_layers, one_block))),
        "final norm": _count(config.final_norm),
        "head": head,
    }
    return _with_totals(components, block, 0 if config.labels else table.count, config.tie_weights)


def count_module(module: Any) -> Parameters:
    """A PyTorch module's real parameters, under the names of its outermost parts. A shared tensor counts once."""
    from torch import nn

    shapes: dict[str, list[tuple[int, ...]]] = {}
    for name, parameter in module.named_parameters():
        shapes.setdefault(name.partition(".")[0], []).append(tuple(parameter.shape))
    components = {name: _add(own) for name, own in shapes.items()}
    for name, part in components.items():
        if part.arithmetic.count("+") > 2:  # too long to read
            components[name] = Count(part.count, f"{len(shapes[name]):,} tensors")

    tables = [part.weight for part in module.modules() if isinstance(part, nn.Embedding)][:1]
    heads = [part.weight for part in module.modules() if isinstance(part, nn.Linear)][-1:]
    can_tie = tables and heads and tables[0].shape == heads[0].shape
    return _with_totals(components, {}, tables[0].numel() if can_tie else 0, bool(can_tie) and tables[0] is heads[0])


def count_costs(config: ModelConfig, batch_size: int, tokens: int) -> Costs:
    """Memory in float32, and two operations for each multiply-add. Norms, biases and softmax add too few to count."""
    in_blocks = config.n_layers * sum(matrix.inputs * matrix.outputs for matrix in config.matrices.values())
    in_head = config.head.inputs * config.head.outputs  # the head multiplies whether or not it is tied
    total = config.parameter_count
    cache = (batch_size, 2, config.n_layers, tokens, config.kv_dim)
    attention = (2, 2, config.n_layers, tokens, config.attention_dim)
    return Costs(
        Count(total * FLOAT_BYTES, f"{total:,} × {FLOAT_BYTES} bytes"),
        Count(math.prod(cache) * FLOAT_BYTES, f"{product(cache)} × {FLOAT_BYTES} bytes"),
        Count(2 * (in_blocks + in_head), f"2 × ({in_blocks:,} + {in_head:,})"),
        Count(math.prod(attention), product(attention)),
    )


def _with_totals(components: dict[str, Count], block: dict[str, Count], shareable: int, is_tied: bool) -> Parameters:
    total = sum(part.count for part in components.values())
    tied = total if is_tied else total - shareable
    return Parameters(total, tied, tied + shareable, components, block)


def _count(*pieces: Projection | Norm) -> Count:
    return _add(shape for piece in pieces for shape in piece.shapes().values())


def _add(shapes: Iterable[tuple[int, ...]]) -> Count:
    """Matrices first, and equal shapes as one term: 4 × 768 × 768 + 4 × 768."""
    copies = Counter(sorted((shape or (1,) for shape in shapes), key=len, reverse=True))
    terms = [shape if count == 1 else (count, *shape) for shape, count in copies.items()]
    return Count(sum(map(math.prod, terms)), " + ".join(map(product, terms)))
