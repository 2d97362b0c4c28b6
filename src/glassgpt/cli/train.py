"""glassgpt train"""

import os
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from glassgpt.cli import options, terminal
from glassgpt.training import train
from glassgpt.training.settings import SIZES

# An option that is not given is None, so that a TOML file, a resumed run or the plan can fill it in.
Text = str | None
Whole = int | None
Number = float | None
Switch = bool | None


def command(
    files: Annotated[list[str] | None, Argument(help="Text, JSONL, JSON or CSV files, or folders of them.")] = None,
    out: Annotated[Text, Option("--out", "-o", help="The folder for the model and its run.  [default: run]")] = None,
    config: Annotated[Text, Option(help="A TOML file of these settings. Flags override it.")] = None,
    val: Annotated[list[str] | None, Option(help="Held-out data. May be repeated.  [default: the last tenth]")] = None,
    encoding: Annotated[Text, Option(help="The encoding of files that have no byte-order mark.")] = None,
    tokenizer: Annotated[Text, Option(help="char, bpe, or a model whose tokenizer to use, such as gpt2.")] = None,
    vocab_size: Annotated[Whole, Option(help="The size of a bpe tokenizer.")] = None,
    from_: Annotated[Text, Option("--from", help="Fine-tune this model: a name, a folder or a file.")] = None,
    lora: Annotated[Switch, Option("--lora", help="Learn only low-rank changes, merged on saving.")] = None,
    lora_rank: Annotated[Whole, Option(help="Their rank.  [default: 16]")] = None,
    size: Annotated[Text, Option(help=f"A preset: {', '.join(SIZES)}.")] = None,
    layers: Annotated[Whole, Option(help="Transformer blocks.")] = None,
    heads: Annotated[Whole, Option(help="Attention heads.")] = None,
    width: Annotated[Whole, Option(help="The width of the embeddings.")] = None,
    context: Annotated[Whole, Option(help="Tokens in a sequence.")] = None,
    steps: Annotated[Whole, Option(help="Stop after this many updates.")] = None,
    epochs: Annotated[Number, Option(help="Stop after this many passes over the data.")] = None,
    minutes: Annotated[Number, Option(help="Stop after this long.")] = None,
    batch_size: Annotated[Whole, Option(help="Sequences in an update, over all processes.")] = None,
    optimizer: Annotated[Text, Option(help="muon or adamw.")] = None,
    learning_rate: Annotated[Number, Option(help="The peak learning rate.")] = None,
    momentum: Annotated[Number, Option(help="Muon's momentum, and AdamW's first beta.")] = None,
    weight_decay: Annotated[Number, Option(help="On the blocks' matrices.")] = None,
    dropout: Annotated[Number, Option(help="The share of activations to drop.")] = None,
    clip: Annotated[Number, Option(help="The largest gradient norm; 0 is off.  [default: 1]")] = None,
    seed: Annotated[Whole, Option(help="For the first weights, the order of the data and dropout.")] = None,
    device: Annotated[Text, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    precision: Annotated[Text, Option(help="float32 or bfloat16, for the products. Weights stay float32.")] = None,
    compile: Annotated[Switch, Option("--compile/--no-compile", help="Use torch.compile.")] = None,
    threads: options.Threads = None,
    micro_batch: Annotated[Whole, Option(help="Sequences in a forward pass. Fewer need less memory.")] = None,
    eval_every: Annotated[Whole, Option(help="Evaluate, save and sample every this many steps.")] = None,
    prompt: Annotated[Text, Option(help="The start of each sample.")] = None,
    tensorboard: Annotated[Switch, Option("--tensorboard", help="Also log to OUT/tensorboard.")] = None,
    quiet: Annotated[Switch, Option("--quiet", help="Show no progress.")] = None,
    pause_at: Annotated[Whole, Option(help="Save and stop at this step, to go on with --resume.")] = None,
    resume: Annotated[Switch, Option("--resume", help="Go on with the run in --out.")] = None,
    overwrite: Annotated[Switch, Option("--overwrite", help="Replace the run in --out.")] = None,
    json: options.Json = False,
) -> None:
    """Train a model on your own text, or fine-tune one. What you leave out is chosen from the data and the device.

    Example: glassgpt train my.txt --out run --minutes 2

    Example: glassgpt train instructions.jsonl --from gpt2 --lora --out tuned
    """
    result = train(**{name: value for name, value in locals().items() if name != "json"})
    if os.environ.get("RANK", "0") != "0":  # under torchrun, one process speaks for all
        return
    if json:
        terminal.write_json(asdict(result) | {"out": str(result.out)})
    else:
        terminal.write(
            f"{result.out}: held-out loss {result.loss:.4f} on {result.held_out_tokens:,} tokens; "
            f"{result.steps:,} steps and {result.tokens:,} tokens in {result.seconds:.1f} s\n"
        )
