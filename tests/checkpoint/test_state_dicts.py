"""State dicts of glassgpt.nn, the book and nanoGPT. The last two are built by hand from a model of transformers'."""

import os
import pickle

import pytest
import torch
from safetensors.torch import save_file
from support import ALPHABET, random_module

from glassgpt import GlassGPTError
from glassgpt.checkpoint import book
from glassgpt.nn import GPTModel, LanguageModel
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import Tokenizer


@pytest.fixture
def saved(tmp_path):
    def save(value, name="model.pth"):
        torch.save(value, tmp_path / name)
        return tmp_path / name

    return save


def book_state(model, fast=False):
    state = {"out_head.weight": model.lm_head.weight}
    state |= {"tok_emb.weight": model.transformer.wte.weight, "pos_emb.weight": model.transformer.wpe.weight}

    def linear(name, weight, bias):
        state[f"{name}.weight"], state[f"{name}.bias"] = weight.T, bias

    def norm(name, module):
        for key, value in zip(("weight", "bias") if fast else ("scale", "shift"), module.parameters(), strict=True):
            state[f"{name}.{key}"] = value

    for i, block in enumerate(model.transformer.h):
        at, (weight, bias) = f"trf_blocks.{i}", block.attn.c_attn.parameters()
        if fast:
            linear(f"{at}.att.qkv", weight, bias)
        else:
            state[f"{at}.att.mask"] = torch.ones(16, 16).triu(1)
            for part, *pieces in zip(("query", "key", "value"), weight.chunk(3, 1), bias.chunk(3), strict=True):
                linear(f"{at}.att.W_{part}", *pieces)
        linear(f"{at}.att.{'proj' if fast else 'out_proj'}", *block.attn.c_proj.parameters())
        linear(f"{at}.ff.layers.0", *block.mlp.c_fc.parameters())
        linear(f"{at}.ff.layers.2", *block.mlp.c_proj.parameters())
        norm(f"{at}.norm1", block.ln_1)
        norm(f"{at}.norm2", block.ln_2)
    norm("final_norm", model.transformer.ln_f)
    return state


def nanogpt_checkpoint(model, bias):
    state = {"_orig_mod.transformer.h.0.attn.bias": torch.ones(1, 1, 16, 16).tril()}
    for name, value in model.state_dict().items():
        if name.endswith("bias") and not bias:
            value.zero_()
        else:
            state[f"_orig_mod.{name}"] = value.T if ".c_" in name and value.ndim == 2 else value
    arguments = {"n_layer": 2, "n_head": 3, "n_embd": 12, "block_size": 16, "bias": bias, "dropout": 0.2}
    arguments["vocab_size"] = model.config.vocab_size
    optimizer = torch.optim.AdamW(model.parameters()).state_dict()
    return {"model": state, "optimizer": optimizer, "model_args": arguments, "best_val_loss": torch.tensor(1.5)}


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_the_books_files(fast, tied, their_model, same_logits, saved):
    model = their_model(tie_word_embeddings=tied)
    state = {name: value.clone() for name, value in book_state(model, fast).items()}
    config = same_logits(saved(state), model, heads=3)
    assert (config.context_length, config.tie_weights) == (16, tied)
    optimizer = torch.optim.AdamW(model.parameters()).state_dict()
    same_logits(saved({"model_state_dict": state, "optimizer_state_dict": optimizer}), model, heads=3)


def test_the_export_is_what_the_books_class_would_save(their_model, tmp_path):
    model = their_model()
    model.save_pretrained(tmp_path)
    book.write(open_checkpoint(tmp_path), tmp_path / "out.pth")
    torch.testing.assert_close(dict(torch.load(tmp_path / "out.pth")), book_state(model), rtol=0, atol=0)


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpts_character_model(bias, their_model, same_logits, saved, tmp_path):
    model, alphabet = their_model(activation_function="gelu", vocab_size=70), ALPHABET[:70]
    path = saved(nanogpt_checkpoint(model, bias), "ckpt.pt")
    meta = {"vocab_size": 70, "itos": dict(enumerate(alphabet)), "stoi": {c: i for i, c in enumerate(alphabet)}}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    config = same_logits(path, model)
    assert (config.activation, config.norm_bias, config.tie_weights) == ("gelu_erf", bias, True)
    assert open_checkpoint(tmp_path, tokenizer=tmp_path / "meta.pkl").tokenizer.encode("baé") == [1, 0, 69]
    with pytest.raises(GlassGPTError, match="`tokenizer`"):
        open_checkpoint(path).tokenizer.encode("ba")


def test_nanogpts_padded_vocabulary(their_model, same_logits, saved):
    model = their_model(activation_function="gelu", vocab_size=50304)
    assert same_logits(saved(nanogpt_checkpoint(model, False)), model).vocab_size == 50257


def test_nanogpts_names_alone_do_not_tell_the_activation(their_model, saved):
    with pytest.raises(GlassGPTError, match="no model_args"):
        open_checkpoint(saved(nanogpt_checkpoint(their_model(), True)["model"]), heads=3)


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module.", "module._orig_mod.", "_orig_mod.module."])
def test_prefixes(prefix, same_logits, saved):
    module = random_module(context_length=256)
    path = saved({prefix + name: value for name, value in module.state_dict().items()})
    assert same_logits(path, module, heads=2) == module.cfg


def test_files_are_recognised_by_content(same_logits, saved, tmp_path):
    module = random_module()
    same_logits(saved(module.state_dict(), "model.safetensors"), module, heads=2)
    save_file(module.state_dict(), tmp_path / "model.pth")
    same_logits(tmp_path / "model.pth", module, heads=2)


