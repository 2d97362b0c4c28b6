"""Llama, and Qwen2 and Qwen3, which differ from it in their biases and in norms on queries and keys."""

from dataclasses import replace

from glassgpt.checkpoint.families import rope
from glassgpt.checkpoint.families.family import Family, Keys
from glassgpt.checkpoint.naming import Naming
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError, check_int

KEYS = {
    "vocab_size": ("vocab_size", 32000),
    "context_length": ("max_position_embeddings", 2048),
    "emb_dim": ("hidden_size", 4096),
    "n_heads": ("num_attention_heads", 32),
    "n_kv_heads": ("num_key_value_heads", None),
    "n_layers": ("num_hidden_layers", 32),
    "head_dim": ("head_dim", None),
    "hidden_dim": ("intermediate_size", 11008),
    "activation": ("hidden_act", "silu"),
    "drop_rate": ("attention_dropout", 0.0),
    "tie_weights": ("tie_word_embeddings", False),
    "norm_eps": ("rms_norm_eps", 1e-6),
}
QWEN_KEYS = KEYS | {
    "vocab_size": ("vocab_size", 151936),
    "context_length": ("max_position_embeddings", 32768),
    "n_kv_heads": ("num_key_value_heads", 32),
    "hidden_dim": ("intermediate_size", 22016),
}
ATTENTION_BIAS = dict.fromkeys(("qkv_bias", "out_bias"), ("attention_bias", False))
BLOCK = {"norm": "rms", "gated": True}


def _read_llama(keys: Keys) -> Keys:
    width, heads = (check_int(key, keys[key], 1) for key in ("hidden_size", "num_attention_heads"))
    if width % heads:
        raise GlassGPTError("hidden_size is not a multiple of num_attention_heads")
    return _read_attention(keys, keys.get("sliding_window"))


def _read_qwen(keys: Keys) -> Keys:
    if isinstance(kinds := keys.get("layer_types"), list):
        slides = any(kind != "full_attention" for kind in kinds)
    else:
        first = check_int("max_window_layers", keys.get("max_window_layers", 28), 0)
        layers = check_int("num_hidden_layers", keys["num_hidden_layers"], 1)
        slides = bool(keys.get("use_sliding_window")) and first < layers
    return _read_attention(keys, keys.get("sliding_window", 4096) if slides else None)


def _read_attention(keys: Keys, window: object) -> Keys:
    context = check_int("max_position_embeddings", keys["max_position_embeddings"], 1)
    if window is not None and check_int("sliding_window", window, 0) < context:
        raise GlassGPTError(f"its attention has a sliding_window of {window} tokens, which glassgpt cannot run")
    fields = rope.read(keys, keys.get("rope_theta", 10_000), keys.get("partial_rotary_factor") or 1)
    if fields["rotary_share"] != 1:
        raise GlassGPTError("partial_rotary_factor must be 1 in this family")
    return fields


def _write_more(config: ModelConfig) -> Keys:
    return {"rope_theta": config.rotary_base} | rope.write_scaling(config)


def _write_with_bias(config: ModelConfig) -> Keys:
    return _write_more(config) | {"attention_bias": config.qkv_bias or config.out_bias}


LLAMA = Family(
    model_type="llama",
    classes=("LlamaForCausalLM", "LlamaForSequenceClassification"),
    prefix="model.",
    naming=Naming(
        outer={"tok_emb": "embed_tokens", "final_norm": "norm", "out_head": "lm_head"},
        blocks="layers",
        block={
            "norm1": "input_layernorm",
            "attn.W_query": "self_attn.q_proj",
            "attn.W_key": "self_attn.k_proj",
            "attn.W_value": "self_attn.v_proj",
            "attn.q_norm": "self_attn.q_norm",
            "attn.k_norm": "self_attn.k_norm",
            "attn.out_proj": "self_attn.o_proj",
            "norm2": "post_attention_layernorm",
            "ff.gate": "mlp.gate_proj",
            "ff.up": "mlp.up_proj",
            "ff.down": "mlp.down_proj",
        },
    ),
    keys=KEYS | ATTENTION_BIAS | {"ff_bias": ("mlp_bias", False)},
    fixed=BLOCK,
    read_more=_read_llama,
    write_more=_write_with_bias,
    default_end=2,
    buffers=("rotary_emb.inv_freq",),
)
QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    classes=("Qwen2ForCausalLM", "Qwen2ForSequenceClassification"),
    keys=QWEN_KEYS,
    fixed=BLOCK | {"qkv_bias": True, "ff_bias": False},
    read_more=_read_qwen,
    write_more=_write_more,
    default_end=None,
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    classes=("Qwen3ForCausalLM", "Qwen3ForSequenceClassification"),
    keys=QWEN_KEYS | ATTENTION_BIAS | {"head_dim": ("head_dim", 128)},
    fixed=BLOCK | {"qk_norm": True, "ff_bias": False},
    write_more=_write_with_bias,
)
