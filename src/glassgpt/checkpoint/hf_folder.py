"""Replacing the model in a folder, and reading it meanwhile, so that there is always one whole model.

A finished save arrives in STAGE, inside the folder, all at once, and its weights leave last. So STAGE holds a whole
model whenever it holds weights, and the folder itself does at all other times.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from glassgpt.checkpoint import hf_config
from glassgpt.checkpoint.families import FAMILIES
from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic, model_files, scratch, set_access, unwinding_on_signals
from glassgpt.text.reading import read_json_object

WEIGHTS = "model.safetensors"
WEIGHT_FILES = (WEIGHTS, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_WEIGHT_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")
STAGE = ".saving"
MAX_READS = 100
T = TypeVar("T")


def current(folder: Path) -> Path:
    """Where the folder's model is: in the folder, unless a save is at its very end or was cut short there."""
    return folder / STAGE if _staged_weights(folder) else folder


def has_model(folder: Path) -> bool:
    return any((current(folder) / name).exists() for name in (hf_config.FILE, ADAPTER))


def shards(path: Path) -> list[str]:
    """The names of the files that one of WEIGHT_FILES stands for."""
    if path.suffix != ".json":
        return [path.name]
    names = read_json_object(path).get("weight_map")
    if not names or not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise GlassGPTError(f"{path} has no weight_map from tensors to files; download or save the model again")
    for name in names.values():
        if not name.isprintable() or name in ("", "..") or PureWindowsPath(name).name != name:
            raise GlassGPTError(f"{path} names the shard {name!r}, which is not a file in its own folder")
    return sorted(set(names.values()))


def read_steadily(folder: Path, read: Callable[[], T]) -> T:
    """Call `read` until the folder's model has stood still for the length of a call."""
    for _ in range(MAX_READS):
        before = _versions(folder)
        try:
            result = read()
        except (GlassGPTError, OSError):
            if _versions(folder) == before:
                raise
        else:
            if _versions(folder) == before:
                return result
    raise GlassGPTError(f"the model in {folder} keeps changing; wait until it is saved")


def _versions(folder: Path) -> list[object]:
    try:
        statuses = {path: path.stat() for place in (folder, folder / STAGE) for path in model_files(place)}
    except FileNotFoundError:
        return [object()]  # a file has just gone, and this equals no other answer
    return [(path, status.st_ino, status.st_size, status.st_mtime_ns) for path, status in statuses.items()]


def check_savable(folder: Path) -> None:
    """Refuse a folder in which a save would replace, or be mixed with, files that are not one model of a known kind."""
    config, files = current(folder) / hf_config.FILE, model_files(folder)
    if folder.exists() and not folder.is_dir():
        raise GlassGPTError(f"a model is saved as a folder, and {folder} is not one; choose another path")
    if folder.resolve().match("models--*/snapshots/*"):
        raise GlassGPTError(f"{folder} is in the hub's cache, which other programs trust; choose another folder")
    if files and not has_model(folder):
        raise GlassGPTError(
            f"{files[0]} has no config.json beside it, and saving would replace it; choose another folder"
        )
    if config.exists() and read_json_object(config).get("model_type") not in tuple(FAMILIES):
        raise GlassGPTError(
            f"{config} is not of a model that glassgpt runs, and saving would replace it; choose another folder"
        )


def replace_model(folder: Path, texts: dict[str, str], weights: str, write_weights: Callable[[Path], None]) -> None:
    """Put a model in the folder, in place of any that is there. Other files are left alone.

    A file that is a link is itself replaced, since what it leads to belongs to another model.
    """
    check_savable(folder)
    with _locked(folder), scratch(folder) as work:
        _finish(folder, work)
        (new := work / STAGE).mkdir()
        for name, text in texts.items():
            with atomic(new / name) as path:
                path.write_bytes(text.encode())
        with atomic(new / weights) as path:
            write_weights(path)
        old = {path.name: path for path in model_files(folder)}
        for name in old.keys() & {*texts, weights}:
            set_access(new / name, old[name].stat())

        # Training saves the same config and tokenizer again and again, and then one rename is enough.
        if old.keys() == {*texts, weights} and all(old[n].read_bytes() == text.encode() for n, text in texts.items()):
            with suppress(PermissionError):  # Windows never renames over an open file
                (new / weights).replace(folder / weights)
                return
        new.rename(folder / STAGE)
        _finish(folder, work)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. A folder that is made for a save goes again if nothing is saved."""
    from filelock import FileLock, Timeout

    lock, is_new = folder / f"{STAGE}.lock", not folder.exists()
    with unwinding_on_signals():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(lock, timeout=0):
                yield
        except Timeout:
            raise GlassGPTError(
                f"another process is saving a model in {folder}; wait, or choose another folder"
            ) from None
        except BaseException:
            with suppress(OSError):
                if is_new and set(folder.iterdir()) <= {lock}:
                    lock.unlink(missing_ok=True)
                    folder.rmdir()
            raise


def _staged_weights(folder: Path) -> Path | None:
    return next((path for name in (WEIGHTS, ADAPTER_WEIGHTS) if (path := folder / STAGE / name).exists()), None)


def _finish(folder: Path, work: Path) -> None:
    """Move a staged model into place if there is one, and clear the stage."""
    stage = folder / STAGE
    if weights := _staged_weights(folder):
        try:
            # Weights go first, so that no other program can pair them with the new config. Windows lets a file that
            # is being read be moved away, where deleting it would keep its name taken.
            for path in model_files(folder):
                path.replace(work / f"{len(list(work.iterdir()))}.old")
            for path in set(model_files(stage)) - {weights}:
                with atomic(folder / path.name, keep=False) as copy:
                    shutil.copyfile(path, copy)
                set_access(folder / path.name, path.stat())
            weights.replace(folder / weights.name)
        except OSError as error:
            raise GlassGPTError(
                f"cannot replace the model in {folder} ({error.strerror}), so the last one saved is in {stage}, "
                "where glassgpt finds it; close any program that has the folder's files open, and save again"
            ) from None
    if stage.exists():
        shutil.rmtree(stage)
