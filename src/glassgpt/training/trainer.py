"""One step of learning, and the held-out loss."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from glassgpt.backend import Ids
from glassgpt.nn import GPTModel
from glassgpt.training.batches import Batch, Dataset, count_targets
from glassgpt.training.cpu_layers import use_cpu_layers
from glassgpt.training.lora import Adapters
from glassgpt.training.loss import head_loss
from glassgpt.training.muon import Muon
from glassgpt.training.plan import Plan
from glassgpt.training.world import World

ADAMW_SHARE = 0.15  # beside Muon, AdamW's learning rate is this share of Muon's


class Objective(nn.Module):
    """A model, and its summed loss on a batch."""

    def __init__(self, model: GPTModel, plan: Plan, device: torch.device, lora_rank: int | None = None) -> None:
        super().__init__()
        self.model = model
        self.adapters = Adapters(model, lora_rank)
        self.dtype: torch.dtype = getattr(torch, plan.precision)
        if device.type == "cpu":
            use_cpu_layers(model)
        # Evaluation stays uncompiled: it is too brief to repay compiling a second time.
        self.training_features = torch.compile(model.features) if plan.compile else model.features
        self.to(device).train()

    def forward(self, batch: Batch) -> Tensor:
        inputs, scored, targets = batch.to(self.model.tok_emb.weight.device)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = (self.training_features if self.training else self.model.features)(inputs)  # [B, T, D]
        return head_loss(features.flatten(0, 1).index_select(0, scored), self.model.out_head, targets, self.dtype)


class Trainer:
    def __init__(self, model: GPTModel, plan: Plan, world: World) -> None:
        self.plan, self.world = plan, world
        world.seed(plan.seed)
        self.objective = Objective(model, plan, world.device, plan.lora_rank)
        self.parameters = {name: p for name, p in self.objective.named_parameters() if p.requires_grad}
        self.optimizers = self._make_optimizers()
        self.shared = DistributedDataParallel(self.objective) if world.size > 1 else None

    def _make_optimizers(self) -> list[Optimizer]:
        """Muon and weight decay are for the blocks' matrices. Embeddings, the head and vectors get plain AdamW."""
        plan = self.plan
        matrices: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        for name, parameter in self.parameters.items():
            in_blocks = name.startswith(("model.trf_blocks", "adapters"))
            (matrices if in_blocks and parameter.ndim == 2 else others).append(parameter)
        adamw = partial(torch.optim.AdamW, betas=(plan.momentum, 0.95), weight_decay=0, fused=True)
        if plan.optimizer == "muon":
            first: Optimizer = Muon(
                matrices, plan.learning_rate, plan.momentum, plan.weight_decay, self.objective.dtype
            )
        else:
            first = adamw(matrices, plan.learning_rate, weight_decay=plan.weight_decay)
        rate = plan.learning_rate * (ADAMW_SHARE if plan.optimizer == "muon" else 1)
        return [first, adamw(others, rate)] if others else [first]

    def prepare(self, data: Dataset, step: int) -> tuple[list[Batch], Ids]:
        """This process's share of a step's rows as batches, and all the rows."""
        rows = data.shuffled(step * self.plan.batch_size, self.plan.batch_size, self.plan.seed)
        batches = self._share(data, rows)
        if self.world.device.type == "cuda":
            with torch.cuda.device(self.world.device):  # this runs on a thread of its own, which starts on GPU 0
                batches = [batch.pin_memory() for batch in batches]
        return batches, rows

    def accumulate(self, batches: list[Batch], targets: int) -> Tensor:
        """Add up the gradient of the mean loss over a step's `targets` tokens, however they are divided."""
        total = torch.zeros((), device=self.world.device)
        for batch in batches:
            with self.shared.no_sync() if self.shared and batch is not batches[-1] else nullcontext():
                loss = (self.shared or self.objective)(batch)
                (loss * (self.world.size / targets)).backward()  # the processes' gradients are averaged
            total += loss.detach()
        return total

    def step(self, number: int, batches: list[Batch], targets: int, rate_share: float) -> Tensor:
        """Update the weights. Returns this process's summed loss, still on the device."""
        # Dropout's noise follows from the seed and the step, so there is no random state to save.
        self.world.seed(int(np.random.SeedSequence([self.plan.seed, number, self.world.rank]).generate_state(1)[0]))
        if not self.objective.training:
            self.objective.train()
        loss = self.accumulate(batches, targets)
        if self.plan.clip:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.plan.clip, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * rate_share
            optimizer.step()
            optimizer.zero_grad()
        return loss

    @torch.no_grad()
    def evaluate(self, data: Dataset, rows: Ids, model: GPTModel | None = None) -> float:
        """The mean loss on some rows, of the model in training or of another."""
        objective = self.objective if model is None else Objective(model, self.plan, self.world.device)
        objective.eval()
        batches = self._share(data, rows)
        total = float(sum(objective(batch).double() for batch in batches))
        return sum(self.world.gather([total])[0]) / count_targets(rows)

    def state(self) -> dict[str, Tensor]:
        """All that has been learned beyond the model's own weights: adapters, and the optimisers' averages."""
        tensors = {f"adapters.{name}": value for name, value in self.objective.adapters.state_dict().items()}
        for name, optimizer, parameter in self._optimised():
            tensors |= {f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        if not tensors:  # saved before the first step
            return
        adapters = self.objective.adapters
        adapters.load_state_dict({name: tensors[f"adapters.{name}"] for name in adapters.state_dict()})
        for name, optimizer, parameter in self._optimised():
            found = [key for key in ("momentum", "step", "exp_avg", "exp_avg_sq") if f"{name}/{key}" in tensors]
            optimizer.state[parameter] = {key: tensors[f"{name}/{key}"].to(parameter.device) for key in found}

    def _share(self, data: Dataset, rows: Ids) -> list[Batch]:
        return data.batches(rows[self.world.rank :: self.world.size], self.plan.micro_batch, self.plan.pass_tokens)

    def _optimised(self) -> Iterator[tuple[str, Optimizer, nn.Parameter]]:
        names = {parameter: name for name, parameter in self.parameters.items()}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                yield from ((names[parameter], optimizer, parameter) for parameter in group["params"])
