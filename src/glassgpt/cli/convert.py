"""glassgpt convert"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import glassgpt
from glassgpt.cli import options, terminal


def command(
    source: Annotated[
        str, Argument(help="The model to read: a hub id, a short name, a folder or a file.", show_default=False)
    ],
    out: Annotated[Path, Argument(help="The folder (hf) or file (gguf, pth) to write.", show_default=False)],
    to: Annotated[str | None, Option(help="hf, gguf or pth.  [default: by OUT's suffix, else hf]")] = None,
    dtype: Annotated[str, Option(help="The type of a gguf file's matrices: f32, or f16 at half the size.")] = "f32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that is already at OUT.")] = False,
    *,
    opening: Annotated[dict[str, Any], options.FlagsOf(glassgpt.load, "tokenizer", "heads")],
    json: options.Json = False,
) -> None:
    """Export a model for another program.

    The formats are hf for transformers, gguf for llama.cpp, and pth for the code of Raschka's book.

    Example: glassgpt convert gpt2 gpt2.gguf --dtype f16
    """
    from glassgpt.checkpoint import book, converting, reading
    from glassgpt.sources import open_checkpoint

    out = out.expanduser()
    to = converting.choose_format(out, to, dtype)
    named = [name for name in (source, opening.get("tokenizer")) if name not in (None, "untrained")]
    converting.check_spared(filter(None, map(reading.local_path, named)), out, overwrite)
    checkpoint = open_checkpoint(source, **opening)
    converting.check_spared(checkpoint.files, out, overwrite)  # which may lie elsewhere, as an adapter's base does
    converting.write_checkpoint(checkpoint, out, to, dtype)
    config = book.book_config(checkpoint.config)
    if json:
        terminal.write_json({"out": str(out), "to": to, "dtype": dtype, "config": config})
    elif to == "pth":
        terminal.write(f"Wrote {out}, a state dict for GPTModel({config})\n")
    else:
        terminal.write(f"Wrote {out}\n")
