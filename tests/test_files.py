import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from glassgpt import GlassGPTError
from glassgpt.files import atomic, check_replaceable

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's modes, links and signals")
WRITER = """
import sys
from glassgpt.files import atomic
with atomic(sys.argv[1]) as path:
    path.write_text("new")
    path.with_name(".a library's own temporary file").touch()
    print(flush=True)
    sys.stdin.read()
"""


def write(path, text="new", **options):
    with atomic(path, **options) as temporary:
        temporary.write_text(text)


def contents(folder):
    return {path.name: path.is_file() and path.read_text() for path in folder.iterdir()}


@pytest.fixture
def old(tmp_path):
    (tmp_path / "a.csv").write_text("old")
    return tmp_path / "a.csv"


@pytest.fixture
def writer(old):
    """Another process, in the middle of replacing the file."""
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, old], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        yield process


def test_an_interrupted_write_changes_nothing(old):
    with pytest.raises(KeyboardInterrupt), atomic(old) as temporary:
        temporary.write_text("new")
        raise KeyboardInterrupt
    assert contents(old.parent) == {"a.csv": "old"}


@posix
def test_modes_and_links_are_kept(old):
    old.chmod(0o600)
    (link := old.with_name("link")).symlink_to(old.name)
    with atomic(link) as temporary:
        temporary.write_text("new")
        assert stat.S_IMODE(temporary.parent.stat().st_mode) == 0o700
    assert (link.is_symlink(), old.read_text(), stat.S_IMODE(old.stat().st_mode)) == (True, "new", 0o600)


def test_the_longest_name(tmp_path):
    write(tmp_path / ("a" * 255))
    assert contents(tmp_path) == {"a" * 255: "new"}


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_nothing_and_still_ends_the_process(name, writer, old):
    writer.send_signal(number := getattr(signal, name))
    assert writer.wait() == -number
    assert contents(old.parent) == {"a.csv": "old"}


def test_the_next_write_clears_up_after_a_kill(writer, old):
    writer.kill()
    writer.wait()
    write(old.with_name("b"))
    assert contents(old.parent) == {"a.csv": "old", "b": "new"}


def test_a_living_writer_is_left_alone(writer, old):
    write(old, "mine")
    writer.stdin.close()
    assert writer.wait() == 0
    assert contents(old.parent) == {"a.csv": "new"}


@pytest.fixture
def windows(monkeypatch):
    """Windows' rule: nothing is renamed over an open file, and a locked one cannot be moved either."""
    locked, rename = set(), os.rename

    def checked(source, target):
        if Path(target).exists() or Path(source) in locked:
            raise PermissionError(13, "Access is denied")
        rename(source, target)

    monkeypatch.setattr(os, "rename", checked)
    monkeypatch.setattr(os, "replace", checked)
    return locked


def test_a_file_that_is_being_read_is_replaced_on_windows(windows, old):
    write(old)
    assert contents(old.parent) == {"a.csv": "new"}


def test_a_result_that_cannot_be_moved_in_is_kept_and_named(windows, old):
    windows.add(old)
    for text, name in (("first", r"a\.new\.csv"), ("second", r"a\.new2\.csv")):
        with pytest.raises(GlassGPTError, match=f"the result is in .*{name}"):
            write(old, text)
    with pytest.raises(PermissionError):
        write(old, keep=False)
    assert contents(old.parent) == {"a.csv": "old", "a.new.csv": "first", "a.new2.csv": "second"}


@posix
def test_an_input_is_refused_under_any_name(old, monkeypatch):
    old.with_name("soft").symlink_to(old)
    old.with_name("hard").hardlink_to(old)
    check_replaceable(old, ["-", "gpt2", "~nobody at all/a", "a" * 999, old.parent])
    for name in ("a.csv", "soft", "hard"):
        with pytest.raises(GlassGPTError, match="also an input"):
            check_replaceable(old.with_name(name), [old])
    with old.open() as file, pytest.raises(GlassGPTError, match="also an input"):
        monkeypatch.setattr(sys, "stdin", file)
        check_replaceable(old)


@posix
def test_a_models_files_are_refused(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("config.json", "model/config.json", "model/model.safetensors", "model/scores.csv", "model.PTH"):
        (tmp_path / name).touch()
    (tmp_path / "link.json").symlink_to(folder / "config.json")
    for name in ("model/config.json", "link.json", "model.PTH"):
        with pytest.raises(GlassGPTError, match="part of a model"):
            check_replaceable(tmp_path / name)
    with pytest.raises(GlassGPTError, match="part of a model"):
        check_replaceable(folder / "model.safetensors", weights=True)
    with pytest.raises(GlassGPTError, match="not a regular file"):
        check_replaceable(folder)
    check_replaceable(tmp_path / "model.PTH", weights=True)
    check_replaceable(tmp_path / "config.json")
    check_replaceable(folder / "scores.csv")


@posix
@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_the_target_of_a_redirect_is_not_replaced(old, stream, tiny_folder):
    command = [sys.executable, "-m", "glassgpt", "score", "Hi", "-m", tiny_folder, "--json", "--out", f"/dev/{stream}"]
    with old.open("a") as appended:
        assert subprocess.run(command, **{stream: appended}, check=False).returncode == 1
    assert old.read_text().startswith("old") and "logprob" not in old.read_text()


TERMINATED_EXPORT = """
import signal
from glassgpt.checkpoint import hf
from glassgpt.cli import main

def write_half(tensors, path):
    path.write_text("half of the weights")
    signal.raise_signal(signal.SIGTERM)

hf.write_safetensors = write_half
main()
"""


@posix
def test_sigterm_during_a_folder_export_leaves_nothing(tiny_folder, tmp_path):
    command = [sys.executable, "-c", TERMINATED_EXPORT, "convert", tiny_folder, tmp_path / "model"]
    done = subprocess.run(command, capture_output=True, check=False)
    assert (done.returncode, done.stderr, list(tmp_path.rglob("*"))) == (143, b"", [])
