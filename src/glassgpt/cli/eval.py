"""glassgpt eval"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import glassgpt
from glassgpt import evaluation
from glassgpt.cli import options, rows, terminal
from glassgpt.cli.score import Bos, Keep, ReadingFlags, Stride, Window
from glassgpt.errors import GlassGPTError
from glassgpt.evaluation import Estimate, Result
from glassgpt.text.inputs import Reading, can_reread
from glassgpt.text.records import Record

File = Annotated[str, Argument(help="The file to read, or - for standard input.", show_default=False)]
Limit = Annotated[int | None, Option(help="Use only this many items.")]
Out = Annotated[Path | None, Option("--out", "-o", help="Also write a row for each item to this .csv or .jsonl.")]

command = Typer(
    rich_markup_mode=None,
    help="Measure a model, with standard errors.\n\nExample: glassgpt eval perplexity story.txt -m gpt2 -m distilgpt2",
)


@command.command()
def perplexity(
    file: File,
    bos: Bos = False,
    window: Window = None,
    stride: Stride = None,
    limit: Annotated[int | None, Option(help="Score only this many tokens.")] = None,
    out: Out = None,
    keep: Keep = None,
    *,
    reading: ReadingFlags,
    model: options.Models = None,
    loading: options.Loading,
    json: options.Json = False,
) -> None:
    """Measure perplexity and bits per byte on a corpus.

    Example: glassgpt eval perplexity wiki.test.raw --stride 1024
    """
    task = partial(evaluation.perplexity, path=file, bos=bos, window=window, stride=stride, limit=limit, **reading)
    compare(task, [file], model, loading, out, keep, json)


@command.command()
def cloze(
    file: File,
    limit: Limit = None,
    out: Out = None,
    keep: Keep = None,
    *,
    reading: options.RowReading,
    model: options.Models = None,
    loading: options.Loading,
    json: options.Json = False,
) -> None:
    """Predict the last word of each passage, as in LAMBADA.

    A passage is a row of JSONL or CSV, or a line of plain text.

    Example: glassgpt eval cloze lambada_test.jsonl --limit 500
    """
    compare(partial(evaluation.cloze, path=file, limit=limit, **reading), [file], model, loading, out, keep, json)


@command.command()
def choice(
    file: File,
    limit: Limit = None,
    out: Out = None,
    keep: Keep = None,
    *,
    reading: Annotated[dict[str, Any], options.FlagsOf(Reading, "read_as", "encoding", group="Reading")],
    model: options.Models = None,
    loading: options.Loading,
    json: options.Json = False,
) -> None:
    """Answer multiple-choice questions, or judge minimal pairs.

    A row of JSONL or CSV has the fields context, choices and label (from 0), or good and bad.

    Example: glassgpt eval choice hellaswag_val.jsonl --limit 500
    """
    compare(partial(evaluation.choice, path=file, limit=limit, **reading), [file], model, loading, out, keep, json)


@command.command()
def harness(
    tasks: Annotated[list[str], Argument(help="Names of the harness's tasks, or .yaml files.", show_default=False)],
    include_path: Annotated[str | None, Option(help="A folder of your own task files.")] = None,
    num_fewshot: Annotated[int | None, Option(help="Examples before each item.  [default: the task's]")] = None,
    limit: Limit = None,
    out: Out = None,
    *,
    model: options.Models = None,
    loading: options.Loading,
    json: options.Json = False,
) -> None:
    """Run tasks of lm-evaluation-harness.

    This needs the lm-eval extra.

    Example: glassgpt eval harness lambada_openai piqa --limit 500
    """
    from glassgpt.evaluation.harness import Harness

    compare(Harness(tasks, include_path, num_fewshot, limit).run, tasks, model, loading, out, None, json)


def compare(
    task: Callable[..., Result],
    inputs: list[str],
    models: list[str] | None,
    loading: dict[str, Any],
    out: Path | None,
    keep: list[str] | None,
    json: bool,
) -> None:
    names = models or [options.DEFAULT_MODEL]
    if len(names) > 1 and not all(map(can_reread, inputs)):
        raise GlassGPTError("each model reads the input anew, which a pipe does not allow; save it to a file")
    if keep and not out:
        raise GlassGPTError("--keep copies fields to the rows of --out; add --out")

    def write_item(name: str, numbers: Iterator[int], record: Record | None, results: rows.Row) -> None:
        labels = {"model": name, "item_number": next(numbers)}
        write(labels | rows.beside(rows.kept(record, keep), [*labels, *results]) | results)

    def run(name: str) -> tuple[str, Result]:
        lm = glassgpt.load(name, **loading, drafts=False)
        return name, task(lm, on_item=partial(write_item, name, count(1)) if out else None)

    sources = [*inputs, *names, loading.get("tokenizer") or "-"]
    with rows.open_rows(out, None, False, sources) as write:
        report(map(run, names), json)


def report(results: Iterable[tuple[str, Result]], json: bool) -> None:
    """Print a column for each model, or a line of JSON. A model that fails does not lose the results before it."""
    columns: list[dict[str, str]] = []
    try:
        for name, result in results:
            if json:
                terminal.write_json({"model": name, **result.counts, **flatten(result), **result.settings})
            else:
                counts = {key: f"{number:,}" for key, number in (result.counts | result.settings).items()}
                metrics = {key: show(key, estimate) for key, estimate in result.metrics.items()}
                columns.append({"model": terminal.visible(name), **metrics, **counts})
    finally:
        if columns:
            terminal.write_columns([list(columns[0]), *(list(column.values()) for column in columns)])


def flatten(result: Result) -> dict[str, float | None]:
    values: dict[str, float] = {}
    for key, (value, stderr) in result.metrics.items():
        values |= {key: value, f"{key}_stderr": stderr}
    return rows.finite(values)


def show(name: str, estimate: Estimate) -> str:
    form = {"accuracy": ".2%", "normalized_accuracy": ".2%", "perplexity": ",.3f"}.get(name, ",.4f")
    return " ± ".join(format(value, form) for value in estimate if not math.isnan(value))
