import math
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from glassgpt import GlassGPTError, ModelConfig
from glassgpt.training.batches import Windows
from glassgpt.training.plan import choose_model, make_plan
from glassgpt.training.settings import TrainSettings
from glassgpt.training.tokens import Tokens
from glassgpt.training.world import World

SPACED = ["My Books", ["My Books", "the rest of my books"], ["Acme Inc."], ["/no such/A B and Co."], ["my a.txt\n"]]


def test_help_groups_every_setting_and_shows_the_data(cli):
    shown = cli("train", "--help").out
    for name in {setting.name for setting in fields(TrainSettings)} - {"files", "model"}:
        assert f"--{name.rstrip('_').replace('_', '-')} " in shown
    assert all(f"\n{heading}:\n" in shown for heading in ("Data", "Model", "Budget", "Learning", "Hardware", "Output"))
    assert '{"messages": [{"role": "user", "content": "..."}, ...]}\n' in shown


def test_errors_name_arguments_in_python_and_flags_in_a_command(cli):
    with pytest.raises(GlassGPTError, match=r"^`lora_rank` needs `lora`$"):
        TrainSettings(lora=False, lora_rank=2)
    assert "--from sets the model's shape; leave out --width" in cli("train", "a", "--from=b", "--width=8").err


def test_compiling_is_on_by_default_only_where_it_can_work(train, monkeypatch):
    def compiles(lacking):
        monkeypatch.setattr(World, "lacking_to_compile", lacking)
        settings, config = TrainSettings(minutes=60, precision="float32"), ModelConfig(50, 64, 64, 2, 1)
        return make_plan(settings, config, 64, Windows(np.zeros(999), 64), World(torch.device("cuda")), False).compile

    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(GlassGPTError, match=r"`compile` needs a C\+\+ compiler"):
        train(compile=True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**34))
    assert (compiles(None), compiles("Triton")) == (True, False)


@pytest.mark.parametrize("items", [["my story.txt"], ["stories", "notes"], ["a.txt", "b c.jsonl.gz"], *SPACED])
def test_mistyped_paths_are_not_taken_for_texts(train, items):
    with pytest.raises(GlassGPTError, match="there is no file or folder"):
        train(files=items)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a whole number"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"minutes": math.nan}, "minutes must be a number"),
        ({"seed": -1}, "seed must"),
        ({"size": "huge"}, "size must be one of tiny"),
        ({"lora": "yes"}, "lora must be true or false"),
        ({"lora": True}, "`lora` adapts a trained model"),
        ({"files": [3]}, "files must be a path"),
        ({"files": []}, "nothing to train on"),
        ({"files": [], "resume": True}, "holds no run to resume"),
        ({"learning_rat": 1}, "did you mean `learning_rate`"),
        ({"resume": True, "overwrite": True}, "give one of them"),
        ({"vocab_size": 300}, "`vocab_size` is the size of a new bpe"),
        ({"heads": 3}, "16, is not a multiple of `heads=3`"),
        ({"width": 16384, "layers": 1000}, "parameters, and the limit is"),
        ({"family": "llama", "width": 6}, "heads of even width"),
        ({"model": "gpt2"}, "`model` is a PyTorch module, not a str"),
        ({"label": "a", "prompt": "b"}, "a classifier writes no samples"),
        ({"prompt": "ß"}, "never seen the character"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"from_": "gpt2", "tokenizer": "char"}, "belong to their own tokenizer"),
        ({"from_": "gpt2", "layers": 2}, "`from_` sets the model's shape"),
    ],
)
def test_bad_settings_are_refused_before_a_model_is_written(train, tmp_path, options, message):
    with pytest.raises(GlassGPTError, match=message):
        train(**options)
    assert not (tmp_path / "run" / "config.json").exists()


def test_toml_keys_are_spelled_like_flags_or_arguments(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text('files = ["a", "b"]\nfrom = "gpt2"\nlora-rank = 4\nLearning_Rate = 1e-4\nsteps = 5')
    expected = TrainSettings(("a", "b"), from_="gpt2", lora_rank=4, learning_rate=1e-4, steps=7)
    assert TrainSettings.of({"steps": 7, "lora_rank": None}, path) == expected
    path.write_text("steps = ")
    with pytest.raises(GlassGPTError, match=r"a\.toml is not valid TOML"):
        TrainSettings.of({}, path)


def test_the_default_size_grows_with_the_corpus_and_the_time():
    def width(count, minutes):
        settings, ids = TrainSettings(minutes=minutes, precision="float32"), np.broadcast_to(0, count)
        return choose_model(settings, 512, (), Tokens("text", ids, None, None), World(torch.device("cpu"))).emb_dim

    assert width(10**4, 10**4) < width(10**6, 10**4) < width(10**9, 10**4)
    assert width(10**9, 0.1) < width(10**9, 60) < width(10**9, 10**4)


def test_a_command_and_a_toml_file_take_only_paths(cli, train, text, tmp_path, small_flags):
    sentence = "the cat sat on a mat and the dog ran to a mat."
    (config := tmp_path / "a.toml").write_text(f'val = ["{sentence}"]')
    for arguments in (["--val", sentence], ["--val", "held out"], ["/no such/more books"], ["--config", config]):
        assert "no file or folder" in cli("train", text, *arguments, "--out", tmp_path / "run", *small_flags()).err
    for options in ({"val": sentence}, {"config": config}, {"files": [str(text.parent), sentence, sentence]}):
        with pytest.raises(GlassGPTError, match="no file or folder"):
            train(**options)
    assert train(val=[sentence]).held_out_tokens == len(sentence) - 1
