"""Damaged and mistaken sources end in one line that says which."""

import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support import random_module

from glassgpt import GlassGPTError
from glassgpt.checkpoint import hf
from glassgpt.sources import open_checkpoint

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 548105171\n"
UNDER_A_CAP = """
import resource, sys
from glassgpt import GlassGPTError
from glassgpt.sources import open_checkpoint

resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
for folder in sys.argv[1:]:
    try:
        checkpoint = open_checkpoint(folder)
        print(len([checkpoint.array(name) for name in checkpoint.tensors]), "tensors")
    except GlassGPTError as error:
        print(error)
assert not {"torch", "ml_dtypes", "huggingface_hub"} & set(sys.modules)
"""


def weights(change):
    return lambda folder: (path := folder / "model.safetensors").write_bytes(change(path.read_bytes()))


def config(**keys):
    return lambda folder: (path := folder / "config.json").write_text(json.dumps(json.loads(path.read_text()) | keys))


def index(shard):
    def replace(folder):
        (folder / "model.safetensors").rename(folder.parent / "outside")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"wte.weight": shard}}))

    return replace


def tensor(value):
    def replace(folder):
        path = folder / "model.safetensors"
        save_file(load_file(path) | {"transformer.wpe.weight": np.full((64, 32), value)}, path)

    return replace


DAMAGE = [
    (lambda folder: None, " tensors"),
    (weights(lambda _: b""), "model.safetensors is empty"),
    (weights(lambda data: data[:-1]), "truncated"),
    (weights(lambda data: data[:100]), "truncated"),
    (weights(lambda data: b"\xff" * 4 + data[4:]), "truncated or damaged"),
    (weights(lambda _: LFS_POINTER), "Git LFS pointer"),
    (weights(lambda _: b"<html>404</html>"), "neither a safetensors file"),
    (weights(lambda _: b"GGUF\3\0\0\0"), "is a GGUF file"),
    (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
    (lambda folder: (folder / "config.json").unlink(), "no config.json"),
    (lambda folder: (folder / "config.json").write_text("[" * 100_000), "config.json is not valid JSON"),
    (lambda folder: (folder / "config.json").write_bytes(b'{"caf\xe9": 1}'), "config.json is not UTF-8"),
    (lambda folder: (folder / "tokenizer.json").rename(folder / "spiece.model"), "is a SentencePiece model"),
    (lambda folder: (folder / "model.safetensors").rename(folder / "tf_model.h5"), "is a TensorFlow model"),
    (tensor(np.nan), "pos_emb.weight holds NaN"),
    (tensor(1e300), "pos_emb.weight holds NaN or infinity"),
    (tensor(1), "is I64"),
    (config(n_layer=10**9), "n_layers must be a whole number from 1 to 1,024"),
    (config(n_layer=1024, n_embd=2**14, vocab_size=2**22), "wte.weight has shape [71, 32]"),
    (index("../outside"), "not a file in its own folder"),
    (index("..\\outside"), "not a file in its own folder"),
    (index("/outside"), "not a file in its own folder"),
    (index("model-2-of-2.safetensors"), "model-2-of-2.safetensors: No such file"),
    (index(7), "no weight_map"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_damage_is_refused_within_256_mb_and_without_torch(tiny_folder, tmp_path):
    folders = [shutil.copytree(tiny_folder, tmp_path / str(i)) for i in range(len(DAMAGE))]
    for folder, (damage, _) in zip(folders, DAMAGE, strict=True):
        damage(folder)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *folders], capture_output=True, text=True, env=environment)
    assert (run.returncode, run.stderr) == (0, "")
    for line, (_, reason) in zip(run.stdout.splitlines(), DAMAGE, strict=True):
        assert reason in line


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    import torch

    folder, module = tmp_path_factory.mktemp("originals"), random_module(emb_dim=2, n_layers=1, context_length=2)
    hf.write(open_checkpoint(module), folder)
    torch.save(module.state_dict(), folder / "zip.pth")
    torch.save(module.state_dict(), folder / "plain.pth", _use_new_zipfile_serialization=False)
    return folder


def read_or_refuse(source):
    with contextlib.suppress(GlassGPTError):
        checkpoint = open_checkpoint(source, heads=2)
        for name, shape in checkpoint.config.tensor_shapes().items():
            assert checkpoint.array(name).shape == shape


@pytest.mark.parametrize("name", ["model.safetensors", "zip.pth", "plain.pth"])
@settings(max_examples=60)
@given(at=st.integers(0, 1200), patch=st.binary(min_size=1, max_size=3), cut=st.booleans())
def test_any_damage_to_a_file_is_read_or_refused(name, at, patch, cut, originals):
    data = (originals / name).read_bytes()
    (originals / "damaged").write_bytes(data[:at] + (b"" if cut else patch + data[at + len(patch) :]))
    read_or_refuse(originals / "damaged")


@settings(max_examples=20)
@given(value=st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2), st.lists))
def test_any_value_in_a_config_is_read_or_refused(value, originals, tmp_path):
    keys = json.loads((originals / "config.json").read_text())
    shutil.copy(originals / "model.safetensors", tmp_path)
    inner = [{"glassgpt": keys["glassgpt"] | {key: value}} for key in keys["glassgpt"]]
    for change in [*inner, *({key: value} for key in keys)]:
        (tmp_path / "config.json").write_text(json.dumps(keys | change))
        read_or_refuse(tmp_path)


@pytest.mark.parametrize("name", ["zip.pth", "plain.pth"])
def test_a_truncated_pickle(name, originals, tmp_path):
    (tmp_path / name).write_bytes((originals / name).read_bytes()[:-200])
    with pytest.raises(GlassGPTError, match=f"{name} is truncated"):
        open_checkpoint(tmp_path / name)


def test_a_pickle_without_torch_names_the_extra(originals, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(GlassGPTError, match=r"needs torch.*\[torch\]"):
        open_checkpoint(originals / "zip.pth")


def test_other_things_that_torch_saves(tmp_path):
    import torch

    for i, (value, reason) in enumerate([([1], "no state dict"), (torch.nn.Linear(1, 1).state_dict(), "is no GPT-2")]):
        torch.save(value, tmp_path / f"{i}.pt")
        with pytest.raises(GlassGPTError, match=reason):
            open_checkpoint(tmp_path / f"{i}.pt")
    with pytest.raises(GlassGPTError, match="holds 2 checkpoints; name one"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "named", "reason"),
    [
        ("124M/model.ckpt.index", b"\0\0", ("", "124M", "124M/model.ckpt.index"), "TensorFlow checkpoint.*name gpt2"),
        ("train.bin", b"\x80\x02\x13\0" * 9, ("", "train.bin"), "nanoGPT's tokenised corpus"),
        ("meta.pkl", pickle.dumps({"itos": ["a"]}), ("meta.pkl",), "nanoGPT's tokenizer"),
        ("model.gguf", b"GGUF", ("", "model.gguf"), "a GGUF file"),
    ],
)
def test_what_is_taken_for_a_model_is_named(file, content, named, reason, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_bytes(content)
    for name in named:
        with pytest.raises(GlassGPTError, match=reason):
            open_checkpoint(tmp_path / name)
