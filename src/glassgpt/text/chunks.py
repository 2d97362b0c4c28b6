"""Tokenising a long text in pieces that give exactly the ids of the whole, so that memory stays flat."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

from tokenizers import pre_tokenizers

from glassgpt.tokenizer import Tokenizer

PIECE = 1 << 16  # characters

# GPT-2 splits text by a pattern before it merges. That pattern never looks back, and always splits where white space
# begins and between a letter or digit and punctuation, which serves scripts without spaces.
_BETWEEN_WORDS = re.compile(r'(?<=\S)(?=[ \t\n])|(?<=[^\W_])(?=[,.;"，。、])')


def split_text(chunks: Iterable[str], tokenizer: Tokenizer, size: int = PIECE) -> Iterator[str]:
    """Cut a text, given in any chunks, into pieces of `size` characters or a few more that can be encoded apart.

    A text stays whole for a tokenizer with no place known to be safe.
    """
    held: list[str] = []
    length = 0
    for chunk in chunks:
        start = 0
        while length + len(chunk) - start > size and (cuts := _safe_cuts(tokenizer)):
            if not (cut := cuts.search(chunk, start + max(1, size - length))):
                break
            yield "".join([*held, chunk[start : cut.start()]])
            held, length, start = [], 0, cut.start()
        held.append(chunk[start:])
        length += len(chunk) - start
    if length:
        yield "".join(held)


@lru_cache(maxsize=4)
def _safe_cuts(tokenizer: Tokenizer) -> re.Pattern[str] | None:
    inner, splitter = tokenizer.inner, tokenizer.inner.pre_tokenizer
    added = inner.get_added_tokens_decoder().values()
    if inner.normalizer or any(token.lstrip or token.rstrip or token.single_word for token in added):
        return None
    specials = {token.content for token in added}
    if isinstance(splitter, pre_tokenizers.ByteLevel) and splitter.use_regex and not splitter.add_prefix_space:
        return None if any(map(_BETWEEN_WORDS.search, specials)) else _BETWEEN_WORDS
    if splitter is None and all(len(token) == 1 for token in inner.get_vocab().keys() - specials):
        # One token a character: anywhere but inside a special token.
        pairs = {pair for token in specials for pair in pairwise(map(re.escape, token))}
        return re.compile("".join(f"(?!(?<={left}){right})" for left, right in pairs) + "(?=.)", re.DOTALL)
    return None
