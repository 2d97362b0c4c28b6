"""From a batch to its loss."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassgpt.nn import GPTModel
from glassgpt.nn.modern import Attend
from glassgpt.nn.probing import logits_of
from glassgpt.training import cpu_layers
from glassgpt.training.batches import Batch
from glassgpt.training.learner import Learner
from glassgpt.training.lora import Adapters
from glassgpt.training.loss import cross_entropy, head_loss
from glassgpt.training.plan import Plan


class Objective(nn.Module):
    """A model and its summed loss. A user's own module is only ever called, whole, on plain rows of ids."""

    def __init__(self, learner: Learner, plan: Plan, device: torch.device) -> None:
        super().__init__()
        self.learner, self.model, self.device = learner, learner.module, device
        self.adapters = Adapters(learner.matrices(), plan.lora_rank)
        self.dtype: torch.dtype = getattr(torch, plan.precision)
        self.stock = learner.stock is not None
        self.run = partial(features, learner.stock) if learner.stock else partial(all_logits, self.model)
        # Evaluation stays uncompiled: it is too brief to repay compiling a second time.
        self.run_in_training = torch.compile(self.run) if plan.compile else self.run
        self.criterion_in_training = torch.compile(cross_entropy) if plan.compile else cross_entropy

    def forward(self, batch: Batch) -> Tensor:
        targets = batch.targets.to(self.device, non_blocking=True)
        if self.stock:
            criterion = self.criterion_in_training if self.training else cross_entropy
            return head_loss(self._outputs(batch), self.learner.head, targets, self.dtype, criterion)
        return F.cross_entropy(self.logits(batch), targets, reduction="sum")

    def logits(self, batch: Batch) -> Tensor:
        """[N, V], at the places that have a target."""
        outputs = self._outputs(batch).float()
        return self.learner.head(outputs) if self.stock else outputs

    def _outputs(self, batch: Batch) -> Tensor:
        batch = batch.map(lambda tensor: tensor.to(self.device, non_blocking=True))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            outputs = (self.run_in_training if self.training else self.run)(batch)
        outputs = outputs.flatten(0, 1)
        if batch.layout is None and len(batch.scored) == len(outputs):  # as in plain text
            return outputs
        return outputs.index_select(0, batch.scored)


def all_logits(module: nn.Module, batch: Batch) -> Tensor:
    return logits_of(module, batch.inputs)


def features(model: GPTModel, batch: Batch) -> Tensor:
    attend: Attend = cpu_layers.attend if batch.inputs.is_cpu else fused
    if batch.layout is not None and batch.places is not None:
        attend = partial(attend_apart, attend, batch.layout, batch.places)
    return model.features(batch.inputs, batch.positions, attend)


def fused(attention: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return attention.attend(queries, keys, values)


def attend_apart(attend: Attend, layout: Tensor, places: Tensor, attention: Any, *packed: Tensor) -> Tensor:
    """Attention for rows that lie end to end. For this one step they stand side by side, so that none sees another."""
    tokens = (x[0].transpose(0, 1).index_select(0, layout.flatten()) for x in packed)  # [BT, H, d]
    mixed = attend(attention, *(x.unflatten(0, layout.shape).transpose(1, 2) for x in tokens))  # [B, H, T, d]
    return mixed.transpose(1, 2).flatten(0, 1).index_select(0, places).transpose(0, 1)[None]  # [1, H, P, d]
