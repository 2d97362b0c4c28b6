"""Caches, threads and processes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import tiny_model

import glassgpt
from glassgpt.cpu import backend, compiling, store
from glassgpt.cpu.compiling import Kernel


@pytest.fixture
def cache(tiny, tmp_path, monkeypatch):
    """An empty cache that keeps even tiny weights. The kernels are loaded first, so that none is compiled into it."""
    tiny.predict("a")
    monkeypatch.setenv("GLASSGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "SMALLEST", 0)
    return tmp_path / "cache"


def test_packed_weights_are_kept_by_content(cache, tiny, tiny_folder, tmp_path):
    copy = shutil.copytree(tiny_folder, tmp_path / "copy")
    for folder in tiny_folder, tiny_folder, copy:
        np.testing.assert_array_equal(glassgpt.load(folder).logits("abc"), tiny.logits("abc"))
    assert len(list(cache.glob("weights/*.0.packed"))) == 1
    (other := tiny_model(seed=1)).save(copy)
    np.testing.assert_array_equal(glassgpt.load(copy).logits("abc"), other.logits("abc"))


@pytest.mark.parametrize("damage", [lambda size: b"cut", bytes])
def test_a_damaged_or_unwritable_cache_only_costs_time(cache, tiny, tiny_folder, damage):
    glassgpt.load(tiny_folder)
    for path in cache.glob("weights/*.0.packed"):
        path.write_bytes(damage(path.stat().st_size))
    np.testing.assert_array_equal(glassgpt.load(tiny_folder).logits("abc"), tiny.logits("abc"))
    shutil.rmtree(cache)
    cache.write_text("a file, where a folder should be")
    np.testing.assert_array_equal(glassgpt.load(tiny_folder).logits("abc"), tiny.logits("abc"))


def test_the_cache_is_bounded(cache, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "LIMIT", 2.5 * tiny.backend.weights.size)
    for seed in range(4):
        tiny_model(seed).save(tmp_path / str(seed))
        glassgpt.load(tmp_path / str(seed))
    assert len(list(cache.glob("weights/*.0.packed"))) == 2


def test_packed_weights_go_when_their_model_does(cache, tiny_folder, tmp_path):
    glassgpt.load(tiny_folder)
    for seed in 1, 2, 3:
        tiny_model(seed).save(tmp_path / "tuned")
        glassgpt.load(tmp_path / "tuned", "int8")
        assert len(list(cache.glob("weights/*.packed"))) == 3
    shutil.rmtree(tmp_path / "tuned")
    glassgpt.load(tiny_folder)
    assert len(list(cache.glob("weights/*"))) == 2  # the first model's weights, and its note


@pytest.mark.parametrize("kept", [True, False])
def test_a_loaded_model_outlives_its_file(cache, tiny, tiny_folder, tmp_path, monkeypatch, kept):
    monkeypatch.setattr(backend, "DRAFT_FROM", 0)
    monkeypatch.setattr(backend, "PATIENCE", 0)
    monkeypatch.setattr(store, "SMALLEST", 0 if kept else 10**9)
    lm = glassgpt.load(folder := shutil.copytree(tiny_folder, tmp_path / "model"))
    tiny_model(seed=1).save(tmp_path / "other")
    shutil.copyfile(tmp_path / "other/model.safetensors", folder / "model.safetensors")
    with pytest.warns(match="draft model"):
        assert lm.generate("abc", 20, seed=1, ignore_eos=True) == tiny.generate("abc", 20, seed=1, ignore_eos=True)
    np.testing.assert_array_equal(glassgpt.load(folder).logits("abc"), tiny_model(seed=1).logits("abc"))


def test_only_generating_makes_the_draft_model(cache, tiny_folder, monkeypatch):
    monkeypatch.setattr(backend, "DRAFT_FROM", 0)
    lm = glassgpt.load(tiny_folder)
    lm.predict("abc")
    lm.logits("abc")
    assert not list(cache.glob("weights/*.4.packed"))
    lm.generate("abc", 5, ignore_eos=True)
    assert list(cache.glob("weights/*.4.packed"))


def double(array):
    array[0] *= 2


@pytest.mark.parametrize("damage", [b"", b"not a pickle", "unwritable"])
def test_a_damaged_kernel_cache_is_rebuilt(cache, damage):
    def run():
        array = np.array([21])
        Kernel(double).compiled_for((array,))(array)
        return array[0]

    assert run() == 42
    files = list(cache.glob(f"kernels/{compiling.version()}/double/**/*.nb?"))
    assert len(files) == 2
    if damage == "unwritable":
        shutil.rmtree(cache)
        cache.touch()
    else:
        for path in files:
            path.write_bytes(damage)
    assert run() == run() == 42


def test_two_first_runs_at_once_write_nothing_into_the_install(cli, tiny_folder, tmp_path):
    arguments = ["predict", "abc", "--model", tiny_folder, "--json"]
    command, environment = (
        [sys.executable, "-m", "glassgpt", *arguments],
        os.environ | {"GLASSGPT_CACHE": str(tmp_path)},
    )
    runs = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [run.communicate()[0] for run in runs]
    third = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert [*outputs, third.stdout] == [cli(*arguments).out] * 3
    assert list(tmp_path.rglob("*.nbc"))
    assert not list(Path(glassgpt.__file__).parent.rglob("*.nb?"))


def test_several_threads_at_once():
    lm = tiny_model(load={"threads": 2}, emb_dim=256)
    jobs = [lambda i=i: lm.generate("abc" * i, 30, seed=i) for i in range(1, 9)]
    jobs += [lambda: "".join(lm.stream("xyz", 30, seed=1)), lambda: lm.logits("Hello").tobytes()]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda job: job(), jobs * 3)) == expected * 3


FORK_AND_ONE_CPU = """
import os, sys, glassgpt
lm = glassgpt.load(sys.argv[1], threads=4)
expected = lm.generate("abc", 20, seed=1)
if (child := os.fork()) == 0:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os._exit(lm.generate("abc", 20, seed=1) != expected)
assert os.waitpid(child, 0)[1] == 0
assert lm.generate("abc", 20, seed=1) == expected
assert not {"torch", "ml_dtypes"} & sys.modules.keys()  # each is slow to import
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="Linux only")
def test_a_fork_after_use_with_more_threads_than_cpus(tmp_path):
    tiny_model(emb_dim=256).save(tmp_path)
    subprocess.run([sys.executable, "-c", FORK_AND_ONE_CPU, tmp_path], check=True, timeout=600)
