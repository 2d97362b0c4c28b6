import inspect
import math
from dataclasses import fields

import numpy as np
import pytest
import torch

from glassgpt import GlassGPTError
from glassgpt.cli.train import command
from glassgpt.training.plan import choose_model
from glassgpt.training.settings import TrainSettings
from glassgpt.training.tokens import Tokens
from glassgpt.training.world import World


def test_every_setting_is_a_flag():
    assert set(inspect.signature(command).parameters) - {"json", "config"} == {f.name for f in fields(TrainSettings)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "--steps must be a whole number"),
        ({"steps": 1.5}, "--steps must be a whole number"),
        ({"minutes": math.nan}, "--minutes must be a number"),
        ({"seed": -1}, "--seed"),
        ({"size": "huge"}, "--size must be one of tiny"),
        ({"lora": "yes"}, "lora must be true or false"),
        ({"lora": True}, "--lora adapts a trained model"),
        ({"files": [3]}, "files must be a path"),
        ({"files": []}, "nothing to train on"),
        ({"files": [], "resume": True}, "holds no run to resume"),
        ({"learning_rat": 1}, "did you mean learning_rate"),
        ({"resume": True, "overwrite": True}, "give one of them"),
        ({"vocab_size": 300}, "--vocab-size is the size of a new bpe"),
        ({"heads": 3}, "16, is not a multiple of --heads 3"),
        ({"width": 16384, "layers": 1000}, "parameters, and the limit is"),
        ({"prompt": "ß"}, "never seen the character"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"from_": "gpt2", "tokenizer": "char"}, "belong to their own tokenizer"),
        ({"from_": "gpt2", "layers": 2}, "--from sets the model's size"),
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
        return choose_model(settings, 512, Tokens(ids, None), World(torch.device("cpu"))).emb_dim

    assert width(10**4, 10**4) < width(10**6, 10**4) < width(10**9, 10**4)
    assert width(10**9, 0.1) < width(10**9, 60) < width(10**9, 10**4)
