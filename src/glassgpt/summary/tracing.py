"""The shapes of a real forward pass, on PyTorch's meta device, where a tensor has a shape and no values."""

import torch
from torch import Tensor, nn

from glassgpt.config import ModelConfig
from glassgpt.nn import GPTModel


@torch.no_grad()
def trace_shapes(config: ModelConfig, batch_size: int, tokens: int) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = GPTModel(config).eval()
        ids = torch.zeros(batch_size, tokens, dtype=torch.int64)

    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    names = {module: name.removeprefix("trf_blocks.0.") for name, module in model.named_modules()}

    def record(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs[names[module]], outputs[names[module]] = arguments[0], output

    for module in names:
        module.register_forward_hook(record)
    logits = model(ids)

    tensors = {
        "token ids": inputs["tok_emb"],
        "token embeddings": outputs["tok_emb"],
        "plus positions": inputs["drop"],
        "input of the blocks": inputs["trf_blocks"],
        "queries, keys, values": model.trf_blocks[0].attn.split_heads(outputs["attn.W_query"]),  # type: ignore[union-attr,operator]
        "attention output": outputs["attn"],
        "feed-forward, widened": outputs["ff.layers.0"],
        "feed-forward, narrowed": outputs["ff.layers.2"],
        "block output": outputs["trf_blocks"],
        "final norm": outputs["final_norm"],
        "logits": logits,
        "last position's logits": logits[:, -1],
        "next token": logits[:, -1].argmax(dim=-1, keepdim=True),
    }
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
