import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, random_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import glassgpt
from glassgpt import GPT_CONFIG_124M, GlassGPTError, ModelConfig, summarize
from glassgpt.nn import GPTModel, LanguageModel
from glassgpt.summary.counts import count_parameters
from glassgpt.summary.sizes import KNOWN


def cells_by_row(text):
    """Each printed row's cells, under its first."""
    rows = [[cell.strip() for cell in line.split("  ") if cell.strip()] for line in text.splitlines() if line]
    return {row[0]: row[1:] for row in rows}


def test_the_tied_124m_prints_every_figure(cli):
    result = cli("summary", "--preset", "124M", "--tie", "--batch-size", 2, "--tokens", 4)
    rows = cells_by_row(result.out)
    counts = {
        "token embedding": ["50,257 × 768", "38,597,376"],
        "position embedding": ["1,024 × 768", "786,432"],
        "attention": ["4 × 768 × 768", "2,359,296"],
        "widen": ["3,072 × 768 + 3,072", "2,362,368"],
        "narrow": ["768 × 3,072 + 768", "2,360,064"],
        "two norms": ["4 × 768", "3,072"],
        "blocks": ["12 × 7,084,800", "85,017,600"],
        "final norm": ["2 × 768", "1,536"],
        "head": ["tied to the token embedding", "0"],
        "total, tied head": ["this model", "124,402,944"],
        "total, untied head": ["for comparison", "163,000,320"],
    }
    assert {name: rows[name][:2] for name in counts} == counts
    wide = ["token embeddings", "plus positions", "input of the blocks", "attention output", "feed-forward, narrowed"]
    shapes = dict.fromkeys([*wide, "block output"], "2 × 4 × 768") | {
        "token ids": "2 × 4",
        "feed-forward, widened": "2 × 4 × 3,072",
        "logits": "2 × 4 × 50,257",
        "last position's logits": "2 × 50,257",
        "next token": "2 × 1",
    }
    assert {name: rows[name][1] for name in shapes} == shapes
    assert rows["weights"][1] == "497.6 MB"
    assert max(map(len, result.out.splitlines())) <= 100


def test_the_default_is_gpt2(cli):
    assert cells_by_row(cli("summary").out)["total, tied head"] == ["this model", "124,439,808"]


@pytest.mark.parametrize(
    ("name", "total"),
    [("distilgpt2", 81_912_576), ("gpt2-medium", 354_823_168), ("gpt2-large", 774_030_080), ("gpt2-xl", 1_557_611_200)],
)
def test_published_sizes(name, total):
    assert count_parameters(KNOWN[name]).total == total


def test_the_known_gpt2_is_the_real_one(gpt2):
    assert KNOWN["gpt2"] == gpt2.config


def test_a_model_of_terabytes_needs_no_memory_or_download(monkeypatch):
    monkeypatch.setattr("glassgpt.summary.sizes.read_config", None)
    summary = summarize("gpt2-xl", 4096, n_layers=2, emb_dim=16_000, vocab_size=4_000_000, context_length=2**20)
    assert summary.stages["logits"].shape == (4096, 2**20, 4_000_000)
    assert summary.stages["feed-forward, widened"].shape[-1] == 64_000


@torch.no_grad()
def traced_shapes(config, batch_size, tokens):
    """The shapes in a real forward pass."""

    def record(name, _, arguments, output):
        inputs[name], outputs[name] = arguments[0], output

    def attend(attention, queries, keys, values):
        assert keys.shape == values.shape
        shared = {"queries, keys, values": queries}
        tensors.update(shared if keys.shape == queries.shape else {"queries": queries, "keys, values": keys})
        return attention.attend(queries, keys, values)

    model, inputs, outputs, tensors = GPTModel(config), {}, {}, {}
    for name, module in model.named_modules():
        module.register_forward_hook(partial(record, name.removeprefix("trf_blocks.0.")))
    logits = model(torch.zeros(batch_size, tokens, dtype=torch.int64), attend=attend)
    tensors |= {"plus positions": inputs["drop"]} if "pos_emb" in outputs else {}
    tensors |= {
        "token ids": inputs["tok_emb"],
        "token embeddings": outputs["tok_emb"],
        "input of the blocks": inputs["trf_blocks"],
        "attention output": outputs["attn"],
        "feed-forward, widened": inputs["ff.down" if config.gated else "ff.layers.2"],
        "feed-forward, narrowed": outputs["ff"],
        "block output": outputs["trf_blocks"],
        "final norm": outputs["final_norm"],
        "logits": logits,
        "last position's logits": logits[:, -1],
        "label" if config.labels else "next token": logits[:, -1].argmax(dim=-1, keepdim=True),
    }
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


switches = ["qkv_bias", "out_bias", "ff_bias", "norm_bias", "head_bias", "tie_weights", "gated", "qk_norm"]
options = dict.fromkeys(switches, st.booleans()) | dict.fromkeys(["vocab_size", "emb_dim"], st.integers(1, 9))
choices = {"n_layers": [1, 2, 11], "n_heads": [3, 6], "n_kv_heads": [1, 3], "head_dim": [2, 6], "hidden_dim": [0, 7]}
choices |= {"context_length": [8], "norm": ["layer", "rms"], "positions": ["learned", "rotary"]}


