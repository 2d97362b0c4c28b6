"""An engine in a process of its own, which is frozen between calls so that its threads cannot spin."""

import multiprocessing
import os
import re
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_engine = None


class Worker:
    def __init__(self, entry, path, threads):
        self.pool = _new_process()
        self.pid = self.pool.submit(_load, entry, path, threads).result()
        os.kill(self.pid, signal.SIGSTOP)

    def run(self, function, *arguments):
        """Return function(engine, *arguments)."""
        os.kill(self.pid, signal.SIGCONT)
        result = self.pool.submit(_call, function, *arguments).result()
        os.kill(self.pid, signal.SIGSTOP)
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in multiprocessing.active_children():
            if process.pid == self.pid:
                process.kill()
        self.pool.shutdown()


def run_apart(function, *arguments):
    """Call a function in a new process, to keep its libraries and memory out of this one."""
    with _new_process() as pool:
        return pool.submit(function, *arguments).result()


def seconds(engine, method, *arguments):
    engine.seconds = 0.0
    written = getattr(engine, method)(*arguments)
    if method == "generate" and [len(ids) for ids in written] != [arguments[1]] * len(arguments[0]):
        raise RuntimeError(f"{type(engine).__name__} did not write {arguments[1]} tokens for each prompt")
    return engine.seconds


def peak_megabytes(_):
    """Resident memory, mapped files included. getrusage would count the parent's peak as well."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def _new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _load(entry, path, threads):
    global _engine
    _engine = entry.kind(path, entry.precision, threads)
    return os.getpid()


def _call(function, *arguments):
    return function(_engine, *arguments)
