"""Scores as rows, and rows as a table, coloured text, JSONL or CSV. Everything is written as it comes."""

import csv
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

from glassgpt.cli import terminal

if TYPE_CHECKING:
    from glassgpt.scoring.scores import Score, Totals

COLUMNS = {
    "token": ("token_number", "token", "token_id", "start", "end", "logprob", "surprisal", "rank", "entropy"),
    "word": ("word_number", "word", "start", "end", "surprisal", "surprisal_corrected"),
    "text": ("text", "tokens", "logprob", "surprisal", "perplexity", "bits_per_byte"),
}
Row = dict[str, Any]

# A spreadsheet runs a cell that starts like this. Apostrophes count too, so that adding one can be undone.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|\t)")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")
_SHADES = (231, 230, 229, 222, 215, 209, 203)  # of the 256 terminal colours: white to red
_BITS_A_SHADE = 3


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Writer(ABC):
    """Takes each text's scores in parts. `labels` are the columns that say which text a row belongs to."""

    def __init__(self, out: TextIO, by: str) -> None:
        self.out, self.by = out, by
        self.count = 0  # rows of the current text

    def part(self, labels: Row, score: "Score") -> None:
        if self.by != "text":
            for values in self._values(score):
                self.count += 1
                self.row(labels, dict(zip(COLUMNS[self.by], (self.count, *map(finite, values)), strict=True)))

    def end(self, labels: Row, text: str | None, totals: "Totals") -> None:
        if self.by == "text":
            logprob = totals.logprob if totals.tokens else None
            values = (text, totals.tokens, logprob, totals.surprisal, totals.perplexity, totals.bits_per_byte)
            self.row(labels, dict(zip(COLUMNS["text"], map(finite, values), strict=True)))
        self.count = 0

    @abstractmethod
    def row(self, labels: Row, row: Row) -> None: ...

    def _values(self, score: "Score") -> Iterator[tuple[Any, ...]]:
        if self.by == "word":
            return (tuple(vars(word).values()) for word in score.words)
        ranks = [rank or None for rank in score.ranks.tolist()]
        numbers = (*score.offsets.T.tolist(), score.logprobs.tolist(), score.surprisals.tolist(), ranks)
        return zip(score.tokens, score.ids, *numbers, score.entropies.tolist(), strict=True)


class JsonWriter(Writer):
    def row(self, labels: Row, row: Row) -> None:
        self.out.write(json.dumps({name: finite(value) for name, value in labels.items()} | row) + "\n")


class CsvWriter(Writer):
    def __init__(self, out: TextIO, by: str) -> None:
        super().__init__(out, by)
        self.csv = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        self.headed = False

    def part(self, labels: Row, score: "Score") -> None:
        if not self.headed:
            self.csv.writerow(map(self._cell, [*labels, *COLUMNS[self.by]]))
            self.headed = True
        super().part(labels, score)

    def row(self, labels: Row, row: Row) -> None:
        self.csv.writerow(map(self._cell, [*labels.values(), *row.values()]))

    @staticmethod
    def _cell(value: Any) -> Any:
        if isinstance(value, list | dict):
            value = json.dumps(value)
        if not isinstance(value, str):
            return value
        guard = "'" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else ""
        return guard + terminal.visible(value)  # a NUL would end the file for R


class TableWriter(Writer):
    """The text comes last in a line, so that no width has to be known in advance."""

    def __init__(self, out: TextIO, by: str) -> None:
        super().__init__(out, by)
        self.numbers = [name for name in COLUMNS[by] if name not in (by, f"{by}_number")]
        self.headed = False

    def row(self, labels: Row, row: Row) -> None:
        if not self.headed:
            if self.by != "text":
                self.out.write(_heading(labels))
            self._line(self.numbers, self.by)
            self.headed = True
        cells = [_number(row[name]) for name in self.numbers]
        self._line(cells, _describe(labels) if row[self.by] is None else terminal.quoted(row[self.by]))

    def end(self, labels: Row, text: str | None, totals: "Totals") -> None:
        super().end(labels, text, totals)
        if self.by != "text":
            self.out.write(_summary(totals))
            self.headed = False

    def _line(self, cells: list[str], text: str) -> None:
        padded = (cell.rjust(max(7, len(name))) for cell, name in zip(cells, self.numbers, strict=True))
        self.out.write("  ".join([*padded, text]) + "\n")


class ColorWriter(Writer):
    """The text itself, each token or word on a shade for its surprisal."""

    def __init__(self, out: TextIO, by: str) -> None:
        super().__init__(out, by)
        steps = range(0, len(_SHADES) * _BITS_A_SHADE, _BITS_A_SHADE)
        out.write("surprisal in bits: " + "".join(_shade(f" {bits}+ ", bits) for bits in steps) + "\n\n")
        self.text, self.start, self.written = "", 0, 0

    def part(self, labels: Row, score: "Score") -> None:
        if not score.start:
            self.out.write(_heading(labels))
        self.text, self.start, self.written = score.text, score.start, 0
        super().part(labels, score)
        self.out.write(terminal.visible(self.text[self.written :]))

    def row(self, labels: Row, row: Row) -> None:
        if self.by != "text":
            end = row["end"] - self.start
            self.out.write(_shade(self.text[self.written : end], row["surprisal"]))
            self.written = end

    def end(self, labels: Row, text: str | None, totals: "Totals") -> None:
        self.out.write("\n" + _summary(totals))


WRITERS: dict[str, type[Writer]] = {"table": TableWriter, "color": ColorWriter, "jsonl": JsonWriter, "csv": CsvWriter}


def _shade(text: str, bits: float | None) -> str:
    if bits is None:
        return terminal.visible(text)
    code = f"\x1b[38;5;16;48;5;{_SHADES[min(int(bits / _BITS_A_SHADE), len(_SHADES) - 1)]}m"
    return "\n".join(line and f"{code}{line}\x1b[0m" for line in terminal.visible(text).split("\n"))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _describe(labels: Row) -> str:
    return ", ".join(f"{name} {terminal.quoted(str(value))}" for name, value in labels.items() if name != "text_number")


def _heading(labels: Row) -> str:
    return f"{_describe(labels)}\n" if len(labels) > 1 else ""


def _summary(totals: "Totals") -> str:
    if not totals.tokens:
        return "nothing scored: a text needs two tokens, or one and --bos\n\n"
    rates = f"perplexity {totals.perplexity:,.3f}, bits per byte {totals.bits_per_byte:.4f}"
    return f"{rates}, tokens scored {totals.tokens:,}\n\n"
