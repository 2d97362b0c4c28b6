"""GPT-NeoX, the family of Pythia."""

import numpy as np

from glassgpt.checkpoint.families import rope
from glassgpt.checkpoint.families.family import Family, Keys
from glassgpt.checkpoint.naming import Naming
from glassgpt.config import ModelConfig

QKV = "attention.query_key_value"


def _by_head(config: ModelConfig) -> np.ndarray:
    """The query, key and value of head 0, then those of head 1, and so on."""
    return np.arange(3 * config.attention_dim).reshape(3, config.n_heads, -1).swapaxes(0, 1).ravel()


def _read_more(keys: Keys) -> Keys:
    return rope.read(keys, keys.get("rotary_emb_base", 10_000), keys.get("rotary_pct", 0.25))


def _write_more(config: ModelConfig) -> Keys:
    return {
        "rotary_emb_base": config.rotary_base,
        "rotary_pct": config.rotary_share,
        "attention_bias": config.qkv_bias or config.out_bias,
        "attention_dropout": config.drop_rate,
        **rope.write_scaling(config),
    }


NEOX = Family(
    model_type="gpt_neox",
    classes=("GPTNeoXForCausalLM", "GPTNeoXForSequenceClassification"),
    prefix="gpt_neox.",
    naming=Naming(
        outer={"tok_emb": "embed_in", "final_norm": "final_layer_norm", "out_head": "embed_out"},
        blocks="layers",
        block={
            "norm1": "input_layernorm",
            "attn.W_query": QKV,
            "attn.W_key": QKV,
            "attn.W_value": QKV,
            "attn.out_proj": "attention.dense",
            "norm2": "post_attention_layernorm",
            "ff.layers.0": "mlp.dense_h_to_4h",
            "ff.layers.2": "mlp.dense_4h_to_h",
        },
        row_orders={QKV: _by_head},
    ),
    keys={
        "vocab_size": ("vocab_size", 50432),
        "context_length": ("max_position_embeddings", 2048),
        "emb_dim": ("hidden_size", 6144),
        "n_heads": ("num_attention_heads", 64),
        "n_layers": ("num_hidden_layers", 44),
        "hidden_dim": ("intermediate_size", 24576),
        "activation": ("hidden_act", "gelu"),
        "drop_rate": ("hidden_dropout", 0.0),
        "tie_weights": ("tie_word_embeddings", False),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "parallel_residual": ("use_parallel_residual", True),
        "qkv_bias": ("attention_bias", True),
        "out_bias": ("attention_bias", True),
    },
    fixed={"ff_bias": True, "norm_bias": True},
    read_more=_read_more,
    write_more=_write_more,
    default_end=2,
    buffers=(".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"),
)
