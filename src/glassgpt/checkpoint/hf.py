"""Hugging Face folders, which are also how glassgpt saves a model."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from glassgpt.checkpoint import foreign, hf_config, hf_folder, peft
from glassgpt.checkpoint.families import family_of
from glassgpt.checkpoint.hf_config import Description
from glassgpt.checkpoint.holding import added_biases
from glassgpt.checkpoint.model import Checkpoint, check_fit, has_gpt2_vocabulary
from glassgpt.checkpoint.naming import Naming, tie_if_equal
from glassgpt.checkpoint.tensor import Tensor
from glassgpt.checkpoint.tokenizer_files import named_ids, read_chat_template, read_tokenizer_folder, tokenizer_texts
from glassgpt.checkpoint.weight_files import WeightFile, open_weights, write_safetensors
from glassgpt.config import HEAD_WEIGHT, ModelConfig
from glassgpt.errors import GlassGPTError, warn
from glassgpt.files import PathLike, saving
from glassgpt.tokenizer import NoTokenizer, Tokenizer


def read(
    folder: Path, tokenizer: Tokenizer | None = None, weights: WeightFile | None = None, base: Path | None = None
) -> Checkpoint:
    """Open a folder's model, with another tokenizer or file of weights if one is given.

    For a folder that holds only an adapter, `base` is the folder of the model that it changes.
    """
    folder = hf_folder.current(folder)
    base = hf_folder.current(base) if base else folder
    described = hf_config.read(folder if (folder / hf_config.FILE).exists() else base)
    family, config = described.family, described.config
    weights = weights or _open_shards(base)
    found = family.with_saved_head(weights.tensors)
    if config.tie_weights:
        found, tied = tie_if_equal(found, family.naming)
        config = replace(config, tie_weights=tied)
    if (folder / hf_folder.ADAPTER).exists():
        adapter = peft.Adapter.read(folder)
        found, config = adapter.merged(found, config, family)
        weights = WeightFile.joined([weights, adapter.weights])
    tensors = _named(found, family.naming_for(config), config, folder)
    config = _without_added_biases(config, tensors, described.added_biases)
    tensors = {name: tensors[name] for name in config.tensor_shapes()}

    check_fit(tokenizer, config)
    described = replace(described, config=config, eos_ids=hf_config.read_generation_ends(folder) or described.eos_ids)
    tokenizer = tokenizer or _tokenizer([folder, base], described)
    if config.labels and tokenizer:
        _check_last_token(tokenizer, folder)
    checkpoint = replace(Checkpoint.build(config, tensors, tokenizer, weights), template=described.template)
    chat = read_chat_template(folder) or read_chat_template(base)
    if not chat or chat == checkpoint.exported_template:  # the instructions' wording, written for other programs
        return checkpoint
    return replace(checkpoint, chat_template=chat)


def write(checkpoint: Checkpoint, folder: PathLike) -> None:
    """Save a model, replacing any in the folder. A crash or a full disk leaves the old one or the new one, whole."""
    checkpoint.require_stock("saving a model folder")
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    family = family_of(config)
    stored = family.stored(config)
    added, ids_only = tuple(added_biases(config, stored)), isinstance(tokenizer, NoTokenizer)
    described = Description(family, stored, added, tokenizer.eos_ids, checkpoint.template, ids_only)
    texts = tokenizer_texts(tokenizer, config, checkpoint.exported_template)
    texts[hf_config.FILE] = hf_config.to_text(described, named_ids(tokenizer, config))
    tensors = family.naming_for(config).write(checkpoint.tensors, stored)
    tensors = {family.full_name(name): tensor for name, tensor in tensors.items()}
    with saving(folder) as path:
        hf_folder.replace_model(path, texts, hf_folder.WEIGHTS, partial(write_safetensors, tensors))


def _open_shards(folder: Path) -> WeightFile:
    first = next((folder / name for name in hf_folder.WEIGHT_FILES if (folder / name).exists()), None)
    if first is None:
        foreign.check_not_foreign(folder.iterdir(), foreign.OTHERS)
        raise GlassGPTError(
            f"{folder} has no weights: it needs model.safetensors or pytorch_model.bin, or their shards"
        )
    return WeightFile.joined([open_weights(folder / name) for name in hf_folder.shards(first)])


def _named(found: dict[str, Tensor], naming: Naming, config: ModelConfig, folder: Path) -> dict[str, Tensor]:
    """Modules that stand beside the model, such as a value head, are left out. All that is inside it must be used."""
    modules = {name.rpartition(".")[0] for name in (*naming.groups(config), naming.name(HEAD_WEIGHT))}
    used = {n: t for n, t in found.items() if n.rpartition(".")[0] in modules or n.startswith(f"{naming.blocks}.")}
    tensors = naming.read(used, config)
    if unused := sorted(found.keys() - used.keys()):
        more = f" and {len(unused) - 1:,} more" if len(unused) > 1 else ""
        warn(f"{folder} also holds the tensor {unused[0]!r:.100}{more}, which this model does not use")
    return tensors


def _without_added_biases(config: ModelConfig, tensors: dict[str, Tensor], flags: tuple[str, ...]) -> ModelConfig:
    """Absent biases are saved as zeros. transformers trains them all the same, and keeps the keys that deny them."""
    for flag in flags:
        denied: dict[str, Any] = {flag: False}
        without = replace(config, **denied)
        if not any(tensors[name].read().any() for name in config.tensor_shapes().keys() - without.tensor_shapes()):
            config = without
    return config


def _check_last_token(tokenizer: Tokenizer, folder: Path) -> None:
    """A classifier reads the last token that is not padding, which here is always the text's own."""
    appended = tokenizer.inner.encode("").tokens[len(tokenizer.bos_ids) :]
    if unread := [token for token in appended if token != tokenizer.named.get("pad_token")]:
        raise GlassGPTError(
            f"the classifier in {folder} reads a {unread[-1]!r} that its tokenizer appends, and glassgpt appends none"
        )


def _tokenizer(folders: list[Path], described: Description) -> Tokenizer | None:
    """The first folder's that has one. None stands for GPT-2's."""
    for folder in dict.fromkeys(folders):
        if tokenizer := read_tokenizer_folder(folder, described):
            return tokenizer
    if described.family.model_type == "gpt2" and has_gpt2_vocabulary(described.config) and not described.ids_only:
        return None
    return NoTokenizer(described.config.vocab_size, described.eos_ids)
