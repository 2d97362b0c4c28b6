"""The training loop, with its evaluations, saves and samples."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from glassgpt.api import load
from glassgpt.backend import Ids
from glassgpt.checkpoint import hf, hf_folder
from glassgpt.errors import GlassGPTError
from glassgpt.nn import GPTModel
from glassgpt.nn.weights import from_checkpoint, to_checkpoint
from glassgpt.training.batches import count_inputs, count_targets
from glassgpt.training.cpu_memory import KeptMemory
from glassgpt.training.folder import RunFolder
from glassgpt.training.plan import flops_per_token
from glassgpt.training.report import FolderReport, Report
from glassgpt.training.settings import TrainSettings
from glassgpt.training.start import Start, check_folder, split, start
from glassgpt.training.trainer import Trainer
from glassgpt.training.world import World

EVALUATIONS = 10  # over a run, and one more for each epoch and each ten minutes
SAVE_SECONDS = 30
OVERHEAD = 0.03  # the share of the time that evaluating may take from a run against the clock, and saving from any
# Dense bfloat16 FLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


@dataclass(frozen=True)
class TrainResult:
    out: Path  # a model folder with the best weights
    loss: float  # theirs on held-out data, in nats per token
    held_out_tokens: int  # how many tokens that loss covers
    steps: int
    tokens: int
    seconds: float  # from the first step to the last, with the evaluations and saves in between
    finished: bool  # False if the run was paused


def run(settings: TrainSettings) -> TrainResult:
    folder = RunFolder(settings.out)
    with World.join(settings.device, settings.threads) as world, ExitStack() as stack:
        report = FolderReport(folder.path, settings.quiet) if world.leads else Report()

        def begin() -> Start:
            check_folder(settings, folder)  # before the lock, which leaves a file behind
            stack.enter_context(folder.claimed())
            check_folder(settings, folder)
            return start(settings, folder, world, report)

        try:
            loop = Loop(world.lead(begin), folder, world, report)
            if isinstance(report, FolderReport):
                stack.enter_context(report.opened(loop.position.step, bool(loop.settings.tensorboard)))
            with deferred_signals() as signals, loop.memory:
                result = loop.run(signals)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            raise GlassGPTError("out of memory; lower --micro-batch, --context or the model's size") from None
    if signals:
        signal.raise_signal(signals[0])  # with everything saved and closed, it now has its usual effect
    return result


class Loop:
    def __init__(self, begun: Start, folder: RunFolder, world: World, report: Report) -> None:
        self.settings, self.plan, self.resumed = begun.settings, begun.plan, begun.resumed
        self.folder, self.world, self.report = folder, world, report
        self.data, self.held_out = split(begun.token_files, self.plan.context)
        self.probe = self.held_out.sample(self.plan.probe_tokens)

        self.state = folder.read_state()
        self.state.settings, self.position = self.settings.to_json(), self.state.position
        latest = self.state.latest
        self.model = from_checkpoint(
            replace(latest, config=replace(latest.config, drop_rate=self.plan.dropout)), GPTModel
        )
        self.state.latest = replace(latest, tensors={})  # lets go of the file, which is about to be replaced
        self.trainer = Trainer(self.model, self.plan, world)
        self.trainer.restore(folder.read_learned())

        self.memory = KeptMemory(wanted=world.device.type == "cpu")
        self.best_loss = math.inf
        self.evaluating = 0.0  # seconds spent on it
        self.next_save = self.position.seconds + SAVE_SECONDS
        self.logged = replace(self.position)
        self.loss_sum, self.loss_count = torch.zeros((), device=world.device), 0

    def run(self, signals: list[int]) -> TrainResult:
        position, plan, every = self.position, self.plan, self.settings.eval_every
        if self.resumed:
            self.report.note(f"resuming from step {position.step:,}")
            self.best_loss = self.saved_loss(self.probe)  # measured again, as the held-out data may have changed
        if not position.step:
            self.evaluate(self.probe, saved=not self.resumed)
        origin, mark, stopping = time.perf_counter() - position.seconds, self.mark(), False

        with ThreadPoolExecutor(1) as reader:  # cuts the next batch while this one is being learned
            upcoming = reader.submit(self.trainer.prepare, self.data, position.step)
            while self.spent < 1 and not stopping:
                batches, rows = upcoming.result()
                upcoming = reader.submit(self.trainer.prepare, self.data, position.step + 1)
                rate_share = plan.rate_share(position.step, position.seconds)
                self.loss_sum += self.trainer.step(position.step, batches, count_targets(rows), rate_share)
                self.loss_count += count_targets(rows)
                self.memory.after_step()
                position.step += 1
                position.tokens += count_inputs(rows)

                # All processes decide from the same numbers, or one would wait for a step that the others never take.
                shared = self.world.gather([time.perf_counter() - origin, self.evaluating, len(signals)])
                position.seconds, self.evaluating, signalled = map(max, shared)
                stopping = signalled > 0 or position.step == self.settings.pause_at or self.spent >= 1
                by_steps, by_time = plan.shares(position.step, position.seconds)
                affordable = by_steps > by_time or self.evaluating <= OVERHEAD * position.seconds
                evaluate = position.step % every == 0 if every else self.mark() != mark and affordable
                save = (evaluate and bool(every)) or position.seconds >= self.next_save

                self.report.advance(self.spent)
                interval = min(max(0.1, position.seconds / 200), 10)
                if stopping or evaluate or save or position.seconds - self.logged.seconds >= interval:
                    self.log(rate_share)
                if evaluate and not stopping:
                    began, mark = time.perf_counter(), self.mark()
                    self.evaluate(self.probe)
                    self.evaluating += time.perf_counter() - began
                if save and not stopping:
                    began = time.perf_counter()
                    self.save()
                    self.show()
                    (costs,) = self.world.gather([time.perf_counter() - began])
                    self.next_save = position.seconds + max(SAVE_SECONDS, max(costs) / OVERHEAD)
        return self.finish()

    @property
    def spent(self) -> float:
        return max(self.plan.shares(self.position.step, self.position.seconds))

    def mark(self) -> tuple[int, int, int]:
        """Changes when an evaluation is due. A small corpus can be learned by heart within a tenth of the budget."""
        epoch = self.position.step * self.plan.batch_size // self.data.count
        return int(self.spent * EVALUATIONS), epoch, int(self.position.seconds / 600)

    def finish(self) -> TrainResult:
        self.save()
        position, finished, rows = self.position, self.spent >= 1, self.probe
        if finished:
            # All the held-out data, unless that would take over a third as long as the training did.
            rows = self.held_out.sample(max(self.plan.probe_tokens, position.tokens))
        if self.evaluate(rows) > self.best_loss:
            self.report.note(f"earlier weights did better on the held-out data ({self.best_loss:.4f}), and are kept")
        if finished:
            self.show()
        else:
            self.report.note(f"saved at step {position.step:,}; go on with --resume")
        spent = position.step, position.tokens, position.seconds
        return TrainResult(self.folder.path, self.best_loss, count_targets(rows), *spent, finished)

    def log(self, rate_share: float) -> None:
        """Reading the loss makes a GPU wait, so it is done here and not at every step."""
        loss = self.checked(sum(self.world.gather([self.loss_sum.item()])[0]) / self.loss_count)
        speed = (self.position.tokens - self.logged.tokens) / (self.position.seconds - self.logged.seconds)
        flops = speed * flops_per_token(self.model.cfg, round(self.data.mean_length))
        row = {"loss": loss, "learning_rate": self.plan.learning_rate * rate_share, "tokens_per_second": speed}
        if self.world.device.type == "cuda" and not self.plan.lora_rank:  # LoRA skips a third of the work
            card = torch.cuda.get_device_name(self.world.device)
            if peak := next((peak for name, peak in PEAK_FLOPS.items() if name in card), None):
                row["mfu"] = flops / (peak * self.world.size)
        self.record(**row, model_flops_per_second=flops)
        self.logged, self.loss_count = replace(self.position), 0
        self.loss_sum.zero_()

    def evaluate(self, rows: Ids, saved: bool = False) -> float:
        """Measure the held-out loss, and keep the weights if they are the best so far or are `saved` already."""
        loss = self.checked(self.trainer.evaluate(self.held_out, rows))
        if count_targets(rows) != count_targets(self.probe) and not saved:
            self.best_loss = self.saved_loss(rows)  # losses compare only on the same rows
        best = saved or loss < self.best_loss
        if best:
            self.best_loss = loss
        if best and not saved:
            self.world.lead(self.write_model)
        self.record(held_out_loss=loss, held_out_tokens=count_targets(rows), best=best)
        return loss

    def saved_loss(self, rows: Ids) -> float:
        if not (hf_folder.current(self.folder.path) / hf_folder.WEIGHTS).exists():
            return math.inf
        return self.trainer.evaluate(self.held_out, rows, from_checkpoint(hf.read(self.folder.path), GPTModel))

    def write_model(self) -> None:
        latest = self.state.latest
        with self.trainer.objective.adapters.merged():
            checkpoint = to_checkpoint(self.model, latest.tokenizer)
        hf.write(replace(checkpoint, template=latest.template), self.folder.path)

    def save(self) -> None:
        self.checked(torch.nn.utils.get_total_norm(self.trainer.parameters.values()).item())
        self.world.lead(lambda: self.folder.write_state(self.state, self.model, self.trainer.state()))

    def show(self) -> None:
        """A sample of what the model writes now, and the curve so far."""
        if not self.world.leads:
            return
        tokenizer = self.state.latest.tokenizer
        device = "torch-cpu" if self.world.device.type == "cpu" else str(self.world.device)
        self.memory.release()  # room for the copies of the model
        with self.trainer.objective.adapters.merged():
            lm = load(self.model, device=device, tokenizer=tokenizer)
        start, first_target, end = self.probe[0]
        opening = self.held_out.tokens[start : max(first_target, min(start + 8, end - 1))].tolist()
        prompt = opening if self.settings.prompt is None else tokenizer.encode(self.settings.prompt)
        text = lm.generate(prompt, 40 if tokenizer.byte_level else 120, seed=self.position.step).text
        self.record(sample=tokenizer.decode(prompt) + text)
        self.report.plot()
        del lm
        self.memory.release()

    def record(self, **values: Any) -> None:
        self.report.record(asdict(self.position) | values)

    def checked(self, value: float) -> float:
        if not math.isfinite(value):
            raise GlassGPTError(
                f"the loss or a weight became {value} by step {self.position.step:,}, so training stopped; "
                f"{self.folder.path} keeps the last good checkpoint: --resume it with a lower --learning-rate"
            )
        return value


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, so that the step can end and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # the only one that gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, receive))
        yield received
