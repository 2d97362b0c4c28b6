"""The real huggingface_hub client, talking to a hub in memory."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx
from support import character_tokenizer

from glassgpt import GlassGPTError
from glassgpt.checkpoint import hub
from glassgpt.checkpoint.reading import read_config
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import NoTokenizer

NAME = "someone/tiny"


class Hub:
    def __init__(self, root):
        self.folder, self.cache, self.asked, self.sent, self.broken = root / "served", root / "cache", [], [], set()
        self.folder.mkdir()
        self.commits, self.refusal = {"main": "a" * 40}, None
        self.terse = False

    def __call__(self, request):
        repository, found, name = request.url.path[1:].partition("/resolve/")
        if not found:
            return httpx.Response(404)
        revision, _, name = name.partition("/")
        self.asked.append(name)
        if self.refusal:
            return self.refusal
        if repository not in (NAME, "openai-community/gpt2"):
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if (commit := self.commits.get(revision, revision)) not in self.commits.values():
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder, headers = self.folder if commit[0] == "a" else self.folder / commit[0], {"X-Repo-Commit": commit}
        if not (folder / name).exists():
            return httpx.Response(404, headers={} if self.terse else headers | {"X-Error-Code": "EntryNotFound"})
        data = (folder / name).read_bytes()
        headers |= {"ETag": hashlib.sha256(data).hexdigest(), "Content-Length": str(len(data))}
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers)
        if name in self.broken:
            return httpx.Response(403)
        self.sent.append(name)
        return httpx.Response(200, headers=headers, content=data)


@pytest.fixture
def served(tmp_path, monkeypatch):
    fake = Hub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(fake.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    hooks = {"request": [_http.hf_request_event_hook]}  # where the library enforces its offline mode
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(fake), event_hooks=hooks))
    yield fake
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.fixture
def model(served, their_model):
    """A repository that holds its weights and its tokenizer several times over."""
    model = their_model()
    model.save_pretrained(served.folder)
    torch.save(model.state_dict(), served.folder / "pytorch_model.bin")
    character_tokenizer().inner.save(str(served.folder / "tokenizer.json"))
    character_tokenizer().inner.model.save(str(served.folder))
    (served.folder / "tf_model.h5").write_text("large")
    return model


@pytest.mark.parametrize("layout", ["whole", "bin", "shards", "pieces", "no tokenizer"])
def test_only_what_is_needed_is_fetched_and_only_once(layout, served, model, same_logits):
    weights, tokenizer = {"model.safetensors"}, {"tokenizer.json"}
    if layout in ("bin", "shards"):
        (served.folder / "model.safetensors").unlink()
        weights = {"pytorch_model.bin"}
    if layout == "shards":
        model.save_pretrained(served.folder, max_shard_size="5KB")
        weights = {path.name for path in served.folder.glob("model*")}
    if layout in ("pieces", "no tokenizer"):
        (served.folder / "tokenizer.json").unlink()
        tokenizer = {"vocab.json", "merges.txt"}
    if layout == "no tokenizer":
        while tokenizer:
            (served.folder / tokenizer.pop()).unlink()

    same_logits(NAME, model)
    assert sorted(served.sent) == sorted({"config.json", "generation_config.json", *weights, *tokenizer})
    served.asked.clear()
    assert isinstance(open_checkpoint(NAME).tokenizer, NoTokenizer) == (layout == "no tokenizer")
    assert not served.asked


def test_offline_with_an_empty_a_partial_and_a_full_cache(served, model, same_logits, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(GlassGPTError, match=r"cache lacks config\.json, model\.safetensors, tokenizer\.json of"):
            open_checkpoint(NAME)
    served.broken.add("model.safetensors")
    with pytest.raises(GlassGPTError, match=f"refused access to {NAME} .HTTP 403"):
        open_checkpoint(NAME)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(GlassGPTError, match=r"cache lacks model\.safetensors of"):
            open_checkpoint(NAME)
    served.broken.clear()
    open_checkpoint(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    same_logits(NAME, model)


def test_a_tokenizer_comes_without_weights(served, model):
    hub.download(NAME, weights=False)
    assert served.sent == ["tokenizer.json", "generation_config.json"]


def test_what_the_hub_lacks_is_named(served, model):
    with pytest.raises(GlassGPTError, match="someone/else is neither a local path nor a hub model"):
        open_checkpoint("someone/else")
    for name in ("model.safetensors", "pytorch_model.bin"):
        (served.folder / name).unlink()
    with pytest.raises(GlassGPTError, match=r"on the hub lacks model\.safetensors"):
        open_checkpoint(NAME)


def test_another_architecture_is_refused_before_its_weights(served, model):
    (served.folder / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(GlassGPTError, match="mamba"):
        open_checkpoint(NAME)
    assert served.asked == ["config.json"] * 2


@pytest.mark.parametrize(
    "path",
    [
        "",
        "modle",
        "./a",
        "/a/b",
        "~/absent/b",
        "a/b/c",
        "a/b/",
        "a/b@",
        "a/b@../../c",
        "served/typo",
        "a/model.pth",
        "a\\b",
        Path("a/b"),
        "a" * 999,
    ],
    ids=lambda path: str(path)[:20],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(path, served):
    with pytest.raises(GlassGPTError, match="there is no file or folder"):
        open_checkpoint(path)
    assert not served.asked


def test_a_folder_called_gpt2_counts_only_if_it_holds_a_model(served, model, same_logits, tiny, tiny_folder):
    Path("gpt2/124M").mkdir(parents=True)
    same_logits("gpt2", model)
    shutil.copytree(tiny_folder, "gpt2", dirs_exist_ok=True)
    assert open_checkpoint("gpt2").config == tiny.config


def test_what_transformers_cached_under_the_short_name_is_used(served, model, same_logits):
    hub.download("gpt2")
    (served.cache / "models--openai-community--gpt2").rename(served.cache / "models--gpt2")
    served.asked.clear()
    same_logits("gpt2", model)
    assert not served.asked


def test_opening_the_real_gpt2_from_the_cache_is_light():
    hub.download("gpt2")
    script = """
