"""Hugging Face GPT-2 folders, which are also how glassgpt saves a model."""

from functools import partial
from pathlib import Path

from safetensors import safe_open

from glassgpt.checkpoint import Checkpoint, Tensor
from glassgpt.checkpoint.tokenizer_files import read_tokenizer_folder
from glassgpt.config import ModelConfig
from glassgpt.files import read_json_object
from glassgpt.tokenizer import Tokenizer

PARTS = {"attn.c_proj": "attn.out_proj", "mlp.c_fc": "ff.layers.0", "mlp.c_proj": "ff.layers.2"}


def read(folder: Path, tokenizer: Tokenizer | None = None) -> Checkpoint:
    settings = read_json_object(folder / "config.json")
    sizes = (settings[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer"))
    config = ModelConfig(*sizes, qkv_bias=True, out_bias=True, tie_weights=True)
    path = folder / "model.safetensors"
    file = safe_open(path, "numpy", backend="pread")
    found = {
        name.removeprefix("transformer."): Tensor(tuple(file.get_slice(name).get_shape()), partial(file.get_tensor, name))
        for name in file.keys()
    }
    tensors = {"tok_emb.weight": found["wte.weight"], "pos_emb.weight": found["wpe.weight"]}
    tensors |= {"final_norm.scale": found["ln_f.weight"], "final_norm.shift": found["ln_f.bias"]}
    for layer in range(config.n_layers):
        for kind, norm_kind in (("weight", "scale"), ("bias", "shift")):
            for theirs, ours in PARTS.items():
                tensors[f"trf_blocks.{layer}.{ours}.{kind}"] = found[f"h.{layer}.{theirs}.{kind}"].transposed()
            for i, part in enumerate(("W_query", "W_key", "W_value")):
                whole = found[f"h.{layer}.attn.c_attn.{kind}"].transposed()
                tensors[f"trf_blocks.{layer}.attn.{part}.{kind}"] = whole.rows(i * config.emb_dim, (i + 1) * config.emb_dim)
            for i in (1, 2):
                tensors[f"trf_blocks.{layer}.norm{i}.{norm_kind}"] = found[f"h.{layer}.ln_{i}.{kind}"]
    stat = path.stat()
    stamp = f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return Checkpoint.build(config, tensors, tokenizer or read_tokenizer_folder(folder), stamp=stamp)
