"""Constrained decoding: which tokens a schema or a regex allows next. llguidance does the parsing."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from glassgpt.backend import Mask
from glassgpt.decoding.vocabulary import translate
from glassgpt.errors import GlassGPTError
from glassgpt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

COMPILER_STACK = 128 * 2**20  # enough for the largest schema that is accepted; only what is touched takes memory
MAX_FORCED = 2048
UNWRITABLE = "it needs a character that this model's tokenizer lacks"

_resizing = threading.Lock()  # the size of new threads' stacks is one setting for the whole process
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_resizing.acquire, after_in_parent=_resizing.release, after_in_child=_resizing.release)

_vocabularies: "WeakKeyDictionary[Tokenizer, LLTokenizer]" = WeakKeyDictionary()
_openings: WeakKeyDictionary[Tokenizer, tuple[str, Sequence[int]]] = WeakKeyDictionary()  # the last: batches share one


class GrammarError(GlassGPTError):
    """The fault is the request's, and not the model's."""


class Allowed(NamedTuple):
    """What may come next: a run of forced tokens, a choice, or with neither, nothing."""

    forced: Sequence[int] = ()
    mask: Mask | None = None
    error: str = ""  # why the text can be neither ended nor continued

    @property
    def complete(self) -> bool:
        return not self.forced and self.mask is None and not self.error

    def allows(self, token: int) -> bool:
        if self.forced:
            return token == self.forced[0]
        return self.mask is not None and bool(self.mask[token])


class Constraint:
    """One sequence's place in a grammar. What it works out for drafts is kept for when they are checked."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._ends, self._size = [token for token in tokenizer.eos_ids if token < vocabulary], vocabulary
        self._spelled = min(vocabulary, tokenizer.size)  # the model's ids that the tokenizer has too
        self._start = _compile(grammar, _vocabulary(tokenizer))
        self._matcher = self._start.deep_copy()
        self._written: list[int] = []
        self._drafts: list[int] = []  # the matcher has consumed these too
        self._allowed = [self._ask()]  # after the written tokens, and then after each draft

    def after(self, drafts: Sequence[int] = ()) -> Allowed:
        """What may follow the sequence and then `drafts`, each of which must have been allowed."""
        for i, token in enumerate(drafts):
            if i == len(self._drafts) or self._drafts[i] != token:
                self._roll_back(i)
                self._consume(token)
        return self._allowed[len(drafts)]

    def append(self, token: int) -> None:
        self.after([token])
        self._written.append(self._drafts.pop(0))
        del self._allowed[0]

    def _roll_back(self, length: int) -> None:
        undone = [token for token in self._drafts[length:] if token not in self._ends]
        del self._drafts[length:], self._allowed[length + 1 :]
        if self._matcher.is_error():  # a draft led to a dead end, and a matcher never recovers
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._written + self._drafts)
        elif undone:
            self._matcher.rollback(len(undone))

    def _consume(self, token: int) -> None:
        self._drafts.append(token)
        if token in self._ends:
            self._allowed.append(Allowed())
            return
        self._matcher.consume_token(token)
        still_forced = self._allowed[-1].forced[1:]
        if still_forced and not self._matcher.is_error():
            self._allowed.append(Allowed(still_forced))
        else:
            self._allowed.append(self._ask())

    def _ask(self) -> Allowed:
        matcher, ends = self._matcher, self._ends
        if not matcher.is_stopped() and (forced := matcher.compute_ff_tokens()):
            if len(forced) > MAX_FORCED:
                return Allowed(error=f"it dictates over {MAX_FORCED:,} tokens in a row")
            writable = max(forced) < self._spelled and set(ends).isdisjoint(forced)
            return Allowed(forced) if writable else Allowed(error=UNWRITABLE)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=self._size, bitorder="little")
        if matcher.is_error():
            return Allowed(error=_explain(matcher.get_error()))
        mask, may_end = bits.view(np.bool_), matcher.is_accepting()
        mask[ends] = mask[self._spelled :] = False
        if not mask.any():
            return Allowed() if may_end else Allowed(error=UNWRITABLE)
        mask[ends] = may_end
        return Allowed(mask=mask)


def forced_opening(grammar: str, tokenizer: Tokenizer) -> Sequence[int]:
    """The tokens that come before the first choice, if there is one. Refuses a grammar that cannot be begun."""
    last = _openings.get(tokenizer)
    if last is None or last[0] != grammar:
        constraint = Constraint(grammar, tokenizer, tokenizer.size)
        opening = constraint.after().forced
        then = constraint.after(opening)
        if then.error or (then.complete and not opening):
            raise refusal(then.error or "it matches only the empty text")
        last = _openings[tokenizer] = grammar, () if then.complete else opening
    return last[1]


def refusal(reason: str) -> GrammarError:
    return GrammarError(f"the schema or regex cannot be followed: {reason}")


def _vocabulary(tokenizer: Tokenizer) -> "LLTokenizer":
    if tokenizer not in _vocabularies:
        _vocabularies[tokenizer] = translate(tokenizer)
    return _vocabularies[tokenizer]


@lru_cache(maxsize=16)
def _compile(grammar: str, vocabulary: "LLTokenizer") -> "LLMatcher":
    """A matcher at the start, to be copied. If the grammar is bad, it is in its error state."""
    from llguidance import LLMatcher, LLParserLimits

    # It recurses through every $ref and property, and running out of stack would end the process.
    limits, thread = LLParserLimits(verbose_errors=False), ThreadPoolExecutor(1)
    with _resizing:
        usual = threading.stack_size(COMPILER_STACK)
        try:
            compiled = thread.submit(LLMatcher, vocabulary, grammar, log_level=0, limits=limits)
        finally:
            threading.stack_size(usual)
    return compiled.result()


def _explain(error: str) -> str:
    """The one line of llguidance's message that names the cause."""
    lines = error.splitlines()
    cause = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    if cause.startswith("NoExtension"):
        return "no text matches it"
    if "coerce_one_of" in cause:
        return "the choices of a oneOf may overlap; use anyOf"
    return cause[:300]
