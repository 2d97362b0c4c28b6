"""The training benchmarks' peer: nanoGPT's recipe as a plain PyTorch loop. Also the loss that judges both sides."""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

WARMUP = 100


class StockModel(nn.Module):
    """A GPT made of PyTorch's own layers, without biases, as in nanoGPT's published CPU run."""

    def __init__(self, vocabulary, layers, heads, width, context):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        options = {"batch_first": True, "norm_first": True, "bias": False}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", **options) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width, bias=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(context)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.norm(x) @ self.tokens.weight.T


class FusedBlock(nn.Module):
    def __init__(self, heads, width, dropout):
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.out_proj = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.linear1, self.linear2 = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x):
        qkv = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(*qkv, dropout_p=self.drop.p if self.training else 0.0, is_causal=True)
        x = x + self.drop(self.out_proj(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.linear2(F.gelu(self.linear1(self.norm2(x)))))


class FusedModel(nn.Module):
    """The same GPT as it is written for a GPU, with one product for queries, keys and values, and with dropout."""

    def __init__(self, vocabulary, layers, heads, width, context, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        blocks = (FusedBlock(heads, width, dropout) for _ in range(layers))
        self.layers = nn.Sequential(nn.Dropout(dropout), *blocks, nn.LayerNorm(width, bias=False))

    def forward(self, ids):
        return F.linear(self.layers(self.tokens(ids) + self.positions.weight), self.tokens.weight)


def initialise(model, layers):
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            joins_residual = any(part in name for part in ("out_proj", "linear2"))
            nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers) if joins_residual else 0.02)
    return model


def read_characters(path):
    """The size of a text's alphabet, its first nine tenths as ids, and its last tenth."""
    text = Path(path).read_text(encoding="utf-8")
    alphabet = {character: i for i, character in enumerate(sorted({*text, "\n"}))}
    return len(alphabet), *torch.tensor([alphabet[c] for c in text]).tensor_split([len(text) * 9 // 10])


def window_loss(model, windows):
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def plain_steps(model, ids, context, batch, steps):
    """Train with AdamW and a cosine schedule: on a GPU, compiled and in bfloat16. Yields after each step."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == d], "weight_decay": 0.1 * (d - 1)} for d in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=ids.is_cuda or None)
    windows, loss = ids.unfold(0, context + 1, 1), torch.compile(window_loss) if ids.is_cuda else window_loss
    yield 0
    for step in range(steps):
        fall = math.cos(math.pi * (step - WARMUP) / max(1, steps - WARMUP))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / WARMUP if step < WARMUP else 1e-4 + 4.5e-4 * (1 + fall)
        optimizer.zero_grad()
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            value = loss(model, windows[torch.randint(len(windows), (batch,), device=ids.device)])
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield step + 1


@torch.no_grad()
def held_out_loss(model, ids, context):
    """In float32, over every whole window of `ids`."""
    windows = ids.unfold(0, context + 1, context)
    return sum(window_loss(model, part).item() * len(part) for part in windows.split(64)) / len(windows)


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    for name in ("layers", "heads", "width", "context", "batch", "steps", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    vocabulary, ids, held_out = read_characters(args.text)
    torch.manual_seed(args.seed)
    model = initialise(StockModel(vocabulary, args.layers, args.heads, args.width, args.context), args.layers)
    times = [now() for _ in plain_steps(model, ids, args.context, args.batch, args.steps)]
    print(json.dumps({"step_seconds": times[-1] - times[0], "loss": held_out_loss(model, held_out, args.context)}))


if __name__ == "__main__":
    main()
