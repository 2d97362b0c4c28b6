"""Hugging Face folders, against transformers itself."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import character_tokenizer, random_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel

from glassgpt import GlassGPTError
from glassgpt.checkpoint import Tensor, hf
from glassgpt.checkpoint.families.gpt2 import GPT2
from glassgpt.nn import GPTModel
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import NoTokenizer, Tokenizer


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"tie_word_embeddings": False},
        {"n_inner": 7, "layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        *({"activation_function": name} for name in ("gelu", "gelu_python", "gelu_fast", "gelu_pytorch_tanh", "relu")),
    ],
    ids=str,
)
def test_every_config_key_that_changes_the_arithmetic(keys, their_model, same_logits, tmp_path):
    model = their_model(**keys)
    model.save_pretrained(tmp_path)
    same_logits(tmp_path, model)


def test_omitted_keys_have_their_defaults_and_aliases_count(their_model, same_logits, tmp_path):
    model = their_model()
    model.save_pretrained(tmp_path)
    keys = {"vocab_size": 71, "max_position_embeddings": 16, "hidden_size": 12, "n_head": 3, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    same_logits(tmp_path, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_other_floats(dtype, file, their_model, same_logits, tmp_path):
    model = their_model(tie_word_embeddings=False).to(dtype)
    model.config.save_pretrained(tmp_path)
    (torch.save if file.endswith(".bin") else save_file)(model.state_dict(), tmp_path / file)
    same_logits(tmp_path, model.float())
    same_logits(tmp_path / file, model)


def test_shards_of_both_kinds(their_model, same_logits, tmp_path):
    model = their_model()
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    shards = list(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    same_logits(tmp_path, model)

    index = tmp_path / "model.safetensors.index.json"
    (tmp_path / "pytorch_model.bin.index.json").write_text(index.read_text().replace(".safetensors", ".bin"))
    for shard in shards:
        torch.save(load_file(shard), shard.with_suffix(".bin"))
    index.unlink()
    same_logits(tmp_path, model)


def test_the_first_published_layout(their_model, same_logits, tmp_path):
    """No prefix, no head, mask buffers, and PyTorch's format from before it used zip files."""
    model = their_model()
    model.config.save_pretrained(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 16, 16).bool(), "h.1.attn.masked_bias": torch.tensor(-1e4)}
    state = model.transformer.state_dict() | masks
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    same_logits(tmp_path, model)


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "transformer.wte.weight"])
def test_a_tied_config_with_either_or_both_tensors(dropped, their_model, same_logits, tmp_path):
    model = their_model()
    model.config.save_pretrained(tmp_path)
    save_file({k: v.clone() for k, v in model.state_dict().items() if k != dropped}, tmp_path / "model.safetensors")
    assert same_logits(tmp_path, model).tie_weights


