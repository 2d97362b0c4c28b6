"""The user's files as a stream of short pieces: parts of documents, prompts with answers, chats, or labelled texts."""

import hashlib
import os
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from glassgpt.errors import GlassGPTError
from glassgpt.template import DEFAULT_TEMPLATE, PLAIN_TEMPLATE, apply_template, check_messages, respell_message
from glassgpt.text.chunks import split_text
from glassgpt.text.inputs import TEXT_FIELDS, Reading, Text, read_items
from glassgpt.text.records import Record, blame
from glassgpt.tokenizer import Tokenizer

CHAT_FIELDS = ("messages", "conversations", "conversation")
ANSWER_FIELDS = ("output", "completion", "response")
TURN_MARKS = ("weight", "train", "loss")  # how data sets say whether a turn is to be learned
MOST_LABELS = 1000


class Piece(NamedTuple):
    where: str  # for messages
    text: str = ""  # part of a document, an answer, or a text with a label
    opens: bool = True  # whether a new document starts here
    prompt: str | None = None
    template: dict[str, str] | None = None  # what worded the prompt
    messages: list[dict[str, str]] | None = None
    label: str | None = None

    @property
    def kind(self) -> str:
        if self.label is not None:
            return "labels"
        return "text" if self.prompt is None and self.messages is None else "answers"


@dataclass
class Noticed:
    """What one pass over a corpus has to tell the user."""

    unused: Counter[str] = field(default_factory=Counter)  # fields
    empty: int = 0  # rows with nothing to learn
    first_empty: str | None = None
    joined: str | None = None  # the first prompt and completion that run together, and where


