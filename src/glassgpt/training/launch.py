"""A run from end to end: what it holds while it lasts, and how it stops."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from glassgpt.errors import GlassGPTError
from glassgpt.training import origins
from glassgpt.training.folder import RunFolder
from glassgpt.training.learner import Learner
from glassgpt.training.loop import Loop
from glassgpt.training.report import FolderReport, Report
from glassgpt.training.result import TrainResult
from glassgpt.training.settings import TrainSettings
from glassgpt.training.start import Start, check_folder, start
from glassgpt.training.trainer import Trainer
from glassgpt.training.world import World

OUT_OF_MEMORY = ("can't allocate memory", "not enough memory")  # how PyTorch says it on a CPU


def launch(settings: TrainSettings) -> TrainResult:
    folder = RunFolder(settings.out)
    with World.join(settings.device, settings.threads) as world, ExitStack() as stack:
        report = FolderReport(folder.path, bool(settings.quiet)) if world.leads else Report()
        try:
            begun, learner = _begin(settings, folder, world, report, stack)
            stack.callback(_hand_back, learner, folder)
            loop = Loop(begun, stack.enter_context(Trainer.of(learner, begun.plan, world)), folder, report)
            if isinstance(report, FolderReport):
                stack.enter_context(report.opened(loop.position.step, bool(loop.settings.tensorboard)))
            with deferred_signals() as signals, loop.memory:
                result = loop.run(signals)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)):
                raise
            raise GlassGPTError("out of memory; lower `micro_batch`, `context` or the model's size") from None
    if signals:
        signal.raise_signal(signals[0])  # with everything saved and closed, it now has its usual effect
    return result


def _hand_back(learner: Learner, folder: RunFolder) -> None:
    """However a run ends, the caller's module is left with the best weights."""
    if learner.borrowed and (weights := learner.read(folder.path)):
        learner.load(weights)


def _begin(
    settings: TrainSettings, folder: RunFolder, world: World, report: Report, stack: ExitStack
) -> tuple[Start, Learner]:
    """The first process prepares the run and keeps its model. Any others read theirs from what it saved."""
    learners = []

    def prepare() -> Start:
        check_folder(settings, folder)  # before the lock, which leaves a file behind
        stack.enter_context(folder.claimed())
        check_folder(settings, folder)
        begun, learner = start(settings, folder, world, report)
        learners.append(learner)
        return begun

    begun = world.lead(prepare)
    if learners:
        return begun, learners[0]
    state = folder.read_state()
    origin = origins.of_run(state, folder, replace(begun.settings, model=settings.model))
    return begun, origin.learner(state.about)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect the signals to stop in a list, so that the step can end and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # the only one that gets signals
            numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
            for number in (number for number in numbers if signal.getsignal(number) != signal.SIG_IGN):
                undo.callback(signal.signal, number, signal.signal(number, receive))
        yield received
