"""glassgpt eval"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import glassgpt
from glassgpt import evaluation
from glassgpt.cli import options, terminal
from glassgpt.cli.score import Bos, Field, Lines, Stride
from glassgpt.cli.score_output import finite
from glassgpt.errors import GlassGPTError
from glassgpt.evaluation import Estimate, Result
from glassgpt.evaluation.texts import can_reread

if TYPE_CHECKING:
    from glassgpt.api import Model

File = Annotated[str, Argument(help="The file to read, or - for standard input.", show_default=False)]
Limit = Annotated[int | None, Option(help="Use only this many items.")]

command = Typer(
    rich_markup_mode=None,
    help="Measure a model, with standard errors.\n\nExample: glassgpt eval perplexity story.txt -m gpt2 -m distilgpt2",
)


@command.command()
def perplexity(
    file: File,
    field: Field = None,
    lines: Lines = False,
    bos: Bos = False,
    stride: Stride = None,
    limit: Annotated[int | None, Option(help="Score only this many tokens.")] = None,
    model: options.Models = None,
    precision: options.Precision = "exact",
    device: options.Device = "auto",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    encoding: options.Encoding = "utf-8",
    json: options.Json = False,
) -> None:
    """Perplexity and bits per byte of a corpus.

    Example: glassgpt eval perplexity wiki.test.raw --stride 1024
    """
    task = partial(evaluation.perplexity, field=field, lines=lines, bos=bos, stride=stride)
    load = loader(precision, device, threads, tokenizer, heads)
    compare(task, file, limit, encoding, model, load, json)


@command.command()
def cloze(
    file: File,
    field: Field = None,
    limit: Limit = None,
    model: options.Models = None,
    precision: options.Precision = "exact",
    device: options.Device = "auto",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    encoding: options.Encoding = "utf-8",
    json: options.Json = False,
) -> None:
    """Predict the last word of each passage, as in LAMBADA.

    A passage is a row of JSONL or CSV, or a line of any other file.

    Example: glassgpt eval cloze lambada_test.jsonl --limit 500
    """
    load = loader(precision, device, threads, tokenizer, heads)
    compare(partial(evaluation.cloze, field=field), file, limit, encoding, model, load, json)


@command.command()
def choice(
    file: File,
    limit: Limit = None,
    model: options.Models = None,
    precision: options.Precision = "exact",
    device: options.Device = "auto",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    encoding: options.Encoding = "utf-8",
    json: options.Json = False,
) -> None:
    """Multiple choice, or minimal pairs.

    A row of JSONL or CSV has the fields context, choices and label (from 0), or good and bad.

    Example: glassgpt eval choice hellaswag_val.jsonl --limit 500
    """
    compare(evaluation.choice, file, limit, encoding, model, loader(precision, device, threads, tokenizer, heads), json)


@command.command()
def harness(
    tasks: Annotated[list[str], Argument(help="Names of the harness's tasks, or .yaml files.", show_default=False)],
    include_path: Annotated[str | None, Option(help="A folder of your own task files.")] = None,
    num_fewshot: Annotated[int | None, Option(help="Examples before each item.  [default: the task's]")] = None,
    limit: Limit = None,
    model: options.Models = None,
    precision: options.Precision = "exact",
    device: options.Device = "auto",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    json: options.Json = False,
) -> None:
    """Run tasks of lm-evaluation-harness.

    This needs the extra lm-eval.

    Example: glassgpt eval harness lambada_openai piqa --limit 500
    """
    from glassgpt.evaluation.harness import Harness

    suite = Harness(tasks, include_path, num_fewshot, limit)
    load, names = loader(precision, device, threads, tokenizer, heads), model or [options.DEFAULT_MODEL]
    report(((name, suite.run(load(name))) for name in names), json)


def loader(
    precision: str, device: str, threads: int | None, tokenizer: str | None, heads: int | None
) -> Callable[[str], "Model"]:
    return lambda name: glassgpt.load(name, precision, device, threads, tokenizer=tokenizer, heads=heads, drafts=False)


def compare(
    task: Callable[..., Result],
    file: str,
    limit: int | None,
    encoding: str,
    models: list[str] | None,
    load: Callable[[str], "Model"],
    json: bool,
) -> None:
    names = models or [options.DEFAULT_MODEL]
    if len(names) > 1 and not can_reread(file):
        raise GlassGPTError("each model reads the input anew, which a pipe does not allow; save it to a file")
    report(((name, task(load(name), file, limit=limit, encoding=encoding)) for name in names), json)


def report(results: Iterable[tuple[str, Result]], json: bool) -> None:
    """Print a column for each model, or a line of JSON. A model that fails does not lose the results before it."""
    columns: list[dict[str, str]] = []
    try:
        for name, result in results:
            if json:
                terminal.write_json({"model": name, **result.counts, **flatten(result)})
            else:
                counts = {key: f"{count:,}" for key, count in result.counts.items()}
                metrics = {key: spell(key, estimate) for key, estimate in result.metrics.items()}
                columns.append({"model": terminal.visible(name), **metrics, **counts})
    finally:
        if columns:
            terminal.write_columns([list(columns[0]), *(list(column.values()) for column in columns)])


def flatten(result: Result) -> dict[str, float | None]:
    pairs = (((key, value), (f"{key}_stderr", stderr)) for key, (value, stderr) in result.metrics.items())
    return {key: finite(value) for pair in pairs for key, value in pair}


def spell(name: str, estimate: Estimate) -> str:
    form = ".2%" if name.endswith("accuracy") else ",.3f" if name == "perplexity" else ",.4f"
    return " ± ".join(format(value, form) for value in estimate if not math.isnan(value))
