"""Every config's forward pass in float64 NumPy: an independent answer on systems that have no torch."""

import math

import numpy as np
from hypothesis import strategies as st

from glassgpt.checkpoint import Checkpoint, Tensor
from glassgpt.config import ACTIVATIONS, ModelConfig
from glassgpt.rotary import rotary_frequencies

FLAGS = "qkv_bias", "out_bias", "ff_bias", "norm_bias", "head_bias", "tie_weights", "scale_by_layer"
MODERN = "qk_norm", "gated", "parallel_residual"
BENDS = {
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "gelu_erf": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@st.composite
def configs(draw):
    """Any switches, with widths that are not whole tiles."""

    def one_of(*values):
        return draw(st.sampled_from(values))

    config = {flag: draw(st.booleans()) for flag in FLAGS + MODERN}
    config["n_heads"], config["n_kv_heads"] = one_of((1, 1), (2, 2), (3, 3), (2, 1), (6, 2), (7, 1))
    config |= {
        "vocab_size": draw(st.integers(2, 300)),
        "context_length": one_of(140, 1, 7, 65, 300),
        "emb_dim": draw(st.integers(8, 140)),
        "n_layers": draw(st.integers(1, 3)),
        "head_dim": one_of(33, 1, 5, 16, 64, 70, 131),
        "hidden_dim": one_of(200, 1, 17, 64, 1024, 1100, 1408),
        "activation": one_of(*ACTIVATIONS),
        "norm": one_of("layer", "rms"),
        "norm_eps": one_of(1e-5, 0.1),
    }
    if scaling := one_of(None, "none", "linear", "llama3"):
        config |= {"positions": "rotary", "head_dim": one_of(24, 8, 64, 72, 136), "rotary_share": one_of(1, 0.25)}
        config |= {"rotary_scaling": scaling, "rotary_factor": 1 if scaling == "none" else 4}
        config |= {"rotary_base": one_of(10_000, 50), "rotary_context": 64}
    return config


def random_checkpoint(seed=0, dtype=np.float32, tokenizer=None, **sizes):
    """One in which every parameter matters, norms and biases included."""
    tiny = {"vocab_size": 70, "context_length": 64, "emb_dim": 32, "n_heads": 2, "n_layers": 2}
    config, rng, tensors = ModelConfig(**tiny | sizes), np.random.default_rng(seed), {}
    for name, shape in config.tensor_shapes().items():
        spread = 0.2 if len(shape) == 1 else 1.2 / shape[1] ** 0.5
        array = rng.normal(name.endswith("scale"), spread, shape).astype(dtype)
        tensors[name] = Tensor(shape, lambda array=array: array, array.dtype.name)
    return Checkpoint.build(config, tensors, tokenizer)


def plain_logits(checkpoint, ids):
    c, length = checkpoint.config, len(ids)
    w = {name: checkpoint.array(name).astype(np.float64) for name in checkpoint.tensors}

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(name, x, centred=c.norm == "layer"):
        x = x - centred * x.mean(-1, keepdims=True)
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + c.norm_eps) * w[f"{name}.scale"] + w.get(f"{name}.shift", 0)

    def heads(name, part, x):
        x = linear(f"{name}.W_{part}", x).reshape(length, -1, c.head_dim).swapaxes(0, 1)
        if part != "value":
            x = norm(f"{name}.{part[0]}_norm", x, False) if c.qk_norm else x
            a, b, rest = np.split(x, [c.rotary_dim // 2, c.rotary_dim], -1)
            angles = np.outer(np.arange(length, dtype=np.float32), rotary_frequencies(c)).astype(np.float64)
            turned = (a + 1j * b) * np.exp(1j * angles)
            x = np.concatenate([turned.real, turned.imag, rest], -1)
        return x.repeat(c.n_heads // len(x), axis=0)

    def attention(name, x, layer):
        queries, keys, values = (heads(name, part, x) for part in ("query", "key", "value"))
        scores = np.where(np.tri(length), queries @ keys.swapaxes(1, 2) * c.attention_scale(layer), -np.inf)
        return linear(f"{name}.out_proj", (np.exp(log_softmax(scores)) @ values).swapaxes(0, 1).reshape(length, -1))

    def feed_forward(name, x, bend=BENDS[c.activation]):
        if c.gated:
            return linear(f"{name}.down", bend(linear(f"{name}.gate", x)) * linear(f"{name}.up", x))
        return linear(f"{name}.layers.2", bend(linear(f"{name}.layers.0", x)))

    x = w["tok_emb.weight"][ids] + (w["pos_emb.weight"][:length] if c.positions == "learned" else 0)
    for layer in range(c.n_layers):
        block, given = f"trf_blocks.{layer}", x
        x = x + attention(f"{block}.attn", norm(f"{block}.norm1", x), layer)
        x = x + feed_forward(f"{block}.ff", norm(f"{block}.norm2", given if c.parallel_residual else x))
    return norm("final_norm", x) @ w[c.head_weight].T + w.get("out_head.bias", 0)


def log_softmax(x):
    x = x.astype(np.float64) - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def plain_logprobs(lm, ids):
    """What a loaded model should give after each of the ids."""
    return log_softmax(plain_logits(lm.checkpoint, ids))
