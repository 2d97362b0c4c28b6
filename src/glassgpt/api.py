"""`glassgpt.load`, and the model that it returns."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from glassgpt.backend import Backend, Floats
from glassgpt.checkpoint import Checkpoint, hf
from glassgpt.decoding.request import Request
from glassgpt.decoding.sampling import RAW, Sampling, likeliest
from glassgpt.decoding.scheduler import Scheduler
from glassgpt.errors import GlassGPTError, check_choice, check_int, require
from glassgpt.files import PathLike
from glassgpt.inspection import Head, Inspection
from glassgpt.scoring.scorer import Scorer
from glassgpt.scoring.scores import Score
from glassgpt.sources import open_checkpoint
from glassgpt.text.chunks import split_text
from glassgpt.tokenizer import Tokenizer, check_ids

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Candidate:
    id: int
    text: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    probabilities: Floats = field(repr=False)  # [V]
    top: list[Candidate]
    dropped: int  # tokens cut from the front of a prompt longer than the context


@dataclass(frozen=True)
class Generation:
    text: str
    ids: list[int]  # the new tokens, without a closing end-of-text
    finish_reason: str  # "length", or "stop" for a stop string or end-of-text
    dropped: int

    @classmethod
    def of(cls, request: Request) -> "Generation":
        ids = request.generated[: -1 if request.ended_by_eos else None]
        return cls("".join(request.pieces), ids, str(request.finish_reason), request.dropped)


class Model:
    """A loaded model. Several threads may call it at once; their requests then share a batch."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, drafts: bool = True) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.tokenizer = checkpoint.tokenizer
        self.backend = backend
        self.scheduler = Scheduler(backend, drafts)
        self.scorer = Scorer(self.scheduler, self.tokenizer)

    def __repr__(self) -> str:
        return f"Model({self.config})"

    def logits(self, prompt: Prompt) -> Floats:
        """The logits after each token of the prompt: [T, V]."""
        ids, dropped = self.window(prompt)
        warn_if_cut(dropped)
        return self.scheduler.logits(ids, len(ids))

    def predict(self, prompt: Prompt, top: int = 10) -> Prediction:
        """The probability of every next token, and the `top` likeliest."""
        check_int("top", top, 0)
        ids, dropped = self.window(prompt)
        row = self.scheduler.logits(ids, 1)[0]
        chances = RAW.probabilities(row)
        best = [Candidate(i, self.tokenizer.token_text(i), float(chances[i])) for i in likeliest(row, top)]
        return Prediction(chances.astype(np.float32), best, dropped)

    def generate(self, prompt: Prompt, max_tokens: int = Sampling.max_tokens, **settings: Any) -> Generation:
        """Continue a prompt.

        The settings and their defaults: temperature=0.8 (0 is greedy), top_k=50, top_p=None, min_p=None,
        repetition_penalty=None, seed=None, stop=None, ignore_eos=False, presence_penalty=0, frequency_penalty=0,
        logit_bias=None.
        """
        return self.generate_batch([prompt], max_tokens, **settings)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], max_tokens: int = Sampling.max_tokens, **settings: Any
    ) -> list[Generation]:
        """Continue many prompts at once. Each gets the text that `generate` would give it."""
        if isinstance(prompts, str):
            raise GlassGPTError("generate_batch takes a list of prompts; for one prompt, use generate")
        sampling = Sampling(max_tokens, **settings)
        requests = [self.request(prompt, sampling) for prompt in prompts]
        return [Generation.of(request) for request in self.scheduler.run(requests)]

    def stream(self, prompt: Prompt, max_tokens: int = Sampling.max_tokens, **settings: Any) -> Iterator[str]:
        """Yield `generate`'s text piece by piece, in whole characters."""
        request = self.request(prompt, Sampling(max_tokens, **settings))
        warn_if_cut(request.dropped)
        return (request.pieces[i] for i in self.scheduler.stream(request) if request.pieces[i])

    def inspect(self, prompt: Prompt, off: Iterable[Head] = ()) -> Inspection:
        """Embeddings, attention, hidden states and the logit lens, with the (layer, head) pairs in `off` zeroed."""
        return Inspection(self.checkpoint, self.scheduler, *self.window(prompt), off)

    def score(self, text: Prompt, bos: bool = False, stride: int | None = None) -> Score:
        """Rate every token and word of a text of any length.

        bos: put end-of-text first, so that the first token is scored too.
        stride: how many tokens each window after the first scores; by default, half the context.
        """
        return self.score_batch([text], bos, stride)[0]

    def score_batch(self, texts: Iterable[Prompt], bos: bool = False, stride: int | None = None) -> list[Score]:
        """Score many texts at once, each as `score` would."""
        if isinstance(texts, str):
            raise GlassGPTError("score_batch takes a list of texts; for one text, use score")
        return list(self.scorer.score([[self.encode(text)] for text in texts], bos, stride))

    def save(self, folder: PathLike) -> None:
        """Write the float32 weights and the tokenizer as a Hugging Face GPT-2 folder."""
        hf.write(self.checkpoint, Path(folder))

    def encode(self, text: Prompt) -> list[int]:
        """The ids of a string, or a list of ids itself, checked against the vocabulary."""
        return [token for piece in self._pieces(text) for token in piece]

    def window(self, prompt: Prompt) -> tuple[list[int], int]:
        """The ids that the model reads for a prompt, and how many were cut from its front to fit the context."""
        ids, total = list[int](), 0
        for piece in self._pieces(prompt):
            ids, total = (ids + piece)[-self.config.context_length :], total + len(piece)
        return ids or self.encode([self.tokenizer.start_id]), total - len(ids)

    def request(self, prompt: Prompt, sampling: Sampling, **options: Any) -> Request:
        """A checked request for `self.scheduler`."""
        check_ids(list(sampling.logit_bias or ()), self.config.vocab_size)
        ids, dropped = self.window(prompt)
        return Request(ids, sampling, self.tokenizer, dropped=dropped, **options)

    def _pieces(self, text: Prompt) -> Iterator[list[int]]:
        """A text's ids a piece at a time, because the tokenizer takes over 100 bytes of memory for each character."""
        if not isinstance(text, str):
            yield check_ids(text, self.config.vocab_size)
            return
        self.tokenizer.check_text(text)  # here, an error can give its place in the whole
        for piece in split_text([text], self.tokenizer):
            yield check_ids(self.tokenizer.encode(piece), self.config.vocab_size)


