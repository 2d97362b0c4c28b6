"""Hugging Face GPT-2 folders, which are also how glassgpt saves a model."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from glassgpt.checkpoint import GPT2_VOCABULARIES, Checkpoint, Tensor, check_fit, hf_config, hf_folder, saving
from glassgpt.checkpoint.naming import BIAS_FLAGS, GPT2_NAMES, Naming, tie_if_equal, with_biases
from glassgpt.checkpoint.tokenizer_files import read_tokenizer_folder, tokenizer_texts
from glassgpt.checkpoint.weight_files import WeightFile, open_weights, write_safetensors
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.tokenizer import NoTokenizer, Tokenizer

NAMING = Naming(GPT2_NAMES, transposed=True)


def read(folder: Path, tokenizer: Tokenizer | None = None, weights: WeightFile | None = None) -> Checkpoint:
    """Open a folder's model, with another tokenizer or file of weights if one is given."""
    folder = hf_folder.current(folder)
    settings = hf_config.read(folder)
    weights = weights or _open_shards(folder)
    config, found = settings.config, weights.tensors
    if config.tie_weights:
        found, tied = tie_if_equal(found, NAMING)
        config = replace(config, tie_weights=tied)
    tensors = NAMING.read(found, with_biases(config))
    config = _with_trained_biases(config, tensors)

    check_fit(tokenizer, config)
    tokenizer = tokenizer or read_tokenizer_folder(folder, settings.eos_ids)
    if tokenizer is None and (settings.ids_only or config.vocab_size not in GPT2_VOCABULARIES):
        tokenizer = NoTokenizer(config.vocab_size, settings.eos_ids)
    tensors = {name: tensors[name] for name in config.tensor_shapes()}
    return Checkpoint.build(config, tensors, tokenizer, template=settings.template, stamp=weights.stamp)


def write(checkpoint: Checkpoint, folder: PathLike) -> None:
    """Save a model, replacing any in the folder. A crash or a full disk leaves the old one or the new one, whole."""
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    settings = hf_config.Settings(config, tokenizer.eos_ids, checkpoint.template, isinstance(tokenizer, NoTokenizer))
    texts = tokenizer_texts(tokenizer, config.context_length)
    texts[hf_config.FILE] = json.dumps(hf_config.to_keys(settings), indent=2) + "\n"
    tensors = {
        name if name.startswith("lm_head") else f"transformer.{name}": tensor
        for name, tensor in NAMING.write(checkpoint, with_biases(config)).items()  # transformers needs every bias
    }
    with saving(folder) as path:
        hf_folder.replace_model(path, texts, partial(write_safetensors, tensors))


def _open_shards(folder: Path) -> WeightFile:
    first = next((folder / name for name in hf_folder.WEIGHT_FILES if (folder / name).exists()), None)
    if first is None:
        raise GlassGPTError(
            f"{folder} has no weights: it needs model.safetensors or pytorch_model.bin, or their shards"
        )
    files = [open_weights(folder / name) for name in hf_folder.shards(first)]
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    return WeightFile(tensors, " ".join(file.stamp for file in files))


def _with_trained_biases(config: ModelConfig, tensors: dict[str, Tensor]) -> ModelConfig:
    """Absent biases are saved as zeros. transformers trains them all the same, and keeps the keys that deny them."""
    for flag in BIAS_FLAGS:
        if not getattr(config, flag):
            biased = with_biases(config, (flag,))
            if any(tensors[name].read().any() for name in biased.tensor_shapes().keys() - config.tensor_shapes()):
                config = biased
    return config
