"""From whatever a user gives as a prompt to the ids that a model reads."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

from glassgpt.checkpoint import Checkpoint
from glassgpt.errors import GlassGPTError
from glassgpt.template import ChatTemplate, Messages, chat_source, is_chat
from glassgpt.text.chunks import encode_pieces
from glassgpt.tokenizer import TextOrIds, check_ids

Prompt = TextOrIds | Messages


class Prompts:
    """A string gets the model's beginning token, messages get its template, and ids are read as they are."""

    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        self.tokenizer, self.vocab_size, self.context = checkpoint.tokenizer, checkpoint.config.vocab_size, context
        self._checkpoint = checkpoint

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        source = chat_source(self._checkpoint.chat_template, self._checkpoint.template, self.tokenizer)
        return None if source is None else ChatTemplate(source, self.tokenizer)

    def encode(self, prompt: Prompt) -> list[int]:
        """All of its ids, with nothing added to a string."""
        return [token for piece in self._pieces(prompt) for token in piece]

    def window(self, prompt: Prompt, bos: bool = False) -> tuple[list[int], int]:
        """The last ids that fit the context, and how many were cut. With `bos`, a start token comes first."""
        ids, total = list[int](), 0
        for piece in self._opened(prompt, bos):
            total += len(piece)
            ids += piece
            kept = min(max(self.tokenizer.kept(ids), bos), self.context - 1)
            del ids[kept : max(kept, len(ids) - self.context + kept)]
        return ids or self.encode([self.tokenizer.start_id]), total - len(ids)

    def front(self, text: Prompt, pad_to: int | None = None) -> tuple[list[int], int]:
        """The first ids that fit the context, which is what a classifier reads, and how many were cut."""
        ids, total, size = list[int](), 0, pad_to or self.context
        for piece in self._opened(text):
            ids, total = ids + piece[: size - len(ids)], total + len(piece)
        if not ids or (isinstance(text, str) and not text):  # an empty string may have got a beginning token
            raise GlassGPTError("an empty text cannot be classified")
        padding = self.encode([self.tokenizer.start_id]) * (pad_to - len(ids)) if pad_to else []
        return ids + padding, total - len(ids)

    def is_bare(self, prompt: Any) -> bool:
        """Whether this is a chat model and a plain string, which it would continue instead of answering."""
        with suppress(GlassGPTError):  # a broken template does not matter until it is used
            return isinstance(prompt, str) and bool(self.chat_template and not self.chat_template.has_worded(prompt))
        return False

    def _opened(self, prompt: Prompt, bos: bool = False) -> Iterator[list[int]]:
        pieces = self._pieces(prompt)
        first = next(pieces, [])
        if isinstance(prompt, str):
            first = self.tokenizer.begin(first)
        if bos and first[:1] != [self.tokenizer.start_id]:
            first = [self.tokenizer.start_id, *first]
        yield check_ids(first, self.vocab_size)
        yield from pieces

    def _pieces(self, prompt: Prompt) -> Iterator[list[int]]:
        if chat := is_chat(prompt):
            if self.chat_template is None:
                raise GlassGPTError("this model has no template to word messages with; give it plain text")
            prompt = self.chat_template.render_escaped(cast(Messages, prompt))
        elif isinstance(prompt, str):
            self.tokenizer.check_text(prompt)  # here, an error can give its place in the whole
        pieces = encode_pieces([prompt], self.tokenizer, escaped=chat) if isinstance(prompt, str) else [prompt]
        return (check_ids(piece, self.vocab_size) for piece in pieces)
