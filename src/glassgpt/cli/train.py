"""glassgpt train"""

import os
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from glassgpt.cli import options, terminal
from glassgpt.training.run import train_with
from glassgpt.training.settings import TrainSettings


def command(
    files: Annotated[list[str] | None, Argument(help="Files, folders of them, or - for standard input.")] = None,
    *,
    config: Annotated[str | None, Option(help="A TOML file of these settings. Flags override it.")] = None,
    settings: Annotated[dict[str, Any], options.FlagsOf(TrainSettings)],
    json: options.Json = False,
) -> None:
    """Train a model on your own data, or fine-tune one. What you leave out is chosen from the data and the device.

    \b
    The data is plain text, or rows in JSONL, JSON, CSV, TSV or Parquet:
      documents     {"text": "..."}
      completions   {"prompt": "...", "completion": "..."}
      instructions  {"instruction": "...", "input": "...", "output": "..."}
      chats         {"messages": [{"role": "user", "content": "..."}, ...]}
      labels        {"text": "...", "topic": "..."}, with --label topic

    \b
    Examples:
      glassgpt train my.txt --out run --minutes 2
      glassgpt train chats.jsonl --from gpt2 --lora --out tuned
      glassgpt train spam.csv --from gpt2 --label Label --out filter
    """
    data = {"files": files or None, "val": settings.get("val") or None}  # an empty list would override the TOML file's
    result = train_with(TrainSettings.of(settings | data, config))
    if os.environ.get("RANK", "0") != "0":  # under torchrun, one process speaks for all
        return
    if json:
        values = asdict(result) | {"out": str(result.out)}
        terminal.write_json({name: value for name, value in values.items() if value is not None})
        return
    measured = f"held-out loss {result.loss:.4f} on {result.held_out_tokens:,} tokens"
    if result.confusion:
        measured = (
            f"held-out accuracy {result.accuracy:.1%} and loss {result.loss:.4f} on {result.held_out_tokens:,} texts"
        )
    spent = f"{result.steps:,} steps and {result.tokens:,} tokens in {result.seconds:.1f} s"
    terminal.write(f"{result.out}: {measured}; {spent}\n")
    if table := result.confusion:
        names = {label: terminal.quoted(label) for label in table}
        columns = [[names[given], *(f"{row[given]:,}" for row in table.values())] for given in table]
        terminal.write_columns([["true \\ given", *names.values()], *columns])
