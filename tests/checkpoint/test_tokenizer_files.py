import json
import pickle

import pytest
import tokenizers
from transformers import AutoTokenizer, GPT2Tokenizer

from glassgpt import GlassGPTError
from glassgpt.checkpoint import gpt2_tokenizer
from glassgpt.checkpoint.reading import read_tokenizer

TEXT = "## a ###tag <s>café<pad> <new> x<|endoftext|>"


@pytest.fixture
def pieces(tmp_path):
    """vocab.json and merges.txt, with merges that start with # as eight of GPT-2's do."""
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(["#### café"] * 2, 270, special_tokens=["<s>", "<|endoftext|>"], show_progress=False)
    learner.save_model(str(tmp_path))
    assert "\n# #\n" in (tmp_path / "merges.txt").read_text("utf-8")
    return tmp_path


@pytest.mark.parametrize("layout", ["plain", "added_tokens.json", "added_tokens_decoder", "named", "prefix space"])
def test_vocabulary_and_merges_as_transformers_reads_them(layout, pieces):
    size = len(json.loads((pieces / "vocab.json").read_text("utf-8")))
    added = {size: {"content": "<pad>", "special": True}, size + 1: {"content": "<new>", "lstrip": True}}
    name, content = {
        "plain": ("tokenizer_config.json", {}),
        "added_tokens.json": ("added_tokens.json", {"<new>": size + 1, "<pad>": size}),
        "added_tokens_decoder": ("tokenizer_config.json", {"added_tokens_decoder": added}),
        "named": ("special_tokens_map.json", {"bos_token": "<s>"}),
        "prefix space": ("tokenizer_config.json", {"add_prefix_space": True}),
    }[layout]
    (pieces / name).write_text(json.dumps(content))
    assert read_tokenizer(pieces).encode(TEXT) == GPT2Tokenizer.from_pretrained(pieces).encode(TEXT)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_merges_saved_by_a_windows_editor(encoding, pieces):
    expected, path = read_tokenizer(pieces).encode(TEXT), pieces / "merges.txt"
    path.write_text(path.read_text("utf-8").replace("\n", " \n\n"), encoding, newline="\r\n")
    assert read_tokenizer(pieces / "vocab.json").encode(TEXT) == expected


@pytest.mark.parametrize(("config", "end"), [({"eos_token_id": 0}, 0), ({"model_type": "llama"}, 1)])
def test_a_borrowed_tokenizer_ends_where_its_model_does(config, end, pieces):
    (pieces / "config.json").write_text(json.dumps(config))
    assert read_tokenizer(pieces).eos_ids == (end,)


def test_another_librarys_tokenizer_is_refused_with_the_cure(pieces):
    with pytest.raises(GlassGPTError, match=r"not GPT2Tokenizer; .*save it"):
        read_tokenizer(GPT2Tokenizer.from_pretrained(pieces))


def test_gpt2s_own_pieces_and_whole_agree(tmp_path):
    whole = gpt2_tokenizer()
    whole.inner.model.save(str(tmp_path))
    assert read_tokenizer(tmp_path).encode(TEXT) == whole.encode(TEXT)
    assert whole.encode("y is ?<|endoftext|>") == [88, 318, 5633, 50256]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("merges.txt", b"#version: 0.2\na b c", "line 2 of .*merges.txt"),
        ("merges.txt", b"q z", "line 1 of .*merges.txt"),
        ("merges.txt", b"", "too few merges"),
        ("vocab.json", b"[]", "JSON object"),
        ("added_tokens.json", b'{"<pad>": 999}', "'<pad>' .* has id 999"),
        ("tokenizer.json", b"{}", "tokenizer.json is damaged"),
        ("meta.pkl", pickle.dumps({"itos": {0: "a", 2: "b"}}), "no itos"),
        ("meta.pkl", pickle.dumps({"itos": ["a", "a"]}), "no itos"),
        ("meta.pkl", pickle.dumps({"vocab_size": 50257}), "no itos"),
        ("meta.pkl", pickle.dumps({"itos": ["a"]})[:-3], "meta.pkl is damaged"),
    ],
)
def test_damaged_files(name, content, reason, pieces):
    (pieces / name).write_bytes(content)
    with pytest.raises(GlassGPTError, match=reason):
        read_tokenizer(pieces)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("spiece.model", b"\n\x0e\n\x05<unk>\x15\0\0\x80", "is a SentencePiece model"),
        ("vocab.txt", b"[PAD]\n[UNK]\n", "is a WordPiece vocabulary"),
        ("train.bin", b"\x80\x02\x13\0", "tokenised corpus"),
        ("tokenizer.json", b'{\n  "version": "2.0", "model": {}}', "tokenizers 1.x writes"),
        ("weights.pt", b"PK\3\4\xff", "is not a tokenizer.json"),
    ],
)
def test_what_is_taken_for_a_tokenizer_is_named(name, content, reason, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GlassGPTError, match=reason):
        read_tokenizer(tmp_path / name)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"tokenizer_class": "GPTNeoXTokenizer"},
        {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "bos_token": "<s>"},
    ],
    ids=str,
)
def test_the_steps_before_merging_follow_the_class(settings, pieces):
    (pieces / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer, text = read_tokenizer(pieces), "#café cafe\u0301 ####\n"
    assert tokenizer.begin(tokenizer.encode(text)) == AutoTokenizer.from_pretrained(pieces).encode(text)


def test_tokens_that_only_the_settings_list_are_added_to_a_whole_tokenizer(pieces):
    GPT2Tokenizer.from_pretrained(pieces).save_pretrained(folder := pieces / "whole")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {read_tokenizer(folder).size: {"content": "<new>", "special": False}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert read_tokenizer(folder).encode(TEXT) == AutoTokenizer.from_pretrained(folder).encode(TEXT)
