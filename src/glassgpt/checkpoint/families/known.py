"""The families, and glassgpt's own for the models that none of them can hold."""

from glassgpt.checkpoint.families.family import Family, Keys
from glassgpt.checkpoint.families.gpt2 import GPT2
from glassgpt.checkpoint.families.llama import LLAMA, QWEN2, QWEN3
from glassgpt.checkpoint.families.neox import NEOX
from glassgpt.checkpoint.holding import nearest, obstacles
from glassgpt.checkpoint.naming import OWN
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError

OWN_TYPE = "glassgpt"


class _Own(Family):
    """ModelConfig's fields and the state dict's names, as they are. transformers refuses this type."""

    def read(self, keys: Keys) -> Keys:
        if not isinstance(keys.get("config"), dict):
            raise GlassGPTError('"config" must be an object')
        return ModelConfig.of(keys["config"]).changed()

    def write(self, config: ModelConfig) -> Keys:
        return {"config": config.changed()}

    def stored(self, config: ModelConfig) -> ModelConfig:
        return config


FAMILIES = {family.model_type: family for family in (GPT2, LLAMA, QWEN2, QWEN3, NEOX)}
FAMILIES[OWN_TYPE] = _Own(OWN_TYPE, ("GPTModel", "GPTModel"), "", OWN, {}, {}, lambda _: {}, lambda _: {})


def family_of(config: ModelConfig) -> Family:
    """The family that a model is saved as."""
    family = nearest(config, (family for name, family in FAMILIES.items() if name != OWN_TYPE))
    return FAMILIES[OWN_TYPE] if obstacles(config, family.stored) else family
