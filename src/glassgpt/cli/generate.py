"""glassgpt generate"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import glassgpt
from glassgpt.api import Model
from glassgpt.cli import options, terminal
from glassgpt.cli.inputs import choose_paths, file_flags
from glassgpt.decoding.sampling import Sampling
from glassgpt.errors import GlassGPTError, warn, warn_if_cut
from glassgpt.results import Generation, Stream
from glassgpt.template import PLAIN_TEMPLATE, Turns, apply_template, check_messages, respell_message
from glassgpt.text.inputs import Reading, Text, describe, read_texts
from glassgpt.text.records import blame

PROMPT_FIELDS, INPUT_FIELDS = ("prompt", "text", "instruction", "messages"), ("input", "context")


def command(
    prompt: Annotated[str | None, Argument(help="The text to continue, or - for standard input.")] = None,
    *,
    file: Annotated[
        list[str] | None, Option("--file", "-f", help="Continue each line or row of this file. May be repeated.")
    ] = None,
    instruct: options.Instruct = False,
    system: options.System = None,
    schema: options.Schema = None,
    model: options.Models = None,
    json: options.Json = False,
    settings: options.Settings,
    reading: options.RowReading,
    loading: options.Loading,
) -> None:
    """Continue a prompt, printing the text as it comes.

    Example: glassgpt generate "Every effort moves you" --temperature 0 --max-tokens 20

    Example: glassgpt generate --file questions.csv --instruct --schema answer.json --model tuned --json
    """
    sampling, names = options.sampling(settings, schema), model or [options.DEFAULT_MODEL]
    as_message = instruct or system is not None
    inputs = INPUT_FIELDS if as_message and reading["field"] is None else ()
    texts = read_prompts(prompt, file, Reading(**reading), inputs)
    for name in names:
        lm = glassgpt.load(name, **loading)
        streams = [prepare(lm, text, sampling, as_message, system, inputs) for text in texts]
        warn_if_cut(max(stream.dropped for stream in streams))
        if not as_message and texts[0].chunks and lm.is_bare(texts[0].string):
            terminal.note(f"note: {name} is a chat model; for an answer, add --instruct or use glassgpt chat")
        if len(names) > 1 and not json:
            terminal.write(f"── {name} ──\n")
        if json or texts[0].record:
            write_batch(name, texts, lm.run(streams), json, "\n" if as_message else "")
        else:
            write_stream("" if as_message else texts[0].string, streams[0])
        if (schema or sampling.regex) and (cut := sum(stream.finish_reason == "length" for stream in streams)):
            terminal.note(f"note: --max-tokens cut {cut:,} of {len(streams):,} texts short, so they are not complete")


def read_prompts(prompt: str | None, files: list[str] | None, how: Reading, inputs: Sequence[str]) -> list[Text]:
    """Standard input is one prompt, unless a flag says that it is a file of them."""
    paths = choose_paths(prompt, files, file_flags(how), 'glassgpt generate "Once upon a time"')
    if not (files or file_flags(how)):
        return [Text([options.read_prompt("-" if prompt is None else prompt, how.encoding)])]
    texts: list[Text] = []
    for path in paths:
        rows = list(read_texts(path, how, PROMPT_FIELDS, True, keep_indent=True, used=inputs, lists=["messages"]))
        if not rows:
            raise GlassGPTError(f"{describe(path)} holds no prompts; put one on each line")
        texts += rows
    return texts


def prepare(
    lm: Model, text: Text, sampling: Sampling, as_message: bool, system: str | None, inputs: Sequence[str]
) -> Stream:
    """A row's instruction and input are worded as they were in training."""
    record, prompt = text.record, given(text)
    more = record.trimmed(name, "") if record and (name := record.only(*inputs)) else ""
    if not isinstance(prompt, str):
        if more:
            warn(f"the model reads a row's messages alone, without {name!r}")
        prompt = options.with_system(system, prompt)
    elif not more:
        prompt = options.worded(lm, prompt, as_message, system)
    elif lm.checkpoint.template and lm.checkpoint.chat_template is None:
        prompt = (f"{system}\n\n" if system else "") + apply_template(lm.checkpoint.template, prompt, more)
    else:
        prompt = options.worded(lm, apply_template(PLAIN_TEMPLATE, prompt, more), as_message, system)
    with blame(record):
        return lm.prepare(prompt, sampling)


def given(text: Text) -> str | Turns:
    """A text, or a row's messages."""
    if text.chunks or text.record is None:
        return text.string
    messages = text.record.array("messages")
    with blame(text.record):
        return check_messages(list(map(respell_message, messages)))


def write_stream(prompt: str, stream: Stream) -> None:
    if sys.stdout.isatty():  # a pipe gets the new text alone
        print(f"\x1b[2m{terminal.visible(prompt)}\x1b[0m", end="", flush=True)
    for piece in stream:
        terminal.write(piece)
    terminal.write("\n")


def write_batch(name: str, texts: list[Text], results: Iterable[Generation], json: bool, between: str) -> None:
    for text, result in zip(texts, results, strict=True):
        if json:
            terminal.write_json({"model": name, "prompt": given(text), **asdict(result)})
        else:  # a conversation has no one text to show
            terminal.write(f"{text.string}{between}{result.text}\n\n")
