"""glassgpt chat"""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from importlib import import_module
from typing import Annotated, Any

from typer import Option

import glassgpt
from glassgpt.api import Model
from glassgpt.cli import options, terminal
from glassgpt.cli.signatures import FlagsOf
from glassgpt.decoding.sampling import Sampling
from glassgpt.errors import GlassGPTError
from glassgpt.results import Generation
from glassgpt.template import Turns
from glassgpt.text.reading import read_chunks, split_lines

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_KEY = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
HELP = f"Ctrl-C stops an answer. End a line with \\ to go on. /clear starts again, and /exit or {END_KEY} leaves."


def command(
    *,
    model: Annotated[str, Option("--model", "-m", help="Any model that has a chat template.")] = DEFAULT_MODEL,
    system: options.System = None,
    schema: options.Schema = None,
    encoding: options.Encoding = "utf-8",
    json: options.Json = False,
    settings: Annotated[dict[str, Any], FlagsOf(Sampling, group="Sampling", max_tokens=1024)],
    loading: options.Loading,
) -> None:
    """Talk with a chat model. From a pipe, each line is a message.

    Example: glassgpt chat --system "Answer in one sentence."
    """
    sampling, typed = options.sampling(settings, schema), sys.stdin.isatty()
    lm = glassgpt.load(model, **loading)
    if lm.chat_template is None:
        raise GlassGPTError(f"{model} has no chat template; use glassgpt generate, or fine-tune it on conversations")
    chat = Conversation(lm, sampling, system)
    if typed:
        lm.warm_up()
        terminal.note(HELP)
    for message in join_continued(typed_lines() if typed else split_lines(read_chunks("-", encoding))):
        if message == "/exit":
            break
        if message == "/clear":
            chat.turns.clear()
            continue
        try:
            reply = chat.answer(message, show=not json, stoppable=typed)
        except GlassGPTError as error:
            if not typed:
                raise
            terminal.note(f"error: {error}")  # one bad message does not lose the conversation
            continue
        if json:
            terminal.write_json({"model": model, "prompt": message, **asdict(reply)})
        if reply.finish_reason == "length":
            terminal.note("note: the answer was cut short by --max-tokens or the context")


class Conversation:
    """Each prompt begins with the one before, which the model has cached, so earlier turns are not read again."""

    def __init__(self, lm: Model, sampling: Sampling, system: str | None) -> None:
        self.lm, self.sampling, self.system = lm, sampling, system
        self.turns: Turns = []

    def answer(self, message: str, show: bool, stoppable: bool) -> Generation:
        turns, ids = self._fit([*self.turns, {"role": "user", "content": message}])
        room = min(self.sampling.max_tokens, self.lm.context - len(ids))
        with closing(self.lm.prepare(ids, replace(self.sampling, max_tokens=room))) as stream:
            try:
                for piece in stream:
                    if show:
                        terminal.write(piece)
            except KeyboardInterrupt as interrupt:
                if not stoppable or type(interrupt) is not KeyboardInterrupt:  # not Ctrl-C, but a signal to end
                    raise
        if show:
            terminal.write("\n\n" if stoppable else "\n")
        self.turns = [*turns, {"role": "assistant", "content": stream.result.text}]
        return stream.result

    def _fit(self, turns: Turns) -> tuple[Turns, list[int]]:
        """Forget the oldest exchanges once there is no room for an answer. The system prompt always stays."""
        context, count = self.lm.context, len(turns)
        limit = context - min(self.sampling.max_tokens, context // 4)
        while len(ids := self.lm.encode(options.with_system(self.system, turns))) > limit and len(turns) > 1:
            # Forgetting means reading the rest again, so make room for several more turns at once.
            turns, limit = turns[2:], context // 2
        if len(ids) >= context:
            raise GlassGPTError(f"the message makes {len(ids):,} tokens, and the context holds {context:,}; shorten it")
        if len(turns) < count:
            terminal.note(f"note: the context is full, so the oldest {count - len(turns):,} messages are forgotten")
        return turns, ids


def typed_lines() -> Iterator[str | None]:
    """Lines from the keyboard, and None for Ctrl-C."""
    with suppress(ImportError):  # Windows' console edits lines itself
        import_module("readline")
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # with the output in a file, the prompt still belongs on the screen
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt as interrupt:
            if type(interrupt) is not KeyboardInterrupt:
                raise
            terminal.note(f"  (/exit or {END_KEY} leaves)")
            yield None


def join_continued(lines: Iterator[str | None]) -> Iterator[str]:
    """Messages: lines joined where they end in a backslash, without the blank ones. None drops what is unfinished."""
    held = ""
    for line in lines:
        held = "" if line is None else held + line.removesuffix("\n")
        if held.endswith("\\"):
            held = held[:-1] + "\n"
            continue
        if held.strip():
            yield held.strip()
        held = ""
    if held.strip():
        yield held.strip()
