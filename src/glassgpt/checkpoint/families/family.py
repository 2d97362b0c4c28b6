"""What an adapter says about its family."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from glassgpt.checkpoint.naming import Naming
from glassgpt.checkpoint.tensor import Tensor
from glassgpt.config import ModelConfig
from glassgpt.errors import check_choice

Keys = dict[str, Any]

# The first name of each is the one written.
ACTIVATION_NAMES = {
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "gelu_erf": ("gelu", "gelu_python"),
    "relu": ("relu",),
    "silu": ("silu", "swish"),
}
LANGUAGE_HEAD, CLASSIFIER_HEAD = "lm_head", "score"


@dataclass(frozen=True)
class Family:
    model_type: str
    classes: tuple[str, str]  # transformers' language model and its sequence classifier
    prefix: str  # of every tensor's name but the head's
    naming: Naming
    keys: dict[str, tuple[str, Any]]  # each field's key in config.json, and what transformers assumes without it
    fixed: Keys  # the fields that every model of the family has
    read_more: Callable[[Keys], Keys]  # the fields that take more than one key; it refuses what cannot be run
    write_more: Callable[[ModelConfig], Keys]
    default_end: int | None = None  # the eos_token_id that transformers assumes
    aliases: dict[str, str] = field(default_factory=dict)  # other spellings of keys
    buffers: tuple[str, ...] = ()  # how the names end of saved tensors that hold no weights

    def read(self, keys: Keys) -> Keys:
        """ModelConfig's fields, from config.json's keys."""
        respelled = {key: keys[alias] for alias, key in self.aliases.items() if alias in keys}
        keys = dict(self.keys.values()) | keys | respelled
        fields = {name: keys[key] for name, (key, _) in self.keys.items()}
        activations = {name: ours for ours, names in ACTIVATION_NAMES.items() for name in names}
        check_choice(self.keys["activation"][0], fields["activation"], tuple(activations))
        return fields | self.fixed | self.read_more(keys) | {"activation": activations[fields["activation"]]}

    def write(self, config: ModelConfig) -> Keys:
        keys = {key: getattr(config, name) for name, (key, _) in self.keys.items()}
        return keys | {self.keys["activation"][0]: ACTIVATION_NAMES[config.activation][0]} | self.write_more(config)

    def stored(self, config: ModelConfig) -> ModelConfig:
        """The model that transformers would build from what is written."""
        return ModelConfig(**self.read(self.write(config)), labels=config.labels)

    def naming_for(self, config: ModelConfig) -> Naming:
        if not config.labels:
            return self.naming
        return replace(self.naming, outer=self.naming.outer | {"out_head": CLASSIFIER_HEAD})

    def with_saved_head(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        """In memory, and so in state dicts and adapters, transformers 5 has one name for every family's head."""
        head = self.naming.outer.get("out_head", LANGUAGE_HEAD)
        return {re.sub(rf"^{LANGUAGE_HEAD}\.", f"{head}.", name): tensor for name, tensor in found.items()}

    def full_name(self, name: str) -> str:
        """A tensor's or a module's name with the prefix that transformers gives it."""
        in_head = name.partition(".")[0] in (self.naming.outer.get("out_head"), CLASSIFIER_HEAD)
        return name if in_head else self.prefix + name
