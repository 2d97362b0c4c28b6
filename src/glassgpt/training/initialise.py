"""The weights that a new model starts from."""

import math

import torch
from torch import Tensor, nn

from glassgpt.config import POSITION_TABLE, TOKEN_TABLE, in_block
from glassgpt.nn import GPTModel
from glassgpt.rotary import rotary_frequencies

EMBEDDING_STD = 0.1
# How far the first block's heads look at the start, repeated for more heads. Their output is much larger than an
# embedding, so without a head on the token itself they would drown it.
LOOK_BACK = (0, 1, 2, 3)
SHARPNESS = 1.3  # of their queries and keys, where positions are learned
PASSED_ON = 0.5  # the gain of their output matrix
# For each of a block's matrices, how much of its input's size each part keeps.
GAINS = {"qkv": (0.3, 0.3, 1), "out_proj": (0,), "widen": (2, 1), "narrow": (0,)}


@torch.no_grad()
def initialise(model: GPTModel) -> None:
    """The blocks start by adding nothing, except that the first tells each token of the few before it."""
    cfg = model.cfg
    for table in model.modules():
        if isinstance(table, nn.Embedding):
            table.weight.normal_(std=EMBEDDING_STD)
    for scale in model.get_submodule(cfg.final_norm.name).parameters():
        scale.mul_(min(1, 128 / cfg.emb_dim))  # a wider model's first logits are no larger
    if not cfg.tie_weights:
        model.get_parameter(cfg.head_weight).zero_()
    for layer in range(cfg.n_layers):
        for role, matrix in cfg.matrices.items():
            for weight, gain in zip(_weights(model, layer, role), GAINS[role], strict=False):
                weight.normal_(std=gain * matrix.inputs**-0.5)
    # The first block's heads start on the last few tokens, which from random weights takes hundreds of steps to learn.
    taken = look_back_by_clocks(model) if cfg.positions == "learned" else look_back_by_rotation(model)
    # They pass on what they see, and neither read nor disturb the channels that steer them.
    (_, _, value), (output,) = _weights(model, 0, "qkv"), _weights(model, 0, "out_proj")
    output.normal_(std=PASSED_ON * cfg.attention_dim**-0.5)
    value[:, :taken] = output[:taken] = 0


def look_back_by_clocks(model: GPTModel) -> int:
    """The first channels hold each position as angles on clocks of many speeds. Returns how many channels.

    A key reads its clocks as they are, and a query turns its own back by n ticks, so their product is greatest for the
    token n places before.
    """
    cfg = model.cfg
    clocks = min(cfg.head_dim, cfg.emb_dim // 4) // 2
    if clocks < 2:
        return 0
    channels = 2 * clocks
    speeds = torch.logspace(math.log10(2), math.log10(math.pi / cfg.context_length), clocks)
    angles = torch.arange(cfg.context_length)[:, None] * speeds  # [T, clocks]
    hands = torch.cat([angles.cos(), angles.sin()], dim=1)
    model.get_parameter(POSITION_TABLE).zero_()[:, :channels] = 2 * EMBEDDING_STD * hands
    model.get_parameter(TOKEN_TABLE)[:, :channels] = 0
    query, key, _ = _weights(model, 0, "qkv")
    for head in range(cfg.n_heads):
        turn = speeds * LOOK_BACK[head % len(LOOK_BACK)]
        cos, sin = turn.cos().diag(), turn.sin().diag()
        rows = slice(head * cfg.head_dim, head * cfg.head_dim + channels)
        query[rows, :channels] += SHARPNESS * torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
        key[rows, :channels] += SHARPNESS * torch.eye(channels)
    return channels


def look_back_by_rotation(model: GPTModel) -> int:
    """Rotary positions are such clocks already, and only need hands: one channel that is the same in all tokens."""
    cfg = model.cfg
    speeds = torch.from_numpy(rotary_frequencies(cfg))
    lengths = 1.5 * speeds**0.25  # fast clocks tell neighbours apart
    model.get_parameter(TOKEN_TABLE)[:, 0] = EMBEDDING_STD * (cfg.emb_dim / 8) ** 0.5
    after_norm = (cfg.emb_dim / 9) ** 0.5
    query, key, _ = _weights(model, 0, "qkv")
    for head in range(cfg.n_heads):
        rows = slice(head * cfg.head_dim, (head + 1) * cfg.head_dim)
        for weight, ticks in (query, -LOOK_BACK[head % len(LOOK_BACK)]), (key, 0):
            hands = torch.cat([lengths * (speeds * ticks).cos(), lengths * (speeds * ticks).sin()])
            weight[rows, 0] = hands * cfg.head_dim**0.25 / after_norm
    return 1


def _weights(model: GPTModel, layer: int, role: str) -> list[Tensor]:
    return [model.get_parameter(in_block(layer, f"{part}.weight")) for part in model.cfg.matrices[role].parts]
