"""Run `glassgpt serve` beside llama.cpp's server, and print how it stands against its targets.

    pip install '.[dev]' llama-cpp-python
    python benchmarks/serving.py --text wiki.test.raw --llama-server path/to/llama-server --results serving.json
    python benchmarks/serving.py --results serving.json        # print saved results again

Requests stream, at OpenAI's defaults: temperature 1 and no filter. llama.cpp first runs a heat with each of its
kinds of speculative decoding, and the fastest goes on. Compile llama-server for the machine. The run needs Linux and
an otherwise idle machine.
"""

import argparse
import asyncio
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import jsonschema
from harness import convert, machine, report, results, targets
from harness.corpus import Corpus
from harness.engines import ENGINES, UNFILTERED, WINDOW
from harness.race import NEAR, alternate, leaders
from harness.results import Ratio
from harness.worker import Worker, run_apart, seconds
from servers import call, glassgpt_server, message, started

from glassgpt.errors import GlassGPTError
from glassgpt.sources import open_checkpoint

PROMPT_TOKENS = 16
# Its prompt cache in RAM costs time and cannot help here, where no prompt comes twice.
LLAMA_OPTIONS = "--flash-attn on --no-kv-unified --cache-ram 0 --offline"
DRAFTED = "--spec-type draft-simple --spec-draft-sampling probabilistic --spec-draft-n-max"
SHORT = {"type": "string", "maxLength": 24}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMA = record(
    name=SHORT,
    age={"type": "integer", "minimum": 0, "maximum": 120},
    mood={"enum": ["happy", "sad", "angry"]},
    address=record(street=SHORT, city=SHORT),
    hobbies={"type": "array", "items": SHORT, "minItems": 2, "maxItems": 2},
    biography={"type": "string", "minLength": 100, "maxLength": 200},
)


class Row(NamedTuple):
    title: str
    clients: int
    tokens: int  # for each; under a schema, the most
    schema: dict | None = None


ROWS = {
    "one": Row("one client", 1, 128),
    "sixteen": Row("16 clients", 16, 64),
    "schema": Row("a schema", 1, 512, SCHEMA),
}


class Peer(NamedTuple):
    engine: str
    detail: str = ""
    options: str = ""
    drafter: str | None = None


