"""Taking the measurements."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from harness import convert, machine, quality
from harness.engines import DEFAULT, ENGINES, REFERENCE, WINDOW, LlamaCpp
from harness.rows import ROWS
from harness.targets import ANY, FAITHFUL
from harness.worker import Worker, peak_megabytes, run_apart, seconds

# Shares of the best speed in a group of peers.
CONTENDER = 0.5  # in the row that a row follows, to run its heat
NEAR = 0.75  # in a heat, to get another try: the gap may be bad luck or a cold start
TIE = 0.9  # after that try, to run the first rounds at full length, which decide
TIE_BREAK_ROUNDS = 2
BRIEF = 1  # seconds; a try this short may be mostly a cold start, so it is repeated too
QUALITY_WINDOWS = 2

PREDICT_IN_TRANSFORMERS = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
with torch.inference_mode():
    top = model(**tokenizer(sys.argv[2], return_tensors="pt"), logits_to_keep=1).logits[0, -1].softmax(-1).topk(10)
print(tokenizer.convert_ids_to_tokens(top.indices), top.values)
"""


class Race(ExitStack):
    def __init__(self, options, corpus, heats):
        super().__init__()
        self.options, self.corpus, self.heats = options, corpus, heats
        self.entries = {name: entry for name, entry in ENGINES.items() if name in options.engines}
        self.ours = [name for name, entry in self.entries.items() if entry.ours]
        self.workers = {}

    def prepare(self):
        model, entries = self.options.model, list(self.entries.values())
        if any(issubclass(entry.kind, LlamaCpp) for entry in entries):
            run_apart(machine.check_llama_cpp, self.options.avx2)
        if not all(convert.model_path(model, entry).exists() for entry in entries):
            run_apart(convert.convert, model, entries)

    def start(self, entry):
        return Worker(entry, convert.model_path(self.options.model, entry), self.options.threads)

    def worker(self, name):
        """An engine that stays loaded, and has paid the costs of its first calls."""
        if name not in self.workers:
            self.workers[name] = self.enter_context(self.start(ENGINES[name]))
            self.workers[name].run(seconds, "warm_up", self.corpus.passage(16))
        return self.workers[name]

    def rate(self, name, task):
        return task.tokens / self.worker(name).run(seconds, *task.call)

    def speeds(self, keys):
        """Paired rounds against the winners of each row's heat. The rows may differ in nothing but their sampling."""
        warmed_by_heat = {key for key in keys if key not in self.heats} - {"sentences"}
        turns = [(key, name) for key in keys for name in self.finalists(key)]
        for key, name in turns:
            if name in self.ours or key not in warmed_by_heat:
                self.rate(name, ROWS[key].task(self.corpus, heat=True))
        rates = {key: {} for key in keys}
        for turn in range(self.options.rounds):
            tasks, taken = {key: ROWS[key].task(self.corpus, heat=False) for key in keys}, {}
            for key, name in alternate(turns, turn):
                if name not in taken or not ENGINES[name].kind.samples_for_free:
                    taken[name] = self.rate(name, tasks[key])
                rates[key].setdefault(name, []).append(taken[name])
            if turn + 1 == TIE_BREAK_ROUNDS:
                rates = {key: drop_losers(rates[key]) for key in keys}
                turns = [(key, name) for key in keys for name in rates[key]]
        return {key: {"rates": rates[key], "heat": self.heats.get(key, {})} for key in keys}

    def finalists(self, key):
        if key == "sentences":
            return [*self.ours, "hf-f32"]
        if key not in self.heats:
            self.heats[key] = self.heat(key)
        return self.ours + leaders(self.heats[key], TIE)

    def heat(self, key):
        """Each peer's best speed on a short task."""
        row = ROWS[key]
        names = [name for name, entry in self.entries.items() if not entry.ours and (entry.groups or key == "decode")]
        if row.follows in self.heats:
            names = leaders(self.heats[row.follows], CONTENDER)
        task = row.task(self.corpus, heat=True)
        heat = {name: self.rate(name, task) for name in names}
        task = row.task(self.corpus, heat=True)
        again = [name for name in heat if name in leaders(heat, NEAR) or task.tokens / heat[name] < BRIEF]
        return heat | {name: max(heat[name], self.rate(name, task)) for name in again}

    def quality(self):
        self.close()  # the engines that were timed, which would leave no memory for float64
        self.workers = {}
        ids = self.corpus.opening(QUALITY_WINDOWS * WINDOW + 1)
        reference = convert.cache_folder(self.options.model) / f"float64-{convert.digest(ids)}.npz"
        if not reference.exists():
            with self.start(REFERENCE) as worker:
                worker.run(quality.save_reference, ids, reference)

        def compare(name):
            with self.start(ENGINES[name]) as worker:
                return worker.run(quality.compare, ids, reference)

        names = [name for name in self.entries if name != "hf-f32" and not name.endswith("unfused")]
        return {name: compare(name) for name in [*names, "hf-f32"]}  # its error is part of `exact`'s target

    def memory(self):
        """The peak of a new process that writes one sequence of 1,024 tokens."""

        def peak(entry):
            for _ in range(2 if entry.ours else 1):  # glassgpt's first run on a machine compiles and packs
                with self.start(entry) as worker:
                    worker.run(seconds, "warm_up", self.corpus.passage(16))
                    worker.run(seconds, "generate", [self.corpus.passage(WINDOW - 64)], 64, DEFAULT)
                    megabytes = worker.run(peak_megabytes)
            return megabytes

        return {name: peak(entry) for name, entry in self.entries.items()}

    def startup(self):
        """Runs a second, from start to exit, for the ten likeliest next tokens."""
        folder = convert.source_folder(self.options.model)
        commands = {name: self.command("predict", name) for name in self.ours}
        commands["hf-f32"] = [sys.executable, "-c", PREDICT_IN_TRANSFORMERS, folder]
        for command in commands.values():
            run_command([*command, "Hello"])
        rates = {name: [] for name in commands}
        for turn in range(self.options.rounds):
            prompt = "The " + self.corpus.tokenizer.decode(self.corpus.passage(8))
            for name in alternate(commands, turn):
                rates[name].append(1 / run_command([*commands[name], prompt]))
        return {"rates": rates}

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


def leaders(heat, share, groups=lambda name: ENGINES[name].groups):
    """The peers that reach a share of the best speed in a group that some target names."""
    chosen = set()
    for group in (FAITHFUL, ANY):
        members = {name: rate for name, rate in heat.items() if group in groups(name)}
        chosen |= {name for name, rate in members.items() if rate >= share * max(members.values())}
    return [name for name in heat if name in chosen]


def drop_losers(rates):
    winners = leaders({name: max(samples) for name, samples in rates.items()}, 1)
    return {name: samples for name, samples in rates.items() if name in winners or ENGINES[name].ours}


def alternate(names, turn):
    """Forwards, then backwards, so that a drift in the machine's speed favours nobody."""
    return list(names)[:: -1 if turn % 2 else 1]


def run_command(command, environment=None):
    start = time.perf_counter()
    result = subprocess.run(command, env=os.environ | (environment or {}), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed: {result.stderr}")
    return time.perf_counter() - start
