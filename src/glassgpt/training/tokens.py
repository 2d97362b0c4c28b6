"""Making a tokenizer for a corpus, and turning the corpus into a file of token ids."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import models, pre_tokenizers, trainers

from glassgpt.backend import Ids
from glassgpt.checkpoint import saving
from glassgpt.checkpoint.reading import read_tokenizer
from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic
from glassgpt.progress import progress
from glassgpt.template import DEFAULT_TEMPLATE
from glassgpt.text.chunks import PIECE
from glassgpt.text.reading import read_json_object
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer
from glassgpt.training.corpus import Corpus, Piece
from glassgpt.training.settings import TrainSettings

BPE_SAMPLE = 20_000_000  # bytes of the corpus that merges are learned from
GROUP = 4 * PIECE * min(os.cpu_count() or 1, 16)  # characters that are tokenised at once, on all cores


class Tokens(NamedTuple):
    ids: np.ndarray
    rows: Ids | None  # for examples, [N, 3]: where each starts, where its answer starts, and where it ends


@dataclass(frozen=True)
class TokenFile:
    path: Path  # of the ids; the rows and these facts lie beside it
    dtype: str
    count: int
    examples: int
    highest: int
    template: dict[str, str] | None
    reused: bool = False

    def open(self) -> Tokens:
        ids = np.memmap(self.path, self.dtype, "r", shape=self.count) if self.count else np.zeros(0, self.dtype)
        rows = (
            np.memmap(self.path.with_suffix(".rows"), "<i8", "r", shape=(self.examples, 3)) if self.examples else None
        )
        return Tokens(ids, rows)


def make_tokenizer(settings: TrainSettings, corpora: list[Corpus]) -> Tokenizer:
    if settings.tokenizer == "char":
        return _characters(corpora)
    if settings.tokenizer in (None, "bpe"):
        return _bpe(corpora[0], settings.vocab_size)
    if not isinstance(settings.tokenizer, str | Tokenizer):
        raise GlassGPTError("--tokenizer must be char, bpe, or the name or folder of a model that has one")
    return settings.tokenizer if isinstance(settings.tokenizer, Tokenizer) else read_tokenizer(settings.tokenizer)


def _characters(corpora: list[Corpus]) -> Tokenizer:
    blank = Tokenizer.from_characters([END_OF_TEXT])
    alphabet, documents, ends = {"\n"}, 0, False
    for piece in chain.from_iterable(corpus.pieces(blank) for corpus in corpora):
        text = _whole(piece)
        alphabet.update(text.replace(END_OF_TEXT, ""))
        documents += piece.opens
        ends = ends or piece.prompt is not None or END_OF_TEXT in text
    # A single text never shows the model an end-of-text, so it gets none.
    return Tokenizer.from_characters(sorted(alphabet) + [END_OF_TEXT] * (ends or documents > 1))


def _bpe(corpus: Corpus, vocab_size: int | None) -> Tokenizer:
    blank = Tokenizer.from_bpe(models.BPE({END_OF_TEXT: 0}, []))

    def sample() -> Iterator[str]:
        for piece in islice(corpus.pieces(blank), 0, None, 1 + corpus.size // BPE_SAMPLE):
            # Learning merges takes quadratic time in the length of a word.
            for text in _whole(piece).split(END_OF_TEXT):
                yield from re.findall(r".{1,256}(?:(?<=\S)(?=\s)|\Z)|.{256}", text, re.DOTALL)

    if vocab_size is None:
        # Each token needs many sightings to learn its embedding, so a small corpus gets a small vocabulary. Its
        # size is counted in characters, which do not depend on how the files were saved.
        characters = sum(map(len, sample())) * (1 + corpus.size // BPE_SAMPLE)
        vocab_size = min(max(512, 2 ** round(math.log2(characters + 1) / 2)), 32768)
    inner = Tokenizer.from_bpe(models.BPE()).inner
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - 1, min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(sample(), trainer)
    learned = json.loads(inner.to_str())["model"]
    vocabulary = learned["vocab"] | {END_OF_TEXT: len(learned["vocab"])}  # last, as in GPT-2
    return Tokenizer.from_bpe(models.BPE(vocabulary, [tuple(merge) for merge in learned["merges"]]))


def _whole(piece: Piece) -> str:
    text = (piece.prompt or "") + piece.text
    if re.search("[\ud800-\udfff]", text):
        raise GlassGPTError(f"{piece.where}: half of a surrogate pair is not valid Unicode; remove it")
    return text


def tokenise(corpus: Corpus, tokenizer: Tokenizer, folder: Path, show: bool) -> TokenFile:
    """Tokenise a corpus into `folder`, unless that very text is there already under that very tokenizer."""
    key = hashlib.sha256(f"{corpus.digest()} {tokenizer.eos_ids} {tokenizer.inner.to_str()}".encode()).hexdigest()
    path = folder / f"{key[:16]}.ids"
    with suppress(OSError, ValueError, TypeError):  # whatever is missing or damaged is made again
        found = TokenFile(path, **read_json_object(path.with_suffix(".json")), reused=True)
        if path.stat().st_size == found.open().ids.nbytes:  # opening checks that neither file is short
            return found

    dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
    count, examples, highest, template, first = 0, 0, 0, None, None
    with (
        saving(path),
        atomic(path) as ids_path,
        atomic(path.with_suffix(".rows")) as rows_path,
        ids_path.open("wb") as ids_file,
        rows_path.open("wb") as rows_file,
        progress("Tokenising", corpus.size, show) as advance,
    ):
        for piece, prompt, text in _encoded(corpus.pieces(tokenizer), tokenizer):
            first = first or piece
            if (piece.prompt is None) != (first.prompt is None):
                raise GlassGPTError(
                    f"{first.where} and {piece.where} mix plain text with examples; train on each in turn"
                )
            if piece.prompt is None:
                ids = [tokenizer.start_id, *text] if piece.opens and count else text
            else:
                if not tokenizer.eos_ids:
                    raise GlassGPTError(
                        "this tokenizer has no end-of-text to close an answer with; train on plain text"
                    )
                prompt = prompt or [tokenizer.start_id]
                ids = [*prompt, *text, tokenizer.eos_ids[0]]
                rows_file.write(np.array([count, count + len(prompt), count + len(ids)], "<i8").data)
                examples += 1
                template = template if template == DEFAULT_TEMPLATE else piece.template
            array = np.array(ids, dtype)
            ids_file.write(array.data)
            count, highest = count + len(ids), int(array.max(initial=highest))
            advance(len(piece.text) + len(piece.prompt or ""))
    facts = {"dtype": dtype, "count": count, "examples": examples, "highest": highest, "template": template}
    with saving(path), atomic(path.with_suffix(".json")) as facts_path:
        facts_path.write_text(json.dumps(facts))
    return TokenFile(path, dtype, count, examples, highest, template)


def _encoded(pieces: Iterator[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Piece, list[int], list[int]]]:
    """Each piece with the ids of its prompt and its text. They are encoded apart, as a prompt will be in use."""
    while True:
        group, texts, size = [], [], 0
        for piece in pieces:
            group.append(piece)
            for text in (piece.prompt or "", piece.text):
                try:
                    tokenizer.check_text(text)
                except GlassGPTError as error:
                    raise GlassGPTError(f"{piece.where}: {error}") from None
                texts.append(text)
                size += len(text) + 16
            if size >= GROUP:
                break
        if not group:
            return
        encodings = iter(tokenizer.inner.encode_batch_fast(texts, add_special_tokens=False))
        for piece in group:
            yield piece, next(encodings).ids, next(encodings).ids
