"""Tokenising a long text in pieces that give exactly the ids of the whole, so that memory stays flat."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from glassgpt.offsets import Located
from glassgpt.tokenizer import Tokenizer, check_unicode

PIECE = 1 << 16  # characters
REACH = 256  # characters: more than any token, added token or splitting rule looks across
TRIES = 32

# Where tokenizers usually split before they merge: where white space begins, and between a word and punctuation.
_BETWEEN_WORDS = re.compile(r"(?<=\S)(?=\s)|(?<=\w)(?=[^\w\s])")


def split_text(
    chunks: Iterable[str], tokenizer: Tokenizer, size: int = PIECE, escaped: bool = False, follows: bool = False
) -> Iterator[str]:
    """Cut a text, given in any chunks, into pieces of about `size` characters that can be encoded apart.

    Each piece after the first must be encoded with `follows=True`. No rule suits every tokenizer, so each cut is tried.
    """
    held, wanted = "", size
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE):
            held += chunk[start : start + PIECE]
            while len(held) > wanted + 2 * REACH:
                if cut := _find_cut(held[: wanted + 2 * REACH], wanted, tokenizer, follows, escaped):
                    yield held[:cut]
                    held, wanted, follows = held[cut:], size, True
                else:
                    wanted *= 2
    if held:
        yield held


def encode_pieces(chunks: Iterable[str], tokenizer: Tokenizer, escaped: bool = False) -> Iterator[list[int]]:
    """A text's ids a piece at a time, because the library takes over 100 bytes of memory for each character."""
    for number, piece in enumerate(split_text(map(check_unicode, chunks), tokenizer, escaped=escaped)):
        yield tokenizer.encode(piece, number > 0, escaped)


def locate_pieces(
    chunks: Iterable[str], tokenizer: Tokenizer, size: int = PIECE, follows: bool = False
) -> Iterator[Located]:
    """The same, with each token's place in its piece."""
    for number, piece in enumerate(split_text(map(check_unicode, chunks), tokenizer, size, follows=follows)):
        yield tokenizer.locate(piece, follows or number > 0)


def _find_cut(text: str, least: int, tokenizer: Tokenizer, follows: bool, escaped: bool) -> int | None:
    """A place from `least` to REACH characters later at which cutting changes no id."""

    def is_safe(start: int, cut: int) -> bool:
        parts, later = [text[start:], text[start:cut], text[cut:]], follows or start > 0
        whole, before, after = tokenizer.encode_batch(parts, [later, later, True], escaped)
        return before + after == whole

    if re.search("[\ud800-\udfff]", text):  # not Unicode: cut it off, for whoever encodes the piece to refuse
        return len(text)
    breaks = [match.start() for match in islice(_BETWEEN_WORDS.finditer(text, least, least + REACH), TRIES)]
    if cut := next((cut for cut in breaks if is_safe(max(0, cut - REACH), cut)), None):
        return cut
    # Inside a long word or number, tokens can depend on where it began, so only the whole piece will tell.
    return next((cut for cut in range(least, least + TRIES) if is_safe(0, cut)), None)