def warn_if_cut(dropped: int) -> None:
    """For results that have no place to say so."""
    if dropped:
        warnings.warn(f"the prompt is longer than the context: its first {dropped:,} tokens were cut", stacklevel=3)


def load(
    source: Any = "gpt2",
    precision: str = "exact",
    device: str = "auto",
    threads: int | None = None,
    *,
    tokenizer: Tokenizer | PathLike | None = None,
    heads: int | None = None,
    drafts: bool = True,
) -> Model:
    """Load a hub id, a short name such as "gpt2", a folder, a .pth or .pt file, a `glassgpt.nn` model or "untrained".

    precision: "exact" (float32 results), "int8" (CPU engine only) or "bfloat16" (PyTorch only).
    device: "auto", "cpu", or for the PyTorch back end "cuda", "cuda:N", "mps" or "torch-cpu".
    tokenizer, heads: what a bare checkpoint does not record.
    drafts: False turns speculative decoding off. The text is the same; it comes more slowly and takes less memory.
    """
    check_choice("precision", precision, ("exact", "int8", "bfloat16"))
    if threads is not None:
        threads = check_int("threads", threads, 1, 1024)
    device = choose_device(str(device), precision)
    checkpoint = open_checkpoint(source, tokenizer=tokenizer, heads=heads)
    backend: Backend
    if device == "cpu":
        from glassgpt.cpu import CpuBackend

        backend = CpuBackend.open(checkpoint, precision, threads, lambda exact: write_sample(checkpoint, exact))
    else:
        require("torch", "torch", f"device {device}")
        from glassgpt.torch_backend import TorchBackend

        backend = TorchBackend(checkpoint, device.removeprefix("torch-"), precision, threads)
    return Model(checkpoint, backend, drafts)


def choose_device(device: str, precision: str) -> str:
    if device == "auto":
        device = "cuda" if precision != "int8" and has_cuda() else "cpu"
    if not re.fullmatch(r"cpu|torch-cpu|mps|cuda(:\d+)?", device):
        raise GlassGPTError(f"device must be auto, cpu, cuda, cuda:N, mps or torch-cpu, not {device!r}")
    if precision == "int8" and device != "cpu":
        raise GlassGPTError(f"int8 runs on device cpu only; on {device}, use precision exact or bfloat16")
    if precision == "bfloat16" and device == "cpu":
        raise GlassGPTError("bfloat16 needs a GPU; on the CPU, use precision exact or int8")
    return device


def has_cuda() -> bool:
    """Importing torch takes over a second, so ask it only where NVIDIA's driver is installed."""
    windows_driver = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll")
    drivers = [windows_driver] if sys.platform == "win32" else [Path("/dev/nvidiactl"), Path("/dev/dxg")]
    if not (any(path.exists() for path in drivers) and find_spec("torch")):
        return False
    import torch

    return torch.cuda.is_available()


def write_sample(checkpoint: Checkpoint, backend: Backend) -> list[int]:
    """Have a model write about 2,000 tokens, on which its int8 copy is calibrated."""
    tokenizer, size = checkpoint.tokenizer, checkpoint.config.vocab_size
    requests = [
        Request(tokenizer.eos_ids[:1] or [seed % size], Sampling(64, 1.0, None, seed=seed, ignore_eos=True), tokenizer)
        for seed in range(32)
    ]
    return [token for request in Scheduler(backend, drafts=False).run(requests) for token in request.generated]
