"""From what `score` is given to its texts, each with the columns that say where it came from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from glassgpt.cli.rows import Row, kept
from glassgpt.errors import GlassGPTError
from glassgpt.scoring.joining import are_single_words, group_items, join_rows
from glassgpt.text.inputs import TEXT_FIELDS, Reading, Text, can_reread, count_bytes, describe, read_texts
from glassgpt.text.tables import fold

FIRST_ROWS = 1000  # that show whether a file has a word in each row
WORD_FIELDS = ("word", "region", *TEXT_FIELDS)


@dataclass(frozen=True)
class Item:
    text: Text
    labels: Row  # the output's own columns, such as the text's number
    fields: Row  # those copied from the input
    rows: Sequence[Row] = ()  # that were joined to make the text
    spans: Sequence[tuple[int, int]] = ()  # and where each is in it


@dataclass(frozen=True)
class Input:
    argument: str | None  # the text itself, if there are no paths
    paths: list[str]
    reading: Reading
    keep: list[str]
    join: list[str]
    separator: str | None
    prompt: str | None  # a text goes on from it, so a space in front of the text counts
    alone: bool
    echoed: bool  # a plain text is piped in as an argument would be, without the line end that `echo` adds

    def prepare(self, times: int) -> tuple[Callable[[], Iterable[Item]], int | None]:
        """A function that gives the items, to be called `times` times, and their size in bytes if it can be known."""
        piped = not all(map(can_reread, self.paths))
        if self.join or (piped and times > 1):
            held = [replace(one, text=_respelled(one.text, one.text.string)) for one in self._items()]
            items = _with_all_columns(held)
            return lambda: items, count_bytes(one.text for one in items)
        return self._items, None if piped else count_bytes(one.text for one in self._items())

    def _items(self) -> Iterator[Item]:
        if not self.paths:
            yield Item(Text([self.argument or ""]), {"text_number": 1}, kept(None, self.keep))
            return
        number = 0
        for path in self.paths:
            named = {"file": path} if len(self.paths) > 1 else {}
            for item in self._joined(path) if self.join else self._separate(path):
                number += 1
                yield replace(item, labels={"text_number": number, **named})
        if not number:
            raise GlassGPTError(f"there are no texts in {', '.join(map(describe, self.paths))}")

    def _separate(self, path: str) -> Iterator[Item]:
        texts = map(_trimmed, read_texts(path, self.reading, used=self.keep, keep_indent=bool(self.prompt)))
        first = list(islice(texts, FIRST_ROWS))
        if not self.alone and self.prompt is None:
            cells = [text.string for text in first if text.record and text.record.fields]
            if are_single_words(cells, self.reading.field or TEXT_FIELDS[0]):
                problem = f"nearly every row of {describe(path)} is one word, which would be scored with no context"
                raise GlassGPTError(f"{problem}; add --join with the field that names each word's text, or --alone")
        for text in chain(first, texts):
            if self.echoed and not text.record:
                text = _respelled(text, text.string.removesuffix("\n"))
            yield Item(text, {}, kept(text.record, self.keep))

    def _joined(self, path: str) -> Iterator[Item]:
        if self.reading.lines:
            raise GlassGPTError("give --lines or --join, not both")
        names, used = [name for name in WORD_FIELDS if name not in map(fold, self.join)], [*self.join, *self.keep]
        texts = read_texts(path, self.reading, names, used=used, needs_rows=True, keep_indent=bool(self.prompt))
        for members in group_items(texts, self.join):
            records = [text.record for text in members if text.record]
            strings = [_trimmed(text, opens=text is members[0]).string for text in members]
            joined, spans = join_rows(strings, self.separator)
            rows = [record.fields for record in records]
            yield Item(Text([joined], records[0]), {}, kept(records[0], used), rows, spans)


def _trimmed(text: Text, opens: bool = True) -> Text:
    """A table's cell without the spaces around it, but for those that open a text."""
    if not (text.record and text.record.kind == "table"):
        return text
    return _respelled(text, text.string.rstrip() if opens else text.string.strip())


def _respelled(text: Text, string: str) -> Text:
    return Text([string], text.record, text.path)


def _with_all_columns(items: list[Item]) -> list[Item]:
    """JSON's rows need not all have the same fields, but a table's must."""
    blank = dict.fromkeys(name for item in items for row in item.rows for name in row)
    return [replace(item, rows=[blank | row for row in item.rows]) for item in items]
