"""The two containers that weights come in, safetensors and PyTorch's pickles, told apart by content."""

import json
import math
import os
import pickle
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from glassgpt.checkpoint import foreign
from glassgpt.checkpoint.families import FAMILIES
from glassgpt.checkpoint.tensor import Tensor
from glassgpt.errors import GlassGPTError, require
from glassgpt.text.reading import parse_json

BUFFERS = (".att.mask", ".attn.mask", *(ending for family in FAMILIES.values() for ending in family.buffers))
# What DataParallel, LanguageModel, PEFT, TRL and transformers put before the names of the model that they wrap.
PREFIXES = ["module.", "gpt.", "base_model.", "pretrained_model.", *(family.prefix for family in FAMILIES.values())]
WRAPPERS = re.compile(f"^({'|'.join(map(re.escape, filter(None, PREFIXES)))})+")
FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}  # by safetensors' names
STATE_KEYS = ("model_state_dict", "model", "state_dict")  # where training scripts keep the model in a checkpoint
TORCH = re.compile(rb"PK\x03\x04|\x80[\x02-\x05].{0,9}\x8a\x0a", re.DOTALL)  # a zip, or a pickle of its magic number


@dataclass(frozen=True)
class WeightFile:
    tensors: dict[str, Tensor]  # under their bare names, without buffers
    stamp: str
    files: tuple[Path, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)  # nanoGPT's model_args, or a ModelConfig's fields

    @classmethod
    def joined(cls, parts: "list[WeightFile]") -> "WeightFile":
        tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        return cls(tensors, " ".join(part.stamp for part in parts), tuple(f for part in parts for f in part.files))


def open_weights(path: Path) -> WeightFile:
    try:
        while True:
            status = path.stat()
            tensors, settings = _open(path, status)
            if _version(path.stat()) == _version(status):  # else it was replaced meanwhile, and the stamp would lie
                stamp = f"{path.resolve()} {_version(status)} {status.st_ctime_ns}"
                return WeightFile(tensors, stamp, (path.resolve(),), settings)
    except OSError as error:
        raise GlassGPTError(f"cannot read {path}: {error.strerror or error}") from None


