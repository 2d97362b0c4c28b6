"""The weights that a new model starts from."""

import math

import torch

from glassgpt.nn import GPTModel

EMBEDDING_STD = 0.1
LOOK_BACK = (1, 2, 3, 0)  # how far the first block's heads look at the start, repeated for more heads


@torch.no_grad()
def initialise(model: GPTModel) -> None:
    """Every block starts by adding nothing, and every other matrix keeps the size of its input."""
    model.tok_emb.weight.normal_(std=EMBEDDING_STD)
    model.pos_emb.weight.normal_(std=EMBEDDING_STD)
    model.final_norm.scale.fill_(min(1, 128 / model.cfg.emb_dim))  # a wider model's first logits are no larger
    std = model.cfg.emb_dim**-0.5
    for block in model.get_submodule("trf_blocks").children():
        for name, scale in (("attn.W_query", 0.3), ("attn.W_key", 0.3), ("attn.W_value", 1), ("ff.layers.0", 1)):
            block.get_parameter(f"{name}.weight").normal_(std=scale * std)
        for name in ("attn.out_proj", "ff.layers.2"):
            block.get_parameter(f"{name}.weight").zero_()
    look_at_neighbours(model)


def look_at_neighbours(model: GPTModel) -> None:
    """Start the first block's heads on the last few tokens, which from random weights takes hundreds of steps to learn.

    Some channels hold each position as angles on clocks of many speeds. A key reads its clocks as they are, and a
    query turns its own back by n ticks, so their product is greatest for the token n places before.
    """
    cfg = model.cfg
    clocks = min(cfg.head_dim, cfg.emb_dim // 4) // 2
    if clocks < 2:
        return
    channels = 2 * clocks
    speeds = torch.logspace(math.log10(2), math.log10(math.pi / cfg.context_length), clocks)
    angles = torch.arange(cfg.context_length)[:, None] * speeds  # [T, clocks]
    model.pos_emb.weight.zero_()[:, :channels] = 2 * EMBEDDING_STD * torch.cat([angles.cos(), angles.sin()], dim=1)
    model.tok_emb.weight[:, :channels] = 0
    query, key, value = (
        model.get_parameter(f"trf_blocks.0.attn.W_{name}.weight") for name in ("query", "key", "value")
    )
    value[:, :channels] = 0
    for head in range(cfg.n_heads):
        turn = speeds * LOOK_BACK[head % len(LOOK_BACK)]
        cos, sin = turn.cos().diag(), turn.sin().diag()
        rows = slice(head * cfg.head_dim, head * cfg.head_dim + channels)
        query[rows, :channels] += torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
        key[rows, :channels] += torch.eye(channels)