import sys, tracemalloc
from huggingface_hub import try_to_load_from_cache
from glassgpt.sources import open_checkpoint
tracemalloc.start()
assert open_checkpoint("gpt2").config.n_layers == 12
assert tracemalloc.get_traced_memory()[1] < 20e6, "weights were read"
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_revisions_are_kept_apart(served, model, their_model, same_logits):
    served.commits["step1000"] = "b" * 40
    (early := their_model("gpt_neox")).save_pretrained(served.folder / "b")
    for _ in range(2):
        served.asked.clear()
        same_logits(f"{NAME}@step1000", early)
        same_logits(f"{NAME}@{'b' * 40}", early)
        same_logits(NAME, model)
    assert not served.asked
    with pytest.raises(GlassGPTError, match="no such revision as someone/tiny@step7"):
        open_checkpoint(f"{NAME}@step7")


def test_a_cache_from_another_program_gains_the_small_files_of_its_own_commit(served, model, monkeypatch):
    (served.folder / "chat_template.jinja").write_text("{{ 1 }}")
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    served.commits = {"old": "a" * 40, "main": "b" * 40}
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert open_checkpoint(NAME).chat_template is None
    assert open_checkpoint(NAME).chat_template == "{{ 1 }}"


@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [(403, "", "refused access .*HTTP 403"), (403, "GatedRepo", "is gated; accept its terms")],
)
def test_a_refusal_is_not_taken_for_being_offline(status, code, reason, served):
    served.refusal = httpx.Response(status, headers={"X-Error-Code": code})
    with pytest.raises(GlassGPTError, match=reason):
        open_checkpoint(NAME)


def test_pickled_weights_without_torch_are_refused_before_the_download(served, model, monkeypatch):
    (served.folder / "model.safetensors").unlink()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(GlassGPTError, match=r"no safetensors weights.*needs torch"):
        open_checkpoint(NAME)
    assert "pytorch_model.bin" not in served.asked


def test_a_config_comes_alone(served, model):
    assert read_config(NAME).n_layers == 2
    assert served.sent == ["config.json"]


def test_an_adapter_fetches_its_base(served, model, same_logits):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    model.name_or_path = NAME
    (tuned := peft.get_peft_model(model, settings).eval()).save_pretrained(
        served.folder / "b", save_embedding_layers=False
    )
    served.commits["tuned"] = "b" * 40
    for _ in range(2):
        served.asked.clear()
        same_logits(f"{NAME}@tuned", tuned)
    assert not served.asked
    assert open_checkpoint(f"{NAME}@tuned").tokenizer.encode("ba") == [1, 0]


def test_a_mirror_that_answers_with_a_bare_404(served, model, same_logits):
    served.terse = True
    (served.folder / "tokenizer.json").unlink()
    (served.folder / "tokenizer_config.json").write_text("{}")
    same_logits(NAME, model)
    served.asked.clear()
    same_logits(NAME, model)
    assert not served.asked