@dataclass
class Corpus:
    files: list[Path]
    reading: Reading = field(default_factory=Reading)
    label: str | None = None  # the field that holds each text's label
    chats: bool = False  # whether instructions become conversations, for a model with a chat template of its own

    def __post_init__(self) -> None:
        self._noticed = Noticed()

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def digest(self) -> str:
        """Changes with the contents, even if sizes and dates do not."""
        digest = hashlib.sha256(ascii((self.reading, self.label, self.chats)).encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(os.fsencode("".join(path.suffixes)) + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def pieces(self, tokenizer: Tokenizer) -> Iterator[Piece]:
        """Documents are cut where that changes none of this tokenizer's ids."""
        self._noticed = noticed = Noticed()
        named = [name for name in (self.label, self.reading.field) if name is not None]
        for path in self.files:
            columns = named or [*TEXT_FIELDS, *CHAT_FIELDS, "instruction", "prompt"]
            for item in read_items(path, self.reading, columns, needs_rows=bool(named)):
                if isinstance(item, Text):
                    yield from _document(item.where, item.chunks, tokenizer)
                elif (piece := self._row(item)).kind == "text" and piece.text:
                    yield from _document(piece.where, [piece.text], tokenizer)
                elif piece.text.strip() or any(m["role"] == "assistant" and m["content"] for m in piece.messages or ()):
                    yield piece
                else:
                    noticed.empty += 1
                    noticed.first_empty = noticed.first_empty or item.where

    def notes(self) -> list[str]:
        """What the last pass over the pieces left unused."""
        notes, noticed = [], self._noticed
        if noticed.unused:
            names = ", ".join(reprlib.repr(name) for name, _ in noticed.unused.most_common(12))
            hint = "; to learn labels, name their field with `label`" if self.label is None else ""
            notes.append(f"fields that are not trained on: {names}{hint}")
        if noticed.empty:
            notes.append(
                f"rows skipped for an empty text or answer: {noticed.empty:,}, the first at {noticed.first_empty}"
            )
        if noticed.joined:
            notes.append(
                f"{noticed.joined}, as nothing is put between a prompt and its completion; add any space yourself"
            )
        return notes

    def labels(self, tokenizer: Tokenizer) -> tuple[str, ...]:
        """The labels that occur, in order, with whole numbers in the order of their values."""
        found: dict[str, str] = {}
        for piece in self.pieces(tokenizer):
            label = str(piece.label)
            if (other := found.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)) != label:
                problem = f"the labels {other!r} and {label!r} differ only in case or in their Unicode spelling"
                raise GlassGPTError(f"{piece.where}: {problem}; use one")
            if len(found) > MOST_LABELS:
                raise GlassGPTError(f"{self.label!r} has over {MOST_LABELS:,} different values; check `label`")
        if len(found) < 2:
            raise GlassGPTError(f"a classifier needs two labels or more, and {self.label!r} has {len(found)}")
        numbers = all(re.fullmatch(r"-?\d{1,18}", label) for label in found)
        return tuple(sorted(found.values(), key=int if numbers else str))

    def _row(self, record: Record) -> Piece:
        piece, used = self._read(record)
        self._noticed.unused.update(record.unused(*used))
        return piece

    def _read(self, record: Record) -> tuple[Piece, list[str | None]]:
        """A row's piece, and the fields that went into it."""
        name = self.reading.field
        if self.label is not None:
            label, others = _label(record, self.label), [key for key in record.fields if key != record.find(self.label)]
            name = name or (others[0] if len(others) == 1 else record.only(*TEXT_FIELDS))
            if name is None:
                raise record.error(f"say which field holds the text with `field`; this row has {record.listing}")
            return Piece(record.where, _text(record, name), label=label), [name, self.label]
        if name is None and (chat := record.only(*CHAT_FIELDS)):
            return _conversation(record, record.array(chat)), [chat, "system"]
        if name is None and record.find("instruction", "prompt") and record.find(*ANSWER_FIELDS):
            return self._example(record)
        if (name := name or record.only(*TEXT_FIELDS)) is None:
            wanted = "text; or messages; or prompt and completion; or instruction and output"
            raise record.error(f"a row needs the fields {wanted}; this one has {record.listing}: name one with `field`")
        return Piece(record.where, _text(record, name)), [name]

    def _example(self, record: Record) -> tuple[Piece, list[str | None]]:
        asking, answering = str(record.only("instruction", "prompt")), str(record.only(*ANSWER_FIELDS))
        instructed = asking == record.find("instruction")
        if isinstance(record.value(asking), list):
            messages = record.array(asking) + record.array(answering)
            return _conversation(record, messages), [asking, answering, "system"]
        beside = record.only("input", "context") or "input"
        # Spaces are part of a bare prompt and its completion, as nothing else stands between them.
        question, more, answer = (_text(record, name, not instructed) for name in (asking, beside, answering))
        if instructed and self.chats:
            asked = {"role": "user", "content": apply_template(PLAIN_TEMPLATE, question, more)}
            piece = _conversation(record, [asked, {"role": "assistant", "content": answer}])
            return piece, [asking, beside, answering, "system"]
        template = DEFAULT_TEMPLATE if instructed else PLAIN_TEMPLATE
        prompt = apply_template(template, question, more)
        if not self._noticed.joined and re.fullmatch("[A-Za-z0-9]{2}", prompt[-1:] + answer[:1]):
            self._noticed.joined = f"{record.where} is learned as {prompt[-20:] + answer[:20]!r}"
        return Piece(record.where, answer, prompt=prompt, template=template), [asking, beside, answering]


def _document(where: str, chunks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    return (Piece(where, text, opens=not number) for number, text in enumerate(split_text(chunks, tokenizer)))


def _conversation(record: Record, messages: list[Any]) -> Piece:
    system = [{"role": "system", "content": text}] if (text := _text(record, "system")) else []
    with blame(record):
        turns = check_messages([*system, *map(_message, messages)])
    return Piece(record.where, messages=[turn | {"content": _new_lines(turn["content"])} for turn in turns])


def _message(message: Any) -> Any:
    """A message in OpenAI's spelling, without its marks."""
    fields = respell_message(message)
    if fields is message:  # it is malformed, which is reported later
        return message
    learned = fields.get("role") == "assistant"
    for name in TURN_MARKS:
        value = fields.pop(name, None)
        if value not in (None, learned) and (name, value) != ("weight", 1):
            cure = "every assistant's turn is learned alike, and no other, so leave out the mark or the conversation"
            raise GlassGPTError(f"a turn has {name!r}: {reprlib.repr(value)}, but {cure}")
    return fields


def _label(record: Record, name: str) -> str:
    value = record.value(name)
    if isinstance(value, float) and value.is_integer():  # as pandas writes whole numbers
        value = int(value)
    if not isinstance(value, str | int) or not str(value).strip():
        raise record.error(f"the label {name!r} must be a word or a whole number, not {reprlib.repr(value)}")
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", str(value).strip())  # the same, where a table spells it


def _text(record: Record, name: str, exact: bool = False) -> str:
    if name not in ("system", "input"):
        record.value(name)  # a field that is missing is a mistake, where a null is an empty text
    return _new_lines((record.text if exact else record.trimmed)(name, ""))


def _new_lines(text: str) -> str:
    """JSON can spell \\r\\n inside a string, where reading the file does not see it."""
    return text.replace("\r\n", "\n")
