"""Turning a corpus into files of token ids."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glassgpt.backend import Ids, Mask
from glassgpt.errors import GlassGPTError, warn
from glassgpt.files import atomic, saving
from glassgpt.progress import progress
from glassgpt.template import DEFAULT_TEMPLATE, ChatTemplate
from glassgpt.text.chunks import PIECE
from glassgpt.text.reading import read_json_object
from glassgpt.tokenizer import Tokenizer
from glassgpt.training.corpus import Corpus, Piece

GROUP = 4 * PIECE * min(os.cpu_count() or 1, 16)  # characters that are tokenised at once, on all cores


@dataclass(frozen=True)
class Tokens:
    kind: str  # "text", "answers" or "labels"
    ids: np.ndarray
    rows: Ids  # [N, 3]: where each document or example starts and ends, and the number of its label
    scored: Mask  # for answers, whether each token is part of one; otherwise empty

    def tail(self, start: int) -> "Tokens":
        """A text's end, with the documents that lie wholly in it."""
        rows = self.rows[self.rows[:, 0] >= start] - np.array([start, start, 0], np.int64)
        return Tokens(self.kind, np.array(self.ids[start:]), rows, self.scored)

    def part(self, numbers: Ids) -> "Tokens":
        """Some of the examples."""
        starts, ends, labels = self.rows[numbers].T
        edges = np.concatenate([[0], (ends - starts).cumsum()])
        places = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], ends - starts)
        scored = self.scored[places] if self.kind == "answers" else self.scored
        return Tokens(self.kind, self.ids[places], np.stack([edges[:-1], edges[1:], labels], axis=1), scored)

    def same_as(self, other: "Tokens") -> bool:
        labels = self.kind != "labels" or np.array_equal(self.rows, other.rows)
        return labels and np.array_equal(self.ids, other.ids) and np.array_equal(self.scored, other.scored)


@dataclass
class TokenFile:
    stem: Path  # its three arrays, and the facts below, are in files with this name
    dtype: str
    notes: list[str]
    kind: str = "text"
    count: int = 0
    rows: int = 0
    highest: int = 0
    template: dict[str, str] | None = None  # how prompts were worded
    chats: bool = False  # whether there were conversations

    def add(self, piece: Piece, ids: np.ndarray) -> None:
        """Take note of a piece that has been written."""
        self.kind = piece.kind
        self.count += len(ids)
        self.rows += piece.opens
        self.highest = int(ids.max(initial=self.highest))
        self.chats = self.chats or piece.messages is not None
        if piece.template and self.template != DEFAULT_TEMPLATE:
            self.template = piece.template

    def open(self) -> Tokens:
        def mapped(suffix: str, dtype: str, count: int) -> np.ndarray:
            if not count:  # an empty file cannot be mapped
                return np.zeros(0, dtype)
            return np.asarray(np.memmap(self.stem.with_suffix(suffix), dtype, "r", shape=count))

        ids, rows = mapped(".ids", self.dtype, self.count), mapped(".rows", "<i8", 3 * self.rows).reshape(-1, 3)
        scored = mapped(".scored", "?", self.count if self.kind == "answers" else 0)
        return Tokens(self.kind, ids, rows, scored)


class Encoded(NamedTuple):
    piece: Piece
    ids: list[int]
    scored: list[bool]


