"""Tokens as they are written in figures and captions."""

import unicodedata
from collections.abc import Sequence


def labels(tokens: Sequence[str], longest: int = 13) -> list[str]:
    """Each token on one short line, with its spaces and unseen characters showing."""
    spelled = ("".join(_visible(c, first=i == 0) for i, c in enumerate(token)) for token in tokens)
    return [text if len(text) <= longest else text[: longest - 1] + "…" for text in spelled]


def lens_rows(count: int) -> list[str]:
    return ["embeddings", *(f"layer {layer}" for layer in range(count - 1))]


def logit_of(answer: str | None, minus: str | None) -> str:
    if answer is None:
        return "the answers' mean"
    return " − ".join(f"logit({name})" for name in labels([answer] if minus is None else [answer, minus]))


def _visible(character: str, first: bool) -> str:
    if character == " ":
        return "·"
    unattached_mark = first and unicodedata.category(character) in ("Mn", "Me")
    return character if character.isprintable() and not unattached_mark else ascii(character)[1:-1]
