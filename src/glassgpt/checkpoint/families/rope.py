"""Rotary positions (RoPE) in config.json. transformers 5 reads two spellings, and its forerunners the one written."""

from glassgpt.checkpoint.families.family import Keys
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError

ORIGINAL_CONTEXT = "original_max_position_embeddings"
# For each type of scaling, its fields and their keys.
SCALINGS = {
    "default": {},
    "linear": {"rotary_factor": "factor"},
    "llama3": {
        "rotary_factor": "factor",
        "rotary_low": "low_freq_factor",
        "rotary_high": "high_freq_factor",
        "rotary_context": ORIGINAL_CONTEXT,
    },
}


def read(keys: Keys, base: object, share: object) -> Keys:
    """`base` and `share` are the values of the family's own keys, which count unless the newer spelling is there."""
    rope = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise GlassGPTError("rope_scaling or rope_parameters must be one object of settings for all layers")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in tuple(SCALINGS):
        raise GlassGPTError(f"its rope_type is {kind!r:.40}, and glassgpt runs {', '.join(SCALINGS)}")
    original = keys.get(ORIGINAL_CONTEXT, rope.get(ORIGINAL_CONTEXT, keys["max_position_embeddings"]))
    rope = rope | {ORIGINAL_CONTEXT: original}
    return {
        "positions": "rotary",
        "rotary_base": rope.get("rope_theta", base),
        "rotary_share": rope.get("partial_rotary_factor", share),
        "rotary_scaling": "none" if kind == "default" else kind,
        **{name: rope.get(key) for name, key in SCALINGS[kind].items()},
    }


def write_scaling(config: ModelConfig) -> Keys:
    if (kind := config.rotary_scaling) == "none":
        return {}
    return {"rope_scaling": {"rope_type": kind} | {key: getattr(config, name) for name, key in SCALINGS[kind].items()}}
