"""LoRA adapters as the PEFT library saves them. They are merged into the weights as those are read."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from glassgpt.backend import Floats
from glassgpt.checkpoint import hf_config, hf_folder
from glassgpt.checkpoint.families import Family, family_of
from glassgpt.checkpoint.families.family import CLASSIFIER_HEAD
from glassgpt.checkpoint.hf_folder import ADAPTER, ADAPTER_WEIGHT_FILES, ADAPTER_WEIGHTS
from glassgpt.checkpoint.hub import SHORT_NAMES
from glassgpt.checkpoint.model import Checkpoint
from glassgpt.checkpoint.naming import Shapes
from glassgpt.checkpoint.tensor import Tensor, check_shapes
from glassgpt.checkpoint.tokenizer_files import tokenizer_texts
from glassgpt.checkpoint.weight_files import WeightFile, open_weights, write_safetensors
from glassgpt.config import HEAD_WEIGHT, TOKEN_TABLE, ModelConfig
from glassgpt.errors import GlassGPTError, check_number
from glassgpt.files import PathLike, saving
from glassgpt.text.reading import read_json_object

PREFIX = "base_model.model."
# The settings that are followed here, or that change nothing once an adapter is trained. Any other must be off.
UNDERSTOOD = """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha lora_dropout
    megatron_core modules_to_save modules_to_tie peft_type peft_version qalora_group_size r rank_pattern revision
    target_modules target_modules_to_tie task_type use_dora use_rslora
