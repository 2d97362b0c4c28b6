"""Run `glassgpt serve` beside llama.cpp's server and beside `generate_batch`, and print how they compare.

    pip install '.[dev]' llama-cpp-python
    python benchmarks/serving.py --text wiki.test.raw --llama-server path/to/llama-server

Compile llama-server for the machine. The run needs Linux and an otherwise idle machine.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

import numpy as np
from harness import convert, machine
from harness.corpus import Corpus
from harness.engines import CONTEXT, DEFAULT, ENGINES, GREEDY, UNFILTERED
from harness.race import alternate
from harness.report import table
from harness.worker import Worker, run_apart, seconds
from servers import call, glassgpt_server, message, started

from glassgpt.sources import open_checkpoint

SLOTS, PROMPT_TOKENS = 16, 16
NEW_TOKENS = {1: 128, SLOTS: 64}  # by the number of clients
OURS, PEERS = ["exact", "int8"], ["llama-f16", "llama-q8"]
SAMPLINGS = {"top-k": DEFAULT, "greedy": GREEDY, "unfiltered": UNFILTERED}
TARGETS = [(1, "exact", ["llama-f16"], 2), (SLOTS, "exact", ["llama-f16"], 1.5), (SLOTS, "int8", PEERS, 3)]
HTTP_TARGET = 0.1
# Its prompt cache in RAM costs time and cannot help here, where no prompt comes twice.
LLAMA_OPTIONS = "--flash-attn on --no-kv-unified --cache-ram 0"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", nargs="+", required=True, metavar="FILE", help="prompts come from each in turn")
    add("--llama-server", metavar="PATH", help="without it, only the cost of HTTP is measured")
    add("--llama-options", default=LLAMA_OPTIONS, help="(default: %(default)s)")
    add("--model", default="gpt2", help="a name or a Hugging Face folder (default: gpt2)")
    add("--clients", nargs="+", type=int, choices=NEW_TOKENS, default=list(NEW_TOKENS))
    add("--sampling", choices=SAMPLINGS, default="top-k", help="top-k is 50 at temperature 0.8; unfiltered is OpenAI's")
    add("--no-stream", action="store_true", help="ask for whole responses")
    add("--rounds", type=int, default=7, help="turns for each contestant")
    add("--threads", type=int, default=machine.cores(), help="for each of them (default: all cores)")
    return parser.parse_args()


def over_http(server, stream):
    """A contestant takes prompts, and returns its seconds for all of them and each one's time to the first token."""

    async def run(prompts, count, sampling):
        body = {"max_tokens": count, "temperature": sampling.temperature, "top_k": sampling.top_k or 0}
        body |= {"top_p": 1, "min_p": 0, "seed": sum(prompts[0]), "ignore_eos": True}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        requests = [message("/v1/completions", body | {"prompt": prompt}) for prompt in prompts]
        start = time.perf_counter()
        replies = await asyncio.gather(*(call(server.port, request) for request in requests))
        elapsed = time.perf_counter() - start
        for reply in replies:
            if reply.status != 200 or reply.tokens != count:
                raise RuntimeError(f"{server.process.args[0]} did not write {count} tokens: {reply.data[-500:]}")
        return elapsed, [reply.first_event for reply in replies if stream]

    return lambda *task: asyncio.run(run(*task))


def in_process(worker):
    return lambda *task: (worker.run(seconds, "generate", *task), [])


def start_peer(options, name):
    run_apart(convert.convert, options.model, [ENGINES[name]])
    return started(
        [
            *(options.llama_server, "--model", convert.model_path(options.model, ENGINES[name]), "--offline"),
            *("--threads", options.threads, "--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT),
            *options.llama_options.split(),
        ]
    )


def start_contestants(options, stack):
    contestants, stream = {}, not options.no_stream
    for name in OURS:
        flags = ["--device", "cpu", "--precision", name, "--threads", options.threads]
        contestants[name] = over_http(stack.enter_context(glassgpt_server(options.model, *flags)), stream)
        worker = Worker(ENGINES[name], convert.source_folder(options.model), options.threads)
        contestants[f"{name} in process"] = in_process(stack.enter_context(worker))
    for name in PEERS if options.llama_server else []:
        contestants[name] = over_http(stack.enter_context(start_peer(options, name)), stream)
    return contestants


def measure(contestants, corpus, clients, sampling, rounds):
    """In each round all get the same new prompts. One more round comes first, to warm them up."""
    rates, waits = defaultdict(list), defaultdict(list)
    for turn in range(-1, rounds):
        prompts = [corpus.passage(PROMPT_TOKENS) for _ in range(clients)]
        for name in alternate(contestants, turn):
            time.sleep(0.03)  # the last one's threads are still spinning
            elapsed, firsts = contestants[name](prompts, NEW_TOKENS[clients], sampling)
            if turn >= 0:
                rates[name].append(clients * NEW_TOKENS[clients] / elapsed)
                waits[name] += firsts
    return rates, waits


def label(name):
    engine, _, where = name.partition(" ")
    return f"{ENGINES[engine].label} {where}".strip()


def figures(results):
    for clients, (rates, waits) in results.items():
        for name, values in rates.items():
            speed = f"{median(values):,.0f} ({min(values):,.0f}–{max(values):,.0f})"
            firsts = [f"{1000 * np.percentile(waits[name], share):,.0f}" if waits[name] else "" for share in (50, 99)]
            yield str(clients), label(name), speed, *firsts


def verdicts(results):
    """Each ratio is the median of the rounds' own ratios."""
    for clients, (rates, _) in results.items():
        for wanted, name, peers, factor in TARGETS:
            if wanted == clients and peers[0] in rates:
                best = max(peers, key=lambda peer: median(rates[peer]))
                ratio = np.median(np.divide(rates[name], rates[best]))
                yield str(clients), name, f"{ratio:.2f}× {label(best)}", f"{factor}×", verdict(ratio >= factor)
        for name in OURS:
            cost = 1 - np.median(np.divide(rates[name], rates[f"{name} in process"]))
            yield str(clients), name, f"HTTP costs {cost:.1%}", f"under {HTTP_TARGET:.0%}", verdict(cost < HTTP_TARGET)


def verdict(met):
    return "met" if met else "**missed**"


def main():
    options = parse_options()
    corpus, sampling = Corpus(options.text, open_checkpoint(options.model).tokenizer), SAMPLINGS[options.sampling]
    with ExitStack() as stack:
        contestants = start_contestants(options, stack)
        results = {n: measure(contestants, corpus, n, sampling, options.rounds) for n in options.clients}
    form = "whole responses" if options.no_stream else "streamed"
    print(f"{options.model}, {options.sampling}, {form}, on {options.threads} threads of {machine.describe()}\n")
    print(table(["Clients", "Engine", "Measured", "Target", "Result"], verdicts(results)), end="\n\n")
    header = ["Clients", "Engine", "Tokens a second: median (range)", "First token, p50 ms", "p99 ms"]
    print(table(header, figures(results)))


if __name__ == "__main__":
    main()
