"""POST /v1/completions"""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from fastapi import APIRouter
from starlette.responses import Response

from glassgpt.api import Prompt
from glassgpt.decoding.request import TokenLogprob
from glassgpt.server.answer import Answer, Object
from glassgpt.server.bodies import CompletionBody
from glassgpt.server.errors import ApiError
from glassgpt.server.job import Update
from glassgpt.server.models import Served
from glassgpt.server.worker import Worker

router = APIRouter()


@router.post("/v1/completions")
async def complete(body: CompletionBody, workers: Served) -> Response:
    """Continue one prompt or many."""
    worker = workers.pick(body.model)
    if body.prompt == []:
        raise ApiError(400, 'prompt is an empty list; to start from nothing, send ""', "prompt")
    if body.best_of not in (None, 1, body.n):
        raise ApiError(400, "best_of must equal n; ask for n choices with logprobs, and pick among them", "best_of")
    is_batch = isinstance(body.prompt, list) and not isinstance(body.prompt[0], int)
    prompts = cast(Sequence[Prompt], body.prompt if is_batch else [body.prompt])
    return await Completion(worker, body).respond(prompts, body.max_tokens)


class Completion(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    default_max_tokens = 16

    def __init__(self, worker: Worker, body: CompletionBody) -> None:
        super().__init__(worker, body, body.echo, body.logprobs)
        self._offsets = defaultdict[int, Offsets](Offsets)

    def choice(self, update: Update) -> Object:
        request = self.requests[update.choice]
        prompt = request.tokens[: request.prompt_length] if update.new.start == 0 else []
        text = "".join(request.pieces[update.new])
        return {
            "index": update.choice,
            "text": self.tokenizer.decode(prompt) + text if self.echo else text,
            "logprobs": None if self.alternatives is None else self._logprobs(update, prompt),
            "finish_reason": update.finish_reason,
        }

    def _logprobs(self, update: Update, prompt: list[int]) -> Object:
        entries = self.new_logprobs(update)
        unscored = prompt[:1] if self.echo else []  # nothing comes before the first token
        tokens = unscored + [entry.id for entry in entries]
        offsets, spell = self._offsets[update.choice], self.tokenizer.token_bytes
        of_prompt = [offsets.add(spell(token)) for token in prompt]
        if prompt:
            offsets.end_text()
        of_prompt = of_prompt if self.echo else []
        return {
            "tokens": [self.label(token) for token in tokens],
            "token_logprobs": [None] * len(unscored) + [entry.logprob for entry in entries],
            "top_logprobs": [None] * len(unscored) + [self._top(entry) for entry in entries],
            "text_offset": of_prompt + [offsets.add(spell(token)) for token in tokens[len(of_prompt) :]],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        return {self.label(token): logprob for token, logprob in [*entry.top, (entry.id, entry.logprob)]}


class Offsets:
    """Counts characters from the start of the prompt. A token that is part of one has that character's offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._count = 0

    def add(self, data: bytes) -> int:
        self._count += len(self._decoder.decode(data[:1]))
        unfinished, _ = self._decoder.getstate()
        offset = self._count if unfinished or not data else self._count - 1
        self._count += len(self._decoder.decode(data[1:]))
        return offset

    def end_text(self) -> None:
        """The prompt and the completion are decoded apart, so no character spans the two."""
        self._count += len(self._decoder.decode(b"", final=True))
