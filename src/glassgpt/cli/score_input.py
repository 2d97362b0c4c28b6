"""From what `score` is given to its texts, each with the columns that say where it came from."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from glassgpt.cli.rows import Row, kept
from glassgpt.errors import GlassGPTError, warn
from glassgpt.scoring.joining import are_single_words, group_items, join_rows
from glassgpt.text.inputs import TEXT_FIELDS, Reading, Text, can_reread, count_bytes, describe, read_texts
from glassgpt.text.records import Record
from glassgpt.text.tables import fold

FIRST_ROWS = 1000  # that show whether a file has a word in each row
WORD_FIELDS = ("word", "region", *TEXT_FIELDS)
LOOKALIKES = re.compile("[\u00a0\u00ad\u0300-\u036f\u200b\u202f\ufeff]")  # odd spaces, and accents stored apart


@dataclass(frozen=True)
class Item:
    text: Text
    labels: Row  # the output's own columns, such as the text's number
    fields: Row  # those copied from the input
    rows: Sequence[Row] = field(default_factory=list)  # that were joined to make the text
    spans: Sequence[tuple[int, int]] = field(default_factory=list)  # and where each is in it


@dataclass(frozen=True)
class Input:
    argument: str | None  # the text itself, if there are no paths
    paths: list[str]
    echoed: bool  # a plain text is piped in as an argument would be, without the line end that `echo` adds
    reading: Reading
    keep: list[str]
    join: list[str]
    separator: str | None
    alone: bool
    prompted: bool  # a text then goes on from the prompt, so a space in front of it counts

    def prepare(self, times: int) -> tuple[Callable[[], Iterable[Item]], int | None]:
        """A function that gives the items, to be called `times` times, and their size in bytes if it can be known."""
        if self.join or (times > 1 and not all(map(can_reread, self.paths))):
            items = _with_all_columns([replace(one, text=_held(one.text)) for one in self._items()])
            return lambda: items, count_bytes(one.text for one in items)
        known = all(map(can_reread, self.paths))
        return self._items, count_bytes(one.text for one in self._items()) if known else None

    def _items(self) -> Iterator[Item]:
        found = ((path, one) for path in self.paths for one in (self._joined if self.join else self._separate)(path))
        number = 0
        for number, (path, item) in enumerate(
            found if self.paths else [("", self._plain(Text([self.argument or ""])))], 1
        ):
            yield replace(item, labels={"text_number": number, **({"file": path} if len(self.paths) > 1 else {})})
        if not number:
            raise GlassGPTError(f"there are no texts in {', '.join(map(describe, self.paths))}")

    def _plain(self, text: Text) -> Item:
        return Item(text, {}, kept(text.record, self.keep))

    def _separate(self, path: str) -> Iterator[Item]:
        texts = _note_lookalikes(
            map(_trimmed, read_texts(path, self.reading, used=self.keep, keep_indent=self.prompted))
        )
        first = list(islice(texts, FIRST_ROWS))
        if first and (record := first[0].record) and record.fields and not self.alone:
            name = self.reading.field or TEXT_FIELDS[0]
            if are_single_words([text.string for text in first], name):
                problem = f"nearly every row of {describe(path)} is one word, which would be scored with no context"
                raise GlassGPTError(f"{problem}; add --join with the field that names each word's text, or --alone")
        for text in chain(first, texts):
            yield self._plain(
                replace(text, chunks=[text.string.removesuffix("\n")]) if self.echoed and not text.record else text
            )

    def _joined(self, path: str) -> Iterator[Item]:
        if self.reading.lines:
            raise GlassGPTError("give --lines or --join, not both")
        names = [name for name in WORD_FIELDS if name not in map(fold, self.join)]
        texts = read_texts(
            path, self.reading, names, used=[*self.keep, *self.join], needs_rows=True, keep_indent=self.prompted
        )
        for members in group_items(_note_lookalikes(texts), self.join):
            records: list[Record] = [text.record for text in members if text.record]
            strings = [_trimmed(text, opens=text is members[0]).string for text in members]
            joined, spans = join_rows(strings, self.separator)
            fields = kept(records[0], [*self.join, *self.keep])
            yield Item(Text([joined], records[0]), {}, fields, [record.fields for record in records], spans)


def _trimmed(text: Text, opens: bool = True) -> Text:
    """A table's cell without the spaces around it, but for those that open a text."""
    if not (text.record and text.record.kind == "table"):
        return text
    return replace(text, chunks=[text.string.rstrip() if opens else text.string.strip()])


def _held(text: Text) -> Text:
    return replace(text, chunks=[text.string])


def _with_all_columns(items: list[Item]) -> list[Item]:
    """JSON's rows need not all have the same fields, but a table's must."""
    blank = dict.fromkeys(name for item in items for row in item.rows for name in row)
    return [replace(item, rows=[blank | row for row in item.rows]) for item in items]


def _note_lookalikes(texts: Iterable[Text]) -> Iterator[Text]:
    """Pasting leaves characters in sentences that cannot be seen but change the tokens. Point out the first."""
    noted = False
    for text in texts:
        if not noted and text.record and (found := LOOKALIKES.search(text.string)):
            character, noted = f"U+{ord(found[0]):04X} ({unicodedata.name(found[0]).lower()})", True
            warn(f"{text.where}: {character} is scored as it is, which changes the tokens")
        yield text
