"""glassgpt score"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import tee
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import glassgpt
from glassgpt.api import Model
from glassgpt.cli import options, rows
from glassgpt.cli.inputs import choose_paths, file_flags
from glassgpt.cli.score_input import Input, Item
from glassgpt.cli.score_output import COLUMNS, REPORTS, Report
from glassgpt.errors import GlassGPTError, check_choice, warn
from glassgpt.progress import progress
from glassgpt.scoring.scores import Score
from glassgpt.text.folders import find_files
from glassgpt.text.inputs import Reading, checked

Bos = Annotated[bool, Option("--bos", help="Put end-of-text before each text, so that its first token is scored too.")]
Window = Annotated[int | None, Option(help="Tokens that the model reads at once.  [default: its context, up to 4096]")]
Stride = Annotated[int | None, Option(help="How far the window slides each time.  [default: half the window]")]
Keep = Annotated[list[str] | None, Option(help="Copy this field to the output. May be repeated.")]
ReadingFlags = Annotated[dict[str, Any], options.FlagsOf(Reading, group="Reading")]


def command(
    text: Annotated[str | None, Argument(help="The text to score, or - for standard input.")] = None,
    file: Annotated[
        list[str] | None, Option("--file", "-f", help="Score this file, or every file in this folder. May be repeated.")
    ] = None,
    join: Annotated[
        list[str] | None, Option(help="Join the rows that agree in this field into one text. May be repeated.")
    ] = None,
    separator: Annotated[
        str | None, Option(help="Put this between joined rows.  [default: spaces as in writing]")
    ] = None,
    alone: Annotated[
        bool, Option("--alone", help="Score rows of single words one by one, without joining them.")
    ] = False,
    prompt: Annotated[str | None, Option(help="Read this before each text, without scoring it.")] = None,
    keep: Keep = None,
    by: Annotated[
        str | None,
        Option(help="Write a row for each token, word or text.  [default: token; with --join, each input row]"),
    ] = None,
    format: Annotated[
        str | None, Option(help="table, color, jsonl or csv.  [default: by the suffix of --out, or table]")
    ] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="Write to this file.")] = None,
    bos: Bos = False,
    window: Window = None,
    stride: Stride = None,
    *,
    reading: ReadingFlags,
    model: options.Models = None,
    loading: options.Loading,
    json: Annotated[bool, Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Show how surprising each token, word or text is. Surprisal and entropy are in bits.

    Example: glassgpt score --file sentences.csv --by word --bos -o words.csv
    """
    by, names = by or ("row" if join else "token"), model or [options.DEFAULT_MODEL]
    check_choice("--by", by, tuple(COLUMNS))
    if not join and (by == "row" or separator is not None):
        raise GlassGPTError("--by row and --separator are for joined rows; add --join with the field that groups them")
    format, how = rows.choose_format(out, format, json, REPORTS), Reading(**reading)
    flags = ["--join"] if join else file_flags(how)
    given = choose_paths(text, file, flags, 'glassgpt score "The cat sat on the mat"')
    paths = [str(one) for path in given for one in (find_files([path]) if Path(path).is_dir() else [path])]
    source = Input(text, paths, how, keep or [], join or [], separator, prompt, alone=alone, echoed=not file)
    with rows.open_out(out, format, [*paths, *names, loading.get("tokenizer") or "-"]) as stream:
        read, total = source.prepare(times=len(names))
        report = REPORTS[format](stream, by)
        for name in names:
            lm = glassgpt.load(name, **loading, drafts=False)
            items = read()
            if len(names) > 1:
                items = (replace(one, labels={"model": name, **one.labels}) for one in items)
            settings = {"bos": bos, "stride": stride, "window": window, "prompt": prompt}
            # On a terminal the rows themselves show the progress, and a bar would garble them.
            with progress("Scoring", total, not stream.isatty()) as advance:
                write_scores(lm, items, report, settings, advance)
            del lm  # before the next one loads


def write_scores(
    lm: Model, items: Iterable[Item], report: Report, settings: dict[str, Any], advance: Callable[[float], None]
) -> None:
    ahead, behind = tee(items)
    parts = {"row": None, "word": "words"}.get(report.by, "tokens")
    scores = lm.score_each(checked((item.text for item in ahead), lm.tokenizer), **settings, parts=parts)

    def parts_of_one() -> Iterator[Score]:
        tokens = 0
        for part in scores:
            yield part
            advance(int(part.located.sizes.sum()))
            tokens += len(part.ids)
            if part.last:
                break
        if settings["window"] is None and part.window < min(lm.context, tokens):
            warn(f"long texts are read in windows of {part.window:,} tokens, {part.stride:,} apart; see `window`")

    for item in behind:
        report.add(item, parts_of_one())
