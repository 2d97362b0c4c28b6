"""A save replaces a whole model with a whole model, whatever happens, and never disturbs a reader."""

import os
import shutil
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import psutil
import pytest
from support import ALPHABET, character_tokenizer, random_module, tiny_checkpoint

from glassgpt import GlassGPTError
from glassgpt.checkpoint import Tensor, book, gguf, hf
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import Tokenizer


def identity(checkpoint):
    weights = [checkpoint.array(name).tobytes() for name in checkpoint.tensors]
    return checkpoint.config, checkpoint.tokenizer.inner.to_str(), hash(tuple(weights))


def visible(folder):
    return {path.name for path in folder.iterdir()} - {".saving.lock"}


NEW_MODELS = {
    "weights": lambda: tiny_checkpoint(1),
    "config": lambda: tiny_checkpoint(1, n_heads=4),
    "tokenizer": lambda: tiny_checkpoint(1, tokenizer=Tokenizer.from_characters("abc")),
    "no tokenizer": lambda: tiny_checkpoint(1, tokenizer=None),
}


@pytest.mark.parametrize("change", NEW_MODELS)
def test_a_kill_at_any_moment_leaves_a_whole_model(change, tmp_path, monkeypatch):
    old, new, folder, moments = tiny_checkpoint(0), NEW_MODELS[change](), tmp_path / "model", []
    hf.write(old, folder)
    (folder / "log.csv").write_text("mine")

    def copying_first(operation):
        def wrapper(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return operation(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        hf.write(new, folder)

    assert {identity(open_checkpoint(moment)) for moment in moments} == {identity(old), identity(new)}
    assert identity(open_checkpoint(folder)) == identity(new)
    for moment in moments[::3]:  # the next save clears up
        hf.write(old, moment)
        assert identity(open_checkpoint(moment)) == identity(old)
        assert visible(moment) == {
            "config.json",
            "model.safetensors",
            "tokenizer.json",
            "tokenizer_config.json",
            "log.csv",
        }


@pytest.mark.parametrize("write", [hf.write, gguf.write, book.write])
def test_a_full_disk_loses_nothing(write, tmp_path):
    resource = pytest.importorskip("resource")
    write(tiny_checkpoint(0), tmp_path / "out")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    new, limits = tiny_checkpoint(1, n_layers=3), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(GlassGPTError, match=r"cannot write .*out"):
            write(new, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_second_writer_is_refused(tmp_path):
    first = tiny_checkpoint(0)

    def read_while_another_saves():
        with pytest.raises(GlassGPTError, match="another process is saving"):
            hf.write(tiny_checkpoint(1), tmp_path)
        return first.array("pos_emb.weight")

    slow = {"pos_emb.weight": Tensor((64, 32), read_while_another_saves)}
    hf.write(replace(first, tensors=first.tensors | slow), tmp_path)
    assert identity(open_checkpoint(tmp_path)) == identity(first)


def test_the_old_models_files_go_and_others_stay(their_model, tmp_path):
    their_model().save_pretrained(tmp_path, max_shard_size="5KB")
    for name in ("vocab.json", "merges.txt", "README.md", "optimizer.pt"):
        (tmp_path / name).write_text("")
    hf.write(tiny_checkpoint(tokenizer=None), tmp_path)
    assert visible(tmp_path) == {"config.json", "model.safetensors", "README.md", "optimizer.pt"}
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "README.md").stat().st_mode


@pytest.mark.parametrize("text", ['{"port": 80}', "// settings", '{"model_type": "bert"}'])
def test_somebody_elses_config_is_not_replaced(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(GlassGPTError, match=r"config\.json"):
        hf.write(tiny_checkpoint(0), tmp_path)
    assert (tmp_path / "config.json").read_text() == text


def test_an_open_model_outlives_its_files(tmp_path):
    hf.write(tiny_checkpoint(0), tmp_path)
    opened = open_checkpoint(tmp_path)
    assert open_checkpoint(tmp_path).stamp == opened.stamp
    hf.write(tiny_checkpoint(1), tmp_path)
    assert open_checkpoint(tmp_path).stamp != opened.stamp
    hf.write(opened, tmp_path)  # over its own source
    assert identity(opened) == identity(open_checkpoint(tmp_path)) == identity(tiny_checkpoint(0))


def test_a_pickle_overwritten_in_place_stays_as_it_was_opened(tmp_path):
    import torch

    path = tmp_path / "model.pth"
    torch.save(dict(random_module(0).state_dict()), path)
    opened = open_checkpoint(path, heads=2, tokenizer=character_tokenizer())
    assert open_checkpoint(path, heads=4).stamp != opened.stamp
    torch.save(random_module(1).state_dict(), path)
    assert open_checkpoint(path, heads=2).stamp != opened.stamp
    assert identity(opened) == identity(tiny_checkpoint(0))


def test_safetensors_overwritten_in_place_are_not_mixed_in(tmp_path):
    for seed in (0, 1):
        hf.write(tiny_checkpoint(seed), tmp_path / str(seed))
    opened = open_checkpoint(tmp_path / "0")
    shutil.copy2(tmp_path / "1/model.safetensors", tmp_path / "0/model.safetensors")
    with pytest.raises(GlassGPTError, match="overwritten while in use"):
        opened.array("tok_emb.weight")


def test_the_stamp_follows_every_shard(their_model, tmp_path):
    their_model().save_pretrained(tmp_path, max_shard_size="5KB")
    stamps, shards = {open_checkpoint(tmp_path).stamp}, list(tmp_path.glob("*.safetensors"))
    for shard in shards:
        shutil.copyfile(shard, tmp_path / "copy").replace(shard)
        stamps.add(open_checkpoint(tmp_path).stamp)
    assert len(stamps) == len(shards) + 1


@pytest.mark.parametrize(("write", "copies"), [(hf.write, 0.4), (gguf.write, 0.4), (book.write, 1.3)])
def test_converting_holds_one_copy_at_most(write, copies, tmp_path):
    hf.write(tiny_checkpoint(0, emb_dim=128, n_layers=8), tmp_path / "source")
    write(tiny_checkpoint(0), tmp_path / "imports")
    tracemalloc.start()
    try:
        write(open_checkpoint(tmp_path / "source"), tmp_path / "out")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < copies * (tmp_path / "source/model.safetensors").stat().st_size


def test_damaged_weights_are_not_saved_over_good_ones(tmp_path):
    hf.write(good := tiny_checkpoint(0), tmp_path)
    broken = {"final_norm.scale": Tensor.of(np.full(32, np.nan, np.float32))}
    with pytest.raises(GlassGPTError, match="NaN"):
        hf.write(replace(good, tensors=good.tensors | broken), tmp_path)
    assert identity(open_checkpoint(tmp_path)) == identity(good)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "chat_template.jinja", "pytorch_model.bin"])
def test_a_models_files_without_a_config_are_not_replaced(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(GlassGPTError, match=f"{name} has no config.json"):
        hf.write(tiny_checkpoint(0), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_the_hubs_cache_is_not_saved_into(tmp_path):
    with pytest.raises(GlassGPTError, match="cache"):
        hf.write(tiny_checkpoint(0), tmp_path / "models--a--b/snapshots/abc")


@pytest.mark.parametrize("write", [gguf.write, book.write])
def test_an_export_spares_the_file_that_it_reads(write, tmp_path):
    book.write(tiny_checkpoint(0), tmp_path / "model.pth")
    with pytest.raises(GlassGPTError, match="also an input"):
        write(open_checkpoint(tmp_path / "model.pth"), tmp_path / "model.pth")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX's modes and links")
@pytest.mark.parametrize("change", ["weights", "config"])
def test_modes_are_kept_and_what_a_link_leads_to_is_spared(change, tmp_path):
    hf.write(tiny_checkpoint(0), tmp_path / "shared")
    folder = shutil.copytree(tmp_path / "shared", tmp_path / "mine")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to(tmp_path / "shared/model.safetensors")
    for name in visible(folder):
        (folder / name).chmod(0o640)
    hf.write(NEW_MODELS[change](), folder)
    assert {(folder / name).stat().st_mode & 0o777 for name in visible(folder)} == {0o640}
    assert identity(open_checkpoint(tmp_path / "shared")) == identity(tiny_checkpoint(0))


@pytest.mark.parametrize("change", ["weights", "config"])
def test_windows_rule_for_open_files(change, tmp_path, monkeypatch):
    """Nothing is renamed over a file that is being read, and one that is locked cannot be moved either."""
    hf.write(tiny_checkpoint(0), tmp_path)
    weights, new, rename, locked = tmp_path / "model.safetensors", NEW_MODELS[change](), os.replace, True

    def checked(source, target):
        if (target == weights and weights.exists()) or (source == weights and locked):
            raise PermissionError(13, "Access is denied")
        rename(source, target)

    monkeypatch.setattr(os, "replace", checked)
    with pytest.raises(GlassGPTError, match=r"the last one saved is in .*\.saving"):
        hf.write(new, tmp_path)
    assert identity(open_checkpoint(tmp_path)) == identity(new)
    locked = False
    hf.write(tiny_checkpoint(2), tmp_path)
    assert identity(open_checkpoint(tmp_path)) == identity(tiny_checkpoint(2))
    assert len(visible(tmp_path)) == 4


@pytest.mark.parametrize("step", ["_open_shards", "read_tokenizer_folder", "read_chat_template"])
def test_a_save_in_the_middle_of_a_load_gives_one_whole_model(step, tmp_path, monkeypatch):
    backwards = Tokenizer.from_characters(ALPHABET[::-1])
    old, new = tiny_checkpoint(0), tiny_checkpoint(1, n_heads=4, tokenizer=backwards)
    hf.write(old, tmp_path)
    original = getattr(hf, step)

    def save_first(*arguments):
        monkeypatch.setattr(hf, step, original)
        hf.write(new, tmp_path)
        return original(*arguments)

    monkeypatch.setattr(hf, step, save_first)
    assert identity(open_checkpoint(tmp_path)) == identity(new)


def test_some_rows_are_read_without_the_rest_and_from_the_file_that_was_opened(tmp_path):
    hf.write(old := tiny_checkpoint(0, vocab_size=20_000), tmp_path)
    rows, expected = open_checkpoint(tmp_path).tensors["tok_emb.weight"].rows(5, 7), old.array("tok_emb.weight")[5:7]
    if sys.platform == "linux":  # which counts the bytes
        before = psutil.Process().io_counters().read_chars
        rows.read()
        assert psutil.Process().io_counters().read_chars - before < 100_000
    np.testing.assert_equal(rows.read(), expected)
    hf.write(tiny_checkpoint(1, vocab_size=20_000), tmp_path)
    np.testing.assert_equal(rows.read(), expected)