PEERS = {
    "f16": Peer("llama-f16"),
    "f16-ngram": Peer("llama-f16", "n-gram lookup", "--spec-type ngram-simple,ngram-mod"),
    "f16-q8-drafts": Peer("llama-f16", "5 drafts by Q8_0", f"{DRAFTED} 5", "llama-q8"),
    "f16-q4-drafts": Peer("llama-f16", "3 drafts by Q4_0", f"{DRAFTED} 3", "llama-q4"),
    "q8": Peer("llama-q8"),
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", nargs="+", metavar="FILE", help="prompts come from each in turn")
    add("--llama-server", metavar="PATH", help="without it, glassgpt is only compared with itself")
    add("--model", default="gpt2", help="a name or a Hugging Face folder (default: gpt2)")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--rounds", type=int, default=targets.LEAST_ROUNDS, help="turns for each contestant (default: %(default)s)")
    add("--threads", type=int, default=machine.cores(), help="for each of them (default: all physical cores)")
    add("--results", type=Path, metavar="FILE", help="a new JSON file or, without --text, one to print")
    options = parser.parse_args()
    if not (options.text or options.results):
        parser.error("give --text to measure, or --results to print what was saved")
    return options


class Race(ExitStack):
    def __init__(self, options):
        super().__init__()
        self.options, self.running = options, {}
        self.corpus = Corpus(options.text, open_checkpoint(options.model).tokenizer)

    def contestant(self, name):
        """A server or, for "exact in process" and the like, a worker."""
        engine = name.split()[0]
        key = name if name.endswith("in process") else engine
        if key not in self.running:
            self.running[key] = self.enter_context(self.start(key, engine))
            if key != engine:
                self.running[key].run(seconds, "warm_up", self.corpus.passage(PROMPT_TOKENS))
        return self.running[key]

    def start(self, name, engine):
        model, threads = self.options.model, self.options.threads
        if name != engine:
            return Worker(ENGINES[engine], convert.source_folder(model), threads)
        if name not in PEERS:
            return glassgpt_server(model, "--device", "cpu", "--precision", name, "--threads", threads)
        peer = PEERS[name]
        entries = [ENGINES[engine] for engine in (peer.engine, peer.drafter) if engine]
        if not all(convert.model_path(model, entry).exists() for entry in entries):
            run_apart(convert.convert, model, entries)
        command = [self.options.llama_server, "--threads", threads, "--parallel", 16, "--ctx-size", 16 * WINDOW]
        for flag, entry in zip(("--model", "--model-draft"), entries, strict=False):
            command += [flag, convert.model_path(model, entry)]
        return started(command + f"{LLAMA_OPTIONS} {peer.options}".split())

    def prompts(self, row):
        return [self.corpus.passage(PROMPT_TOKENS) for _ in range(row.clients)]

    def turn(self, name, row, prompts):
        """Tokens a second, and each client's seconds to its first token."""
        contestant = self.contestant(name)
        time.sleep(0.03)  # the last one's threads are still spinning
        if isinstance(contestant, Worker):
            return row.clients * row.tokens / contestant.run(seconds, "generate", prompts, row.tokens, UNFILTERED), []
        if name.endswith("without the schema"):
            row, prompts = ROWS["one"], [prompt[::-1] for prompt in prompts]  # the same server must not know them
        return asyncio.run(over_http(contestant.port, name in PEERS, row, prompts))

    def heat(self, row, wanted):
        """Each of llama.cpp's settings' best speed on short texts. A server's first request only warms it up."""
        short = row if row.schema else row._replace(tokens=32 // min(row.clients, 4))
        names = [name for name in PEERS if self.options.llama_server and set(wanted) & set(groups(name))]
        for name in names:
            self.turn(name, Row("", 1, 2), self.prompts(ROWS["one"]))
        heat = dict.fromkeys(names, 0.0)
        for share in (0, NEAR):
            prompts = self.prompts(row)
            heat |= {name: max(heat[name], self.turn(name, short, prompts)[0]) for name in leaders(heat, share, groups)}
        return heat

    def measure(self, key):
        """In each round all get the same new prompts. One more round comes first, to warm glassgpt up."""
        wanted = [name for ours, theirs, _ in targets.SERVING[key] for name in (ours, theirs)]
        row, heat = ROWS[key], self.heat(ROWS[key], wanted)
        ours = [name for name in dict.fromkeys(wanted) if name not in (targets.FAITHFUL, targets.ANY)]
        peers = leaders(heat, 1, groups)
        for name in ours:
            self.turn(name, row, self.prompts(row))
        rates, waits = ({name: [] for name in ours + peers} for _ in range(2))
        for turn in range(self.options.rounds):
            prompts = self.prompts(row)
            for name in alternate(rates, turn):
                rate, firsts = self.turn(name, row, prompts)
                rates[name].append(rate)
                waits[name] += firsts
        return {"rates": rates, "heat": heat, "first_token_seconds": waits}


async def over_http(port, is_llama, row, prompts):
    body = {"max_tokens": row.tokens, "stream": True, "stream_options": {"include_usage": True}}
    if is_llama:  # whose own defaults are not OpenAI's
        body |= {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    if not row.schema:
        body["ignore_eos"] = True
    elif is_llama:
        body["json_schema"] = row.schema
    else:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "person", "schema": row.schema}}
    requests = [message("/v1/completions", body | {"prompt": prompt, "seed": sum(prompt)}) for prompt in prompts]
    start = time.perf_counter()
    replies = await asyncio.gather(*(call(port, request) for request in requests))
    elapsed = time.perf_counter() - start
    for reply in replies:
        if reply.status != 200 or (not row.schema and reply.tokens != row.tokens):
            raise RuntimeError(f"a server did not write {row.tokens} tokens: {reply.data[-500:]}")
        if row.schema and not is_llama:
            jsonschema.validate(reply.streamed_json, row.schema)
    return sum(reply.tokens for reply in replies) / elapsed, [reply.first_event for reply in replies]


def groups(name):
    return ENGINES[PEERS[name].engine].groups if name in PEERS else ()


def label(name):
    if name in PEERS:
        return ", ".join(filter(None, [ENGINES[PEERS[name].engine].label, PEERS[name].detail]))
    return f"glassgpt {name}"


def verdicts(rows):
    for key, wanted in targets.SERVING.items():
        rates = rows.get(key, {}).get("rates", {})
        for ours, theirs, factor in wanted:
            rivals = [name for name in rates if name == theirs or theirs in groups(name)]
            measured, result = "", report.NOT_RUN
            if rivals:
                ratio, rival = min((Ratio.of(rates[ours], rates[name]), name) for name in rivals)
                measured, result = f"{ratio} {label(rival)}", ratio.verdict(factor)
            yield ROWS[key].title, ours, measured, f"{factor}× {theirs}", result


def figures(rows):
    for key, row in rows.items():
        for name in row["rates"] | row["heat"]:
            waits = row["first_token_seconds"].get(name)
            wait = f"{1000 * median(waits):,.0f} / {1000 * max(waits):,.0f}" if waits else ""
            yield ROWS[key].title, label(name), report.speed_cell(row, name), wait


def main():
    options = parse_options()
    if options.text:
        run = results.begin(options)
        with Race(options) as race:
            for key in options.rows:
                run["rows"][key] = race.measure(key)
                results.save(run, options.results)
    else:
        run = results.load(options.results)
    print(f"{run['model']} at commit {run['commit']}, on {report.machine(run)}\n")
    print(report.table(["Row", "Server", "Measured", "Target", "Result"], verdicts(run["rows"])), end="\n\n")
    header = ["Row", "Server", "Tokens a second: median (range); † in the heat", "First token, median / slowest ms"]
    print(report.table(header, figures(run["rows"])))


if __name__ == "__main__":
    try:
        main()
    except GlassGPTError as error:
        sys.exit(f"error: {error}")
