"""GGUF, for llama.cpp and the programs built on it."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glassgpt.checkpoint.families import FAMILIES
from glassgpt.checkpoint.gguf_tokenizer import add_tokenizer
from glassgpt.checkpoint.holding import BIAS_FLAGS, check_expressible, keeping, nearest, obstacles
from glassgpt.checkpoint.model import Checkpoint
from glassgpt.checkpoint.tensor import Tensor
from glassgpt.config import HEAD_WEIGHT, TOKEN_TABLE, ModelConfig
from glassgpt.errors import GlassGPTError, check_choice, require, warn
from glassgpt.files import PathLike, atomic, check_replaceable, saving
from glassgpt.rotary import rotary_frequencies

if TYPE_CHECKING:
    from gguf import GGUFWriter

DTYPES = ("f32", "f16")
MAX_LAYERS = 512  # llama.cpp's own limit


def _neighbours(heads: int, config: ModelConfig) -> np.ndarray:
    """llama.cpp's Llama rotates channel 2i with 2i + 1, where ours rotates i with i + head_dim / 2."""
    return np.arange(heads * config.head_dim).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


PAIRED = {
    "self_attn.q_proj": lambda config: _neighbours(config.n_heads, config),
    "self_attn.k_proj": lambda config: _neighbours(config.n_kv_heads, config),
}


class Architecture(NamedTuple):
    name: str
    family: str  # whose tensors it has
    stored: Callable[[ModelConfig], ModelConfig]  # the model that llama.cpp runs, as it has most switches built in


def _rotary(*names: str, **fixed: Any) -> Callable[[ModelConfig], ModelConfig]:
    """Every rotary architecture has linear scaling."""
    stored = keeping(*COMMON, "rotary_base", *names, positions="rotary", **fixed)

    def scaled(config: ModelConfig) -> ModelConfig:
        if config.rotary_scaling != "linear":
            return stored(config)
        return replace(stored(config), rotary_scaling="linear", rotary_factor=config.rotary_factor)

    return scaled


COMMON = ("hidden_dim", "norm_eps", "tie_weights")
ALL_BIASES = dict.fromkeys(BIAS_FLAGS, True)
LLAMA_BLOCK = {"norm": "rms", "gated": True, "activation": "silu"}
QWEN3_BLOCK = LLAMA_BLOCK | {"qk_norm": True, "ff_bias": False}
SCALING = ("rotary_scaling", "rotary_factor", "rotary_context", "rotary_low", "rotary_high")
ARCHITECTURES = (
    Architecture("gpt2", "gpt2", keeping(*COMMON, **ALL_BIASES)),
    Architecture("qwen2", "qwen2", _rotary("n_kv_heads", **LLAMA_BLOCK, qkv_bias=True, ff_bias=False)),
    Architecture("llama", "llama", _rotary("n_kv_heads", "head_dim", *BIAS_FLAGS, *SCALING, **LLAMA_BLOCK)),
    Architecture("qwen3", "qwen3", _rotary("n_kv_heads", "head_dim", "qkv_bias", **QWEN3_BLOCK)),
    Architecture("gptneox", "gpt_neox", _rotary("rotary_share", "parallel_residual", **ALL_BIASES)),
)