""".split()  # noqa: SIM905
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base's weights
DOWN, UP, MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"
TABLE_DOWN, TABLE_UP = "lora_embedding_A", "lora_embedding_B"
Change = tuple[Floats, Floats]  # down [rank, in] and up [out, rank]; a layer's weights gain up @ down


def read_settings(folder: Path) -> dict[str, Any]:
    settings = read_json_object(path := folder / ADAPTER)
    unknown = [key for key, value in settings.items() if value and key not in UNDERSTOOD]
    if settings.get("init_lora_weights", True) not in PLAIN_STARTS:
        unknown = ["init_lora_weights"]
    if settings.get("peft_type") != "LORA":
        unknown = ["peft_type"]
    if unknown:
        raise GlassGPTError(
            f"{path} has {unknown[0]!r:.60} set to {settings.get(unknown[0])!r:.60}, and glassgpt merges LoRA "
            "and DoRA only; merge it with PEFT's merge_and_unload(), and save that"
        )
    return settings


def base_of(folder: Path) -> tuple[str, str | None]:
    """The name or path of the model that an adapter changes, and its revision."""
    settings = read_settings(folder)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not name or not isinstance(name, str):
        raise GlassGPTError(f"{folder / ADAPTER} does not name its base_model_name_or_path; fill that in")
    return name, str(revision) if revision else None


@dataclass(frozen=True)
class Adapter:
    settings: dict[str, Any]
    weights: WeightFile

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        settings = read_settings(folder)
        name = next((name for name in ADAPTER_WEIGHT_FILES if (folder / name).exists()), ADAPTER_WEIGHTS)
        weights = open_weights(folder / name)
        return cls(settings, replace(weights, stamp=f"{weights.stamp} {settings}"))

    def merged(
        self, found: dict[str, Tensor], config: ModelConfig, family: Family
    ) -> tuple[dict[str, Tensor], ModelConfig]:
        """The base's tensors, by the family's names, as the adapter leaves them. It may untie or replace the head."""
        table, head, found = family.naming.name(TOKEN_TABLE), family.naming.name(HEAD_WEIGHT), dict(found)
        changes: dict[str, dict[str, Tensor]] = defaultdict(dict)
        whole = {}  # tensors that were trained in full
        for name, tensor in family.with_saved_head(self.weights.tensors).items():
            if match := re.fullmatch(r"(.+?)\.(lora_.+)", name):
                changes[match[1]][match[2]] = tensor
            else:
                whole[name.replace(".base_layer.", ".")] = tensor
        if config.tie_weights and table in found:
            # A table that is saved by itself is the one that the head shares, unless PEFT trained a copy of it.
            copied = self._copied(table.removesuffix(".weight"))
            found[head] = found[table] if copied else whole.get(table, found[table])
        scores = whole.get(f"{CLASSIFIER_HEAD}.weight")
        if unknown := sorted(name for name in whole.keys() - found.keys() if whole[name] is not scores):
            raise GlassGPTError(f"the adapter has a tensor that its base has no place for: {unknown[0]!r:.200}")
        found |= whole

        for module, parts in changes.items():
            if (name := f"{module}.weight") not in found or len(found[name].shape) != 2:
                raise GlassGPTError(f"the adapter changes {module!r:.200}, which its base lacks; check its base")
            flips = family.naming.flips(name) or TABLE_DOWN in parts
            changed = self._changed(found[name].transposed() if flips else found[name], parts, family.full_name(module))
            found[name] = changed.transposed() if flips else changed

        if scores and not config.labels:
            labels = self.weights.settings.get("labels") or hf_config.numbered_labels(max([0, *scores.shape[:1]]))
            config = replace(config, labels=labels, tie_weights=False)
            found.pop(head, None)
        tied = config.tie_weights and found.get(head) is found.get(table)
        if tied:
            found.pop(head, None)
        rows = found[table].shape[0] if table in whole and found[table].shape else config.vocab_size
        return found, replace(config, tie_weights=tied, vocab_size=rows)

    def _copied(self, module: str) -> bool:
        names = self.settings.get("modules_to_save")
        return isinstance(names, list) and any(str(name).rpartition(".")[2] == module for name in names)

    def _changed(self, weight: Tensor, parts: dict[str, Tensor], module: str) -> Tensor:
        """`weight` is [out, in]."""
        down, up = (TABLE_DOWN, TABLE_UP) if TABLE_DOWN in parts else (DOWN, UP)
        outputs, inputs = weight.shape
        rank = max([1, *parts[down].shape[:1]]) if down in parts else 1  # a missing or empty one is refused below
        shapes: Shapes = {down: (rank, inputs), up: (outputs, rank)}
        if self.settings.get("use_dora"):
            shapes[MAGNITUDE] = (outputs,)
        check_shapes({f"{module}.{k}": v for k, v in parts.items()}, {f"{module}.{k}": v for k, v in shapes.items()})
        scale = self._alpha(module) / (rank**0.5 if self.settings.get("use_rslora") else rank)

        def read() -> Floats:
            merged = parts[up].floats(module) @ (parts[down].floats(module) * np.float32(scale))
            merged += weight.floats(module)
            if MAGNITUDE in parts:  # DoRA learns the length of each row apart from its direction
                merged *= (parts[MAGNITUDE].floats(module) / np.linalg.norm(merged, axis=1))[:, None]
            return merged

        return Tensor(weight.shape, read)

    def _alpha(self, module: str) -> float:
        try:
            patterns = (self.settings.get("alpha_pattern") or {}).items()
            alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (re.error, AttributeError):
            raise GlassGPTError("the adapter's alpha_pattern must map regular expressions to numbers") from None
        return check_number("lora_alpha", alphas[0] if alphas else self.settings.get("lora_alpha", 8), -1e9, 1e9)


def write(checkpoint: Checkpoint, folder: PathLike, changes: Mapping[str, Change], base: PathLike) -> None:
    """Save the changes to linear layers, by their full names, that turn `base` into `checkpoint`.

    The folder also gets the checkpoint's tokenizer and chat template and, for a classifier, its head.
    """
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    family = family_of(config)
    tensors, ranks = {}, {}
    for name, parts in family.naming.groups(config).items():
        if pair := _stacked(parts, changes):
            (down, up), module = pair, name.removesuffix(".weight")
            order = family.naming.row_order(next(iter(parts)), config)
            tensors[f"{family.full_name(module)}.{DOWN}"] = Tensor.of(down)
            tensors[f"{family.full_name(module)}.{UP}"] = Tensor.of(up if order is None else up[order])
            ranks[family.full_name(module)] = len(down)
    if unknown := [name for name in changes if f"{name}.weight" not in checkpoint.tensors]:
        raise GlassGPTError(f"the model has no linear layer {unknown[0]!r}")
    if config.labels:
        tensors[f"{CLASSIFIER_HEAD}.weight"] = Tensor.of(checkpoint.array(HEAD_WEIGHT))

    if hf_folder.has_model(Path(base)):
        name, revision = str(Path(base).resolve()), ""
    else:
        name, _, revision = str(base).partition("@")
    rank = min(ranks.values(), default=1)
    others = {module: own for module, own in ranks.items() if own != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if config.labels else "CAUSAL_LM",
        "base_model_name_or_path": SHORT_NAMES.get(name, name),
        "revision": revision or None,
        "target_modules": list(ranks),
        "modules_to_save": [CLASSIFIER_HEAD] if config.labels else None,
        "fan_in_fan_out": family.naming.transposed,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
    }
    texts = tokenizer_texts(tokenizer, config, checkpoint.exported_template)
    texts[ADAPTER] = json.dumps(settings, indent=2) + "\n"
    texts[hf_config.GENERATION] = json.dumps({"eos_token_id": list(tokenizer.eos_ids) or None}) + "\n"
    with saving(folder) as path:
        if (hf_folder.current(path) / hf_config.FILE).exists():
            raise GlassGPTError(f"{path} holds a whole model; give the adapter a folder of its own")
        tensors = {PREFIX + name: tensor for name, tensor in tensors.items()}
        write_weights = partial(write_safetensors, tensors, labels=config.labels)  # PEFT has no place for the labels
        hf_folder.replace_model(path, texts, ADAPTER_WEIGHTS, write_weights)


def _stacked(parts: Shapes, changes: Mapping[str, Change]) -> Change | None:
    """One change for layers that the family keeps as one matrix. Each has its own block of `up`, so the ranks add."""
    downs, ups, start, outputs = [], [], 0, sum(shape[0] for shape in parts.values())
    for name, (rows, *_) in parts.items():
        if name.endswith(".weight") and (change := changes.get(name.removesuffix(".weight"))):
            downs.append(change[0])
            ups.append(np.pad(change[1], ((start, outputs - start - rows), (0, 0))))
        start += rows
    return (np.vstack(downs), np.hstack(ups)) if downs else None
