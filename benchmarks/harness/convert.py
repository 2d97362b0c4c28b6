"""The peers' copies of a model, made once and kept in the user's cache."""

import ctypes
import hashlib
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from glassgpt.checkpoint import hub
from glassgpt.errors import GlassGPTError
from glassgpt.files import atomic
from glassgpt.sources import open_checkpoint
from harness.engines import CTranslate2, LlamaCpp, OpenVino


def source_folder(model):
    return Path(model) if Path(model).is_dir() else hub.download(model)


def weight_files(model):
    return sorted(source_folder(model).glob("*.safetensors"))


def cache_folder(model):
    """A folder for one version of one model."""
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime) for path in weight_files(model)]
    folder = user_cache_path("glassgpt-benchmarks") / f"{Path(model).name}-{digest(stamps)}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def model_path(model, entry):
    """What an engine loads."""
    if issubclass(entry.kind, LlamaCpp):
        return cache_folder(model) / f"{entry.precision}.gguf"
    if entry.kind in (CTranslate2, OpenVino):
        return cache_folder(model) / f"{entry.package}-{entry.precision}"
    return source_folder(model)


def convert(model, entries):
    for entry in entries:
        path = model_path(model, entry)
        if not path.exists():
            write = {CTranslate2: to_ctranslate2, OpenVino: to_openvino}.get(entry.kind, to_gguf)
            write(source_folder(model), path, entry.precision)


def to_gguf(source, path, precision):
    import llama_cpp

    from glassgpt.checkpoint import gguf

    whole = path.with_stem("F32")
    if not whole.exists():
        gguf.write(open_checkpoint(source), whole, "f32")
    if path != whole:
        llama_cpp._logger.set_verbose(False)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{precision}")
        with atomic(path) as temporary:
            if llama_cpp.llama_model_quantize(bytes(whole), bytes(temporary), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp cannot quantise {whole} to {precision}")


def to_ctranslate2(source, path, precision):
    from ctranslate2.converters import TransformersConverter

    with TemporaryDirectory(dir=path.parent) as temporary:
        Path(TransformersConverter(str(source)).convert(f"{temporary}/model", quantization=precision)).rename(path)


def to_openvino(source, path, precision):
    """Its converter needs an older transformers, so it is run as a program and can live in another environment."""
    if not shutil.which("optimum-cli"):
        raise GlassGPTError("OpenVINO's models are made by optimum-cli; install optimum-intel, and put it on the PATH")
    with TemporaryDirectory(dir=path.parent) as temporary:
        options = ["--model", source, "--task", "text-generation-with-past", "--weight-format", precision]
        subprocess.run(["optimum-cli", "export", "openvino", *options, f"{temporary}/model"], check=True)
        Path(temporary, "model").rename(path)