@dataclass(frozen=True)
class Encoder:
    """All that decides a corpus's ids."""

    tokenizer: Tokenizer
    chat_source: str
    labels: tuple[str, ...] = ()

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.chat_source, self.tokenizer)

    @property
    def key(self) -> str:
        return ascii((self.tokenizer.inner.to_str(), self.tokenizer.eos_ids[:1], self.chat_source, self.labels))

    def encode(self, pieces: Iterator[Piece]) -> Iterator[Encoded]:
        """A prompt and its answer are encoded apart, as a prompt will be in use."""
        for group in _groups(pieces):
            texts, follows = [], []
            for piece in group:
                texts += [piece.prompt or "", piece.text]
                follows += [False, bool(piece.prompt) or not piece.opens]
                with _blame(piece):
                    self.tokenizer.check_text(texts[-2])
                    self.tokenizer.check_text(texts[-1])
            found = iter(self.tokenizer.encode_batch(texts, follows))
            for piece in group:
                with _blame(piece):
                    encoded = Encoded(piece, *self._assemble(piece, next(found), next(found)))
                yield encoded

    def _assemble(self, piece: Piece, prompt: list[int], text: list[int]) -> tuple[list[int], list[bool]]:
        tokenizer = self.tokenizer
        if piece.kind == "answers" and not tokenizer.eos_ids:
            raise GlassGPTError("this tokenizer has no end-of-text to close an answer with; train on plain text")
        if piece.messages is not None:
            return self.chat.encode_turns(piece.messages)
        if piece.prompt is not None:
            prompt = tokenizer.begin(prompt) or [tokenizer.start_id]
            return [*prompt, *text, tokenizer.eos_ids[0]], [False] * len(prompt) + [True] * (len(text) + 1)
        if piece.label is not None and piece.label not in self.labels:
            raise GlassGPTError(f"{piece.label!r} is not one of the labels that this run learns")
        return tokenizer.begin(text) if piece.opens else text, []

    @property
    def separator(self) -> int:
        """What ends a document. A beginning token is part of the next."""
        tokenizer = self.tokenizer
        return tokenizer.eos_ids[0] if tokenizer.bos_ids and tokenizer.eos_ids else tokenizer.start_id


def tokenise(corpus: Corpus, encoder: Encoder, folder: Path, show: bool) -> tuple[TokenFile, bool]:
    """Tokenise a corpus into `folder`, unless that very text is there already. Also says whether it was."""
    stem = folder / hashlib.sha256(f"{corpus.digest()} {encoder.key}".encode()).hexdigest()[:16]
    file = None
    with suppress(OSError, ValueError, TypeError):  # whatever is missing or damaged is made again
        found = TokenFile(stem, **read_json_object(stem.with_suffix(".json")))
        found.open()  # which checks that no file is short
        file = found
    reused = file is not None
    with saving(stem):
        file = file or _write(corpus, encoder, stem, show)
    for note in file.notes:
        warn(note)
    return file, reused


def _write(corpus: Corpus, encoder: Encoder, stem: Path, show: bool) -> TokenFile:
    file = TokenFile(stem, "<u2" if encoder.tokenizer.size <= 2**16 else "<u4", [])
    first, row = None, list[int]()
    with ExitStack() as stack:
        facts_file, ids_file, rows_file, scored_file = (  # the facts are moved in last
            stack.enter_context(stack.enter_context(atomic(stem.with_suffix(suffix), keep=False)).open("wb"))
            for suffix in (".json", ".ids", ".rows", ".scored")
        )
        advance = stack.enter_context(progress("Tokenising", corpus.size, show))
        for piece, ids, scored in encoder.encode(corpus.pieces(encoder.tokenizer)):
            first = first or piece
            if piece.kind != first.kind:
                raise GlassGPTError(
                    f"{first.where} and {piece.where} mix plain text with examples; train on each in turn"
                )
            parted = piece.kind == "text" and piece.opens and file.count > 0
            if piece.opens:
                rows_file.write(np.array(row, "<i8").data)
                row = [file.count + parted, 0, 0 if piece.label is None else encoder.labels.index(piece.label)]
            array = np.array([encoder.separator, *ids] if parted else ids, file.dtype)
            ids_file.write(array.data)
            scored_file.write(bytes(scored))
            file.add(piece, array)
            row[1] = file.count
            advance(_length(piece))
        rows_file.write(np.array(row, "<i8").data)
        file.notes = corpus.notes()
        facts_file.write(json.dumps({name: value for name, value in asdict(file).items() if name != "stem"}).encode())
    return file


def _groups(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += _length(piece) + 32
        if size >= GROUP:
            yield group
            group, size = [], 0
    yield group


def _length(piece: Piece) -> int:
    return len(piece.text) + len(piece.prompt or "") + sum(len(message["content"]) for message in piece.messages or ())


@contextmanager
def _blame(piece: Piece) -> Iterator[None]:
    try:
        yield
    except GlassGPTError as error:
        raise GlassGPTError(f"{piece.where}: {error}") from None