def write_safetensors(tensors: dict[str, Tensor], path: Path, **settings: Any) -> None:
    """Write tensors one at a time. The library's writer needs them all in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    if settings:
        header["__metadata__"]["glassgpt"] = json.dumps(settings)
    end, codes = 0, {dtype: code for code, dtype in FLOATS.items()}
    for name, tensor in tensors.items():
        start, end = end, end + _numpy_type(tensor.dtype).itemsize * math.prod(tensor.shape)
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(tensor.read(), _numpy_type(tensor.dtype)).view(np.uint8).data)


def _numpy_type(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (teaches NumPy the type)
    return np.dtype(name)


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open(path: Path, status: os.stat_result) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    if not path.is_file():
        raise GlassGPTError(f"{path} is not a regular file; name a file of weights")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise GlassGPTError(f"{path} is empty; download or save it again")
    if start.startswith(b"version https://git-lfs"):
        raise GlassGPTError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    if start.startswith(b"GGUF"):
        raise GlassGPTError(f"{path} is {foreign.OTHERS['*.gguf']}")
    if start[4:9] == b"\0\0\0\0{":
        return _open_safetensors(path, status)
    if TORCH.match(start):
        return _open_pickle(path)
    foreign.check_not_foreign([path])
    if path.name == "meta.pkl":
        raise GlassGPTError(f"{path} is nanoGPT's tokenizer; name its ckpt.pt as the model, and this as `tokenizer`")
    raise GlassGPTError(f"{path} is neither a safetensors file nor a PyTorch checkpoint; name a file of weights")


def _damaged(path: Path, error: Exception) -> GlassGPTError:
    reason = str(error).partition("\n")[0].partition(". ")[0][:120] or type(error).__name__
    return GlassGPTError(f"{path} is truncated or damaged ({reason!r}); download or save it again")


def _weights(path: Path, names: list[str]) -> dict[str, str]:
    """Map the bare name of each weight to its name in the file."""
    weights: dict[str, str] = {}
    for name in names:
        bare = WRAPPERS.sub("", name.replace("_orig_mod.", ""))  # torch.compile can wrap any part
        if not name.endswith(BUFFERS) and (twin := weights.setdefault(bare, name)) != name:
            raise GlassGPTError(f"{path} holds both {twin!r} and {name!r}; save one model in it")
    return weights


def _open_safetensors(path: Path, status: os.stat_result) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    try:
        # The file stays open, so it can still be read once another has taken its name.
        file = safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise _damaged(path, error) from None

    def read(name: str, rows: slice | None = None) -> np.ndarray:
        _numpy_type(FLOATS.get(file.get_slice(name).get_dtype(), "float32"))  # not sooner, as it may be slow
        try:
            if rows is None:
                return file.get_tensor(name)
            # A slice by pread would read the whole tensor. The mapping is brief, so its pages never add up.
            with suppress(OSError, SafetensorError), safe_open(path, "numpy", backend="mmap") as mapped:
                if _version(path.stat()) == _version(status):
                    return mapped.get_slice(name)[rows]
            return file.get_tensor(name)[rows]
        except (SafetensorError, OSError) as error:
            raise _damaged(path, error) from None
        finally:
            if path.exists() and (now := _version(path.stat()))[0] == status.st_ino and now != _version(status):
                raise GlassGPTError(f"{path} was overwritten while in use; load the model again")

    tensors = {}
    for bare, name in _weights(path, file.keys()).items():
        view = file.get_slice(name)
        if view.get_dtype() not in (*FLOATS, "F64"):
            raise _not_floats(path, name, view.get_dtype())
        shape, dtype = tuple(view.get_shape()), FLOATS.get(view.get_dtype(), "float32")
        tensors[bare] = Tensor(shape, partial(read, name), dtype, partial(read, name) if shape else None)
    settings = parse_json((file.metadata() or {}).get("glassgpt", "{}"), path)
    return tensors, settings if isinstance(settings, dict) else {}


def _open_pickle(path: Path) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    require("torch", "torch", f"reading {path}")
    import torch

    try:
        # Read whole, not mapped: torch.save overwrites in place, which would crash a process that maps the file.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            saved = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        if not (code := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise _damaged(path, pickle.UnpicklingError("not a pickle of tensors")) from None
        raise GlassGPTError(
            f"{path} needs the code {code[1]}, and glassgpt runs none from a file; save model.state_dict() instead"
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise _damaged(path, error) from None

    outer = saved if isinstance(saved, dict) else {}
    state = next((outer[key] for key in STATE_KEYS if isinstance(outer.get(key), dict)), outer)
    if not state or not all(isinstance(name, str) and torch.is_tensor(value) for name, value in state.items()):
        raise GlassGPTError(f"{path} holds no state dict, neither bare nor under {', '.join(STATE_KEYS)}")

    def read(value: torch.Tensor) -> np.ndarray:
        return value.float().numpy(force=True)

    tensors = {}
    for bare, name in _weights(path, list(state)).items():
        value = state[name]
        if value.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise _not_floats(path, name, value.dtype)
        dense = value.layout == torch.strided and not (value.is_meta or value.is_nested)
        if not dense or value.nbytes > value.untyped_storage().nbytes():
            raise GlassGPTError(f"tensor {name!r} in {path} does not store all its values; save dense tensors")
        dtype = str(value.dtype).removeprefix("torch.").replace("64", "32")
        tensors[bare] = Tensor(tuple(value.shape), partial(read, value), dtype)
    settings = outer.get("model_args") or getattr(state, "_metadata", {})
    if isinstance(settings, dict) and "model_args" not in outer:
        settings = settings.get("glassgpt")
    return tensors, settings if isinstance(settings, dict) else {}


def _not_floats(path: Path, name: str, dtype: object) -> GlassGPTError:
    return GlassGPTError(f"tensor {name!r} in {path} is {dtype}; use the model's 16- or 32-bit float weights")
