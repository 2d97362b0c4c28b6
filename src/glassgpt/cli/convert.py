"""glassgpt convert"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from glassgpt.cli import options, terminal


def command(
    source: Annotated[str, Argument(help="Anything that --model takes.", show_default=False)],
    out: Annotated[Path, Argument(help="The folder (hf) or file (gguf, pth) to write.", show_default=False)],
    to: Annotated[str | None, Option(help="hf, gguf or pth.  [default: by OUT's suffix, else hf]")] = None,
    dtype: Annotated[str, Option(help="For gguf: f32, or f16 at half the size.")] = "f32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that is already at OUT.")] = False,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    json: options.Json = False,
) -> None:
    """Write a model for transformers (hf), llama.cpp (gguf) or the GPTModel of Raschka's book (pth).

    Example: glassgpt convert gpt2 gpt2.gguf --to gguf --dtype f16
    """
    from glassgpt.checkpoint import book, converting, reading
    from glassgpt.sources import open_checkpoint

    out = out.expanduser()
    to = converting.choose_format(out, to, dtype)
    converting.check_spared(None if source == "untrained" else reading.find_model(source), out, overwrite)
    checkpoint = open_checkpoint(source, tokenizer=tokenizer, heads=heads)
    converting.write_checkpoint(checkpoint, out, to, dtype)
    config = book.book_config(checkpoint.config)
    if json:
        terminal.write_json({"out": str(out), "to": to, "dtype": dtype, "config": config})
    else:
        print(f"Wrote {terminal.visible(str(out))}" + (f", a state dict for GPTModel({config})" if to == "pth" else ""))
