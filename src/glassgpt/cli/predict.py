"""glassgpt predict"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from rich.cells import cell_len, set_cell_size
from typer import Option

import glassgpt
from glassgpt.cli import options, terminal

if TYPE_CHECKING:
    from glassgpt.api import Prediction


def command(
    prompt: options.Prompt,
    top: Annotated[int, Option(help="How many tokens to show.")] = 10,
    model: options.Models = None,
    precision: options.Precision = "exact",
    device: options.Device = "auto",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    encoding: options.Encoding = "utf-8",
    json: options.Json = False,
) -> None:
    """Show the likeliest next tokens.

    Example: glassgpt predict "The cat sat" --model gpt2 --model distilgpt2
    """
    text, names = options.read_prompt(prompt, encoding), model or [options.DEFAULT_MODEL]
    columns = []
    for name in names:
        result = glassgpt.load(name, precision, device, threads, tokenizer=tokenizer, heads=heads).predict(text, top)
        terminal.note_if_cut(result.dropped)
        if json:
            rows = [asdict(token) for token in result.top]
            terminal.write_json({"model": name, "top": rows, "remainder": remainder(result), "dropped": result.dropped})
        else:
            columns.append([terminal.visible(name), *bars(result, 16)] if len(names) > 1 else bars(result, 40))
    terminal.write_columns(columns)


def remainder(result: "Prediction") -> float:
    return max(0.0, 1 - sum(token.probability for token in result.top))


def bars(result: "Prediction", width: int) -> list[str]:
    rows = [(terminal.quoted(token.text), token.probability) for token in result.top]
    rows.append((f"{len(result.probabilities) - len(rows):,} others", remainder(result)))
    label_width, largest = max(cell_len(label) for label, _ in rows), max(share for _, share in rows)
    lines = []
    for label, share in rows:
        whole, eighths = divmod(round(8 * width * share / largest), 8)
        lines.append(f"{set_cell_size(label, label_width)} {share:6.1%} {'█' * whole}{' ▏▎▍▌▋▊▉'[eighths]}")
    return lines
