"""Interrupts a tiny model at random moments, as Ctrl-C does, and checks that no text changes and nothing hangs.

    python benchmarks/interrupts.py [--count 10000] [--seed 0]

Between them, the jobs use drafts, shared prefixes, a sliding window, preemption, a grammar, edits, scoring and borrowed
slots. After each interrupt, streams that were under way go on, on another thread, and must give their usual text. It
needs PyTorch to make the model, and a Unix for the timer.
"""

import argparse
import faulthandler
import random
import signal
import string
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

import glassgpt
from glassgpt.cpu import backend
from glassgpt.decoding.sampling import Sampling
from glassgpt.nn import GPTModel
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

ALPHABET = [*string.ascii_lowercase, *string.digits, " ", "-", "é", END_OF_TEXT]
SIZES = {"vocab_size": len(ALPHABET), "context_length": 32, "emb_dim": 32, "n_heads": 2, "n_layers": 2}
STEER = [glassgpt.Edit("residual", 1, add=0.5, positions=[-1]), glassgpt.Edit("values", 0, head=1, set=0)]
PROMPTS = [f"the same start {'ab' * i}" for i in range(6)]

JOBS = [
    lambda lm: lm.generate_batch(PROMPTS, 8, seed=1, ignore_eos=True),
    lambda lm: lm.generate("the same start", 24, seed=2, repetition_penalty=1.2, stop=["zzz"]),
    lambda lm: list(lm.stream("abababab", 8, temperature=0, edits=STEER)),
    lambda lm: lm.generate("call", seed=3, regex=r"tel [0-9]{2}-00-[0-9]{2}"),
    lambda lm: lm.score("the same start of a text that is longer than the window").logprobs[1:].tolist(),
    lambda lm: lm.logits("the same start ab").tolist(),
    lambda lm: lm.patch("the cat", "the dog", answer="a", minus="b").effects.tolist(),
]
BYSTANDERS = [
    ("the same start ab", Sampling(30, seed=4, ignore_eos=True, frequency_penalty=0.3), {"alternatives": 1}),
    ("the same", Sampling(20, seed=5, stop=["ab", "éé"]), {"edits": STEER}),
    ("a code", Sampling(20, seed=6, regex="[a-z]{4}-then-[0-9]{4}"), {}),
]


def tiny_model(**options):
    """With a draft model, five slots and short steps."""
    torch.manual_seed(0)
    with (
        mock.patch.multiple(backend, DRAFT_FROM=0, PATIENCE=0),
        mock.patch.multiple(backend.CpuBackend, slots=5),
    ):
        lm = glassgpt.load(GPTModel(SIZES), tokenizer=Tokenizer.from_characters(ALPHABET), **options)
    lm.backend.step_tokens = 24
    lm.warm_up()
    return lm


class Trials:
    def __init__(self, seed=0):
        self.random, self.lm, plain = random.Random(seed), tiny_model(), tiny_model(drafts=False)
        self.lm.scheduler.drafting.controller.model_length = lambda *_: self.random.choice([0, 2, 5])
        self.expected = [job(plain) for job in JOBS]
        self.expected_bystanders = [self._finish(self._bystander(plain, i)) for i in range(len(BYSTANDERS))]

    def run(self, interrupt, other_thread):
        """`interrupt(job, function)` calls the function and may break it off. Returns whether it did."""
        job, watched = self.random.randrange(len(JOBS)), self.random.randrange(len(BYSTANDERS))
        paused, active = self._bystander(self.lm, watched), self._bystander(self.lm, watched)
        next(paused)
        self.lm.start([active])  # so it takes part in the very step that is interrupted
        try:
            interrupt(job, lambda: JOBS[job](self.lm))
            landed = False
        except KeyboardInterrupt:
            landed = True
        other_thread.submit(self._check, job, watched, paused, active).result()  # a lock left held would stop it
        return landed

    def _check(self, job, watched, paused, active):
        while not active.finish_reason:
            self.lm.step()
        assert (active.result, active.logprobs) == self.expected_bystanders[watched], "an active stream changed"
        assert self._finish(paused) == self.expected_bystanders[watched], "a paused stream changed"
        assert JOBS[job](self.lm) == self.expected[job], f"job {job} changed"

    def _bystander(self, lm, index):
        prompt, sampling, options = BYSTANDERS[index]
        return lm.prepare(prompt, sampling, **options)

    def _finish(self, stream):
        list(stream)
        return stream.result, stream.logprobs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    trials, began, landed, seconds = Trials(arguments.seed), time.perf_counter(), 0, {}
    faulthandler.enable()
    armed = False

    def ring(*_):
        if armed:  # a signal can arrive a little after its timer is stopped
            raise KeyboardInterrupt

    def interrupt(job, function):
        """At a random moment within the time that the job takes, which is learnt from runs that are not hit."""
        nonlocal armed
        usual = seconds.get(job, 1.0)
        start = time.perf_counter()
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, trials.random.uniform(1e-6, usual))
            function()
        finally:
            armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        seconds[job] = min(usual, 1.5 * (time.perf_counter() - start))

    signal.signal(signal.SIGALRM, ring)
    with ThreadPoolExecutor(1) as other_thread:
        while landed < arguments.count:
            faulthandler.dump_traceback_later(120, exit=True)  # a hang
            landed += trials.run(interrupt, other_thread)
            if landed and landed % 500 == 0:
                print(f"{landed:,}", end=" ", file=sys.stderr, flush=True)
    print(f"{landed:,} interrupts in {time.perf_counter() - began:.0f} s: no crash, hang or changed text")


if __name__ == "__main__":
    main()
