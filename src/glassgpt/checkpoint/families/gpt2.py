"""GPT-2."""

from glassgpt.checkpoint.families.family import Family, Keys
from glassgpt.checkpoint.holding import BIAS_FLAGS
from glassgpt.checkpoint.naming import Naming
from glassgpt.config import ModelConfig
from glassgpt.errors import GlassGPTError


def _read_more(keys: Keys) -> Keys:
    if keys.get("add_cross_attention"):
        raise GlassGPTError("add_cross_attention makes it half of an encoder-decoder model, which glassgpt cannot run")
    return {}


def _write_more(config: ModelConfig) -> Keys:
    return {
        "n_ctx": config.context_length,  # llama.cpp's converter reads this one
        "embd_pdrop": config.drop_rate,
        "attn_pdrop": config.drop_rate,
    }


GPT2 = Family(
    model_type="gpt2",
    classes=("GPT2LMHeadModel", "GPT2ForSequenceClassification"),
    prefix="transformer.",
    naming=Naming(
        outer={"tok_emb": "wte", "pos_emb": "wpe", "final_norm": "ln_f", "out_head": "lm_head"},
        blocks="h",
        block={
            "norm1": "ln_1",
            "attn.W_query": "attn.c_attn",
            "attn.W_key": "attn.c_attn",
            "attn.W_value": "attn.c_attn",
            "attn.out_proj": "attn.c_proj",
            "norm2": "ln_2",
            "ff.layers.0": "mlp.c_fc",
            "ff.layers.2": "mlp.c_proj",
        },
        transposed=True,
    ),
    keys={
        "vocab_size": ("vocab_size", 50257),
        "context_length": ("n_positions", 1024),
        "emb_dim": ("n_embd", 768),
        "n_heads": ("n_head", 12),
        "n_layers": ("n_layer", 12),
        "hidden_dim": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "drop_rate": ("resid_pdrop", 0.1),
        "tie_weights": ("tie_word_embeddings", True),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "scale_attention": ("scale_attn_weights", True),
        "scale_by_layer": ("scale_attn_by_inverse_layer_idx", False),
    },
    fixed=dict.fromkeys(BIAS_FLAGS, True),
    read_more=_read_more,
    write_more=_write_more,
    default_end=50256,
    aliases={
        "max_position_embeddings": "n_positions",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    buffers=(".attn.bias", ".attn.masked_bias"),
)