def write(checkpoint: Checkpoint, path: PathLike, dtype: str = "f32") -> None:
    """Write the model one tensor at a time. With "f16" the matrices are halved; norms and biases never are."""
    check_choice("dtype", dtype, DTYPES)
    checkpoint.require_stock("a GGUF export")
    config = checkpoint.config
    if config.activation == "gelu_erf" and config.positions == "rotary":
        # llama.cpp has no other way to run Pythia, and its 16-bit table of GELU rounds by about as much.
        config = replace(config, activation="gelu_tanh")
    architecture = nearest(config, ARCHITECTURES)
    too_deep = [f"more than {MAX_LAYERS} layers"] if config.n_layers > MAX_LAYERS else []
    check_expressible(f"llama.cpp's {architecture.name}", obstacles(config, architecture.stored) + too_deep)
    check_replaceable(path, checkpoint.files, weights=True)
    if config != checkpoint.config:
        warn("llama.cpp will compute this model's GELU with the tanh formula, which is within 0.0005 of it")
    require("gguf", "gguf", "writing GGUF")
    from gguf import GGUFWriter, LlamaFileType

    with saving(path) as path, atomic(path) as temporary, closing(GGUFWriter(temporary, architecture.name)) as writer:
        checkpoint = _with_rows(checkpoint, add_tokenizer(writer, checkpoint))
        writer.add_file_type(LlamaFileType.MOSTLY_F16 if dtype == "f16" else LlamaFileType.ALL_F32)
        _add_config(writer, checkpoint.config, architecture)
        tensors, types = _tensors(checkpoint, architecture), {}
        for name, tensor in tensors.items():
            halved = dtype == "f16" and len(tensor.shape) == 2 and name != "position_embd.weight"
            types[name] = kind = np.dtype(np.float16 if halved else np.float32)
            writer.add_tensor_info(name, tensor.shape, kind, kind.itemsize * math.prod(tensor.shape))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            try:
                with np.errstate(over="raise"):
                    writer.write_tensor_data(np.ascontiguousarray(tensor.read(), types[name]))
            except FloatingPointError:
                raise GlassGPTError(f"tensor {name} has values too large for f16; use `dtype='f32'`") from None


def _add_config(writer: "GGUFWriter", config: ModelConfig, architecture: Architecture) -> None:
    from gguf import RopeScalingType

    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.emb_dim)
    writer.add_feed_forward_length(config.hidden_dim)
    writer.add_block_count(config.n_layers)
    writer.add_head_count(config.n_heads)
    (writer.add_layer_norm_rms_eps if config.norm == "rms" else writer.add_layer_norm_eps)(config.norm_eps)
    if config.positions == "rotary":
        writer.add_head_count_kv(config.n_kv_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_dimension_count(config.rotary_dim)
        writer.add_rope_freq_base(config.rotary_base)
    if config.rotary_scaling == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rotary_factor)
    if architecture.name == "gptneox":
        writer.add_parallel_residual(config.parallel_residual)


def _tensors(checkpoint: Checkpoint, architecture: Architecture) -> dict[str, Tensor]:
    """The family's tensors, under the names that the gguf package gives them. Every matrix is [out, in]."""
    from gguf import MODEL_ARCH, get_tensor_name_map

    config, family = checkpoint.config, FAMILIES[architecture.family]
    naming = replace(family.naming, transposed=False, row_orders=PAIRED if architecture.name == "llama" else {})
    names = get_tensor_name_map(MODEL_ARCH[architecture.name.upper()], config.n_layers)
    tensors = {}
    for name, tensor in naming.write(checkpoint.tensors, architecture.stored(config)).items():
        module, _, kind = family.full_name(name).rpartition(".")
        tensors[f"{names[module]}.{kind}"] = tensor
    if architecture.name == "gptneox":  # the one that cannot tie its head
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if config.rotary_scaling == "llama3":  # stored as how many times more slowly each pair turns
        unscaled = replace(config, rotary_scaling="none", rotary_factor=1)
        tensors["rope_freqs.weight"] = Tensor.of(rotary_frequencies(unscaled) / rotary_frequencies(config))
    return tensors


def _with_rows(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Give an added end-of-text token the mean row. Its logit is then the mean logit, which is never the highest."""
    if size == checkpoint.config.vocab_size:
        return checkpoint
    tensors = dict(checkpoint.tensors)
    for name in tensors.keys() & {TOKEN_TABLE, HEAD_WEIGHT}:
        rows = checkpoint.array(name)
        tensors[name] = Tensor.of(np.vstack([rows, rows.mean(axis=0)]))
    return replace(checkpoint, config=replace(checkpoint.config, vocab_size=size), tensors=tensors)
