"""GGUF, for llama.cpp and the programs built on it."""

import json
import math
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from glassgpt.checkpoint import Checkpoint, Tensor, check_expressible, saving
from glassgpt.checkpoint.naming import TORCH_NORMS, Naming, with_biases
from glassgpt.errors import GlassGPTError, check_choice, require
from glassgpt.files import PathLike, atomic
from glassgpt.tokenizer import END_OF_TEXT, NoTokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

DTYPES = ("f32", "f16")
MAX_LAYERS = 512  # llama.cpp's own limit
NAMING = Naming(
    {
        "tok_emb": "token_embd",
        "pos_emb": "position_embd",
        "trf_blocks": "blk",
        "norm1": "attn_norm",
        "attn.W_query": "attn_qkv",
        "attn.W_key": "attn_qkv",
        "attn.W_value": "attn_qkv",
        "attn.out_proj": "attn_output",
        "norm2": "ffn_norm",
        "ff.layers.0": "ffn_up",
        "ff.layers.2": "ffn_down",
        "final_norm": "output_norm",
        "out_head": "output",
        **TORCH_NORMS,
    }
)
IDLE_MERGE = "ÿ ÿ"  # llama.cpp insists on a merge, and this one joins two bytes that UTF-8 never holds


def write(checkpoint: Checkpoint, path: PathLike, dtype: str = "f32") -> None:
    """Write the model one tensor at a time. With "f16" the matrices are halved; norms and biases never are."""
    check_choice("dtype", dtype, DTYPES)
    deep = {f"more than {MAX_LAYERS} layers": checkpoint.config.n_layers > MAX_LAYERS}
    check_expressible(checkpoint.config, "llama.cpp's GPT-2", deep)
    require("gguf", "gguf", "writing GGUF")
    from gguf import GGUFWriter, LlamaFileType

    with saving(path) as path, atomic(path) as temporary, closing(GGUFWriter(temporary, "gpt2")) as writer:
        checkpoint = _with_rows(checkpoint, _add_tokenizer(writer, checkpoint))
        config = checkpoint.config
        writer.add_file_type(LlamaFileType.MOSTLY_F16 if dtype == "f16" else LlamaFileType.ALL_F32)
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.context_length)
        writer.add_embedding_length(config.emb_dim)
        writer.add_feed_forward_length(config.hidden_dim)
        writer.add_block_count(config.n_layers)
        writer.add_head_count(config.n_heads)
        writer.add_layer_norm_eps(config.norm_eps)

        tensors, types = NAMING.write(checkpoint, with_biases(config)), {}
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
                    writer.write_tensor_data(tensor.read().astype(types[name], copy=False))
            except FloatingPointError:
                raise GlassGPTError(f"tensor {name} has values too large for f16; use --dtype f32") from None


def _add_tokenizer(writer: "GGUFWriter", checkpoint: Checkpoint) -> int:
    """Describe the tokenizer as byte-level BPE, and return the number of tokens."""
    from gguf import TokenType

    tokenizer, size = checkpoint.tokenizer, checkpoint.config.vocab_size
    if isinstance(tokenizer, NoTokenizer):
        writer.add_tokenizer_model("none")
        return size
    spellings, merges = _byte_level(json.loads(tokenizer.inner.to_str()))
    known = {i: (spelling, TokenType.NORMAL) for spelling, i in spellings.items()}
    for i, added in tokenizer.inner.get_added_tokens_decoder().items():
        known[i] = added.content, TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    tokens = [known.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(size)]
    end = next(iter(tokenizer.eos_ids), size)
    if end == size:  # without an end-of-text token, llama.cpp would take token 11 for one
        tokens.append((END_OF_TEXT, TokenType.CONTROL))

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([spelling for spelling, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(merges or [IDLE_MERGE])
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(False)
    return len(tokens)


def _byte_level(tokenizer: dict[str, Any]) -> tuple[dict[str, int], list[str]]:
    """The vocabulary and merges that make GPT-2's pipeline act as this tokenizer.json does."""
    from tokenizers.pre_tokenizers import ByteLevel

    model, split = tokenizer["model"], tokenizer["pre_tokenizer"]
    options = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges")
    if model["type"] == "BPE" and not tokenizer["normalizer"] and not any(map(model.get, options)):
        if split and split["type"] == "ByteLevel" and split["use_regex"] and not split["add_prefix_space"]:
            return model["vocab"], [" ".join(pair) for pair in model["merges"]]
        if not split and not model["merges"]:  # an alphabet: merges rebuild each character from its bytes
            spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
            vocabulary = {spell(text)[0][0]: i for text, i in model["vocab"].items() if len(text) == 1}
            return vocabulary, sorted({f"{text[:n]} {text[n]}" for text in vocabulary for n in range(1, len(text))})
    raise GlassGPTError("llama.cpp's GPT-2 needs GPT-2's kind of tokenizer or a character one; use --to hf")


def _with_rows(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Give an added end-of-text token the mean row. Its logit is then the mean logit, which is never the highest."""
    if size == checkpoint.config.vocab_size:
        return checkpoint
    tensors = dict(checkpoint.tensors)
    for name in tensors.keys() & {"tok_emb.weight", "out_head.weight"}:
        rows = checkpoint.array(name)
        tensors[name] = Tensor.of(np.vstack([rows, rows.mean(axis=0)]))
    return replace(checkpoint, config=replace(checkpoint.config, vocab_size=size), tensors=tensors)
