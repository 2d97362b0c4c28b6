"""Choosing or making a tokenizer for a corpus."""

import json
import math
import re
from collections.abc import Iterator
from itertools import chain, islice

from tokenizers import models, pre_tokenizers, trainers

from glassgpt.checkpoint.model import gpt2_tokenizer, has_gpt2_vocabulary
from glassgpt.checkpoint.reading import read_tokenizer
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.template import DEFAULT_TEMPLATE, apply_template
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer
from glassgpt.training.corpus import Corpus, Piece
from glassgpt.training.settings import TrainSettings

BPE_SAMPLE = 20_000_000  # bytes of the corpus that merges are learned from


def new_tokenizer(settings: TrainSettings, corpora: list[Corpus], config: ModelConfig | None) -> Tokenizer:
    """For a new model, or for a module of the caller's, whose `config` says how many tokens it has room for."""
    choice = settings.tokenizer
    if choice is None and config:
        if has_gpt2_vocabulary(config):
            return gpt2_tokenizer()
        raise GlassGPTError("`model` needs a `tokenizer`: its own or, if it has learned nothing yet, 'char' or 'bpe'")
    if choice == "char":
        tokenizer = learn_characters(corpora)
    elif choice in (None, "bpe"):
        tokenizer = learn_bpe(corpora[0], settings.vocab_size or (config.vocab_size if config else None))
    else:
        tokenizer = read_tokenizer(choice)
    if config and tokenizer.size > config.vocab_size:
        raise GlassGPTError(f"the tokenizer has {tokenizer.size:,} tokens, and `model` only {config.vocab_size:,}")
    return tokenizer


def learn_characters(corpora: list[Corpus]) -> Tokenizer:
    blank = Tokenizer.from_characters([END_OF_TEXT])
    alphabet, documents, ends = {"\n"}, 0, False
    for piece in chain.from_iterable(corpus.pieces(blank) for corpus in corpora):
        text = _whole(piece)
        alphabet.update(text if piece.messages else text.replace(END_OF_TEXT, ""))
        documents += piece.opens
        ends = ends or piece.kind == "answers" or END_OF_TEXT in text
    if ends or documents > 1:
        return Tokenizer.from_characters([*sorted(alphabet), END_OF_TEXT])
    return Tokenizer.from_characters(sorted(alphabet))  # a single text never shows the model an end-of-text


def learn_bpe(corpus: Corpus, vocab_size: int | None) -> Tokenizer:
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
    """All the text that a piece will show a new model, whose chat template has the wording of an instruction."""
    text = (piece.prompt or "") + piece.text
    for message in piece.messages or ():
        asks = message["role"] == "user"
        text += apply_template(DEFAULT_TEMPLATE, message["content"]) if asks else message["content"] + "\n\n"
    if re.search("[\ud800-\udfff]", text):
        raise GlassGPTError(f"{piece.where}: half of a surrogate pair is not valid Unicode; remove it")
    return text
