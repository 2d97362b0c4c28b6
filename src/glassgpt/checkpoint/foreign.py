"""Files that people take for a model or a tokenizer and that glassgpt does not read, and what they are."""

from collections.abc import Iterable
from pathlib import Path

from glassgpt.errors import GlassGPTError

RESAVE = "write its tokenizer.json with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
OPENAI = "for OpenAI's own GPT-2, name gpt2, gpt2-medium, gpt2-large or gpt2-xl instead"
CORPUS = "nanoGPT's tokenised corpus; its model is ckpt.pt, and its tokenizer meta.pkl"
TOKENIZERS = {
    "tokenizer.model": f"a SentencePiece or tiktoken model; {RESAVE}",
    "spiece.model": f"a SentencePiece model; {RESAVE}",
    "vocab.txt": f"a WordPiece vocabulary; {RESAVE}",
}
OTHERS = {
    "*.model": TOKENIZERS["spiece.model"],
    "*.ckpt.*": f"part of a TensorFlow checkpoint; {OPENAI}",
    "hparams.json": f"part of a TensorFlow checkpoint; {OPENAI}",
    "encoder.json": "a vocabulary in OpenAI's first layout; name gpt2 as the tokenizer",
    "vocab.bpe": "a list of merges in OpenAI's first layout; name gpt2 as the tokenizer",
    "*.h5": f"a TensorFlow model; use its safetensors or PyTorch weights, or {OPENAI}",
    "*.msgpack": "a Flax model; use its safetensors or PyTorch weights",
    "*.onnx": "an ONNX model; open the model that it was made from",
    "*.gguf": "a GGUF file, which glassgpt only writes; open the model that it was made from",
    "train.bin": CORPUS,
    "val.bin": CORPUS,
}


def check_not_foreign(paths: Iterable[Path], kinds: dict[str, str] = TOKENIZERS | OTHERS) -> None:
    """Call this once the paths have turned out to hold nothing that can be read."""
    paths = sorted(paths)
    for pattern, kind in kinds.items():
        if path := next((path for path in paths if path.match(pattern)), None):
            raise GlassGPTError(f"{path} is {kind}")
