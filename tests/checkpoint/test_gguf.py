from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
from gguf import GGUFReader
from support import ALPHABET, character_tokenizer, random_module
from tokenizers import normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from glassgpt import GlassGPTError
from glassgpt.checkpoint import gguf
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

TEXT = "a café, 猫 and a 🐈\n\n12345, WE'LL (see)\n"


def trained_bpe(**options):
    learner = tokenizers.ByteLevelBPETokenizer(**options)
    learner.train_from_iterator([TEXT] * 2, vocab_size=270, special_tokens=[END_OF_TEXT], show_progress=False)
    return Tokenizer(tokenizers.Tokenizer.from_str(learner.to_str()))


TOKENIZERS = {
    "bpe": trained_bpe,
    "characters": lambda: Tokenizer.from_characters([*"猫🐈()", *ALPHABET]),
    "characters without an end": lambda: Tokenizer.from_characters([*"猫🐈()", *ALPHABET[:-1]]),
}


def byte_level(split, **options):
    """With Qwen's or Llama 3's steps, or SmolLM's."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    first = pre_tokenizers.Split(tokenizers.Regex(split), "isolated") if split else pre_tokenizers.Digits(True)
    inner.pre_tokenizer = pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(False, use_regex=not split)])
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", END_OF_TEXT]
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    inner.train_from_iterator([TEXT], trainer)
    if options:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(inner)


def sentence_piece(merges=("▁ a", "a n", "▁a n", "▁ an", "c a", "▁an d", "▁ ca")):
    """As Llama 2's is in tokenizer.json."""
    pairs = [tuple(merge.split()) for merge in merges]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acdfné", *map("".join, pairs)]
    vocabulary = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, unk_token="<unk>", byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.add_special_tokens(pieces[:3])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(inner, [2])


def export(tokenizer, path, dtype="f32"):
    module = random_module(vocab_size=tokenizer.size)
    gguf.write(open_checkpoint(module, tokenizer=tokenizer), path, dtype)
    return module


def llama_cpp_model(path):
    llama_cpp = pytest.importorskip("llama_cpp")
    cache = dict.fromkeys(("type_k", "type_v"), llama_cpp.GGML_TYPE_F32)
    return llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **cache)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: byte_level(None), "smollm"),
        (lambda: byte_level(PRETOKENIZE_REGEX), "qwen2"),
        (lambda: byte_level(TikTokenConverter().pattern, ignore_merges=True), "llama-bpe"),
        (lambda: byte_level(TikTokenConverter().pattern), "smaug-bpe"),
        (sentence_piece, None),
    ],
)
def test_llama_cpp_splits_text_the_same(make, name, tmp_path):
    export(tokenizer := make(), tmp_path / "model.gguf")
    field = GGUFReader(tmp_path / "model.gguf").get_field("tokenizer.ggml.pre")
    assert (field and field.contents()) == name
    model = llama_cpp_model(tmp_path / "model.gguf")
    assert model.tokenize(TEXT.encode()) == tokenizer.inner.encode(TEXT).ids
    assert model.token_eos() == tokenizer.eos_ids[0]


def test_merges_that_sentence_piece_would_add_to(tmp_path):
    with pytest.raises(GlassGPTError, match="kind of tokenizer"):
        export(sentence_piece(("▁ a", "a n", "▁a n")), tmp_path / "model.gguf")


LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 30.0}}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 30.0}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"head_dim": 16, "attention_bias": True, "mlp_bias": True} | LINEAR),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 12}}),
        ("qwen2", LINEAR),
        ("qwen3", {"head_dim": 16}),
        ("qwen3", {"tie_word_embeddings": True} | LINEAR),
        pytest.param("gpt_neox", {}, marks=pytest.mark.filterwarnings("ignore:.*tanh formula")),
        ("gpt_neox", {"hidden_act": "gelu_new", "use_parallel_residual": False, "tie_word_embeddings": True} | LINEAR),
    ],
    ids=str,
)
def test_llama_cpp_gives_transformers_logits_and_greedy_text(family, keys, their_model, tmp_path):
    model = their_model(family, vocab_size=80, **keys)
    model.save_pretrained(tmp_path)
    character_tokenizer().inner.save(str(tmp_path / "tokenizer.json"))
    gguf.write(open_checkpoint(tmp_path), tmp_path / "model.gguf")
    ids = model.generate(torch.tensor([[3, 1, 4, 1, 5]]), max_new_tokens=10, do_sample=False)
    theirs = llama_cpp_model(tmp_path / "model.gguf")
    theirs.eval(ids[0].tolist())
    tolerance = 0.01 if family == "gpt_neox" else 1e-4  # its GELU is 16-bit
    assert theirs.metadata["general.architecture"] == family.replace("_", "")
    np.testing.assert_allclose(theirs.scores[:15], model(ids).logits[0].detach(), atol=tolerance)
    assert theirs.scores[4:14].argmax(axis=1).tolist() == ids[0, 5:].tolist()