def test_a_language_models_state_dict(same_logits, saved):
    module = LanguageModel(11, 9, model_dim=10, head_dim=3, num_heads=2, hidden_dim=7, num_layers=2)
    assert same_logits(saved(module.state_dict()), module.gpt, heads=2) == module.gpt.cfg


def test_a_state_dict_saved_here_remembers_what_its_shapes_cannot_tell(saved, same_logits):
    module = random_module(activation="relu", norm_eps=0.1, n_heads=4, scale_by_layer=True)
    assert same_logits(saved(module.state_dict()), module) == module.cfg


def test_heads_are_assumed_for_gpt2s_widths_only(saved):
    wide = dict(random_module(emb_dim=768, n_layers=1, hidden_dim=1).state_dict())  # a plain dict records no config
    assert open_checkpoint(saved(wide)).config.n_heads == 12
    path = saved(dict(random_module(emb_dim=128).state_dict()))
    for heads, reason in ((None, "give it with `heads`"), (3, "check `heads`"), (0, "heads must be")):
        with pytest.raises(GlassGPTError, match=reason):
            open_checkpoint(path, heads=heads)


@pytest.mark.parametrize(
    "name", ["tok_emb.weight", "out_head.weight", "trf_blocks.0.ff.layers.0.bias", "trf_blocks.1.attn.W_key.weight"]
)
def test_a_missing_or_misshapen_tensor_is_named(name, saved):
    state = random_module().state_dict()
    with pytest.raises(GlassGPTError, match=f"tensor {name} has shape"):
        open_checkpoint(saved(state | {name: state[name][None]}), heads=2)
    del state[name]
    with pytest.raises(GlassGPTError, match=f"lacks tensor {name}"):
        open_checkpoint(saved(state), heads=2)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("trf_blocks.0.lora.A", torch.zeros(2), "no place for: 'trf_blocks.0.lora.A'"),
        ("module.tok_emb.weight", torch.zeros(2), "holds both"),
        ("trf_blocks.999999999.norm1.scale", torch.zeros(2), "n_layers"),
        ("tok_emb.weight", torch.zeros(1).expand(2**22, 2**15), "does not store all its values"),
        ("tok_emb.weight", torch.eye(71, 32).to_sparse(), "does not store all its values"),
        ("tok_emb.weight", torch.zeros(71, 32, device="meta"), "does not store all its values"),
        ("tok_emb.weight", torch.zeros(71, 32, dtype=torch.int8), "int8"),
        ("final_norm.scale", torch.full([32], torch.nan), "final_norm.scale holds NaN"),
        ("step", 3, "no state dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_tensors(name, value, reason, saved):
    with pytest.raises(GlassGPTError, match=reason):
        GPTModel.from_pretrained(saved(random_module().state_dict() | {name: value}), heads=2)


def test_code_in_a_file_is_never_run(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": MakesAFolder()}))
    with pytest.raises(GlassGPTError, match="runs none"):
        open_checkpoint(random_module(), tokenizer=tmp_path / "meta.pkl")
    for value in ({"model": MakesAFolder()}, random_module()):
        with pytest.raises(GlassGPTError, match=r"runs none.*state_dict\(\)"):
            open_checkpoint(saved(value))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("rows", "tokens"), [(50257, 65), (50304, 65), (71, 70), (71, 72)])
def test_another_models_tokenizer_is_refused(rows, tokens, saved):
    path = saved(random_module(vocab_size=rows, emb_dim=2).state_dict())
    with pytest.raises(GlassGPTError, match=f"tokenizer has {tokens} tokens and the model {rows:,}"):
        open_checkpoint(path, heads=2, tokenizer=Tokenizer.from_characters([chr(48 + i) for i in range(tokens)]))


def test_the_books_classifier(their_model, saved):
    model, head = their_model(), torch.nn.Linear(12, 2)
    state = book_state(model) | {f"out_head.{name}": value for name, value in head.state_dict().items()}
    with pytest.warns(UserWarning, match="pad_to"):
        ours = GPTModel.from_pretrained(saved(state), heads=3)
    ids = torch.tensor([[3, 1, 4, 70, 70]])
    assert ours.cfg.labels == ("0", "1")
    torch.testing.assert_close(ours(ids), head(model.transformer(ids).last_hidden_state), atol=1e-4, rtol=1e-4)


def test_the_books_lora_checkpoint_is_named(their_model, saved):
    state = {name.replace("W_query", "W_query.linear"): value for name, value in book_state(their_model()).items()}
    with pytest.raises(GlassGPTError, match="the book's LoRA layers"):
        open_checkpoint(saved(state | {"trf_blocks.0.att.W_query.lora.A": torch.ones(12, 2)}), heads=3)


def test_a_changed_models_weights_are_not_run_as_a_stock_model(saved):
    module = random_module()
    module.trf_blocks[0].ff.layers[1] = torch.nn.Tanh()
    with pytest.raises(GlassGPTError, match=r"changed model .*Tanh"):
        open_checkpoint(saved(module.state_dict()))


def test_a_hook_that_the_saved_model_had_is_named(saved):
    module = random_module()
    module.trf_blocks[1].ff.register_forward_hook(lambda _, given, result: 0 * result)
    with pytest.warns(UserWarning, match=r"without the hook that trf_blocks\.1\.ff had"):
        open_checkpoint(saved(module.state_dict()))


def test_a_folder_of_one_checkpoint_brings_its_tokenizer(saved, tmp_path):
    saved(random_module().state_dict())
    Tokenizer.from_characters(ALPHABET).inner.save(str(tmp_path / "tokenizer.json"))
    assert open_checkpoint(tmp_path).tokenizer.encode("ba") == [1, 0]
