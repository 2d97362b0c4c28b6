"""What the page sends."""

import re
from typing import Annotated

from pydantic import Field

from glassgpt.api import Model
from glassgpt.decoding.sampling import Sampling
from glassgpt.server.bodies import Body
from glassgpt.tokenizer import NoTokenizer

MAX_CHARACTERS = 200_000  # tokenised on the model's thread, so other requests wait for it
MAX_APPENDED = 10_000


class Token(Body):
    id: int
    bytes: Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(max_length=1024)]


class PromptBody(Body):
    """Typed text, then the tokens that were clicked. Those stay ids, as text might split differently or be no text."""

    model: str | None = None
    text: Annotated[str, Field(max_length=MAX_CHARACTERS)] = ""
    appended: list[Token] = Field(default_factory=list, max_length=MAX_APPENDED, fail_fast=True)

    def ids(self, lm: Model) -> list[int]:
        size, spell = lm.config.vocab_size, lm.tokenizer.token_bytes
        if all(0 <= token.id < size and spell(token.id) == bytes(token.bytes) for token in self.appended):
            return (encode(lm, self.text) or [lm.tokenizer.start_id]) + [token.id for token in self.appended]
        # They were clicked in a model with another vocabulary.
        tail = b"".join(bytes(token.bytes) for token in self.appended).decode(errors="replace")
        return encode(lm, (self.text + tail)[-MAX_CHARACTERS:])


class SamplingBody(PromptBody):
    temperature: float = 1
    top_k: int | None = None
    top_p: float | None = None

    def sampling(self) -> Sampling:
        return Sampling(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


class AttentionBody(PromptBody):
    layer: int = 0
    head: int = 0


class InspectBody(SamplingBody, AttentionBody):
    pass


def encode(lm: Model, text: str) -> list[int]:
    """A model without a tokenizer writes its ids as numbers, so it reads them that way too."""
    if isinstance(lm.tokenizer, NoTokenizer) and all(re.fullmatch("[0-9]{1,9}", word) for word in text.split()):
        return lm.encode([int(word) for word in text.split()])
    return lm.encode(text)
