"""One step of learning, and the held-out loss."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from glassgpt.backend import Ids
from glassgpt.errors import GlassGPTError
from glassgpt.training.batches import Batch, Dataset, count_targets
from glassgpt.training.cpu_layers import stand_ins
from glassgpt.training.learner import Learner
from glassgpt.training.objective import Objective
from glassgpt.training.optimisers import AdamW, Muon, Optimiser
from glassgpt.training.plan import Plan
from glassgpt.training.replay import Replay
from glassgpt.training.world import World

ADAMW_SHARE = 0.15  # beside Muon, AdamW's learning rate is this share of Muon's


class Measure(NamedTuple):
    loss: float
    confusion: Ids | None = None  # a classifier's counts, by true label and then by the label that it gave

    @property
    def accuracy(self) -> float | None:
        return None if self.confusion is None else float(self.confusion.trace() / self.confusion.sum())

    def table(self, labels: tuple[str, ...]) -> dict[str, dict[str, int]] | None:
        if self.confusion is None:
            return None
        rows = (dict(zip(labels, row, strict=True)) for row in self.confusion.tolist())
        return dict(zip(labels, rows, strict=True))


class Trainer:
    @classmethod
    @contextmanager
    def of(cls, learner: Learner, plan: Plan, world: World) -> Iterator["Trainer"]:
        """Set a module up for training. Afterwards nothing but its weights has changed."""
        module = learner.module
        with ExitStack() as undo:
            undo.callback(module.to, next(module.parameters()).device)
            undo.callback(module.zero_grad)
            for part in module.modules():
                undo.callback(setattr, part, "training", part.training)
                if isinstance(part, nn.Dropout) and plan.dropout is not None:
                    undo.callback(setattr, part, "p", part.p)
                    part.p = plan.dropout
            if plan.lora_rank:
                for parameter in module.parameters():
                    undo.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_(False)
            if learner.about.config.labels:
                learner.head.requires_grad_()
            if learner.stock and world.device.type == "cpu":
                undo.enter_context(stand_ins(module))
            trainer = cls(learner, plan, world)
            undo.callback(trainer.adapters.detach)
            trainer.adapters.attach()
            yield trainer

    def __init__(self, learner: Learner, plan: Plan, world: World) -> None:
        self.learner, self.plan, self.world = learner, plan, world
        world.seed(plan.seed)
        self.objective = Objective(learner, plan, world.device).to(world.device).train()
        self.objective.zero_grad()
        self.adapters = self.objective.adapters
        self.parameters = {name: p for name, p in self.objective.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise GlassGPTError("`lora` adapts linear layers, and `model` has none but its head")
        self.optimisers = self._make_optimisers()
        self.rate_share = torch.zeros((), device=world.device)  # a tensor, so that a replayed step sees it change
        self.replay = Replay() if plan.replay else None
        self.shared = None
        if world.size > 1:
            self.shared = DistributedDataParallel(self.objective, find_unused_parameters=not learner.stock)

    def _make_optimisers(self) -> list[Optimiser]:
        """Muon and weight decay are for the blocks' matrices. Embeddings, the head and vectors get plain AdamW."""
        plan = self.plan
        inner = {*self.adapters.parameters(), *(layer.weight for layer in self.learner.matrices().values())}
        matrices = {name: p for name, p in self.parameters.items() if p in inner}
        others = {name: p for name, p in self.parameters.items() if p not in inner}
        rates = plan.learning_rate, plan.momentum, plan.weight_decay
        if plan.optimizer == "adamw":
            return [AdamW(matrices, *rates), AdamW(others, plan.learning_rate, plan.momentum, 0)]
        return [Muon(matrices, *rates, self.objective.dtype), AdamW(others, ADAMW_SHARE * rates[0], plan.momentum, 0)]

    def prepare(self, data: Dataset, step: int) -> tuple[list[Batch], Ids]:
        """This process's share of a step's rows as batches, and all the rows."""
        rows = data.shuffled(step * self.plan.batch_size, self.plan.batch_size, self.plan.seed)
        batches = self._share(data, rows)
        if self.world.device.type == "cuda":
            with torch.cuda.device(self.world.device):  # this runs on a thread of its own, which starts on GPU 0
                batches = [batch.map(Tensor.pin_memory) for batch in batches]
        return batches, rows

    def accumulate(self, batches: list[Batch], targets: int) -> Tensor:
        """Add up the gradient of the mean loss over a step's `targets` tokens, however they are divided."""
        total = torch.zeros((), device=self.world.device)
        for batch in batches:
            with self.shared.no_sync() if self.shared and batch is not batches[-1] else nullcontext():
                loss = (self.shared or self.objective)(batch)
                if not loss.requires_grad:
                    raise GlassGPTError("the logits of `model` carry no gradient, so nothing could be learned")
                (loss * (self.world.size / targets)).backward()  # the processes' gradients are averaged
            total += loss.detach()
        return total

    def step(self, number: int, batches: list[Batch], targets: int, rate_share: float) -> Tensor:
        """Update the weights. Returns this process's summed loss, still on the device."""
        # Dropout's noise follows from the seed and the step, so there is no random state to save.
        self.world.seed(int(np.random.SeedSequence([self.plan.seed, number, self.world.rank]).generate_state(1)[0]))
        if not self.objective.training:
            self.objective.train()
        self.rate_share.fill_(rate_share)
        if self.replay and len(batches) == 1:  # a step that needs several passes keeps a GPU busy anyway
            return self.replay.run(lambda batch: self._update([batch], targets), batches[0])
        return self._update(batches, targets)

    def _update(self, batches: list[Batch], targets: int) -> Tensor:
        loss = self.accumulate(batches, targets)
        if self.plan.clip:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.plan.clip, foreach=True)
        for optimiser in self.optimisers:
            optimiser.step(self.rate_share)
        for parameter in self.parameters.values():
            parameter.grad = None
        return loss

    @torch.no_grad()
    def evaluate(self, data: Dataset, rows: Ids, weights: Mapping[str, Tensor] | None = None) -> Measure:
        """The mean loss on some rows, of the model as it is or with other weights, which have any adapters in them."""
        if weights is not None:
            with self.learner.holding(weights), self.adapters.detached():
                return self.evaluate(data, rows)
        self.objective.eval()
        labels, total = len(self.learner.about.config.labels), 0.0
        counts = np.zeros((labels, labels), np.int64)
        for batch in self._share(data, rows):
            if labels:
                logits = self.objective.logits(batch).cpu()
                np.add.at(counts, (batch.targets.numpy(), logits.argmax(-1).numpy()), 1)
            total += float(F.cross_entropy(logits, batch.targets, reduction="sum") if labels else self.objective(batch))
        total, *sums = map(sum, self.world.gather([total, *counts.flatten().tolist()]))
        return Measure(total / count_targets(rows), np.array(sums, np.int64).reshape(counts.shape) if labels else None)

    def state_dict(self) -> dict[str, Tensor]:
        """All that has been learned beyond the model's own weights: adapters, and the optimisers' averages."""
        tensors = self.adapters.state_dict(prefix="adapters.")
        for optimiser in self.optimisers:
            tensors |= optimiser.state_dict()
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        if not tensors:  # saved before the first step
            return
        for optimiser in self.optimisers:
            optimiser.load_state_dict(tensors)
        self.adapters.load_state_dict({name: tensors[f"adapters.{name}"] for name in self.adapters.state_dict()})

    def _share(self, data: Dataset, rows: Ids) -> list[Batch]:
        rows = rows[self.world.rank :: self.world.size]
        return data.batches(rows, self.plan.micro_batch, self.plan.pass_tokens, pack=self.objective.stock)