@given(st.builds(ModelConfig, **options, **{name: st.sampled_from(values) for name, values in choices.items()}))
def test_counts_and_shapes_agree_with_pytorch(config):
    def parameters(config):
        return sum(parameter.numel() for parameter in GPTModel(config).parameters())

    summary = summarize(config, 3, 5)
    assert summary.parameters.total == parameters(config)
    assert summary.parameters.tied == parameters(replace(config, tie_weights=True))
    assert summary.parameters.untied == parameters(replace(config, tie_weights=False))
    assert {name: stage.shape for name, stage in summary.stages.items()} == traced_shapes(config, 3, 5)
    for part in [*summary.parameters.block.values(), summary.parameters.components["blocks"]]:
        assert eval(part.arithmetic.replace("×", "*").replace(",", "")) == part.count


def test_a_classifier_has_labels_and_no_head_to_tie():
    config = ModelConfig.of(TINY | {"labels": ("a", "b", "c")})
    summary = summarize(config, 3, 5)
    assert {name: stage.shape for name, stage in summary.stages.items()} == traced_shapes(config, 3, 5)
    assert summary.parameters.total == summary.parameters.tied == sum(p.numel() for p in GPTModel(config).parameters())
    assert "tied" not in str(summary)


def test_a_changed_module_has_its_real_parameters_counted():
    module = random_module(tie_weights=True)
    del module.trf_blocks[1]
    module.gain = torch.nn.Parameter(torch.tensor(1.0))
    total = sum(parameter.numel() for parameter in module.parameters())
    for source in (module, glassgpt.load(module)):
        summary = summarize(source)
        assert (summary.parameters.total, summary.parameters.tied) == (total, total)
        assert summary.parameters.untied == total + module.out_head.weight.numel()
        assert f"{total:,}" in str(summary) and "has an added gain" in str(summary)
        assert summary.to_dict()["costs"] is None and "has an added gain" in summary._repr_html_()
    with pytest.raises(GlassGPTError, match=r"resized.*has an added gain"):
        summarize(module, n_layers=3)


@pytest.mark.parametrize("options", [{}, {"n_kv_heads": 1, "gated": True}])
def test_flops_agree_with_pytorchs_counter(options):
    module = random_module(head_dim=5, hidden_dim=21, tie_weights=True, **options)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        module(torch.zeros(1, 7, dtype=torch.int64))
    costs = summarize(module, 2, 7).costs
    # The plain kernel multiplies the masked half too, so there every token costs what the last one does.
    assert 7 * (costs.matrix_flops.count + costs.attention_flops.count) == counter.get_total_flops()
    assert costs.weight_bytes.count == sum(parameter.nbytes for parameter in module.parameters())
    assert costs.cache_bytes.count == 2 * torch.empty(2, 2, module.cfg.n_kv_heads, 7, 5).nbytes  # [layers, B, G, T, d]


def test_every_kind_of_source(tiny, tiny_folder):
    for source in (TINY, ModelConfig.of(TINY), tiny, tiny_folder, random_module()):
        assert summarize(source).config == tiny.config
    free = LanguageModel(11, 6, 8, 3, 2, 5, 1)
    assert summarize(free).parameters.total == sum(parameter.numel() for parameter in free.parameters())


def test_a_head_tied_by_assignment():
    with torch.device("meta"):
        model = GPTModel(GPT_CONFIG_124M)
    model.out_head.weight = model.tok_emb.weight
    assert summarize(model).parameters.total == 124_402_944


def test_a_folder_wins_over_a_known_name(tiny, tmp_path, monkeypatch):
    tiny.save(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    assert summarize("gpt2").config == tiny.config


def test_size_flags_and_json(cli):
    flags = "--layers 2 --heads 4 --width 128 --context 64 --vocab-size 65 --no-tie --json"
    result = json.loads(cli("summary", *flags.split()).out)
    assert result["stages"]["queries, keys, values"] == {"axes": "B × H × T × d", "shape": [1, 4, 64, 32]}
    assert result["stages"]["feed-forward, widened"]["shape"] == [1, 64, 512]
    assert result["parameters"]["components"]["head"] == {"count": 65 * 128, "arithmetic": "65 × 128"}


def test_a_notebook_gets_the_same_tables():
    summary = summarize(TINY)
    page = ElementTree.fromstring(f"<div>{summary._repr_html_()}</div>")
    rows = [[cell.text for cell in row if cell.text] for row in page.iter("tr")]
    printed = {name: cells for name, cells in cells_by_row(str(summary)).items() if "─" not in name}
    assert {row[0]: row[1:] for row in rows} == printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens 1025", "tokens must be a whole number from 1 to 1,024"),
        ("--batch-size 0", "--batch-size must be"),
        ("--width 100", "100 is not a multiple of n_heads 12"),
        ("--layers 1000000000", "n_layers"),
        ("--preset 7B", "124M, 355M"),
        ("--preset 124M --model gpt2", "not both"),
        ("--model ./no/such/folder", "no/such/folder"),
    ],
)
def test_bad_flags(cli, flags, message):
    result = cli("summary", *flags.split())
    assert (result.status, result.out) == (1, "")
    assert message in result.err and result.err.count("\n") == 1


def test_an_unknown_change_is_named():
    with pytest.raises(GlassGPTError, match="unknown config key 'layers'"):
        glassgpt.summarize(layers=3)


def test_it_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from glassgpt.cli import run; sys.exit(run(['summary']))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "124,439,808" in result.stdout
