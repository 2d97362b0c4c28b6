"""Running any module from ids [B, T] to logits [B, T, V], and finding out its vocabulary and context."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from glassgpt.config import LIMITS, ModelConfig
from glassgpt.errors import GlassGPTError, check_int, warn
from glassgpt.nn.language_model import LanguageModel
from glassgpt.nn.stock import unwrap

PROBE = [1, 0, 0, 1]  # in any vocabulary, and not to be mistaken for the positions 0, 1, 2, 3
CONTEXT_NAMES = ("context_length", "max_position_embeddings", "n_positions", "block_size")


class Probed(NamedTuple):
    vocab_size: int
    context: int
    labels: tuple[str, ...]  # of a GPTModel that is a classifier
    learned_positions: bool  # whether it looks them up in a table


def logits_of(module: nn.Module, ids: Tensor) -> Tensor:
    """A module's logits [B, T, V], whether it returns them bare, as `.logits` or first in a tuple."""
    output = (unwrap(module) if isinstance(module, LanguageModel) else module)(ids)
    logits = getattr(output, "logits", output[0] if isinstance(output, tuple | list) and output else output)
    if not isinstance(logits, Tensor):
        raise GlassGPTError(f"the module must return logits [B, T, V], not {type(logits).__name__}")
    if logits.shape[:-1] != ids.shape or not logits.is_floating_point():
        found = f"for ids {list(ids.shape)} it returned {logits.dtype} {list(logits.shape)}"
        raise GlassGPTError(f"the module must return logits for every position, [B, T, V]; {found}")
    return logits


def infer(module: nn.Module, tokens: list[int]) -> Tensor:
    """The logits [T, V] of one sequence, in eval mode."""
    try:
        with evaluating(module), torch.no_grad():
            return logits_of(module, torch.tensor([tokens], device=device_of(module)))[0]
    except GlassGPTError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise GlassGPTError(f"the module failed on ids of shape [1, {len(tokens)}] with {cause}") from error


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each part gets its own mode back, and `eval` is not called: some merge weights in it."""
    in_training = [part for part in module.modules() if part.training]
    try:
        for part in in_training:
            part.training = False
        yield
    finally:
        for part in in_training:
            part.training = True


def device_of(module: nn.Module) -> torch.device:
    return next(chain(module.parameters(), module.buffers()), torch.empty(0, device="cpu")).device


def probe(module: nn.Module, context: int | None = None) -> Probed:
    """Run a module on a few tokens, to see how wide its logits are and which tables it looks ids and positions up in.

    context: the most tokens to give it; needed if neither its config nor a table of positions says.
    """
    if device_of(module).type == "meta":
        raise GlassGPTError("the module is on the meta device, where it has no weights")
    module = unwrap(module)
    limits = _declared_contexts(module)
    if context is not None:
        context = check_int("context", context, 1, LIMITS["context_length"])
    tokens = PROBE[: min([*limits, context or len(PROBE)])]
    logits, lookups = _watch_tables(module, tokens)
    position_tables = [rows for ids, rows in lookups if ids == list(range(len(tokens)))]
    limits += position_tables
    if context is None and not limits:
        raise GlassGPTError("nothing in the module tells how many tokens it can read at once; give `context`")
    if context is not None and limits and context > min(limits):
        raise GlassGPTError(f"`context` is {context:,}, and the module can read only {min(limits):,} tokens")

    if len(tokens) > 1 and _looks_ahead(module, tokens, logits):
        warn("this module's logits for a token change with the tokens after it, so its scores are not probabilities")

    context = context or min(*limits, LIMITS["context_length"])
    config, width = getattr(module, "cfg", None), logits.shape[-1]
    if isinstance(config, ModelConfig) and len(config.labels) == width:
        return Probed(config.vocab_size, context, config.labels, bool(position_tables))
    for rows in (rows for ids, rows in lookups if ids == tokens):
        if not width <= rows <= 2 * width:  # a few more rows are tokens that it reads and never writes
            raise GlassGPTError(f"the module reads {rows:,} tokens and gives {width:,} logits, not one for each token")
    return Probed(width, context, (), bool(position_tables))


def _looks_ahead(module: nn.Module, tokens: list[int], logits: Tensor) -> bool:
    """Change the last token. The shapes stay the same, so not even rounding should move the logits before it."""
    other = infer(module, [*tokens[:-1], 1 - tokens[-1]])
    return not torch.allclose(other[:-1], logits[:-1], rtol=1e-3, atol=1e-3, equal_nan=True)


def _declared_contexts(module: nn.Module) -> list[int]:
    found: list[Any] = []
    for holder in (getattr(module, "cfg", None), getattr(module, "config", None)):
        found += [holder.get(n) if isinstance(holder, Mapping) else getattr(holder, n, None) for n in CONTEXT_NAMES]
    return [value for value in found if type(value) is int and value > 0]


def _watch_tables(module: nn.Module, tokens: list[int]) -> tuple[Tensor, list[tuple[list[int], int]]]:
    """The logits, and for each embedding that was used, what was looked up in it and how many rows it has."""
    lookups = []

    def record(table: Any, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            lookups.append((inputs[0].flatten().tolist(), len(table.weight)))

    with ExitStack() as hooks:
        for part in module.modules():
            if isinstance(part, nn.Embedding):
                hooks.enter_context(part.register_forward_pre_hook(record))
        return infer(module, tokens), lookups
