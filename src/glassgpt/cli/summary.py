"""glassgpt summary"""

from typing import Annotated

from typer import Option

import glassgpt
from glassgpt.cli import options, terminal
from glassgpt.errors import GlassGPTError, check_choice


def command(
    model: Annotated[
        str | None, Option("--model", "-m", help="A hub id, a short name, a folder or a file.  [default: gpt2]")
    ] = None,
    preset: Annotated[
        str | None, Option(help="Start from an untrained GPT-2 of this size: 124M, 355M, 774M or 1558M.")
    ] = None,
    layers: Annotated[int | None, Option(help="Change the number of blocks.")] = None,
    heads: Annotated[
        int | None, Option(help="Change the number of attention heads, or give it if the file does not.")
    ] = None,
    width: Annotated[int | None, Option(help="Change the embedding width.")] = None,
    context: Annotated[int | None, Option(help="Change the context length.")] = None,
    vocab_size: Annotated[int | None, Option(help="Change the size of the vocabulary.")] = None,
    tie: Annotated[
        bool | None, Option("--tie/--no-tie", help="Share the token embedding with the output head, or do not.")
    ] = None,
    batch_size: Annotated[int, Option(help="Sequences in the batch.")] = 1,
    tokens: Annotated[int | None, Option(help="Tokens in each sequence.  [default: the context]")] = None,
    json: options.Json = False,
) -> None:
    """Show a model's shapes, parameters, memory and FLOPs.

    Example: glassgpt summary --preset 124M --tie --batch-size 2 --tokens 4
    """
    from glassgpt.summary.sizes import PRESETS

    if preset is not None:
        if model is not None:
            raise GlassGPTError("give --model or --preset, not both")
        check_choice("--preset", preset, tuple(PRESETS))
    source = PRESETS[preset] if preset else model or options.DEFAULT_MODEL
    flags = {
        "n_layers": layers,
        "emb_dim": width,
        "context_length": context,
        "vocab_size": vocab_size,
        "tie_weights": tie,
    }
    changes = {name: value for name, value in flags.items() if value is not None}
    summary = glassgpt.summarize(source, batch_size, tokens, heads=heads, **changes)
    if json:
        terminal.write_json(summary.to_dict())
    else:
        print(summary)
