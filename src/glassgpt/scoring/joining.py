"""From a corpus with a word, a region or a mark of punctuation in each row to the texts that people read."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, zip_longest

from glassgpt.errors import GlassGPTError
from glassgpt.text.inputs import Text

# Thai, Lao, Tibetan, Burmese and Khmer; then Chinese and Japanese, with their punctuation.
_SOUTHEAST = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
_EASTERN = "\u2e80-\u312f\u31f0-\u9fff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uff9f\U00020000-\U000323af"
_UNSPACED = re.compile(f"[{_SOUTHEAST}{_EASTERN}]")
_ENDINGS = ".,;:!?…%‰،؛؟۔।॥։።፣"
_OPENINGS = "¿¡$£#"
_CLITIC = re.compile(r"(?:n['’]t|['’](?:s|m|d|re|ve|ll))", re.IGNORECASE)
_QUOTES = "\"'“”‘’„‚«»‹›"
_CLOSED_BY = {'"': '"', "'": "'", "“": "”", "‘": "’", "„": "“”", "‚": "‘’", "«": "»", "»": "«", "‹": "›", "›": "‹"}
_ONE_WORD = re.compile(rf"\W*+(?:[{_EASTERN}]{{1,4}}|[^\W{_EASTERN}](?:[^\s{_EASTERN}=+(]){{0,23}})?\W*+")


def group_items(texts: Iterable[Text], keys: Sequence[str]) -> Iterator[list[Text]]:
    """Each run of rows that agree in the fields `keys`."""
    seen = set[tuple[str, ...]]()
    for item, rows in groupby(texts, lambda text: tuple(_key(text, key) for key in keys)):
        members = list(rows)
        if item in seen:
            named = ", ".join(f"{key} {value!r}" for key, value in zip(keys, item, strict=True))
            cure = "sort the rows or, if this is another text, repeat `join` for the field that tells them apart"
            raise GlassGPTError(f"{members[0].where}: {named} comes again after other rows; {cure}")
        seen.add(item)
        yield members


def join_rows(rows: Sequence[str], separator: str | None = None) -> tuple[str, list[tuple[int, int]]]:
    """The text that the rows make, and where each is in it. Without a `separator`, spaces go where a writer's would."""
    parts: list[str] = []
    spans, length, previous, holds = [], 0, "", False
    quotes: list[str] = []  # those that are open
    for row, following in zip_longest(rows, rows[1:], fillvalue=""):
        if row:
            closes, opens = _attachment(row, previous, quotes)
            if row[0] == "." and (previous.endswith(".") or (row == "." and following.startswith("."))):
                closes = False  # an ellipsis written . . .
            if not previous:
                gap = ""
            elif separator is not None:
                gap = separator
            else:
                attached = holds or closes or previous[-1].isspace() or row[0].isspace() or _unspaced(previous, row)
                gap = "" if attached else " "
            parts += [gap, row]
            length, previous, holds = length + len(gap) + len(row), row, opens
        spans.append((length - len(row), length))
    return "".join(parts), spans


def are_single_words(texts: Sequence[str], field: str) -> bool:
    """Whether nearly all of some rows hold one word. A few could do so by chance, unless their field says so."""
    filled = [text for text in texts if text.strip()]
    least = 2 if field.casefold() in ("word", "words", "token") else 5
    single = sum(len(text.split()) == 1 and bool(_ONE_WORD.fullmatch(text.strip())) for text in filled)
    return len(filled) >= least and single >= 0.9 * len(filled)


def _key(text: Text, name: str) -> str:
    value = text.record.value(name) if text.record else None
    spelled = "" if value is None else str(value).strip()
    if spelled.casefold() in ("", "na", "n/a", "nan"):
        raise GlassGPTError(f"{text.where}: the field {name!r} is empty, so the row belongs to no text; fill it in")
    whole = re.fullmatch(r"(\d{1,18})(\.0*)?([eE]\+?0+)?", spelled)  # 1, 01 and 1.0 are one item; 1.1 and 1.10 are two
    return str(int(whole[1])) if whole else spelled


def _attachment(row: str, previous: str, quotes: list[str]) -> tuple[bool, bool]:
    """Whether a row attaches to the one before, and to the one after. Keeps track of the quotations that are open."""
    possessive = row == "'" and previous.endswith("s") and "'" not in quotes
    sides = [] if possessive or _CLITIC.fullmatch(row) else [_side(row, at, quotes) for at in range(len(row))]
    if not sides:
        return True, False
    if any(map(str.isalnum, row)):
        return row[0] in _ENDINGS and row[1].isspace(), False  # a region such as ", who", but not ".5"
    return sides[0] == "closes", sides[-1] == "opens"


def _side(row: str, at: int, quotes: list[str]) -> str | None:
    mark, before, after = row[at], row[at - 1 : at], row[at + 1 : at + 2]
    if mark not in _QUOTES:
        if mark in _ENDINGS or unicodedata.category(mark) == "Pe":
            return "closes"
        return "opens" if mark in _OPENINGS or unicodedata.category(mark) == "Ps" else None
    if before.isalnum() and after.isalnum():  # an apostrophe
        return None
    if not after.isalnum():
        for depth in reversed(range(len(quotes))):
            if mark in _CLOSED_BY[quotes[depth]]:
                del quotes[depth:]  # with any inside it that were only apostrophes, as in 'tis
                return "closes"
    if mark not in _CLOSED_BY or before.strip(_QUOTES + "([ "):
        return "closes"
    quotes[:] = [*quotes[-7:], mark]
    return "opens"


def _unspaced(left: str, right: str) -> bool:
    """Chinese has no spaces even around a number or a Latin name."""
    return bool(_UNSPACED.match(left[-1:]) or _UNSPACED.match(right))
