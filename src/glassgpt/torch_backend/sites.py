"""Where the segments' hooks meet the model's modules."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from glassgpt.backend import Segment, site_shapes
from glassgpt.config import in_block
from glassgpt.nn import GPTModel


class Sites:
    """PyTorch's hooks stay registered for good, so that an interrupted pass cannot leave an edit behind."""

    def __init__(self, model: GPTModel) -> None:
        self.shapes = site_shapes(model.cfg)
        self.segments: Sequence[Segment] = ()  # of the pass that is running, laid end to end; set before every pass
        matrices = model.cfg.matrices
        (out_proj,), (narrow,) = matrices["out_proj"].parts, matrices["narrow"].parts
        inputs = {"heads": out_proj, "neurons": narrow}
        outputs = dict(zip(("queries", "keys", "values"), matrices["qkv"].parts, strict=True))
        outputs |= {"attention_output": out_proj, "feed_forward_output": narrow}
        for layer, block in enumerate(model.trf_blocks):
            block.register_forward_pre_hook(partial(self._before, "residual", layer))
            for site, name in inputs.items():
                model.get_submodule(in_block(layer, name)).register_forward_pre_hook(partial(self._before, site, layer))
            for site, name in outputs.items():
                model.get_submodule(in_block(layer, name)).register_forward_hook(partial(self._after, site, layer))

    def visit(self, site: str, layer: int, x: Tensor) -> None:
        """Let the hooks read x [1, tokens, width] and change it in place."""
        end = 0
        for segment in self.segments:
            end += len(segment.tokens)
            if hooks := [hook for hook in segment.hooks if hook.site == site and hook.layer == layer]:
                rows = x[0, end - len(segment.tokens) : end]
                on_host = rows.to("cpu", torch.float32).contiguous()
                for hook in hooks:
                    hook.function(segment.start, on_host.view(-1, *self.shapes[site]).numpy())
                rows.copy_(on_host)

    def _before(self, site: str, layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.visit(site, layer, inputs[0])

    def _after(self, site: str, layer: int, _: nn.Module, __: tuple[Tensor, ...], output: Tensor) -> None:
        self.visit(site, layer, output)
