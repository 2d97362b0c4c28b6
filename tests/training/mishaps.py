"""Runs `glassgpt train ARGUMENTS --out FOLDER/NAME` once for each mishap, and prints each one's exit status.

Each run is a fork, so that torch is imported only once.
"""

import json
import os
import resource
import signal
import sys
from functools import partial

from glassgpt import cli
from glassgpt.training import folder, loop


def before_call(owner, name, number, action):
    original, calls = getattr(owner, name), iter(range(10**6))

    def patched(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    setattr(owner, name, patched)


def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def kill_in_mid_write(number):
    """Past the limit the system kills the process, inside the very call that writes."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    before_call(folder, "save_file", number, partial(limit_files, 9000))


at_step = partial(before_call, loop.Trainer, "step")
MISHAPS = {
    **{f"kill-{n}": partial(at_step, 2, partial(before_call, os, "replace", n, kill)) for n in range(7)},
    "kill-writing": partial(kill_in_mid_write, 2),
    "full-model": partial(at_step, 2, partial(limit_files, 9000)),
    "full-state": partial(at_step, 2, partial(limit_files, 25000)),
    "term": partial(at_step, 2, partial(kill, signal.SIGTERM)),
}

if __name__ == "__main__":
    loop.Loop.show = lambda _: None
    statuses = {}
    for name, arrange in MISHAPS.items():
        if not (child := os.fork()):
            arrange()
            os._exit(cli.run(["train", *sys.argv[2:], "--out", f"{sys.argv[1]}/{name}"]))
        statuses[name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(json.dumps(statuses))
