"""What a run shows and records: the progress bar, log.jsonl, loss.png and TensorBoard."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from glassgpt.files import atomic, saving

Row = dict[str, Any]


class Report:
    """A report that keeps nothing, for all processes but the first."""

    def note(self, message: str) -> None: ...
    def advance(self, share: float) -> None: ...
    def record(self, row: Row) -> None: ...
    def plot(self) -> None: ...


class FolderReport(Report):
    def __init__(self, folder: Path, quiet: bool) -> None:
        self.folder, self.quiet = folder, quiet
        self.log = folder / "log.jsonl"
        self.board: Any = None
        columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        hidden = quiet or not (sys.stderr and sys.stderr.isatty())
        console = Console(stderr=True)
        self.bar = Progress(
            *columns, console=console, refresh_per_second=2, transient=True, redirect_stdout=False, disable=hidden
        )
        self.task = self.bar.add_task("Training", total=1)

    @contextmanager
    def opened(self, step: int, tensorboard: bool) -> Iterator[None]:
        """Go on from `step`, dropping what a killed run recorded after its last save."""
        rows = [row for row in self._rows() if row["step"] <= step] if step else []
        with saving(self.log), atomic(self.log) as path:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if not step:
            (self.folder / "loss.png").unlink(missing_ok=True)
        with ExitStack() as stack:
            if tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                first_dropped = step + 1 if step else 0
                self.board = stack.enter_context(SummaryWriter(self.folder / "tensorboard", purge_step=first_dropped))
            if not self.bar.disable:
                stack.enter_context(self.bar)
            yield

    def note(self, message: str) -> None:
        if not self.quiet:
            with suppress(OSError):  # a closed terminal or pipe is no reason to lose a run
                print(message, file=sys.stderr, flush=True)

    def advance(self, share: float) -> None:
        self.bar.update(self.task, completed=share)

    def record(self, row: Row) -> None:
        with saving(self.log), self.log.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if "loss" in row:
            use = f"  MFU {row['mfu']:.0%}" if "mfu" in row else ""
            text = f"step {row['step']:,}  loss {row['loss']:.3f}  {row['tokens_per_second']:,.0f} tokens/s{use}"
            self.bar.update(self.task, description=text)
        if "held_out_loss" in row:
            more = f", accuracy {row['accuracy']:.1%}" if "accuracy" in row else ""
            more += ", the best so far" if row["best"] else ""
            self.note(f"step {row['step']:,} at {row['seconds']:.0f} s: held-out loss {row['held_out_loss']:.4f}{more}")
        if "sample" in row:
            self.note(f"sample: {row['sample']!r}")  # repr spells out control characters
        if self.board:
            for name, value in row.items():
                add = self.board.add_text if isinstance(value, str) else self.board.add_scalar
                add(name, value, row["step"])

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4))
        axes, rows = figure.add_axes((0.1, 0.12, 0.87, 0.84)), list(self._rows())  # fitting a layout draws it twice
        for name, label, style in (("loss", "training", "-"), ("held_out_loss", "held out", "o-")):
            points = [row for row in rows if name in row]
            axes.plot([row["step"] for row in points], [row[name] for row in points], style, label=label, markersize=4)
        axes.set(xlabel="step", ylabel="loss (nats)")
        axes.legend(loc="upper right")
        with saving(self.folder / "loss.png") as picture, atomic(picture) as path:
            figure.savefig(path, format="png", dpi=120)

    def _rows(self) -> Iterator[Row]:
        for line in self.log.read_bytes().splitlines() if self.log.exists() else ():
            with suppress(ValueError):  # a kill can leave half a line
                row = json.loads(line)
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row
