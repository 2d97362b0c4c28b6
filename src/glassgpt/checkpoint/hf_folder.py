"""Which files make up a model folder, and how they are replaced so that a whole model is always there.

A save is prepared in STAGE, inside the folder. Its weights arrive there last and leave last, so STAGE holds a whole
model whenever it holds weights, and the folder itself does at all other times.
"""

import shutil
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from glassgpt.checkpoint import hf_config, tokenizer_files
from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic
from glassgpt.text.reading import read_json_object

WEIGHTS = "model.safetensors"
WEIGHT_FILES = (WEIGHTS, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
MODEL_FILES = (
    *WEIGHT_FILES,
    "model-*-of-*.safetensors",
    "pytorch_model-*-of-*.bin",
    *tokenizer_files.FILES,
    "generation_config.json",
    hf_config.FILE,
)
STAGE = ".saving"


def current(folder: Path) -> Path:
    """Where the folder's model is: in the folder, unless a save was cut short just before its end."""
    return folder / STAGE if (folder / STAGE / WEIGHTS).exists() else folder


def has_model(folder: Path) -> bool:
    return (current(folder) / hf_config.FILE).exists()


def model_files(folder: Path) -> set[str]:
    return {path.name for pattern in MODEL_FILES for path in folder.glob(pattern)}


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


def replace_model(folder: Path, texts: dict[str, str], write_weights: Callable[[Path], None]) -> None:
    """Put a model in the folder, in place of any that is there. Other files are left alone."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    stage = folder / STAGE
    try:
        with FileLock(folder / f"{STAGE}.lock", timeout=0):
            _finish(folder)
            _check_replaceable(folder)
            stage.mkdir()
            try:
                # Training saves the same config and tokenizer again and again, and then one rename is enough.
                same = model_files(folder) == {*texts, WEIGHTS} and all(
                    (folder / name).read_bytes() == text.encode() for name, text in texts.items()
                )
                for name, text in texts.items():
                    with atomic(stage / name) as path:
                        path.write_bytes(text.encode())
                with atomic(stage / "weights") as path:
                    write_weights(path)
                (stage / "weights").replace((folder if same else stage) / WEIGHTS)
            finally:
                _finish(folder)
    except Timeout:
        raise GlassGPTError(f"another process is saving a model in {folder}; wait, or choose another folder") from None


def _check_replaceable(folder: Path) -> None:
    path = folder / hf_config.FILE
    if path.exists() and read_json_object(path).get("model_type") not in hf_config.MODEL_TYPES:
        raise GlassGPTError(f"{path} is not a GPT-2 config, and saving would replace it; choose another folder")


def _finish(folder: Path) -> None:
    """Move a staged model into place if it is whole, and clear the stage."""
    stage = folder / STAGE
    if (stage / WEIGHTS).exists():
        if (folder / hf_config.FILE).exists():
            # Weights go first, so that no other program can pair them with the new config.
            for name in sorted(model_files(folder), key=lambda name: name not in WEIGHT_FILES):
                (folder / name).unlink()
        for name in model_files(stage) - {WEIGHTS}:
            with atomic(stage / "copy") as path:
                shutil.copyfile(stage / name, path)
            (stage / "copy").replace(folder / name)
        (stage / WEIGHTS).replace(folder / WEIGHTS)
    if stage.exists():
        shutil.rmtree(stage)
