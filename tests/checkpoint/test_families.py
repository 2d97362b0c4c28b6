"""Llama, Qwen and GPT-NeoX, and classifiers of every family, against transformers itself."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import character_tokenizer, random_module
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import glassgpt
from glassgpt import GlassGPTError
from glassgpt.checkpoint import hf
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import NoTokenizer

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 12}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "head_dim": 6, "hidden_act": "gelu", "rms_norm_eps": 0.1}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": None}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 30.0}}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 30.0}}),
        ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 2}),
        ("qwen3", {}),
        ("qwen3", {"attention_bias": True}),
        ("gpt_neox", {}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
        ("gpt_neox", {"rope_parameters": {"partial_rotary_factor": 0.75, "rope_theta": 30.0}}),
    ],
    ids=str,
)
def test_a_folder_opens_and_is_saved_as_its_family(family, keys, their_model, same_logits, tmp_path):
    model = their_model(family, **keys)
    model.save_pretrained(tmp_path)
    config = same_logits(tmp_path, model)
    hf.write(open_checkpoint(tmp_path), tmp_path / "again")
    again, report = AutoModelForCausalLM.from_pretrained(tmp_path / "again", output_loading_info=True)
    assert not any(report.values())
    assert again.config.model_type == family
    assert same_logits(tmp_path / "again", again) == same_logits(tmp_path / "again", model) == config


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"rope_theta": 30, "rope_scaling": None}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {"rope_theta": 30, "rope_scaling": LLAMA3, "sliding_window": 2, "layer_types": None}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 30}),
        ("gpt_neox", {}),
    ],
    ids=str,
)
def test_published_spellings_of_rotary_settings(family, keys, their_model, same_logits, tmp_path):
    their_model(family).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    del saved["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(saved | keys))
    same_logits(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "rope_type is 'yarn'"),
        ("gpt_neox", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "rope_type is 'dynamic'"),
        ("qwen3", {"rope_parameters": {"full_attention": {}}}, "for all layers"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            "qwen2",
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            "sliding",
        ),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}, "sliding_window of 4"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ("llama", {"model_type": "qwen3_moe"}, "'qwen3_moe', and glassgpt runs gpt2, llama, qwen2, qwen3, gpt_neox"),
        ("qwen3", {"model_type": "llama"}, "no place for: 'layers.0.self_attn.k_norm.weight'"),
    ],
    ids=str,
)
def test_what_cannot_be_run_is_named(family, keys, reason, their_model, edit_json, tmp_path):
    their_model(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **keys)
    with pytest.raises(GlassGPTError, match=reason):
        open_checkpoint(tmp_path)


def test_any_value_in_a_config_is_read_or_refused(family, their_model, tmp_path):
    their_model(family, classifier=True, id2label={0: "a", 1: "b"}).save_pretrained(tmp_path)
    keys = json.loads((tmp_path / "config.json").read_text())
    for key in [*keys, "rope_scaling", "num_labels", "glassgpt"]:
        for value in (None, True, -1, 0.5, "a", [[]], {"rope_type": [], "0": None}, 10**30):
            (tmp_path / "config.json").write_text(json.dumps(keys | {key: value}))
            try:
                checkpoint = open_checkpoint(tmp_path)
            except GlassGPTError:
                continue
            assert {name: t.shape for name, t in checkpoint.tensors.items()} == checkpoint.config.tensor_shapes()


def test_pythias_buffers_and_a_state_dict_of_transformers_5(their_model, same_logits, tmp_path):
    model = their_model("gpt_neox")
    model.config.save_pretrained(tmp_path)
    buffers = {
        "bias": torch.ones(1, 1, 16, 16).bool(),
        "masked_bias": torch.tensor(-1e9),
        "rotary_emb.inv_freq": torch.ones(1),
    }
    state = model.state_dict() | {f"gpt_neox.layers.0.attention.{name}": value for name, value in buffers.items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    same_logits(tmp_path, model)
    same_logits(tmp_path / "pytorch_model.bin", model)


def test_the_cpu_engine_gives_transformers_probabilities_with_padding_rows(family, their_model, tmp_path):
    model = their_model(family, vocab_size=80).bfloat16()
    model.save_pretrained(tmp_path)
    character_tokenizer().inner.save(str(tmp_path / "tokenizer.json"))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ids = character_tokenizer().encode("A cat sat.")
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    logits = torch.tensor(glassgpt.load(tmp_path, device="cpu").logits(ids))
    np.testing.assert_allclose(logits.log_softmax(-1), expected, atol=1e-3)


def test_sizes_that_follow_from_others_stay_derived(their_model, tmp_path):
    their_model("llama", num_key_value_heads=4, intermediate_size=128).save_pretrained(tmp_path)
    config = replace(open_checkpoint(tmp_path).config, n_heads=8, emb_dim=16)
    assert (config.head_dim, config.n_kv_heads, config.hidden_dim) == (2, 8, 64)


def test_pythias_vocabulary_is_not_taken_for_gpt2s(their_model, tmp_path):
    their_model("gpt_neox", vocab_size=50304).save_pretrained(tmp_path)
    assert isinstance(open_checkpoint(tmp_path).tokenizer, NoTokenizer)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_are_known_and_saved_as_they_are(dtype, family, their_model, same_logits, tmp_path):
    their_model(family).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.weight_dtype, checkpoint.files) == (dtype, (tmp_path / "model.safetensors",))
    hf.write(checkpoint, tmp_path / "again")
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "again"))
    torch.testing.assert_close(before, after, rtol=0, atol=0)
    same_logits(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path / "again"))  # which computes in float32

    name = next(name for name in before if ".mlp." in name and name.endswith("weight"))
    save_file(before | {name: before[name].float()}, tmp_path / "again/model.safetensors")
    assert open_checkpoint(tmp_path / "again").weight_dtype == "float32"


@pytest.mark.parametrize("last", [0, 1])
def test_a_tied_table_that_is_saved_twice_is_compared_in_pieces(last, their_model, tmp_path):
    model = their_model("qwen3", vocab_size=40_000, tie_word_embeddings=True).bfloat16()
    model.config.save_pretrained(tmp_path)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    state["lm_head.weight"][-1, -1] += last
    save_file(state, tmp_path / "model.safetensors")
    character_tokenizer().inner.save(str(tmp_path / "tokenizer.json"))
    open_checkpoint(tmp_path)
    tracemalloc.start()
    try:
        assert open_checkpoint(tmp_path).config.tie_weights == (not last)
        assert tracemalloc.get_traced_memory()[1] < state["lm_head.weight"].nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("keys", [{}, {"id2label": {0: "ham", 1: "spam", 2: "œuf"}}], ids=["numbered", "named"])
def test_transformers_classifiers(family, keys, their_model, same_logits, tmp_path):
    model = their_model(family, classifier=True, **keys)
    model.save_pretrained(tmp_path)
    assert same_logits(tmp_path, model).labels == tuple(model.config.id2label.values())


def test_transformers_runs_a_saved_classifier_on_a_padded_batch(tmp_path):
    module, tokenizer, texts = random_module(labels=("ham", "spam")), character_tokenizer(), ["Win a prize!", "Hi"]
    hf.write(open_checkpoint(module, tokenizer=tokenizer), tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    with torch.no_grad():
        logits = model(**AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")).logits
        expected = [module(torch.tensor([tokenizer.encode(text)]))[0, -1] for text in texts]
    np.testing.assert_allclose(logits, np.stack(expected), atol=1e-4)
    assert model.config.id2label == {0: "ham", 1: "spam"}


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"num_labels": 1}, "one score"), ({"problem_type": "multi_label_classification"}, "multi_label")],
)
def test_heads_that_do_not_choose_one_label(keys, reason, their_model, tmp_path):
    their_model(classifier=True, **keys).save_pretrained(tmp_path)
    with pytest.raises(GlassGPTError, match=reason):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "extra", ["v_head.summary.weight", "lm_head.decoder.weight", "multiple_choice_head.summary.bias"]
)
def test_another_head_is_left_out_with_a_note(extra, their_model, same_logits, tmp_path):
    model = their_model()
    model.save_pretrained(tmp_path)
    save_file(load_file(tmp_path / "model.safetensors") | {extra: torch.ones(71, 12)}, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=extra):
        same_logits(tmp_path, model)


def test_a_bias_of_the_language_head_is_not_left_out(their_model, tmp_path):
    their_model().save_pretrained(tmp_path)
    save_file(
        load_file(tmp_path / "model.safetensors") | {"lm_head.bias": torch.ones(71)}, tmp_path / "model.safetensors"
    )
    with pytest.raises(GlassGPTError, match=r"no place for: 'lm_head\.bias'"):
        open_checkpoint(tmp_path)


def test_a_classifier_that_reads_an_appended_token(their_model, edit_json, tmp_path):
    their_model(classifier=True).save_pretrained(tmp_path)
    inner = character_tokenizer().inner
    inner.post_processor = TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 70)])
    inner.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(GlassGPTError, match="that its tokenizer appends"):
        open_checkpoint(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<|endoftext|>")  # which transformers then skips
    assert open_checkpoint(tmp_path).config.labels
