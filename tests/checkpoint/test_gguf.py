import numpy as np
import pytest
import tokenizers
import torch
from gguf import GGUFReader
from support import ALPHABET, random_module

from glassgpt import GlassGPTError
from glassgpt.checkpoint import gguf
from glassgpt.sources import open_checkpoint
from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

TEXT = "a café, 猫 and a 🐈\n"


def trained_bpe(**options):
    learner = tokenizers.ByteLevelBPETokenizer(**options)
    learner.train_from_iterator([TEXT] * 2, vocab_size=270, special_tokens=[END_OF_TEXT], show_progress=False)
    return Tokenizer(tokenizers.Tokenizer.from_str(learner.to_str()))


TOKENIZERS = {
    "bpe": trained_bpe,
    "characters": lambda: Tokenizer.from_characters([*"猫🐈", *ALPHABET]),
    "characters without an end": lambda: Tokenizer.from_characters([*"猫🐈", *ALPHABET[:-1]]),
}


def export(tokenizer, path, dtype="f32"):
    module = random_module(vocab_size=tokenizer.size)
    gguf.write(open_checkpoint(module, tokenizer=tokenizer), path, dtype)
    return module


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("dtype", gguf.DTYPES)
def test_llama_cpp_computes_the_same(kind, dtype, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    tokenizer = TOKENIZERS[kind]()
    module = export(tokenizer, tmp_path / "model.gguf", dtype)
    model = llama_cpp.Llama(
        str(tmp_path / "model.gguf"), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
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
