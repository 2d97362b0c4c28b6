"""Whole runs, in this process."""

import json
import math
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import character_tokenizer, random_module
from torch.nn import functional as F

import glassgpt
from glassgpt import GlassGPTError
from glassgpt.nn import GPTModel
from glassgpt.training.folder import RunFolder
from glassgpt.training.trainer import Trainer


def plain_loss(out, text, context=16):
    """The loss on the last tenth of a text, window by window."""
    lm = glassgpt.load(out, device="torch-cpu")
    ids = lm.tokenizer.encode(text.read_text(encoding="utf-8"))
    ids, model = torch.tensor(ids[len(ids) * 9 // 10 :]), GPTModel.from_pretrained(out)
    windows = [ids[i : i + context + 1] for i in range(0, len(ids) - 1, context)]
    return sum(F.cross_entropy(model(w[None, :-1])[0], w[1:], reduction="sum").item() for w in windows) / (len(ids) - 1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def before_step(monkeypatch, number, action):
    step = Trainer.step

    def patched(self, current, *rest):
        if current == number:
            action(self)
        return step(self, current, *rest)

    monkeypatch.setattr(Trainer, "step", patched)


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bfloat16"}, {"optimizer": "adamw"}, {"family": "llama"}], ids=str
)
def test_training_beats_the_letter_frequencies_and_reports_the_true_loss(train, text, options):
    result = train(steps=50, batch_size=8, width=32, **options)
    counts = np.unique(list(text.read_text(encoding="utf-8")), return_counts=True)[1]
    assert result.loss < 0.65 * -(counts / counts.sum() * np.log(counts / counts.sum())).sum()
    assert result.loss == pytest.approx(plain_loss(result.out, text), abs=0.01 if "precision" in options else 1e-5)
    assert (result.steps, result.tokens, result.finished) == (50, 50 * 8 * 16, True)


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "GPT2LMHeadModel"), ("llama", "LlamaForCausalLM")])
def test_a_trained_folder_has_the_same_logits_in_transformers_and_the_cpu_engine(train, family, kind):
    transformers = pytest.importorskip("transformers")
    out = train(tokenizer="bpe", vocab_size=270, layers=2, family=family).out
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    ids = transformers.AutoTokenizer.from_pretrained(out)("the café sat", return_tensors="pt").input_ids
    assert type(theirs).__name__ == kind
    expected = theirs(ids).logits[0].detach().numpy()
    np.testing.assert_allclose(glassgpt.load(out, device="cpu").logits("the café sat"), expected, atol=1e-4)


def test_the_command_needs_no_settings_and_leaves_its_records(cli, text, tmp_path, plots):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = tmp_path / "my café run"
    status, printed, notes = cli(
        "train", text, "--out", out, "--steps=4", "--prompt=the\x1b", "--tensorboard", "--json"
    )
    assert (status, json.loads(printed)["steps"]) == (0, 4)
    assert "held-out loss" in notes and "sample: 'the\\x1b" in notes
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    rows = [row for row in map(json.loads, (out / "log.jsonl").read_text().splitlines()) if "held_out_loss" in row]
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("held_out_loss")
    assert [event.value for event in events] == pytest.approx([row["held_out_loss"] for row in rows])
    assert cli("generate", "the", "--model", out, "--max-tokens=3", "--device=torch-cpu").status == 0


def test_standard_input_and_a_toml_file_give_the_same_run_as_flags(cli, train, text, tmp_path, state):
    config = tmp_path / "run.toml"
    settings = "tokenizer='char'\nlayers=1\nheads=2\nwidth=16\ncontext=16\nbatch-size=4\nsteps=99\nprecision='float32'"
    config.write_bytes(settings.replace("\n", "\r\n").encode("utf-8-sig"))
    outcome = cli("train", "-", "--config", config, "--steps=6", "--out", tmp_path / "b", stdin=text.read_bytes())
    assert outcome.status == 0
    torch.testing.assert_close(state(tmp_path / "b"), state(train().out), atol=0, rtol=0)


def test_the_schedule_fits_the_budget(train, log, monkeypatch, text):
    assert train("epochs", steps=None, epochs=0.5).steps == math.ceil(
        (len(text.read_text("utf-8")) * 0.9 // 16 - 1) / 8
    )
    clock = [0.0]
    monkeypatch.setattr("glassgpt.training.loop.time.perf_counter", lambda: clock[0])
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: (clock.append(clock.pop() + 1), step(*args))[1])
    result = train(steps=None, minutes=0.5, learning_rate=0.01)
    assert (result.steps, result.seconds) == (30, 30)
    assert log(result, "learning_rate")[-1]["learning_rate"] < 0.0005


