"""What takes real processes: kills, a full disk, and torchrun."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import glassgpt
from glassgpt.training.folder import RunFolder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, resource limits and gloo on loopback")

# The C locale also shows that no text is read or written in the locale's encoding.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "LC_ALL": "C",
    "PYTHONUTF8": "0",
    "PYTHONCOERCECLOCALE": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done


def test_a_whole_checkpoint_survives_kills_and_a_full_disk(train, text, tmp_path, small_flags, state, log):
    flags = [*small_flags(), "--dropout=0.1", "--eval-every=1", "--device=cpu", "--quiet"]
    done = python(Path(__file__).with_name("mishaps.py"), tmp_path, text, *flags)
    assert done.stderr.count("error: cannot write") == len(done.stderr.splitlines()) == 2
    whole = train("whole", dropout=0.1, eval_every=1)
    expected = {"kill-writing": -signal.SIGXFSZ, "full-model": 1, "full-state": 1, "term": -signal.SIGTERM}
    steps = {}
    for name, status in json.loads(done.stdout).items():
        assert status == expected.get(name, -signal.SIGKILL), name
        assert glassgpt.load(tmp_path / name, device="torch-cpu").generate("the", 2).ids
        steps[name] = RunFolder(tmp_path / name).read_state().position.step
        result = train(name, resume=True, eval_every=100)
        torch.testing.assert_close(state(result.out), state(whole.out), atol=0, rtol=0)
        logged = [row["step"] for row in log(result, "loss")]
        assert logged == sorted(set(logged))
        assert not list(result.out.rglob("*tmp*"))
    assert (steps["kill-0"], steps["kill-6"], steps["full-state"], steps["term"]) == (2, 3, 2, 3)


def test_two_processes_match_one_and_resume(train, tmp_path, small_flags, state):
    # Answers of unequal length, in a batch that does not divide evenly, weigh the processes differently.
    rows = [{"prompt": f"{n}:", "completion": "ab" * (1 + n % 6)} for n in range(40)]
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text("\n".join(map(json.dumps, rows)))
    one = train("one", tasks, batch_size=5)
    launch = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    command = [
        *launch.split(),
        "--local-addr=127.0.0.1",
        "-m",
        "glassgpt",
        "train",
        "--out",
        tmp_path / "two",
        "--device=cpu",
    ]
    python(*command, tasks, *small_flags(batch_size=5), "--micro-batch=2", "--pause-at=3")
    assert RunFolder(tmp_path / "two").read_state().position.step == 3
    shutil.copytree(tmp_path / "two", tmp_path / "two-then-one")
    alone = train("two-then-one", tasks, batch_size=5, resume=True)
    torch.testing.assert_close(state(alone.out), state(one.out), atol=1e-4, rtol=0)
    done = python(*command, "--resume", "--json")
    assert "2 processes" in done.stderr
    assert json.loads(done.stdout)["loss"] == pytest.approx(one.loss, abs=1e-4)
    torch.testing.assert_close(state(tmp_path / "two"), state(one.out), atol=1e-4, rtol=0)


def test_a_run_imports_neither_pytorchs_compiler_nor_the_cpu_engine(text, tmp_path, small_flags):
    """Together they would add two seconds to every run."""
    code = (
        "import sys, glassgpt.cli; glassgpt.cli.run(sys.argv[1:]); print({'torch._dynamo', 'numba'} & {*sys.modules})"
    )
    done = python("-c", code, "train", text, "--out", tmp_path, *small_flags(steps=1), "--device=cpu")
    assert "held-out loss" in done.stdout and done.stdout.endswith("set()\n")
