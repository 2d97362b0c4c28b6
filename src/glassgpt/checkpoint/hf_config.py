"""config.json: the keys of the model's family, and under "glassgpt" what they cannot say."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassgpt.checkpoint.families import FAMILIES, OWN_TYPE, Family
from glassgpt.checkpoint.holding import BIAS_FLAGS, with_derived_sizes
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError, check_int
from glassgpt.text.reading import read_json_object

FILE, GENERATION = "config.json", "generation_config.json"
FORMAT_VERSION = 2
MAX_LABELS = 2**20


@dataclass(frozen=True)
class Description:
    family: Family
    config: ModelConfig  # as the file has it, with any biases that were added as zeros
    added_biases: tuple[str, ...]
    eos_ids: tuple[int, ...]
    template: dict[str, str] | None = None
    ids_only: bool = False  # saved without a tokenizer, so none may be assumed
    default_ends: tuple[int, ...] = ()  # those of eos_ids that may only be left over from transformers' defaults


def read(folder: Path) -> Description:
    keys, generation_ends = read_json_object(folder / FILE), read_generation_ends(folder)
    try:
        return _parse(keys, generation_ends)
    except GlassGPTError as error:
        raise GlassGPTError(f"{folder / FILE}: {error}") from None


def read_generation_ends(folder: Path) -> tuple[int, ...]:
    path = folder / GENERATION
    return _ids(f"eos_token_id in {path}", read_json_object(path, missing_ok=True).get("eos_token_id"))


def to_text(described: Description, named_ids: dict[str, int]) -> str:
    """`named_ids` holds the ids of bos_token and pad_token, if the tokenizer has them."""
    family, config, eos_ids = described.family, described.config, described.eos_ids
    keys = {
        "model_type": family.model_type,
        "architectures": [family.classes[bool(config.labels)]],
        **family.write(config),
        "dtype": "float32",  # what transformers computes in, whatever the weights are stored in
        "bos_token_id": named_ids.get("bos_token"),
        "eos_token_id": eos_ids[0] if len(eos_ids) == 1 else list(eos_ids) or None,
    }
    if config.labels:
        keys |= {
            "id2label": dict(enumerate(config.labels)),
            "label2id": {label: i for i, label in enumerate(config.labels)},
            "problem_type": "single_label_classification",
            "pad_token_id": named_ids.get("pad_token"),  # by which transformers finds each text's end in a batch
        }
    keys[OWN_TYPE] = {
        "format_version": FORMAT_VERSION if family.model_type == OWN_TYPE else 1,  # version 2 changed only that type
        "template": described.template,
        "ids_only": described.ids_only,
        **dict.fromkeys(described.added_biases, False),
    }
    return json.dumps(keys, indent=2) + "\n"


def numbered_labels(count: int) -> tuple[str, ...]:
    """What transformers calls labels that have no names."""
    if count == 1:
        raise GlassGPTError("it gives one score, as a reward or regression model does, and glassgpt runs classifiers")
    return tuple(f"LABEL_{i}" for i in range(count))


def _parse(keys: dict[str, Any], generation_ends: tuple[int, ...]) -> Description:
    own = keys.get(OWN_TYPE, {})
    if not isinstance(own, dict):
        raise GlassGPTError(f'"{OWN_TYPE}" must be an object')
    if (version := check_int("format_version", own.get("format_version", 1), 1)) > FORMAT_VERSION:
        raise GlassGPTError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade glassgpt"
        )
    if (kind := keys.get("model_type", "gpt2")) not in tuple(FAMILIES):
        raise GlassGPTError(f"its model_type is {kind!r:.40}, and glassgpt runs {', '.join(FAMILIES)}")
    if keys.get("quantization_config"):
        raise GlassGPTError("its weights are quantised (quantization_config); use the model's 16- or 32-bit weights")

    # In version 1 our own type was GPT-2's with two more fields.
    family = FAMILIES["gpt2" if (kind, version) == (OWN_TYPE, 1) else kind]
    fields = family.read(keys) | {name: own[name] for name in ("head_dim", "head_bias") if name in own}
    if "ForSequenceClassification" in str(keys.get("architectures")):
        fields |= {"labels": _labels(keys), "tie_weights": False}
    config = with_derived_sizes(ModelConfig(**fields))

    template = own.get("template")
    if template is not None and not (isinstance(template, dict) and all(isinstance(v, str) for v in template.values())):
        raise GlassGPTError("template must be an object of strings")
    ends = _ids("eos_token_id", keys.get("eos_token_id", family.default_end))
    defaults = () if own else tuple(i for i in ends if i in (family.default_end, FAMILIES["gpt2"].default_end))
    added = tuple(flag for flag in BIAS_FLAGS if not own.get(flag, True))
    return Description(family, config, added, generation_ends or ends, template, bool(own.get("ids_only")), defaults)


def _ids(name: str, value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    return tuple(check_int(name, i, -1) for i in (value if isinstance(value, list) else [value]))


def _labels(keys: dict[str, Any]) -> tuple[Any, ...]:
    if (problem := keys.get("problem_type")) not in (None, "single_label_classification"):
        raise GlassGPTError(f"its problem_type is {problem!r:.40}, and glassgpt's classifiers choose one label")
    names = keys.get("id2label") or {}
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise GlassGPTError("id2label must name each label from 0 up")
    numbered = numbered_labels(len(names) or check_int("num_labels", keys.get("num_labels", 2), 1, MAX_LABELS))
    return tuple(str(names.get(str(i), label)) for i, label in enumerate(numbered))
