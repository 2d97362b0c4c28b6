"""config.json: GPT-2's keys, and under "glassgpt" what they cannot say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError, check_choice, check_int
from glassgpt.text.reading import read_json_object

FILE = "config.json"
FORMAT_VERSION = 1
MODEL_TYPES = ("gpt2", "glassgpt")
# Each field's key, and the value that transformers assumes without it.
KEYS = {
    "vocab_size": ("vocab_size", 50257),
    "context_length": ("n_positions", 1024),
    "emb_dim": ("n_embd", 768),
    "n_heads": ("n_head", 12),
    "n_layers": ("n_layer", 12),
    "hidden_dim": ("n_inner", None),
    "drop_rate": ("resid_pdrop", 0.1),
    "tie_weights": ("tie_word_embeddings", True),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "scale_attention": ("scale_attn_weights", True),
    "scale_by_layer": ("scale_attn_by_inverse_layer_idx", False),
}
ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# The fields that have no key, with GPT-2's values.
OWN_KEYS = {"head_dim": 0, "qkv_bias": True, "out_bias": True, "ff_bias": True, "norm_bias": True, "head_bias": False}
# The first name of each is the one written.
ACTIVATION_NAMES = {
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "gelu_erf": ("gelu", "gelu_python"),
    "relu": ("relu",),
}


@dataclass(frozen=True)
class Settings:
    config: ModelConfig
    eos_ids: tuple[int, ...]
    template: dict[str, str] | None
    ids_only: bool  # saved without a tokenizer, so none may be assumed


def read(folder: Path) -> Settings:
    keys = read_json_object(folder / FILE)
    try:
        return _parse(keys | {key: keys[alias] for alias, key in ALIASES.items() if alias in keys})
    except GlassGPTError as error:
        raise GlassGPTError(f"{folder / FILE}: {error}") from None


def to_keys(settings: Settings) -> dict[str, Any]:
    config, eos_ids = settings.config, settings.eos_ids
    misread = config.head_bias or config.attention_dim != config.emb_dim
    own = {"format_version": FORMAT_VERSION, "template": settings.template, "ids_only": settings.ids_only}
    return {
        **({"model_type": "glassgpt"} if misread else {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}),
        **{key: _plain(getattr(config, name), default) for name, (key, default) in KEYS.items()},
        "n_ctx": config.context_length,  # llama.cpp's converter reads this one
        "activation_function": ACTIVATION_NAMES[config.activation][0],
        "embd_pdrop": float(config.drop_rate),
        "attn_pdrop": float(config.drop_rate),
        "bos_token_id": eos_ids[0] if eos_ids else None,
        "eos_token_id": eos_ids[0] if len(eos_ids) == 1 else list(eos_ids) or None,
        "glassgpt": own | {name: _plain(getattr(config, name), default) for name, default in OWN_KEYS.items()},
    }


def _plain(value: Any, like: Any) -> Any:
    """transformers checks types strictly, and a config may hold 1 for true or a NumPy float."""
    return value if like is None else type(like)(value)


def _parse(keys: dict[str, Any]) -> Settings:
    own = keys.get("glassgpt", {})
    if not isinstance(own, dict):
        raise GlassGPTError('"glassgpt" must be an object')
    if (version := check_int("format_version", own.get("format_version", 1), 1)) > FORMAT_VERSION:
        raise GlassGPTError(
            f"it has format version {version}, and this release reads {FORMAT_VERSION}; upgrade glassgpt"
        )
    if (kind := keys.get("model_type", "gpt2")) not in MODEL_TYPES:
        raise GlassGPTError(f"its model_type is {kind!r:.40}, and glassgpt runs GPT-2 models only")
    if keys.get("add_cross_attention"):
        raise GlassGPTError("add_cross_attention makes it half of an encoder-decoder model, which glassgpt cannot run")

    activations = {name: ours for ours, names in ACTIVATION_NAMES.items() for name in names}
    activation = keys.get("activation_function", "gelu_new")
    check_choice("activation_function", activation, tuple(activations))
    fields: dict[str, Any] = {name: keys.get(key, default) for name, (key, default) in KEYS.items()}
    fields |= {name: own.get(name, default) for name, default in OWN_KEYS.items()}
    config = ModelConfig(**fields, activation=activations[activation])

    ends = keys.get("eos_token_id", 50256)
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    template = own.get("template")
    if template is not None and not (isinstance(template, dict) and all(isinstance(v, str) for v in template.values())):
        raise GlassGPTError("template must be an object of strings")
    return Settings(config, tuple(check_int("eos_token_id", i, -1) for i in ends), template, bool(own.get("ids_only")))