def test_the_folder_keeps_the_best_weights_not_the_last(train, tmp_path, log):
    noise = tmp_path / "noise.txt"
    noise.write_text("".join(random.Random(0).choices("abcdefgh", k=200)))
    result = train(files=noise, steps=80, width=32, dropout=0)
    losses = [row["held_out_loss"] for row in log(result, "held_out_loss")]
    assert losses[-1] > min(losses) + 0.2
    assert result.loss == min(losses) == pytest.approx(plain_loss(result.out, noise), abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16"}, {"lora": True}], ids=str)
def test_six_steps_equal_three_and_a_resume_and_three(train, state, log, options):
    if "lora" in options:
        options = options | {"from_": train("base").out}
    whole = train("whole", dropout=0.2, **options)
    assert not train("parts", dropout=0.2, pause_at=3, **options).finished
    parts = glassgpt.train(out=whole.out.with_name("parts"), resume=True, device="cpu")
    torch.testing.assert_close(state(parts.out), state(whole.out), atol=0, rtol=0)
    assert (parts.loss, parts.tokens, parts.finished) == (whole.loss, whole.tokens, True)
    assert (parts.out / "model.safetensors").read_bytes() == (whole.out / "model.safetensors").read_bytes()
    assert train("plain", dropout=0, **options).loss != whole.loss


def test_ctrl_c_saves_first(cli, train, text, tmp_path, small_flags, monkeypatch, state):
    whole = train("whole")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGINT))
    try:
        status, _, notes = cli("train", text, "--out", tmp_path / "run", *small_flags())
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert status == 130 and "saved at step 3" in notes
    assert cli("train", text, "--out", tmp_path / "run", *small_flags(), "--resume").status == 0
    torch.testing.assert_close(state(tmp_path / "run"), state(whole.out), atol=0, rtol=0)


def test_resume_extends_a_run_but_does_not_reshape_it(train, text):
    first = train()
    assert train(resume=True).loss == first.loss
    with pytest.raises(GlassGPTError, match="has `width=16`, which `resume` cannot change"):
        train(resume=True, width=32)
    longer = train(resume=True, steps=12)
    assert (longer.steps, longer.loss) == (12, pytest.approx(plain_loss(longer.out, text), abs=1e-5))


def test_nan_stops_the_run_and_the_last_good_checkpoint_stays(train, tmp_path, state):
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch, 3, lambda trainer: trainer.objective.model.final_norm.scale.data.fill_(math.nan))
        with pytest.raises(GlassGPTError, match=r"became nan by step 4.*last good checkpoint"):
            train(eval_every=2)
    assert RunFolder(tmp_path / "run").read_state().position.step == 2
    assert np.isfinite(glassgpt.load(tmp_path / "run", device="torch-cpu").logits("the")).all()
    torch.testing.assert_close(state(train(resume=True).out), state(train("whole").out), atol=0, rtol=0)


def test_nothing_is_overwritten_unasked(train, tmp_path, text):
    out = train().out
    before = contents(out)
    (tmp_path / "short.txt").write_text("abc")
    for options, message in [
        ({}, "not empty; give `resume=True` .* `overwrite=True`"),
        ({"from_": out, "overwrite": True}, "written over the input"),
        ({"files": out / "log.jsonl", "overwrite": True}, "written over the input"),
        ({"files": tmp_path / "missing.txt", "overwrite": True}, "no file or folder"),
        ({"files": tmp_path / "short.txt", "overwrite": True}, "has 3 tokens"),
    ]:
        with pytest.raises(GlassGPTError, match=message):
            train(**options)
        assert before.items() <= contents(out).items()
    with pytest.raises(GlassGPTError, match="is a file"):
        train(out=text)
    assert glassgpt.load(train(overwrite=True, width=8).out, device="torch-cpu").config.emb_dim == 8


@pytest.mark.parametrize("options", [{"resume": True}, {"overwrite": True}], ids=str)
def test_a_second_run_in_the_same_folder_is_refused(train, monkeypatch, options):
    def second_run(_):
        with pytest.raises(GlassGPTError, match="another run is writing"):
            train(**options)

    before_step(monkeypatch, 1, second_run)
    assert train().steps == 6


