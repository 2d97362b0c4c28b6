"""glassgpt generate"""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import glassgpt
from glassgpt.cli import options, terminal
from glassgpt.decoding.sampling import Sampling
from glassgpt.errors import GlassGPTError
from glassgpt.template import apply_template
from glassgpt.text.reading import read_lines

if TYPE_CHECKING:
    from glassgpt.api import Model
    from glassgpt.decoding.request import Request


def command(
    prompt: Annotated[str | None, Argument(help="The text to continue, or - for standard input.")] = None,
    file: Annotated[str | None, Option("--file", "-f", help="A file with one prompt on each line.")] = None,
    max_tokens: Annotated[int, Option(help="The most tokens to write.")] = Sampling.max_tokens,
    temperature: Annotated[float, Option(help="Higher is more varied; 0 is greedy.")] = Sampling.temperature,
    top_k: Annotated[int | None, Option(help="Draw from this many likeliest tokens; 0 is off.")] = Sampling.top_k,
    top_p: Annotated[float | None, Option(help="Draw from the fewest tokens that hold this share.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens under this fraction of the best one's chance.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages tokens already seen.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same text.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this string. May be repeated.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end-of-text.")] = False,
    instruct: Annotated[bool, Option("--instruct", help="Word the prompt as in the model's fine-tuning.")] = False,
    model: options.Models = None,
    precision: options.Precision = "exact",
    device: options.Device = "auto",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    heads: options.Heads = None,
    encoding: options.Encoding = "utf-8",
    json: options.Json = False,
) -> None:
    """Continue a prompt, printing the text as it comes.

    Example: glassgpt generate "Every effort moves you" --temperature 0 --max-tokens 20
    """
    sampling = Sampling(max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, stop, ignore_eos)
    prompts, names = read_prompts(prompt, file, encoding), model or [options.DEFAULT_MODEL]
    for name in names:
        lm = glassgpt.load(name, precision, device, threads, tokenizer=tokenizer, heads=heads)
        requests = [lm.request(instruction(lm, name, text) if instruct else text, sampling) for text in prompts]
        terminal.note_if_cut(max(request.dropped for request in requests))
        if len(names) > 1 and not json:
            terminal.write(f"── {name} ──\n")
        if json or file:
            write_batch(lm, name, prompts, requests, json)
            continue
        if sys.stdout.isatty() and not instruct:  # a pipe gets the new text alone
            print(f"\x1b[2m{terminal.visible(prompts[0])}\x1b[0m", end="", flush=True)
        for i in lm.scheduler.stream(requests[0]):
            terminal.write(requests[0].pieces[i])
        terminal.write("\n")


def read_prompts(prompt: str | None, file: str | None, encoding: str) -> list[str]:
    if file is None:
        if prompt is None and sys.stdin.isatty():
            raise GlassGPTError('give a prompt, such as: glassgpt generate "Once upon a time"')
        return [options.read_prompt("-" if prompt is None else prompt, encoding)]
    if prompt is not None:
        raise GlassGPTError("give a prompt or --file, not both")
    # An editor does not show a space at the end of a line, yet it would change the last token and all that follows.
    if prompts := [line.rstrip() for line in read_lines(file, encoding) if line.strip()]:
        return prompts
    raise GlassGPTError(f"{file} holds no prompts; put one on each line")


def instruction(lm: "Model", name: str, text: str) -> str:
    if lm.checkpoint.template is None:
        raise GlassGPTError(f"{name} was not fine-tuned on instructions, so it has no template; drop --instruct")
    return apply_template(lm.checkpoint.template, text)


def write_batch(lm: "Model", name: str, prompts: list[str], requests: "list[Request]", json: bool) -> None:
    from glassgpt.api import Generation

    for prompt, result in zip(prompts, map(Generation.of, lm.scheduler.run(requests)), strict=True):
        if json:
            terminal.write_json({"model": name, "prompt": prompt, **asdict(result)})
        else:
            terminal.write(f"{prompt}{result.text}\n\n")
