"""What clients send. Types are checked here, and the ranges of sampling settings by `Sampling`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

from glassgpt.decoding.sampling import MAX_STOPS, Sampling

MAX_SEQUENCES = 2048  # prompts × n
MAX_N = 128
MAX_ALTERNATIVES = 100
MAX_TOKENIZED = 2**20  # characters for /tokenize, and tokens for /detokenize


def expecting(what: str) -> WrapValidator:
    """One sentence in place of a complaint from each member of a union."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("form", f"must be {what}") from None

    return WrapValidator(validate)


TokenIds = Annotated[list[int], Field(fail_fast=True)]
TokenCount = Annotated[int, Field(ge=0, lt=2**63)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
_BATCH = Field(fail_fast=True, max_length=MAX_SEQUENCES)
Prompts = Annotated[
    str | TokenIds | Annotated[list[str], _BATCH] | Annotated[list[TokenIds], _BATCH],
    expecting(f"a string, a list of token ids, or a list of up to {MAX_SEQUENCES:,} of either"),
]
Stops = Annotated[
    str | Annotated[list[str], Field(max_length=MAX_STOPS)],
    expecting(f"a string or a list of up to {MAX_STOPS} strings"),
]
Biases = Annotated[
    dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float],
    Field(fail_fast=True),
    expecting('an object of token ids and numbers, such as {"50256": -100}'),
]


class Body(BaseModel):
    """An unknown name is an error, because an option that is silently dropped gives wrong results."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, value: Any) -> Any:
        """Clients send null for whatever they leave at its default."""
        if not isinstance(value, dict):
            return value
        if len(value) > 100:  # each unknown name would get an error of its own
            raise PydanticCustomError("form", "has over 100 names; leave out the unknown ones")
        return {name: item for name, item in value.items() if item is not None}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationBody(Body):
    model: str | None = None
    max_tokens: TokenCount | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Biases = {}
    seed: int | None = None
    stop: Stops = []
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # a label for the caller's own use

    def sampling(self, max_tokens: int) -> Sampling:
        same = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "ignore_eos"}
        return Sampling(
            max_tokens,
            stop=self.stop or None,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            **self.model_dump(include=same | {"presence_penalty", "frequency_penalty"}),
        )


class CompletionBody(GenerationBody):
    prompt: Prompts = ""
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: Annotated[Literal[""], expecting("left out: the model writes only at the end of a text")] = ""


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    model_config = ConfigDict(extra="ignore")  # clients send a reply back with fields of their own

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        str | Annotated[list[TextPart], Field(fail_fast=True)], expecting("a string or a list of text parts")
    ]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class TextFormat(Body):
    type: Literal["text"]


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=1024)]
    max_completion_tokens: TokenCount | None = None  # the newer name of max_tokens
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: TextFormat | None = None


class TokenizeBody(Body):
    model: str | None = None
    prompt: Annotated[str, Field(max_length=MAX_TOKENIZED)]
    add_special_tokens: bool = False  # the tokenizer adds none either way


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[TokenIds, Field(max_length=MAX_TOKENIZED)]
