"""glassgpt score"""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import tee
from pathlib import Path
from typing import Annotated, TextIO

from typer import Argument, Option

import glassgpt
from glassgpt.cli import options, terminal
from glassgpt.cli.score_output import COLUMNS, WRITERS, Row
from glassgpt.errors import GlassGPTError, check_choice
from glassgpt.evaluation.texts import Text, can_reread, count_bytes, read_texts
from glassgpt.files import atomic
from glassgpt.progress import progress
from glassgpt.scoring.scores import Totals

Field = Annotated[str | None, Option(help="The field of JSONL or CSV with the text.  [default: text or sentence]")]
Lines = Annotated[bool, Option("--lines", help="Each line is a text of its own.")]
Bos = Annotated[bool, Option("--bos", help="Put end-of-text before each text, so that its first token is scored too.")]
Stride = Annotated[int | None, Option(help="Tokens that each later window scores.  [default: half the context]")]
SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".txt": "table"}
LOOKALIKES = re.compile("[\u00a0\u00ad\u0300-\u036f\u200b\u202f\ufeff]")  # odd spaces, and accents stored apart


def command(
    text: Annotated[str | None, Argument(help="The text to score, or - for standard input.")] = None,
    file: Annotated[list[str] | None, Option("--file", "-f", help="Text, JSONL or CSV. May be repeated.")] = None,
    field: Field = None,
    lines: Lines = False,
    keep: Annotated[list[str] | None, Option(help="Copy this field to the output. May be repeated.")] = None,
    by: Annotated[str, Option(help="One row for each token, word or text.")] = "token",
    format: Annotated[str | None, Option(help="table, color, jsonl or csv.  [default: by --out, or table]")] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="Write to this file.")] = None,
    bos: Bos = False,
    stride: Stride = None,
    model: options.Model = options.DEFAULT_MODEL,
    precision: options.Precision = "exact",
    device: options.Device = "auto",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    encoding: options.Encoding = "utf-8",
    json: Annotated[bool, Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Show how surprising each token, word or text is. Surprisal and entropy are in bits.

    Example: glassgpt score --file sentences.csv --by word --bos -o words.csv
    """
    check_choice("--by", by, tuple(COLUMNS))
    format, paths = choose_format(format, json, out), choose_paths(text, file, field is not None or lines)
    check_out(out, paths)
    given = Text([] if paths else [options.read_prompt("-" if text is None else text, encoding)])

    def read() -> Iterator[tuple[Text, Row]]:
        sources = ((path, one) for path in paths for one in read_texts(path, field, lines, encoding))
        for number, (path, one) in enumerate(sources if paths else [("", given)], 1):
            yield one, {"text_number": number, **({"file": path} if len(paths) > 1 else {}), **kept(one, keep, by)}

    total = count_bytes(one for one, _ in read()) if all(map(can_reread, paths)) else None
    lm = glassgpt.load(model, precision, device, threads, tokenizer=tokenizer, heads=heads, drafts=False)
    ahead, behind = tee(note_lookalikes(read()))
    scores = lm.scorer.score((one.pieces(lm) for one, _ in ahead), bos, lm.scorer.check_stride(stride), in_parts=True)
    # On a terminal the rows themselves show the progress, and a bar would garble them.
    with open_out(out, format) as stream, progress("Scoring", total, not stream.isatty()) as advance:
        writer, one = WRITERS[format](stream, by), None
        for one, labels in behind:
            totals = Totals()
            for part in scores:
                writer.part(labels, part)
                totals += part.totals
                advance(len(part.text.encode()))
                if part.last:
                    break
            writer.end(labels, one.chunks[0] if isinstance(one.chunks, list) else None, totals)
        if one is None:
            raise GlassGPTError(f"there are no texts in {', '.join(paths)}")


def choose_format(format: str | None, json: bool, out: Path | None) -> str:
    if json and format not in (None, "jsonl"):
        raise GlassGPTError("give --json or --format, not both")
    if format is None and out and not json and out.suffix.lower() not in SUFFIXES:
        raise GlassGPTError(f"end --out in one of {', '.join(SUFFIXES)}, or give --format")
    format = format or ("jsonl" if json else SUFFIXES[out.suffix.lower()] if out else "table")
    check_choice("--format", format, tuple(WRITERS))
    return format


def choose_paths(text: str | None, files: list[str] | None, needs_file: bool) -> list[str]:
    """The files to read; none for a single text that is an argument or comes through a pipe."""
    if files and text is not None:
        raise GlassGPTError("give a text or --file, not both; repeat --file for each file")
    if text is None and not files and sys.stdin.isatty():
        raise GlassGPTError('give a text or --file, such as: glassgpt score "The cat sat on the mat"')
    if text is None or text == "-":
        return files or (["-"] if needs_file else [])
    if needs_file:
        raise GlassGPTError("--lines and --field apply to files; put --file before the file's name")
    if os.path.isfile(text):  # noqa: PTH113  # Path.is_file raises on a long text
        terminal.note(f"note: scoring the name {text!r} itself; to score that file, put --file before it")
    return []


def kept(text: Text, names: list[str] | None, by: str) -> Row:
    """The fields that --keep names, renamed where the output has a column of that name."""
    if not names:
        return {}
    if not (text.record and text.record.fields):
        raise GlassGPTError("--keep copies fields of JSONL or CSV, and this input has none")
    taken = ("text_number", "file", *COLUMNS[by])
    return {f"input_{name}" if name in taken else name: text.record.value(name) for name in names}


def note_lookalikes(texts: Iterable[tuple[Text, Row]]) -> Iterator[tuple[Text, Row]]:
    """Pasting leaves characters in sentences that cannot be seen but change the tokens. Point out the first."""
    noted = False
    for text, labels in texts:
        if not noted and text.record and (found := LOOKALIKES.search("".join(text.chunks))):
            character, noted = f"U+{ord(found[0]):04X} ({unicodedata.name(found[0]).lower()})", True
            terminal.note(f"note: {text.record.error(character)} is scored as it is, which changes the tokens")
        yield text, labels


def check_out(out: Path | None, paths: list[str]) -> None:
    if out and (not out.parent.is_dir() or (out.exists() and not out.is_file())):
        raise GlassGPTError(f"--out must name a file in a folder that exists, not {out}")
    if out and out.exists() and any(Path(path).exists() and out.samefile(path) for path in paths):
        raise GlassGPTError(f"{out} is also the input; give --out another name")


@contextmanager
def open_out(out: Path | None, format: str) -> Iterator[TextIO]:
    if out is None:
        yield sys.stdout
        return
    encoding = "utf-8-sig" if format == "csv" else "utf-8"  # Excel reads UTF-8 only after a byte-order mark
    with atomic(out) as temporary, temporary.open("w", encoding=encoding, errors="replace") as stream:
        yield stream
