"""glassgpt classify"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import glassgpt
from glassgpt.api import Model
from glassgpt.cli import options, terminal
from glassgpt.cli.inputs import choose_paths, file_flags
from glassgpt.cli.rows import Row, beside, open_rows
from glassgpt.errors import GlassGPTError
from glassgpt.progress import progress
from glassgpt.results import Prediction
from glassgpt.text.inputs import Reading, Text, checked, read_texts
from glassgpt.text.tables import fold


def command(
    text: Annotated[str | None, Argument(help="The text to label, or - for standard input.")] = None,
    *,
    model: Annotated[str, Option("--model", "-m", help="A classifier: a folder, a file or a hub id.")],
    file: Annotated[
        list[str] | None, Option("--file", "-f", help="Label each line or row of this file. May be repeated.")
    ] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="Write to this file.", metavar="FILE")] = None,
    format: Annotated[
        str | None, Option(help="table, jsonl or csv.  [default: by the suffix of --out, or table]")
    ] = None,
    pad_to: Annotated[
        int | None,
        Option(help="Cut or pad each text to this many tokens, as in training (120 for Raschka's spam classifier)."),
    ] = None,
    json: Annotated[bool, Option("--json", help="The same as --format jsonl.")] = False,
    reading: options.RowReading,
    loading: options.Loading,
) -> None:
    """Label texts with a classifier. Each row comes back with its columns, its label and the labels' probabilities.

    Example: glassgpt classify --model spam "You have won a prize"

    Example: glassgpt classify --model spam --file messages.csv --out labelled.csv
    """
    how = Reading(**reading)
    paths = choose_paths(text, file, file_flags(how), 'glassgpt classify --model spam "You have won a prize"')
    texts = (one for path in paths for one in read_texts(path, how, by_line=True)) if paths else [Text([text or ""])]
    name_file = len(paths) > 1 or any(Path(path).is_dir() for path in paths)
    counts, spellings = Counter[str](), dict[str, str]()
    with open_rows(out, format, json, [*paths, model, loading["tokenizer"] or "-"]) as write:
        lm = glassgpt.load(model, **loading)
        # On a terminal the rows themselves show the progress, and a bar would garble them.
        with progress("Classifying", show=out is not None or not sys.stdout.isatty()) as advance:
            for one, result in label(lm, texts, pad_to):
                write(as_row(lm, one, result, name_file, spellings))
                counts["texts"] += 1
                if result is None:
                    counts["empty"] += 1
                elif result.dropped:
                    counts["cut"] += 1
                advance(1)
        if counts["texts"] == counts["empty"]:
            raise GlassGPTError(f"there is no text to classify in {', '.join(file or ['the input'])}")
    if counts["empty"]:
        terminal.note(f"note: {counts['empty']:,} of {counts['texts']:,} rows have no text, and so no label")
    if counts["cut"]:
        first = f"their first {pad_to or lm.context:,} tokens"
        terminal.note(f"note: {counts['cut']:,} of {counts['texts']:,} texts were too long, and labelled by {first}")


def label(lm: Model, texts: Iterable[Text], pad_to: int | None) -> Iterator[tuple[Text, Prediction | None]]:
    """Each text with its labels. An empty one has none, but keeps its place, so that the rows still line up."""
    ahead, behind = tee(checked(texts, lm.tokenizer))
    results = lm.classify_each((text.string for text in ahead if text.string.strip()), pad_to=pad_to)
    return ((text, next(results) if text.string.strip() else None) for text in behind)


def as_row(lm: Model, text: Text, result: Prediction | None, name_file: bool, spellings: dict[str, str]) -> Row:
    chances = [None] * len(lm.config.labels) if result is None else result.probabilities.tolist()
    own: Row = {"file": str(text.record.path)} if name_file and text.record else {}
    own["label"] = result and result.top[0].text
    own["probability"] = result and chances[result.top[0].id]
    own |= {f"probability_{name}": chance for name, chance in zip(lm.config.labels, chances, strict=True)}
    fields = text.record.fields if text.record and text.record.fields else {"text": text.string}
    return beside(respelled(fields, spellings), own) | own


def respelled(fields: Row, spellings: dict[str, str]) -> Row:
    """Fields under their first spellings, so that one file's `ID` and another's `id` are one column."""
    row = {spellings.setdefault(fold(name), name): value for name, value in fields.items()}
    return row if len(row) == len(fields) else fields  # a row may itself have both
