"""Small tokenizers with the pipelines of each family, for tests of what must hold for all of them."""

import json
from functools import cache

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from glassgpt.tokenizer import END_OF_TEXT, Tokenizer

CORPUS = [
    "The owl slept. She opened the door; the theory is that it's 2024, isn't it?\n\nThe cat  sat,\n  then left.\n",
    '"Hello," she said. 1234567 café naïve 没有空格的句子。日本語，我爱你、aaaaaaaa New York',
] * 3
QWEN = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
STYLES = ["gpt2", "prefix_space", "smollm", "pythia", "qwen", "llama3", "sentencepiece", "metaspace"]


@cache
def styled(style):
    """llama3, sentencepiece and metaspace put <s> before a text."""
    inner = _sentencepiece(style) if style in ("sentencepiece", "metaspace") else _byte_level(style)
    inner.add_special_tokens([END_OF_TEXT, "<s>", "<|im_end|>"])
    if style == "pythia":
        inner.add_tokens(["    ", "  "])
        inner.post_processor = processors.ByteLevel(add_prefix_space=False, trim_offsets=True)
    if style in ("llama3", "sentencepiece", "metaspace"):
        inner.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", inner.token_to_id("<s>"))])
    return Tokenizer(inner)


def _byte_level(style):
    inner = tokenizers.Tokenizer(models.BPE())
    steps = [pre_tokenizers.ByteLevel(style == "prefix_space", use_regex=style not in ("qwen", "llama3"))]
    if style == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if style in ("qwen", "llama3"):
        pattern = QWEN.replace("DIGITS", "{1,3}" if style == "llama3" else "")
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    if style in ("pythia", "qwen"):
        inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return inner


def _sentencepiece(style):
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(" ".join(CORPUS).split("\n"), trainers.BpeTrainer(show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    names = [*learned["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [tuple(merge) for merge in learned["merges"]]
    inner = tokenizers.Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges, byte_fallback=True))
    if style == "sentencepiece":
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    return inner
