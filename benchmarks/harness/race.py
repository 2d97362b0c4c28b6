"""Taking the measurements. Each method returns one row's figures."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version
from tempfile import TemporaryDirectory

from glassgpt.files import atomic
from glassgpt.text.reading import read_json_object
from harness import convert, machine, quality
from harness.engines import ANY, CONTEXT, DEFAULT, ENGINES, FAITHFUL, PLAIN, REFERENCE, LlamaCpp
from harness.rows import ROWS, Task
from harness.worker import Worker, peak_megabytes, run_apart, seconds

QUALIFYING_SHARE, SECOND_TRY_SHARE = 0.75, 0.5  # of the best peer's speed in the heat

PREDICT_IN_TRANSFORMERS = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
with torch.inference_mode():
    top = model(**tokenizer(sys.argv[2], return_tensors="pt"), logits_to_keep=1).logits[0, -1].softmax(-1).topk(10)
print(tokenizer.convert_ids_to_tokens(top.indices), top.values)
"""


class Race(ExitStack):
    def __init__(self, options, corpus):
        super().__init__()
        self.options, self.corpus = options, corpus
        self.entries = {name: entry for name, entry in ENGINES.items() if name in options.engines}
        self.ours = [name for name, entry in self.entries.items() if entry.ours]
        self.workers, self.finalists = {}, {}

    def prepare(self):
        model, entries = self.options.model, list(self.entries.values())
        if any(entry.kind is LlamaCpp for entry in entries):
            run_apart(machine.check_llama_cpp, self.options.avx2)
        if not all(convert.model_path(model, entry).exists() for entry in entries):
            run_apart(convert.convert, model, entries)

    def measure(self, row):
        if row in ROWS and row != "sentences":
            return self.speed(ROWS[row])
        return getattr(self, row.replace("-", "_"))()

    def start(self, entry):
        return Worker(entry, convert.model_path(self.options.model, entry), self.options.threads)

    def worker(self, name):
        """An engine that stays loaded, and has paid the costs of its first calls."""
        if name not in self.workers:
            worker = self.workers[name] = self.enter_context(self.start(ENGINES[name]))
            ours = name in self.ours  # glassgpt loads its drafting model only once it is worth it
            worker.run(seconds, "generate", [self.corpus.passage(16)], 128 if ours else 2, DEFAULT)
        return self.workers[name]

    def rate(self, name, task):
        return task.tokens / self.worker(name).run(seconds, *task.call)

    def speed(self, row):
        """Every peer runs a short heat. Those that could be the best then take turns with glassgpt at full length."""
        heat = {}
        if row.family not in self.finalists:
            heat = self.heat(row)
            self.finalists[row.family] = list(heat) if self.options.no_heats else qualifiers(heat, QUALIFYING_SHARE)
        rates = {name: [] for name in self.finalists[row.family]}
        for turn in range(self.options.rounds * row.turns):
            task = row.task(self.corpus, heat=False)
            for name in alternate(rates, turn):
                rates[name].append(self.rate(name, task))
        return {"rates": rates, "heat": heat}

    def heat(self, row):
        """It also warms the engines up. A near miss may be bad luck or a cold start, so it gets a second try."""
        task, again = row.task(self.corpus, heat=True), row.task(self.corpus, heat=True)
        heat = {name: self.rate(name, task) for name in self.entries}
        near_misses = set(qualifiers(heat, SECOND_TRY_SHARE)) - set(qualifiers(heat, QUALIFYING_SHARE))
        return heat | {name: max(heat[name], self.rate(name, again)) for name in near_misses}

    def sentences(self):
        rates = {name: [] for name, entry in self.entries.items() if entry.ours or PLAIN in entry.groups}
        warm_up, padding = Task(1, ("score_sentences", self.corpus.sentences(4))), []
        for name in rates:
            self.rate(name, warm_up)
        for turn in range(self.options.rounds):
            ours, theirs, share = ROWS["sentences"].tasks(self.corpus, self.options.sentences)
            padding.append(share)
            for name in alternate(rates, turn):
                rates[name].append(self.rate(name, ours if name in self.ours else theirs))
        return {"rates": rates, "heat": {}, "sentences": self.options.sentences, "padding": padding}

    def quality(self):
        ids = self.corpus.ids[0][: self.options.windows * CONTEXT + 1]
        reference = convert.cache_folder(self.options.model) / f"reference-{convert.digest(ids)}.npz"
        if not reference.exists():
            with self.start(REFERENCE) as worker:
                worker.run(quality.save_reference, ids, reference)

        def compare(entry):
            with self.start(entry) as worker:
                return worker.run(quality.compare, ids, reference)

        return {name: self.remembered(compare, entry, reference.stem) for name, entry in self.entries.items()}

    def memory(self):
        """The peak of a new process that writes one sequence to the end of the context."""
        prompt = self.corpus.passage(CONTEXT - 64)

        def peak(entry):
            for _ in range(2 if entry.ours else 1):  # glassgpt's first run on a machine compiles and packs
                with self.start(entry) as worker:
                    worker.run(seconds, "generate", [prompt], 64, DEFAULT)
                    megabytes = worker.run(peak_megabytes)
            return megabytes

        return {name: self.remembered(peak, entry, "memory") for name, entry in self.entries.items()}

    def remembered(self, measure, entry, what):
        """A peer's untimed figures change only with its version, so they are measured once."""
        if entry.ours:
            return measure(entry)
        key = convert.digest((entry.label, version(entry.package), self.options.avx2))
        path = convert.cache_folder(self.options.model) / f"{what}-{key}.json"
        if not path.exists():
            figures = measure(entry)
            with atomic(path) as temporary:
                temporary.write_text(json.dumps({"figures": figures}))
        return read_json_object(path)["figures"]

    def startup(self):
        """Seconds from start to exit for the ten likeliest next tokens."""
        folder = convert.source_folder(self.options.model)
        commands = {name: self.command("predict", name) for name in self.ours}
        for command in commands.values():
            run_command([*command, "Hello"])
        commands["hf-f32"] = [sys.executable, "-c", PREDICT_IN_TRANSFORMERS, folder]
        times = {name: [] for name in commands}
        for turn in range(self.options.rounds):
            prompt = "The " + self.corpus.tokenizer.decode(self.corpus.passage(8))
            for name in alternate(commands, turn):
                times[name].append(run_command([*commands[name], prompt]))
        return times

    def first_run(self):
        """Seconds to write 64 tokens with nothing compiled or packed."""
        times = {}
        for name in self.ours:
            with TemporaryDirectory() as empty:
                caches = {"GLASSGPT_CACHE": empty, "NUMBA_CACHE_DIR": empty}
                times[name] = run_command([*self.command("generate", name), "--ignore-eos", "Hello"], caches)
        return times

    def command(self, verb, precision):
        flags = ["--model", self.options.model, "--precision", precision, "--threads", str(self.options.threads)]
        return [sys.executable, "-m", "glassgpt", verb, *flags]


def qualifiers(heat, share):
    """glassgpt, and the peers that reach a share of the best speed in a group that some target names."""
    chosen = {name for name in heat if ENGINES[name].ours}
    for group in (FAITHFUL, ANY):
        members = {name: rate for name, rate in heat.items() if group in ENGINES[name].groups}
        chosen |= {name for name, rate in members.items() if rate >= share * max(members.values())}
    return [name for name in heat if name in chosen]


def alternate(names, turn):
    """Forwards, then backwards, so that a drift in the machine's speed favours nobody."""
    return list(names)[:: -1 if turn % 2 else 1]


def run_command(command, environment=None):
    start = time.perf_counter()
    result = subprocess.run(command, env=os.environ | (environment or {}), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed: {result.stderr}")
    return time.perf_counter() - start
