"""What the page sends."""

from typing import Annotated

from pydantic import Field

from glassgpt.api import Model
from glassgpt.decoding.sampling import Sampling
from glassgpt.edits import MAX_EDITS, Edit, switch_off
from glassgpt.server.bodies import Body

MAX_CHARACTERS = 200_000
MAX_APPENDED = 10_000

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
LayerHead = Annotated[list[int], Field(min_length=2, max_length=2)]


class Token(Body):
    id: int
    bytes: Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(max_length=1024)]


class PromptBody(Body):
    """Typed text, then the tokens that were clicked. Those stay ids, as text might split differently or be no text."""

    model: str | None = None
    stamp: str | None = None  # of the model that the page believes it is showing
    text: Text = ""
    appended: list[Token] = Field(default_factory=list, max_length=MAX_APPENDED, fail_fast=True)
    chat: bool = False  # the text is a user's message, and the appended tokens begin the reply
    off: list[LayerHead] = Field(default_factory=list, max_length=MAX_EDITS, fail_fast=True)

    def edits(self, lm: Model) -> list[Edit]:
        return switch_off(self.off, lm.config)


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


class ContrastBody(PromptBody):
    answer: Text = ""  # one token; without it, the likeliest
    minus: Text = ""


class PatchBody(ContrastBody):
    source: Text = ""
    site: str = "residual"
    first_layer: int = 0