@pytest.mark.parametrize("own", [True, False])
def test_the_template_and_end_tokens_are_carried(own, tmp_path):
    tokenizer = Tokenizer(byte_level(None).inner, (0, 1), {"eos_token": END_OF_TEXT})
    checkpoint = open_checkpoint(random_module(vocab_size=tokenizer.size), tokenizer=tokenizer)
    chat = "Q: {{ messages[0].content }} A:" if own else None
    gguf.write(replace(checkpoint, template={"instruction": "Q: {instruction} A:"}, chat_template=chat), tmp_path / "a")
    keys = llama_cpp_model(tmp_path / "a").metadata
    chat_format = pytest.importorskip("llama_cpp.llama_chat_format")
    formatter = chat_format.Jinja2ChatFormatter(keys["tokenizer.chat_template"], END_OF_TEXT, END_OF_TEXT)
    assert formatter(messages=[{"role": "user", "content": "Why?"}]).prompt == "Q: Why? A:"
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eot_token_id"]) == ("1", "0")


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("dtype", gguf.DTYPES)
def test_llama_cpp_computes_the_same(kind, dtype, tmp_path):
    tokenizer = TOKENIZERS[kind]()
    module = export(tokenizer, tmp_path / "model.gguf", dtype)
    model = llama_cpp_model(tmp_path / "model.gguf")
    ids = model.tokenize(TEXT.encode())
    assert ids == tokenizer.encode(TEXT)
    assert model.detokenize(ids).decode() == TEXT
    model.eval(ids)
    expected = module(torch.tensor([ids]))[0].detach()
    np.testing.assert_allclose(model.scores[: len(ids), : tokenizer.size], expected, atol=0.02)  # its GELU is 16-bit


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_what_llama_cpp_insists_on(kind, tmp_path):
    export(TOKENIZERS[kind](), tmp_path / "model.gguf", "f16")
    reader = GGUFReader(tmp_path / "model.gguf")
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    tokens, merges, first, last = (
        reader.fields[f"tokenizer.ggml.{key}"].contents()
        for key in ("tokens", "merges", "bos_token_id", "eos_token_id")
    )
    assert len(set(tokens)) == len(tensors["token_embd.weight"]) == len(tensors["output.weight"])
    assert tokens[first] == tokens[last] == END_OF_TEXT
    assert merges
    for name, array in tensors.items():
        assert (array.dtype == np.float16) == (array.ndim == 2 and name != "position_embd.weight")


def test_an_ascii_alphabet_gets_a_merge_and_an_end_that_never_wins(tmp_path):
    export(Tokenizer.from_characters("ab \n"), tmp_path / "model.gguf")
    reader = GGUFReader(tmp_path / "model.gguf")
    assert reader.fields["tokenizer.ggml.tokens"].contents() == ["a", "b", "Ġ", "Ċ", END_OF_TEXT]
    assert reader.fields["tokenizer.ggml.merges"].contents()
    head = next(tensor.data for tensor in reader.tensors if tensor.name == "output.weight")
    assert 4 not in (np.random.default_rng(0).normal(size=(500, 32)) @ head.T).argmax(axis=1)


@pytest.mark.parametrize("options", [{"add_prefix_space": True}, {"lowercase": True}])
def test_a_tokenizer_that_llama_cpp_would_run_differently(options, tmp_path):
    with pytest.raises(GlassGPTError, match="kind of tokenizer"):
        export(trained_bpe(**options), tmp_path / "model.gguf")
    assert not any(tmp_path.iterdir())


def test_values_beyond_f16(tmp_path):
    module = random_module()
    module.out_head.weight.data[3, 3] = 70_000
    with pytest.raises(GlassGPTError, match=r"output\.weight has values too large for f16"):
        gguf.write(open_checkpoint(module), tmp_path / "model.gguf", "f16")
