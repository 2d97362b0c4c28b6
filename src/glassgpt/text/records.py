"""Rows of named fields, whichever kind of file they came from."""

import re
import reprlib
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from glassgpt.errors import GlassGPTError, warn
from glassgpt.files import PathLike
from glassgpt.text.reading import name_of, parse_json
from glassgpt.text.tables import fold

_LOOKALIKE = re.compile("[\u00a0\u00ad\u0300-\u036f\u200b\u202f\ufeff]")  # odd spaces, and accents stored apart


@dataclass(frozen=True)
class Record:
    """One row. Names are matched whatever their case."""

    path: PathLike
    line: int  # where the row starts or, without lines, its number
    fields: dict[str, Any]  # spelled as in the file
    kind: str = "json"  # "table", whose values are all strings; "json"; or "rows", from Parquet or Python

    @property
    def where(self) -> str:
        return f"{name_of(self.path)}, {'row' if self.kind == 'rows' else 'line'} {self.line}"

    def find(self, *names: str) -> str | None:
        """The file's spelling of the first of these fields that the row has."""
        for name in names:
            if name in self.fields:
                return name
            matches = [key for key in self.fields if fold(key) == fold(name)]
            if len(matches) > 1:
                raise self.error(f"both {matches[0]!r} and {matches[1]!r} could be the field {name!r}; rename one")
            if matches:
                return matches[0]
        return None

    def only(self, *synonyms: str, cure: str = "keep one") -> str | None:
        """`find` among names for one thing. A row that fills two of them differently has two readings."""
        folded = set(map(fold, synonyms))
        filled = [key for key in self.fields if fold(key) in folded and _is_filled(self.fields[key])]
        for other in filled[1:]:
            if self.fields[other] != self.fields[filled[0]]:
                raise self.error(f"both {filled[0]!r} and {other!r} could be the {synonyms[0]}; {cure}")
        return filled[0] if filled else self.find(*synonyms)

    def unused(self, *used: str | None) -> list[str]:
        """The other fields that hold something."""
        folded = {fold(name) for name in used if name}
        return [key for key, value in self.fields.items() if fold(key) not in folded and _is_filled(value)]

    def value(self, name: str) -> Any:
        if (key := self.find(name)) is None:
            raise self.error(f"there is no field {name!r}, only {self.listing}")
        return self.fields[key]

    def text(self, name: str, default: str | None = None) -> str:
        """A field that must be a string, exactly as it is. With a `default`, it may also be missing or null."""
        if default is not None and (self.find(name) is None or self.value(name) is None):
            return default
        if not isinstance(value := self.value(name), str):
            raise self.error(f"the field {name!r} must be a string, not {reprlib.repr(value)}")
        return value

    def trimmed(self, name: str, default: str | None = None) -> str:
        """A text that stands alone. Spaces around a table's cell are hidden by a spreadsheet, yet change the tokens."""
        text = self.text(name, default)
        return text.strip() if self.kind == "table" else text

    def array(self, name: str) -> list[Any]:
        """A field that must be a list. A table's cell spells it in JSON."""
        if isinstance(value := self.value(name), str):
            value = parse_json(value, self.error(f"the list {name!r}"))
        if not isinstance(value, list | tuple):
            raise self.error(f"the field {name!r} must be a list, not {reprlib.repr(value)}")
        return list(value)

    @property
    def listing(self) -> str:
        """The field names, for a message."""
        return ", ".join(map(reprlib.repr, islice(self.fields, 12))) or "an empty object"

    def note_lookalike(self, text: str) -> bool:
        """Pasting leaves characters that cannot be seen. Point out the first in a text of this row, if it has one."""
        if found := _LOOKALIKE.search(text):
            character = f"U+{ord(found[0]):04X} ({unicodedata.name(found[0]).lower()})"
            warn(f"{self.where}: {character} is read as it is, which changes the tokens")
        return bool(found)

    def error(self, message: object) -> GlassGPTError:
        return GlassGPTError(f"{self.where}: {message}")


@contextmanager
def blame(record: Record | None) -> Iterator[None]:
    """Give an error about a text its file and line."""
    try:
        yield
    except GlassGPTError as error:
        raise record.error(error) if record else error from None


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})