@pytest.mark.parametrize(("content", "count"), [("0123456789", 10), ("", 0)])
@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_a_corpus_shorter_than_the_context_is_refused_with_both_counts(train, tmp_path, content, count, tokenizer):
    (tmp_path / "short.txt").write_text(content)
    with pytest.raises(GlassGPTError, match=f"has {count} tokens.*context 64 needs 65"):
        train(files=tmp_path / "short.txt", context=64, tokenizer=tokenizer)
    assert train().finished  # the refusal left nothing in the way


def test_instruction_tuning_answers_and_stops(cli, train, tmp_path):
    rows = [{"instruction": f"Say {word}", "input": "", "output": "ok"} for word in range(40)]
    (tmp_path / "tasks.json").write_text(json.dumps([{"instruction": "x" * 80, "output": "no"}, *rows]))
    with pytest.warns(UserWarning, match="prompt alone fills the context of 48: 1"):
        result = train(files=tmp_path / "tasks.json", context=48, steps=40, width=32)
    assert result.loss < 0.2
    outcome = cli(
        "generate", "Say 39", "--instruct", "-m", result.out, "--temperature=0", "--json", "--device=torch-cpu"
    )
    assert json.loads(outcome.out).items() >= {"text": "ok", "finish_reason": "stop"}.items()


@pytest.mark.parametrize("lora", [False, True])
def test_fine_tuning_lowers_held_out_loss_and_leaves_the_caller_alone(train, text, log, lora):
    module = random_module(head_bias=True, head_dim=12)
    weights, noise = module.tok_emb.weight.clone(), torch.get_rng_state()
    torch.set_num_threads(3)
    result = train(from_=module, tokenizer=character_tokenizer(), lora=lora, steps=20, context=16, threads=1)
    assert torch.get_num_threads() == 3
    torch.set_num_threads(1)
    assert result.loss < log(result, "held_out_loss")[0]["held_out_loss"] - 0.2
    assert result.loss == pytest.approx(plain_loss(result.out, text), abs=1e-5)
    assert torch.equal(GPTModel.from_pretrained(result.out).tok_emb.weight, weights) == lora
    assert torch.equal(module.tok_emb.weight, weights) and torch.equal(torch.get_rng_state(), noise)


@pytest.mark.filterwarnings("ignore:most of the data repeats")
def test_a_run_in_format_version_1_loads_and_resumes(tmp_path):
    out = Path(shutil.copytree(Path(__file__).with_name("run-v1"), tmp_path / "run"))
    (tmp_path / "a.txt").write_text("abc cab " * 40)
    lm = glassgpt.load(out, device="torch-cpu")
    assert lm.logits("ab")[-1].tolist() == pytest.approx([-0.23261, -0.02668, 0.02861, 0.11106, 0.35023], abs=1e-4)
    result = glassgpt.train(tmp_path / "a.txt", out, resume=True, device="cpu")
    assert (result.steps, result.loss) == (12, pytest.approx(1.37814, abs=1e-3))  # as when it ran without a pause


def test_a_run_in_format_version_2_resumes_on_its_own_copy_of_the_data(tmp_path):
    out = shutil.copytree(Path(__file__).with_name("run-v2"), tmp_path / "run")
    result = glassgpt.train(out=out, resume=True, device="cpu")
    assert (result.steps, result.loss) == (12, pytest.approx(2.62451, abs=1e-3))  # as when it ran without a pause


def test_a_damaged_or_newer_run_is_named(train, tmp_path):
    path = train().out / "training" / "state.safetensors"
    path.write_bytes(path.read_bytes().replace(b'format_version\\": 2', b'format_version\\": 3'))
    with pytest.raises(GlassGPTError, match=r"in format 3.*upgrade"):
        train(resume=True)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(GlassGPTError, match=r"cannot read .*state.safetensors.*from_"):
        train(resume=True)


def test_a_run_whose_first_save_failed_starts_again(train, tmp_path, state):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(GlassGPTError, match="No space left"):
        patch.setattr("glassgpt.training.folder.save_file", full_disk)
        train()
    again = shutil.copytree(tmp_path / "run", tmp_path / "again")
    results = train(resume=True), glassgpt.train(out=again, resume=True, device="cpu")
    whole = train("whole")
    for result in results:
        torch.testing.assert_close(state(result.out), state(whole.out), atol=0, rtol=0)


