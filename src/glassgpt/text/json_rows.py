"""Rows from JSONL or a JSON array, without holding the file."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.text.reading import MAX_RECORD, error_at

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joining files leaves byte-order marks between records
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_OPENING = re.compile(rf"\s*+(?:(?:\[\s*+)?\{{\s*+{_STRING}\s*+:|\[\s*+{_STRING}\s*+[,\]])")


def opens_like_json(head: str) -> bool:
    """Whether a text starts with an object's first field, or with an array of strings."""
    return bool(_OPENING.match(head))


class JsonReader:
    """Objects, or strings, that follow one another, or stand in one array, however they are spread over lines."""

    def __init__(self, path: PathLike, chunks: Iterator[str]) -> None:
        self.path, self.chunks = path, chunks
        self.buffer, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=self._object)

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the line where each row starts, and its fields."""
        if not self._take("["):
            while self._peek():
                yield self._row()
            return
        while not self._take("]"):
            yield self._row()
            if not self._take(",") and self._peek() != "]":
                raise error_at(self.path, self.line, "not valid JSON: expected a comma or the array's closing ]")
        if self._peek():
            raise error_at(self.path, self.line, "text follows the array; use one array, or one object on each line")

    def _row(self) -> tuple[int, dict[str, Any]]:
        if self._peek() not in ("{", '"'):
            found = repr(self.buffer[self.at : self.at + 20]) if self._peek() else "the end of the file"
            raise error_at(self.path, self.line, f'expected a JSON object such as {{"text": "..."}}, not {found}')
        while True:
            try:
                fields, end = self.decoder.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only a fault on the buffer's last line may be for want of more text.
                if self.buffer.find("\n", error.pos) >= 0 or not self._read_more():
                    near = self.buffer[max(self.at, error.pos - 20) : error.pos + 10]
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise error_at(self.path, self.line, f"not valid JSON: {reason} near {near!r}") from None
            except GlassGPTError:
                raise
            except (ValueError, RecursionError):
                raise error_at(self.path, self.line, "the JSON is nested too deeply, or a number is too long") from None
            else:
                line = self.line
                self._advance(end)
                return line, {"text": fields} if isinstance(fields, str) else fields

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
            raise error_at(self.path, self.line, f"the field {reprlib.repr(name)} is given twice; keep one")
        return fields

    def _peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while not (match := _NOT_SPACE.search(self.buffer, self.at)):
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self.at += 1
        return found

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Double what is unread, so that a long record is parsed only a few times."""
        unread, added = [self.buffer[self.at :]], 0
        if len(unread[0]) > MAX_RECORD:
            raise error_at(self.path, self.line, f"the record is over {MAX_RECORD:,} characters; split it")
        for chunk in self.chunks:
            unread.append(chunk)
            if (added := added + len(chunk)) > len(unread[0]):
                break
        if added:
            self.buffer, self.at = "".join(unread), 0
        return added > 0
