"""What a model in training writes. It runs where it is, with no copy of its weights."""

import torch

from glassgpt.api import Model
from glassgpt.backend import Backend
from glassgpt.nn.probing import evaluating
from glassgpt.torch_backend import ModuleBackend, TorchBackend
from glassgpt.training.learner import Learner


def write_sample(learner: Learner, device: torch.device, prompt: str | list[int], seed: int) -> str:
    """The prompt, and its continuation."""
    about, tokenizer = learner.about, learner.about.tokenizer
    backend: Backend
    if about.difference:
        backend = ModuleBackend(learner.module, about.difference, tokenizer, context=about.config.context_length)
    else:
        backend = TorchBackend(about, str(device), model=learner.stock)
    with evaluating(learner.module):
        text = Model(about, backend, drafts=False).generate(prompt, 40 if tokenizer.byte_level else 120, seed=seed).text
    return (prompt if isinstance(prompt, str) else tokenizer.decode(prompt)) + text
