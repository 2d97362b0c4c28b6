"""Options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

import glassgpt
from glassgpt.cli.signatures import FlagsOf
from glassgpt.decoding.sampling import Sampling
from glassgpt.errors import GlassGPTError
from glassgpt.loading import load
from glassgpt.template import Turns
from glassgpt.text.inputs import Reading
from glassgpt.text.reading import read_json_object, read_text

DEFAULT_MODEL = "gpt2"
_MODEL = "A hub id, a short name such as gpt2-medium, a folder, a checkpoint file, or untrained."

Prompt = Annotated[str, Argument(help="The text to continue, or - for standard input.", show_default=False)]
Model = Annotated[str, Option("--model", "-m", help=_MODEL)]
Models = Annotated[list[str] | None, Option("--model", "-m", help=f"{_MODEL} Repeat it to compare.  [default: gpt2]")]
Loading = Annotated[dict[str, Any], FlagsOf(load, group="Loading")]
Settings = Annotated[dict[str, Any], FlagsOf(Sampling, group="Sampling")]
Encoding = Annotated[str, Option(help="The encoding of input that has no byte-order mark.")]
Json = Annotated[bool, Option("--json", help="Print JSON, one line for each result.")]
RowReading = Annotated[dict[str, Any], FlagsOf(Reading, "field", "read_as", "encoding", group="Reading")]
Instruct = Annotated[bool, Option("--instruct", help="Send the prompt as a user's message, in the chat template.")]
System = Annotated[str | None, Option(help="Put this system message before the user's.", metavar="TEXT")]
Schema = Annotated[
    str | None,
    Option(help="Write JSON that fits the JSON schema in this file.", metavar="FILE", rich_help_panel="Sampling"),
]


def sampling(settings: dict[str, Any], schema: str | None) -> Sampling:
    return Sampling(**settings, schema=None if schema is None else read_json_object(schema))


def with_system(system: str | None, turns: Turns) -> Turns:
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def worded(lm: glassgpt.Model, text: str, instruct: bool, system: str | None) -> str | Turns:
    """A prompt as it is or, with --instruct or --system, as a user's message."""
    if not instruct and system is None:
        return text
    if lm.chat_template is None:
        raise GlassGPTError("this model has no template to word messages with; drop --instruct and --system")
    return with_system(system, [{"role": "user", "content": text}])


def read_prompt(argument: str, encoding: str) -> str:
    """The argument, or standard input without the line end that `echo` adds."""
    return read_text("-", encoding).removesuffix("\n") if argument == "-" else argument
