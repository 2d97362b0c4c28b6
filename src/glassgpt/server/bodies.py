"""What clients send. Types are checked here, and the ranges of sampling settings by `Sampling`."""

import reprlib
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)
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
AnyPrompts = Annotated[
    str | TokenIds | Annotated[list[str], _BATCH] | Annotated[list[TokenIds], _BATCH],
    expecting(f"a string, a list of token ids, or a list of up to {MAX_SEQUENCES:,} of either"),
]
Stops = Annotated[
    str | Annotated[list[str], Field(max_length=MAX_STOPS)],
    expecting(f"a string or a list of up to {MAX_STOPS} strings"),
]
Biases = Annotated[
    dict[Annotated[str, Field(pattern="^(0|[1-9][0-9]{0,8})$")], float],
    Field(fail_fast=True),
    expecting('an object of token ids and numbers, such as {"50256": -100}'),
]
_NO_TOOLS = expecting("empty or left out: this server does not call tools")
NoTools = Annotated[Annotated[list[Any], Field(max_length=0)] | None, _NO_TOOLS]
NoCall = Annotated[Literal["none", "auto"], expecting('"none" or "auto": this server does not call tools')]
Unread = Annotated[Any, BeforeValidator(lambda _: None)]
_OFF = BeforeValidator(lambda value: None if value == -1 else value)  # as vLLM and llama.cpp spell it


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


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema")  # pydantic has a method of that name
    name: str = ""
    description: str = ""
    strict: bool = False  # the text always follows the schema


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def check_type(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise PydanticCustomError("form", 'the type "json_schema" and the field json_schema need each other')
        return self

    def as_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


# Each of `Sampling`'s settings is a parameter. These are the ones whose form or default differs in OpenAI's API.
_OPENAI: dict[str, Any] = {
    "max_tokens": (TokenCount | None, None),
    "temperature": (float, 1.0),
    "top_k": (Annotated[int | None, _OFF], None),
    "seed": (Annotated[int | None, _OFF], None),
    "stop": (Stops, []),
    "logit_bias": (Biases, {}),
}
_SETTINGS: dict[str, Any] = {field.name: (field.type, field.default) for field in fields(Sampling)} | _OPENAI
del _SETTINGS["schema"]  # it comes in `response_format`
SamplingFields: Any = create_model("SamplingFields", __base__=Body, **_SETTINGS)


class GenerationBody(SamplingFields):
    model: str | None = None
    response_format: ResponseFormat = ResponseFormat()
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # Clients send these whether or not they want anything. Values that would change the answer are refused.
    tools: NoTools = None
    functions: NoTools = None
    tool_choice: NoCall = "none"
    function_call: NoCall = "none"
    parallel_tool_calls: bool = False
    store: Annotated[Literal[False], expecting("false: this server stores nothing")] = False
    modalities: Annotated[list[Literal["text"]] | None, expecting('["text"]')] = None
    reasoning_effort: Literal["none"] = "none"
    verbosity: Literal["medium"] = "medium"
    # Labels, and hints about billing and caching.
    user: str = ""
    safety_identifier: str = ""
    metadata: Unread = None
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: Unread = None

    def sampling(self, max_tokens: int) -> Sampling:
        settings: dict[str, Any] = {name: getattr(self, name) for name in _SETTINGS} | {
            "max_tokens": max_tokens,
            "stop": self.stop or None,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "schema": self.response_format.as_schema(),
        }
        return Sampling(**settings)


class CompletionBody(GenerationBody):
    prompt: AnyPrompts = ""
    echo: bool = False
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda value: None if value is False else value)] = None
    best_of: int | None = None
    suffix: Annotated[Literal[""], expecting("left out: the model writes only at the end of a text")] = ""

    @property
    def prompts(self) -> Sequence[Any]:
        is_batch = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        return self.prompt if is_batch else [self.prompt]


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        str | Annotated[list[TextPart], Field(fail_fast=True)] | None, expecting("a string or a list of text parts")
    ] = None
    tool_calls: NoTools = None
    function_call: Annotated[None, _NO_TOOLS] = None
    # A label, and a hint about caching.
    name: str = ""
    cache_control: Unread = None

    @model_validator(mode="after")
    def check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise PydanticCustomError("form", "needs content")
        is_reply = self.role == "assistant" and self.content  # clients send one back with fields of their own
        unused = [name for name, value in (self.model_extra or {}).items() if value]
        if unused and not is_reply:
            context = {"name": reprlib.repr(unused[0])}
            raise PydanticCustomError("form", "has {name}; only its role and content can be used", context)
        return self

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content or ())


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=1024)]
    max_completion_tokens: TokenCount | None = None  # the newer name of max_tokens
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class TokenizeBody(Body):
    model: str | None = None
    prompt: Annotated[str, Field(max_length=MAX_TOKENIZED)]
    add_special_tokens: bool = False  # a beginning token, if the tokenizer has one


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[TokenIds, Field(max_length=MAX_TOKENIZED)]