def test_a_tied_config_with_two_different_tensors_stays_untied(their_model, same_logits, edit_json, tmp_path):
    model = their_model(tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert not same_logits(tmp_path, model).tie_weights


def test_a_state_dict_without_its_config(their_model, same_logits, tmp_path):
    model = their_model()
    torch.save(model.transformer.state_dict(), tmp_path / "weights.pt")
    assert same_logits(tmp_path / "weights.pt", model, heads=3).tie_weights


@pytest.mark.parametrize(("given", "expected"), [(None, ()), (3, (3,)), ([4, 2], (4, 2)), (50256, ())])
def test_end_of_text_ids(given, expected, their_model, edit_json, tmp_path):
    their_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", eos_token_id=given)
    hf.write(open_checkpoint(tmp_path), tmp_path / "again")
    assert open_checkpoint(tmp_path).tokenizer.eos_ids == expected
    assert open_checkpoint(tmp_path / "again").tokenizer.eos_ids == expected


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model_type": "mistral"}, "model_type is 'mistral'"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"activation_function": "mish"}, "activation_function .* not 'mish'"),
        ({"glassgpt": {"format_version": 3}}, "format version 3.*upgrade"),
        ({"glassgpt": {"template": 1}}, "template"),
        ({"tie_word_embeddings": False}, "lacks tensor lm_head.weight"),
        ({"n_layer": 1}, r"no place for: 'h\.1\."),
        ({"n_layer": 3}, r"lacks tensor h\.2\."),
        ({"n_inner": 5}, r"h.0.mlp.c_fc.weight has shape \[12, 48\]; the config needs \[12, 5\]"),
    ],
)
def test_refused_configs(keys, reason, their_model, edit_json, tmp_path):
    their_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **keys)
    with pytest.raises(GlassGPTError, match=reason):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "config",
    [{}, {"tie_weights": True, "norm_bias": False, "ff_bias": False, "activation": "gelu_erf", "scale_by_layer": 1}],
)
def test_transformers_opens_what_is_saved(config, same_logits, tmp_path):
    module, tokenizer = random_module(**config), character_tokenizer()
    hf.write(open_checkpoint(module, tokenizer=tokenizer), tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    same_logits(module, model)

    theirs, text = AutoTokenizer.from_pretrained(tmp_path), "Café , ok ?\n<|endoftext|>a"
    assert dict(theirs(text)) == {"input_ids": tokenizer.encode(text), "attention_mask": [1] * 14}
    assert theirs.decode(tokenizer.encode(text)) == text
    assert (model.config.eos_token_id, model.config.n_ctx) == (theirs.eos_token_id, 64)


@pytest.mark.parametrize("config", [{"head_bias": True}, {"head_dim": 5}])
def test_transformers_refuses_what_it_would_misread(config, tmp_path):
    hf.write(open_checkpoint(random_module(**config)), tmp_path)
    with pytest.raises(ValueError, match="glassgpt"):
        AutoConfig.from_pretrained(tmp_path)


def test_biases_that_transformers_has_trained_are_kept(same_logits, tmp_path):
    hf.write(open_checkpoint(random_module(qkv_bias=False, out_bias=False)), tmp_path)
    model = GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.nn.init.normal_(model.transformer.h[1].attn.c_attn.bias)
    model.save_pretrained(tmp_path / "trained")
    config = same_logits(tmp_path / "trained", model)
    assert (config.qkv_bias, config.out_bias) == (True, False)


def test_the_template_is_saved(tmp_path):
    hf.write(replace(open_checkpoint(random_module()), template={"prompt": "Q: {instruction} é"}), tmp_path)
    assert open_checkpoint(tmp_path).template == {"prompt": "Q: {instruction} é"}


def test_a_model_of_ids_is_not_given_gpt2s_tokenizer(tmp_path):
    hf.write(open_checkpoint(random_module(vocab_size=50304, emb_dim=2), tokenizer=NoTokenizer(50304)), tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.config.vocab_size == 50304
    assert isinstance(checkpoint.tokenizer, NoTokenizer)


def test_rows_beyond_the_tokenizer_keep_their_probability_and_spell_nothing(their_model, same_logits, tmp_path):
    model = their_model(vocab_size=128, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    Tokenizer.from_characters("abcdefghij").inner.save(str(tmp_path / "tokenizer.json"))
    assert same_logits(tmp_path, model).vocab_size == 128
    assert open_checkpoint(tmp_path).tokenizer.decode([0, 127, 1]) == "ab"


def test_an_end_of_text_token_without_a_row_is_not_used(their_model, tmp_path):
    their_model(vocab_size=70, eos_token_id=70).save_pretrained(tmp_path)
    character_tokenizer().inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = open_checkpoint(tmp_path).tokenizer
    assert (tokenizer.eos_ids, tokenizer.decode([tokenizer.start_id])) == ((), "\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor(encoding, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "mes modèles [1]")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    clean, edited = open_checkpoint(tiny_folder), open_checkpoint(folder)
    assert (edited.config, edited.tokenizer.encode("é\n")) == (clean.config, clean.tokenizer.encode("é\n"))


def test_format_version_1_stays_readable():
    """The folder was saved by release 0.1 and must never be saved again. The logits are transformers'."""
    checkpoint = open_checkpoint(folder := Path(__file__).parent / "format_1")
    assert (checkpoint.config.qkv_bias, checkpoint.tokenizer.eos_ids) == (False, (3,))
    assert checkpoint.template == {
        "instruction": "Q: {instruction} A:",
        "instruction_with_input": "Q: {instruction} {input} A:",
    }
    with torch.no_grad():
        logits = GPTModel.from_pretrained(folder)(torch.tensor([checkpoint.tokenizer.encode("abé")]))
    np.testing.assert_allclose(logits[0, -1], [-1.96262, 3.88636, 2.73003, -2.46255], atol=1e-4)


def test_our_own_type_of_version_1_stays_readable(edit_json, same_logits, tmp_path):
    """Release 0.1 kept GPT-2's keys and names for it, and added two fields."""
    module = random_module(head_dim=5, head_bias=True, qkv_bias=True, out_bias=True)
    state = {name: Tensor.of(value.numpy()) for name, value in module.state_dict().items()}
    tensors = GPT2.naming.write(state, module.cfg)
    save_file(
        {GPT2.full_name(n): torch.tensor(t.read()).contiguous() for n, t in tensors.items()},
        tmp_path / "model.safetensors",
    )
    own = {"format_version": 1, "template": None, "ids_only": True, "head_dim": 5, "head_bias": True}
    edit_json(tmp_path / "config.json", **GPT2.write(module.cfg), model_type="glassgpt", glassgpt=own)
    assert same_logits(tmp_path, module) == module.cfg


def test_the_weights_of_our_own_type_stand_for_their_folder(same_logits, tmp_path):
    hf.write(open_checkpoint(module := random_module(gated=True)), tmp_path)
    assert same_logits(tmp_path / "model.safetensors", module) == module.cfg


CHAT = "{{ bos_token }}{% for message in messages %}{{ message.content + eos_token }}\n{% endfor %}"


@pytest.mark.parametrize("place", ["file", "key", "list"])
def test_the_chat_template_is_read_and_saved(place, tiny_folder, edit_json, tmp_path):
    folder, messages = shutil.copytree(tiny_folder, tmp_path / "model"), [{"role": "user", "content": "é"}]
    listed = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": CHAT}]
    edit_json(
        folder / "tokenizer_config.json", bos_token="!", chat_template={"key": CHAT, "list": listed}.get(place, "no")
    )
    if place == "file":
        (folder / "chat_template.jinja").write_text(CHAT, "utf-8", newline="\r\n")
    hf.write(open_checkpoint(folder), tmp_path / "again")
    for saved in (folder, tmp_path / "again"):
        assert open_checkpoint(saved).chat_template == CHAT
        assert open_checkpoint(saved).tokenizer.named == {"bos_token": "!", "eos_token": "<|endoftext|>"}
        assert AutoTokenizer.from_pretrained(saved).apply_chat_template(messages, tokenize=False) == "!é<|endoftext|>\n"


def test_an_instruction_wording_becomes_a_chat_template_for_transformers(tmp_path):
    checkpoint = open_checkpoint(random_module(), tokenizer=character_tokenizer())
    hf.write(replace(checkpoint, template={"instruction": "Q {instruction} A"}), tmp_path)
    chat = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template
    assert chat([{"role": "user", "content": "Why?"}], tokenize=False, add_generation_prompt=True) == "Q Why? A"
    assert open_checkpoint(tmp_path).chat_template is None


@pytest.mark.parametrize(
    ("family", "config", "generation", "named", "expected"),
    [
        ("gpt2", 70, [5, 70], None, (5, 70)),
        ("gpt2", 5, None, None, (5,)),
        ("llama", 2, 2, None, (70,)),  # the library's default, and here a letter
        ("llama", 70, 2, None, (2,)),
        ("llama", None, None, "!", (66,)),
        ("gpt_neox", 999, None, "!", (66,)),
    ],
)
def test_where_end_tokens_come_from(family, config, generation, named, expected, their_model, edit_json, tmp_path):
    their_model(family).save_pretrained(tmp_path)
    character_tokenizer().inner.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", eos_token_id=config)
    edit_json(tmp_path / "generation_config.json", eos_token_id=generation)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=named)
    hf.write(open_checkpoint(tmp_path), tmp_path / "again")
    assert (
        open_checkpoint(tmp_path).tokenizer.eos_ids == open_checkpoint(tmp_path / "again").tokenizer.eos_ids == expected
    )


def test_gpt2s_end_token_left_in_the_config_of_another_vocabulary(their_model, tmp_path):
    their_model(vocab_size=50265, n_embd=3, eos_token_id=50256).save_pretrained(tmp_path)
    words = Tokenizer.from_characters(["<|endoftext|>", *map(chr, range(0x20000, 0x20000 + 50264))])
    words.inner.save(str(tmp_path / "tokenizer.json"))
    assert open_checkpoint(tmp_path).tokenizer.eos_ids == (0,)
