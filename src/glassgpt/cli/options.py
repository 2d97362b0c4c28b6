"""Options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

from glassgpt.cli.signatures import FlagsOf
from glassgpt.decoding.sampling import Sampling
from glassgpt.loading import load
from glassgpt.text.reading import read_text

DEFAULT_MODEL = "gpt2"
_MODEL = "A hub id, a short name such as gpt2-medium, a folder, a .pth or .pt file, or 'untrained'."

Prompt = Annotated[str, Argument(help="The text to continue, or - for standard input.", show_default=False)]
Model = Annotated[str, Option("--model", "-m", help=_MODEL)]
Models = Annotated[list[str] | None, Option("--model", "-m", help=f"{_MODEL} Repeat it to compare.  [default: gpt2]")]
Loading = Annotated[dict[str, Any], FlagsOf(load, group="Loading")]
Settings = Annotated[dict[str, Any], FlagsOf(Sampling, group="Sampling")]
Precision = Annotated[str, Option(help="exact (float32 results), int8 (CPU) or bfloat16 (GPU).")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N, mps or torch-cpu.")]
Threads = Annotated[int | None, Option(help="CPU threads.  [default: all cores]")]
Tokenizer = Annotated[str | None, Option(help="For a checkpoint without one: a name, a folder or nanoGPT's meta.pkl.")]
Heads = Annotated[int | None, Option(help="Attention heads, for a checkpoint that does not record them.")]
Encoding = Annotated[str, Option(help="The encoding of input that has no byte-order mark.")]
Json = Annotated[bool, Option("--json", help="Print JSON, one line for each result.")]


def read_prompt(argument: str, encoding: str) -> str:
    """The argument, or standard input without the line end that `echo` adds."""
    return read_text("-", encoding).removesuffix("\n") if argument == "-" else argument
