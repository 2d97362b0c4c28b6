"""Scores as rows, or as coloured text. Everything is written as it comes."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TextIO

from glassgpt.cli import terminal
from glassgpt.cli.rows import CsvRows, JsonRows, Row, TableRows, beside
from glassgpt.cli.score_input import Item
from glassgpt.errors import warn
from glassgpt.scoring.scores import Score, Totals

COLUMNS = {
    "token": ("token_number", "token", "token_id", "start", "end", "logprob", "surprisal", "rank", "entropy"),
    "word": ("word_number", "word", "start", "end", "surprisal", "surprisal_corrected"),
    "text": ("text", "tokens", "logprob", "surprisal", "perplexity", "bits_per_byte", "window", "stride"),
    "row": ("start", "end", "surprisal", "surprisal_corrected", "tokens", "shares_token"),
}
_SHADES = (231, 230, 229, 222, 215, 209, 203)  # of the 256 terminal colours: white to red
_BITS_A_SHADE = 3


class Report:
    """Rows of data, each with the columns that say which text it belongs to."""

    def __init__(self, writer: type[JsonRows], out: TextIO, by: str) -> None:
        self.writer, self.out, self.by = writer(out), out, by

    def add(self, item: Item, parts: Iterable[Score]) -> None:
        """Take one text's scores."""
        labels = item.labels
        if self.by != "row":  # joined rows come back with all their fields
            labels = labels | beside(item.fields, [*labels, *COLUMNS[self.by]])
        self.begin(labels)
        totals, count = Totals(), 0
        for part in parts:
            totals += part.totals
            rows = list(self._rows(item, part, count, totals))
            self.write(labels, rows, part)
            count += len(rows)
        self.end(totals, part)

    def begin(self, labels: Row) -> None:
        if self.by != "row":
            self.writer.head([*labels, *COLUMNS[self.by]])

    def write(self, labels: Row, rows: list[Row], part: Score) -> None:
        for row in rows:
            self.writer.write(labels | row)

    def end(self, totals: Totals, last: Score) -> None:
        pass

    def _rows(self, item: Item, part: Score, count: int, totals: Totals) -> Iterator[Row]:
        columns = COLUMNS[self.by]
        if self.by == "row":
            for fields, region in zip(item.rows, part.divide(item.spans), strict=True):
                if region.shares_token:
                    warn("some tokens lie across two rows, and count in the first; shares_token marks those rows")
                yield beside(fields, [*item.labels, *columns]) | {name: getattr(region, name) for name in columns}
        elif self.by != "text":
            for number, values in enumerate(self._values(part), count + 1):
                yield dict(zip(columns, (number, *values), strict=True))
        elif part.last:
            text = item.text.string if isinstance(item.text.chunks, list) else None  # a whole file is not kept
            yield {"text": text, **totals.as_row(), "window": part.window, "stride": part.stride}

    def _values(self, score: Score) -> Iterable[tuple[Any, ...]]:
        if self.by == "word":
            return ((one.text, one.start, one.end, one.surprisal, one.surprisal_corrected) for one in score.words)
        ranks = [rank or None for rank in score.ranks.tolist()]
        numbers = (*score.offsets.T.tolist(), score.logprobs.tolist(), score.surprisals.tolist(), ranks)
        return zip(score.tokens, score.ids, *numbers, score.entropies.tolist(), strict=True)


class TableReport(Report):
    """Tokens and words get a table for each text, between its labels and its totals."""

    def __init__(self, out: TextIO, by: str) -> None:
        super().__init__(TableRows, out, by)
        self.apart = by in ("token", "word")

    def begin(self, labels: Row) -> None:
        if self.apart:
            self.writer = TableRows(self.out)
            self.out.write(_heading(labels))

    def write(self, labels: Row, rows: list[Row], part: Score) -> None:
        hidden = ("text_number", "start", "end") if self.by == "row" else ("text_number", f"{self.by}_number")
        for row in rows:
            shown = row if self.apart else labels | row
            self.writer.write({name: value for name, value in shown.items() if name not in hidden})

    def end(self, totals: Totals, last: Score) -> None:
        if self.apart:
            self.out.write(_summary(totals, last))


class ColorReport(Report):
    """The text itself, each token, word or row on a shade for its surprisal."""

    def __init__(self, out: TextIO, by: str) -> None:
        super().__init__(JsonRows, out, by)
        steps = range(0, len(_SHADES) * _BITS_A_SHADE, _BITS_A_SHADE)
        out.write("surprisal in bits: " + "".join(_shade(f" {bits}+ ", bits) for bits in steps) + "\n\n")

    def begin(self, labels: Row) -> None:
        self.out.write(_heading(labels))

    def write(self, labels: Row, rows: list[Row], part: Score) -> None:
        written = 0
        if self.by != "text":
            for row in rows:
                end = row["end"] - part.start
                self.out.write(_shade(part.text[written:end], row["surprisal"]))
                written = end
        self.out.write(terminal.visible(part.text[written:]))

    def end(self, totals: Totals, last: Score) -> None:
        self.out.write("\n" + _summary(totals, last))


REPORTS: dict[str, Any] = {
    "table": TableReport,
    "color": ColorReport,
    "jsonl": partial(Report, JsonRows),
    "csv": partial(Report, CsvRows),
}


def _shade(text: str, bits: float) -> str:
    if math.isnan(bits):
        return terminal.visible(text)
    code = f"\x1b[38;5;16;48;5;{_SHADES[int(min(bits / _BITS_A_SHADE, len(_SHADES) - 1))]}m"
    return "\n".join(line and f"{code}{line}\x1b[0m" for line in terminal.visible(text).split("\n"))


def _heading(labels: Row) -> str:
    named = [f"{name} {terminal.quoted(str(value))}" for name, value in labels.items() if name != "text_number"]
    return terminal.visible(", ".join(named)) + "\n" if named else ""


def _summary(totals: Totals, last: Score) -> str:
    if not totals.tokens:
        return "nothing scored: a text needs two tokens, or one and --bos\n\n"
    rates = f"perplexity {totals.perplexity:,.3f}, bits per byte {totals.bits_per_byte:.4f}"
    windows = f", window {last.window:,}, stride {last.stride:,}" if totals.tokens > last.window else ""
    return f"{rates}, tokens scored {totals.tokens:,}{windows}\n\n"
