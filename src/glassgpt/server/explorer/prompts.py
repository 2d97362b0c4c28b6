"""The tokens that a model reads for the page's prompt, and where they differ from those of the same text typed."""

import codecs
import re
from itertools import accumulate
from typing import Any

from glassgpt.api import Model
from glassgpt.errors import GlassGPTError
from glassgpt.server.explorer.bodies import PromptBody
from glassgpt.server.responses import Object
from glassgpt.tokenizer import NoTokenizer


def window(lm: Model, body: PromptBody) -> tuple[list[int], int]:
    """The ids that fit the context, and how many were cut."""
    size, spell = lm.config.vocab_size, lm.tokenizer.token_bytes
    if not all(0 <= one.id < size and spell(one.id) == bytes(one.bytes) for one in body.appended):
        # They were clicked in a model with another vocabulary. Like the prompt box, leave out an unfinished character.
        return _as_typed(lm, body, codecs.getincrementaldecoder("utf-8")("replace").decode(_tail(body)))
    return _joined(lm, body, body.text, [one.id for one in body.appended])


def differences(lm: Model, body: PromptBody, ids: list[int]) -> Object | None:
    """Which of `ids` typing would not give, and the prompt that would. None if they agree, or it cannot be typed."""
    if not body.appended:
        return None
    try:
        tail = _tail(body).decode()
        typed, _ = _as_typed(lm, body, tail)
    except (UnicodeDecodeError, GlassGPTError):
        return None
    if typed == ids:
        return None
    usual = set(_places(lm, typed))
    positions = [i for i, place in enumerate(_places(lm, ids)) if place not in usual]
    if body.chat:
        return {"positions": positions, "text": body.text, "appended": [token(lm, i) for i in _following(lm, tail)]}
    return {"positions": positions, "text": body.text + tail, "appended": []}


def token(lm: Model, token_id: int, **facts: Any) -> Object:
    spelling = {"text": lm.tokenizer.token_text(token_id), "bytes": list(lm.tokenizer.token_bytes(token_id))}
    return {"id": token_id, **spelling, **facts}


def as_ids(lm: Model, text: str) -> str | list[int]:
    """A model without a tokenizer writes its ids as numbers, so it reads them that way too."""
    if isinstance(lm.tokenizer, NoTokenizer) and all(re.fullmatch("[0-9]{1,9}", word) for word in text.split()):
        return [int(word) for word in text.split()]
    return text


def _as_typed(lm: Model, body: PromptBody, tail: str) -> tuple[list[int], int]:
    if _is_message(lm, body):
        return _joined(lm, body, body.text, _following(lm, tail))
    return _joined(lm, body, body.text + tail, [])


def _joined(lm: Model, body: PromptBody, text: str, appended: list[int]) -> tuple[list[int], int]:
    ids, dropped = lm.window([{"role": "user", "content": text}] if _is_message(lm, body) else as_ids(lm, text))
    ids, more = lm.window(ids + appended)
    return ids, dropped + more


def _is_message(lm: Model, body: PromptBody) -> bool:
    """Beside a chat model, one without a template reads the plain text."""
    return body.chat and lm.chat_template is not None


def _following(lm: Model, text: str) -> list[int]:
    ids = as_ids(lm, text)
    return lm.tokenizer.encode(ids, follows=True) if isinstance(ids, str) else ids


def _tail(body: PromptBody) -> bytes:
    return b"".join(bytes(one.bytes) for one in body.appended)


def _places(lm: Model, ids: list[int]) -> list[tuple[int, int]]:
    """Each token with its distance in bytes from the end, which is where two readings of a prompt line up."""
    distances = list(accumulate(len(lm.tokenizer.token_bytes(i)) for i in reversed(ids)))
    return list(zip(reversed(distances), ids, strict=True))
