"""An adapter for each kind of model in transformers: its config in and out, and its tensors' names."""

from glassgpt.checkpoint.families.family import Family
from glassgpt.checkpoint.families.known import FAMILIES, OWN_TYPE, family_of

__all__ = ["FAMILIES", "OWN_TYPE", "Family", "family_of"]
