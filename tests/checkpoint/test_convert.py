import ast
import json
import shutil

import pytest
import torch
from gguf import GGUFReader
from support import random_module

from glassgpt.nn import GPTModel
from glassgpt.sources import open_checkpoint


def test_through_every_format(cli, tiny_folder, same_logits, tmp_path):
    pth, folder, gguf = tmp_path / "new folder/modèle.pth", tmp_path / "hf", tmp_path / "model"
    status, out, err = cli("convert", tiny_folder, pth, "--to", "pth")
    assert (status, err) == (0, "")
    config = ast.literal_eval(out.partition("GPTModel")[2])
    assert (config["n_heads"], config["context_length"], config["qkv_bias"]) == (2, 64, False)

    result = json.loads(cli("convert", pth, folder, "--tokenizer", tiny_folder, "--json").out)
    assert result == {"out": str(folder), "to": "hf", "dtype": "f32", "config": config}
    same_logits(folder, GPTModel.from_pretrained(tiny_folder))
    assert open_checkpoint(folder).tokenizer.encode("ba") == [1, 0]

    assert cli("convert", folder, gguf, "--to", "gguf", "--dtype", "f16").status == 0
    assert GGUFReader(gguf).tensors[0].tensor_type.name == "F16"


def test_heads_are_asked_for(cli, tmp_path):
    torch.save(dict(random_module().state_dict()), tmp_path / "model.pth")
    assert "--heads" in cli("convert", tmp_path / "model.pth", tmp_path).err
    assert cli("convert", tmp_path / "model.pth", tmp_path, "--heads", 2).status == 0
    assert open_checkpoint(tmp_path).config.n_heads == 2


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("model model --overwrite", "would replace the source"),
        ("model ./run/../model/ --overwrite", "would replace the source"),
        ("model/model.safetensors model --overwrite", "would replace the source"),
        ("model model/model.safetensors --to gguf --overwrite", "would replace the source"),
        ("run/ckpt.pt run/ckpt.pt --overwrite", "would replace the source"),
        ("run run/ckpt.pt --overwrite", "would replace the source"),
        ("bare/model.safetensors bare --heads 2 --overwrite", "would replace the source"),
        ("run model --tokenizer model/tokenizer.json --overwrite", "would replace the source"),
        ("model bare --overwrite", "has no config.json"),
        ("run model/config.json --to gguf --overwrite", "part of a model"),
        ("model run/ckpt.pt", "add --overwrite"),
        ("run model", "add --overwrite"),
        ("model run --to gguf", "writes a file"),
        ("model model/config.json", "writes a folder"),
        ("model out --to onnx", "hf, gguf, pth"),
        ("model out.gguf --to pth", "named like a gguf file"),
        ("model out.gguf --dtype q8", "f32, f16"),
        ("model out --dtype f16", "for --to gguf only"),
        ("modle out", "no file or folder 'modle'"),
    ],
)
def test_mistakes_lose_nothing(arguments, reason, cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_folder, "model")
    cli("convert", "model", "run/ckpt.pt")
    shutil.copytree("model", "bare", ignore=shutil.ignore_patterns("config.json"))
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    status, out, err = cli("convert", *arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert reason in err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_overwrite(cli, tiny_folder, tmp_path):
    (tmp_path / "out.gguf").write_text("old")
    assert cli("convert", tiny_folder, tmp_path / "out.gguf", "--overwrite").status == 0
    assert (tmp_path / "out.gguf").read_bytes().startswith(b"GGUF")
