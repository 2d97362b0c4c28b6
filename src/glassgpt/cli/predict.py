"""glassgpt predict"""

from dataclasses import asdict
from typing import Annotated

from rich.cells import cell_len, set_cell_size
from typer import Option

import glassgpt
from glassgpt.cli import options, terminal
from glassgpt.display import percent
from glassgpt.errors import GlassGPTError, warn_if_cut
from glassgpt.results import Prediction


def command(
    prompt: options.Prompt,
    *,
    top: Annotated[int | None, Option(help="How many tokens to show.  [default: 10]")] = None,
    choice: Annotated[
        list[str] | None, Option(help="Show this whole string's probability instead. May be repeated.", metavar="TEXT")
    ] = None,
    instruct: options.Instruct = False,
    system: options.System = None,
    model: options.Models = None,
    encoding: options.Encoding = "utf-8",
    json: options.Json = False,
    loading: options.Loading,
) -> None:
    """Show the likeliest next tokens.

    Example: glassgpt predict "The cat sat" --model gpt2 --model distilgpt2

    Example: glassgpt predict "He spread the toast with" --choice " butter" --choice " marmalade"
    """
    if choice and top is not None:
        raise GlassGPTError("every --choice is shown, so leave out --top")
    text, names = options.read_prompt(prompt, encoding), model or [options.DEFAULT_MODEL]
    columns = []
    try:
        for name in names:
            lm = glassgpt.load(name, **loading, drafts=False)
            worded = options.worded(lm, text, instruct, system)
            result = lm.predict(worded, 10 if top is None else top, choices=choice or None)
            warn_if_cut(result.dropped)
            if json:
                rest = {} if choice else {"remainder": remainder(result)}
                rows = [asdict(token) for token in result.top]
                terminal.write_json({"model": name, "top": rows, **rest, "dropped": result.dropped})
            else:
                columns.append([terminal.visible(name), *bars(result, 16)] if len(names) > 1 else bars(result, 40))
    finally:  # a model that fails does not lose the results before it
        terminal.write_columns(columns)


def remainder(result: Prediction) -> float:
    return max(0.0, 1 - sum(token.probability for token in result.top))


def bars(result: Prediction, width: int) -> list[str]:
    rows = [(terminal.quoted(token.text), token.probability) for token in result.top]
    if result.others:
        rows.append((f"{result.others:,} others", remainder(result)))
    label_width, largest = max(cell_len(label) for label, _ in rows), max(share for _, share in rows) or 1
    share_width = max(6, *(len(percent(share)) for _, share in rows))
    lines = []
    for label, share in rows:
        whole, eighths = divmod(round(8 * width * share / largest), 8)
        bar = "█" * whole + " ▏▎▍▌▋▊▉"[eighths]
        lines.append(f"{set_cell_size(label, label_width)} {percent(share):>{share_width}} {bar}")
    return lines
