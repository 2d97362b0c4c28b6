"""The training loop, with its evaluations, saves and samples."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import torch

from glassgpt.backend import Ids
from glassgpt.errors import GlassGPTError, spell
from glassgpt.training.batches import count_inputs, count_targets
from glassgpt.training.cpu_memory import KeptMemory
from glassgpt.training.folder import Position, RunFolder, State
from glassgpt.training.plan import flops_per_token
from glassgpt.training.report import Report
from glassgpt.training.result import TrainResult
from glassgpt.training.samples import write_sample
from glassgpt.training.start import Start, datasets
from glassgpt.training.trainer import Measure, Trainer

EVALUATIONS = 10  # over a run, and one more for each epoch and each ten minutes
SAVE_SECONDS = 30
ENOUGH_HELD_OUT = 2**15  # tokens, for a loss that is right to about 0.01
OVERHEAD = 0.03  # the share of the time that evaluating may take from a run against the clock, and saving from any


class Loop:
    def __init__(self, begun: Start, trainer: Trainer, folder: RunFolder, report: Report) -> None:
        self.settings, self.plan, self.begun = begun.settings, begun.plan, begun
        self.trainer, self.learner, self.world = trainer, trainer.learner, trainer.world
        self.folder, self.report = folder, report
        self.data, self.held_out = datasets(begun.token_files[0].open(), begun.parts, self.plan.context)
        self.probe = self.held_out.sample(self.plan.probe_tokens)

        self.position = folder.read_state().position if begun.resumed else Position()
        self.state = State(self.settings.to_json(), self.learner.about, begun.parts.held_out, self.position, begun.base)
        if begun.resumed:
            trainer.load_state_dict(folder.read_tensors("learned"))

        self.memory = KeptMemory(wanted=self.world.device.type == "cpu")
        self.token_flops = flops_per_token(self.learner.about.config, round(self.data.mean_length))
        self.best = Measure(math.inf)  # of the weights in the folder
        self.evaluating = 0.0  # seconds spent on it
        self.evaluated = self.position.tokens  # when it was last done
        self.next_save = self.position.seconds + SAVE_SECONDS
        self.logged = replace(self.position)
        self.loss_sum, self.loss_count = torch.zeros((), device=self.world.device), 0

    def run(self, signals: list[int]) -> TrainResult:
        position, plan, every = self.position, self.plan, self.settings.eval_every
        if self.begun.resumed:
            self.report.note(f"resuming from step {position.step:,}")
            self.best = self.measure_saved(self.probe)  # again, as a new budget or precision changes the measure
        if not position.step:
            self.keep_if_best(self.probe, self.measure(self.probe), saved=not self.begun.resumed)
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
                evaluate = position.step % every == 0 if every else self.evaluation_is_due(mark)
                save = (evaluate and bool(every)) or position.seconds >= self.next_save

                self.report.advance(self.spent)
                interval = min(max(0.1, position.seconds / 200), 10)
                if stopping or evaluate or save or position.seconds - self.logged.seconds >= interval:
                    self.log(rate_share)
                if evaluate and not stopping:
                    began, mark = time.perf_counter(), self.mark()
                    self.keep_if_best(self.probe, self.measure(self.probe))
                    self.evaluating, self.evaluated = self.evaluating + time.perf_counter() - began, position.tokens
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

    def evaluation_is_due(self, last: tuple[int, int, int]) -> bool:
        """Only a run against the clock asks the clock what it can afford, so that any other can be repeated."""
        position, now = self.position, self.mark()
        by_steps, by_time = self.plan.shares(position.step, position.seconds)
        if by_steps <= by_time:
            return now != last and self.evaluating <= OVERHEAD * position.seconds
        return now[1:] != last[1:] or (now != last and position.tokens - self.evaluated >= self.plan.probe_gap)

    def finish(self) -> TrainResult:
        self.save()
        position, finished, rows = self.position, self.spent >= 1, self.probe
        if finished:
            # All the held-out data, unless there is much, and it would take over a twelfth as long as the training did.
            tokens = max(self.plan.probe_tokens, min(position.tokens, ENOUGH_HELD_OUT), position.tokens // 4)
            rows = self.held_out.sample(self.held_out.inputs if self.learner.about.config.labels else tokens)
        if len(rows) > len(self.probe):
            # Losses compare only on the same rows. If the last weights lead on the probe, that settles it.
            leads = self.measure(self.probe).loss < self.best.loss
            self.best = Measure(math.inf) if leads else self.measure_saved(rows)
        last = self.measure(rows)
        self.keep_if_best(rows, last)
        if last.loss > self.best.loss:
            self.report.note(f"earlier weights did better on the held-out data ({self.best.loss:.4f}), and are kept")
        if finished:
            self.show()
        else:
            self.report.note(spell(f"saved at step {position.step:,}; go on with `resume=True`"))
        self.world.lead(lambda: self.folder.drop_tokens_but(self.begun.token_files))
        spent = position.step, position.tokens, position.seconds
        labelled = self.best.accuracy, self.best.table(self.learner.about.config.labels)
        return TrainResult(self.folder.path, self.best.loss, count_targets(rows), *spent, finished, *labelled)

    def log(self, rate_share: float) -> None:
        """Reading the loss makes a GPU wait, so it is done here and not at every step."""
        loss = self.checked(sum(self.world.gather([self.loss_sum.item()])[0]) / self.loss_count)
        speed = (self.position.tokens - self.logged.tokens) / (self.position.seconds - self.logged.seconds)
        flops = speed * self.token_flops
        row = {"loss": loss, "learning_rate": self.plan.learning_rate * rate_share, "tokens_per_second": speed}
        if (peak := self.world.peak_flops) and self.learner.stock and not self.plan.lora_rank:  # the FLOPs are known
            row["mfu"] = flops / peak
        self.record(**row, model_flops_per_second=flops)
        self.logged, self.loss_count = replace(self.position), 0
        self.loss_sum.zero_()

    def measure(self, rows: Ids) -> Measure:
        measure = self.trainer.evaluate(self.held_out, rows)
        self.checked(measure.loss)
        return measure

    def measure_saved(self, rows: Ids) -> Measure:
        weights = self.learner.read(self.folder.path)
        return Measure(math.inf) if weights is None else self.trainer.evaluate(self.held_out, rows, weights)

    def keep_if_best(self, rows: Ids, measure: Measure, saved: bool = False) -> None:
        """Write the weights if they are the best so far, unless they are `saved` already."""
        best = saved or measure.loss < self.best.loss
        if best:
            self.best = measure
        if best and not saved:
            self.world.lead(lambda: self.learner.write(self.folder.path, self.trainer.adapters, self.state.base))
        accuracy = {} if measure.accuracy is None else {"accuracy": measure.accuracy}
        self.record(held_out_loss=measure.loss, held_out_tokens=count_targets(rows), best=best, **accuracy)

    def save(self) -> None:
        self.checked(torch.nn.utils.get_total_norm(self.trainer.parameters.values()).item())
        self.world.lead(lambda: self.folder.write_state(self.state, self.learner.tensors(), self.trainer.state_dict()))

    def show(self) -> None:
        """A sample of what the model writes now, and the curve so far."""
        if self.world.leads and not self.learner.about.config.labels:
            prompt = self.settings.prompt
            opening = self.held_out.opening_of(self.probe[0]) if prompt is None else prompt
            self.record(sample=write_sample(self.learner, self.world.device, opening, self.position.step))
        self.report.plot()

    def record(self, **values: Any) -> None:
        self.report.record(asdict(self.position) | values)

    def checked(self, value: float) -> float:
        if not math.isfinite(value):
            raise GlassGPTError(
                f"the loss or a weight became {value} by step {self.position.step:,}, so training stopped; "
                f"{self.folder.path} keeps the last good checkpoint: `resume` it with a lower `learning_rate`"
            )
        return value
