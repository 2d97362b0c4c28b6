import itertools
import os
import runpy
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import tiny_model

from glassgpt.backend import Hook
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import Sampling


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one may land in a finaliser
def test_an_interrupt_anywhere_changes_no_text():
    trials = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "interrupts.py"))["Trials"]()
    places = {}

    def interrupt(job, function):
        """Python looks for signals as a function starts, and after a call into C. A job's first run counts those."""
        counter, chosen = itertools.count(), trials.random.randrange(places[job]) if job in places else -1

        def watch(frame, event, argument):
            if event in ("call", "c_return") and next(counter) == chosen:
                raise KeyboardInterrupt

        try:
            sys.setprofile(watch)
            function()
        finally:
            sys.setprofile(None)
        places.setdefault(job, next(counter))

    with ThreadPoolExecutor(1) as other_thread:
        assert sum(trials.run(interrupt, other_thread) for _ in range(300)) > 200


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_in_the_middle_of_another_threads_step(alone):
    lm, inside, forked = tiny_model(), threading.Event(), threading.Event()
    expected = alone("abc", 9, seed=1, ignore_eos=True).text
    paused = lm.stream("abc", 9, seed=1, ignore_eos=True)
    first = next(paused)
    hook = Hook("residual", 1, lambda *_: (inside.set(), forked.wait()))
    endless = Request([1, 2], Sampling(10**9, ignore_eos=True), lm.tokenizer, hooks=[hook])
    thread = threading.Thread(target=lambda: list(lm.scheduler.run([endless])))
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(300)  # ends a hang
            texts = first + "".join(paused), lm.generate("abc", 9, seed=1, ignore_eos=True).text
            os._exit(0 if texts == (expected, expected) and not lm.busy else 1)
        finally:
            os._exit(2)
    endless.cancel()
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    assert first + "".join(paused) == expected


def test_many_threads_get_their_own_texts(drafted, alone):
    def job(i):
        if i % 3 == 0:
            return "".join(drafted.stream(f"thread {i}", 30, seed=i))
        if i % 3 == 1:
            drafted.patch("the cat", "the dog", answer="a", minus="b")
        return drafted.generate_batch([f"thread {i}"] * 20, 30, seed=i)[-1].text

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(job, range(24))) == [alone(f"thread {i}", 30, seed=i).text for i in range(24)]