def test_a_piped_corpus_is_never_lost(cli, train, text, tmp_path, small_flags, state):
    out, corpus = tmp_path / "my runs" / "run", text.read_bytes()
    assert cli("train", "-", "--out", out, "--width=16", "--heads=3", stdin=corpus).status == 1
    assert cli("train", "-", "--out", out, *small_flags(), "--pause-at=2", "--resume").status == 0
    assert "standard input is empty" in cli("train", "-", "--out", out, *small_flags(), "--overwrite").err
    assert "has 3 tokens" in cli("train", "-", "--out", out, "--resume", stdin=b"the").err
    assert cli("train", "-", "--out", out, "--resume", "--pause-at=4").status == 0
    moved = out.rename(tmp_path / "moved")
    assert cli("train", "--out", moved, "--resume").status == 0
    torch.testing.assert_close(state(moved), state(train("whole").out), atol=0, rtol=0)
    assert corpus in contents(moved).values()


def test_texts_and_rows_from_python_train_as_their_file_does_and_resume(train, text, tmp_path, state):
    texts = text.read_text(encoding="utf-8").splitlines()
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in texts))
    expected = state(train("file", tmp_path / "a.jsonl").out)
    torch.testing.assert_close(state(train("rows", ({"Text": one} for one in texts)).out), expected, atol=0, rtol=0)
    out = train("texts", texts, pause_at=3).out
    torch.testing.assert_close(state(glassgpt.train(out=out, resume=True, device="cpu").out), expected, atol=0, rtol=0)


def test_a_renamed_corpus_stops_a_resume(train, text, tmp_path):
    books = shutil.copytree(text.parent, tmp_path / "My Books")
    out = train(files=books, pause_at=3).out
    before = contents(out)
    books.rename(tmp_path / "Books")
    with pytest.raises(GlassGPTError, match=r"no file or folder.*My Books"):
        glassgpt.train(out=out, resume=True, device="cpu")
    assert contents(out) == before


@pytest.mark.parametrize("had_val", [False, True])
def test_a_run_in_format_version_1_takes_no_other_val(tmp_path, state, had_val):
    out = Path(shutil.copytree(Path(__file__).with_name("run-v1"), tmp_path / "run"))
    for name, words in (("a", "abc cab "), ("held", "ba "), ("seen", "abc cab ")):
        (tmp_path / f"{name}.txt").write_text(words * 40)
    with safe_open(RunFolder(out).state, "pt") as file:
        header = json.loads(file.metadata()["glassgpt_training"])
    header["settings"]["val"] = [str(tmp_path / "held.txt")] if had_val else []
    tensors = {name: tensor.clone() for name, tensor in state(out).items()}
    save_file(tensors, RunFolder(out).state, {"glassgpt_training": json.dumps(header)})
    options = {"files": tmp_path / "a.txt", "out": out, "resume": True, "device": "cpu"}
    with pytest.raises(GlassGPTError, match="`val` is not what this run has held out"):
        glassgpt.train(val=tmp_path / "seen.txt", **options)
    if had_val:
        assert glassgpt.train(val=tmp_path / "held.txt", **options).held_out_tokens == 119


def test_an_adapter_names_its_base_from_any_folder_and_only_a_runs_own_is_removed(train, tmp_path, monkeypatch):
    base = train("base").out
    monkeypatch.chdir(tmp_path)
    out = train(from_="base", lora=True, pause_at=1).out
    config = out / "adapter" / "adapter_config.json"
    shutil.rmtree(config.parent)  # so that the one below is the resumed run's
    monkeypatch.chdir(out)
    train(from_="base", resume=True)
    assert json.loads(config.read_text())["base_model_name_or_path"] == str(base)
    train(overwrite=True)
    assert not config.exists()
    config.write_text("mine")
    train(overwrite=True)
    with pytest.raises(GlassGPTError, match=r"adapter_config\.json is not from a run"):
        train(from_=base, lora=True, overwrite=True)
    assert config.read_text() == "mine"


def test_a_loaded_folder_is_trained_into_under_windows_rule_for_open_files(train, text, monkeypatch):
    """Nothing is renamed over a file that is being read."""
    out = train(pause_at=1).out
    loaded, weights, refused = glassgpt.load(out, device="torch-cpu"), out / "model.safetensors", []
    before, replace = loaded.logits("the"), os.replace

    def checked(source, target):
        if Path(target) == weights and weights.exists():
            refused.append(source)
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", checked)
    monkeypatch.setattr(os, "rename", checked)
    result = train(resume=True, eval_every=2)
    assert refused and result.loss == pytest.approx(plain_loss(out, text), abs=1e-5)
    assert weights.read_bytes() == (train("whole").out / weights.name).read_bytes()
    np.testing.assert_array_equal(loaded.logits("the"), before)
