"""POST /v1/completions"""

import codecs

from fastapi import APIRouter
from starlette.responses import Response

from glassgpt.decoding.request import TokenLogprob
from glassgpt.server.answer import Answer
from glassgpt.server.bodies import CompletionBody
from glassgpt.server.errors import ApiError
from glassgpt.server.job import Update
from glassgpt.server.models import Served
from glassgpt.server.responses import Object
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
    return await Completion(worker, body).respond(body.max_tokens)


class Completion(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_param = "prompt"
    default_max_tokens = 16

    def __init__(self, worker: Worker, body: CompletionBody) -> None:
        super().__init__(worker, body, body.prompts, body.echo, body.logprobs)
        self._offsets: dict[int, Offsets] = {}  # for each choice that has begun

    def length(self, prompt: str | list[int]) -> int:
        return len(prompt)

    def choice(self, update: Update) -> Object:
        text = "".join(self.streams[update.choice].pieces[update.new])
        return {
            "index": update.choice,
            "text": self._prompt_text(update.choice) + text if self.echo and update.is_first else text,
            "logprobs": None if self.alternatives is None else self._logprobs(update),
            "finish_reason": update.finish_reason,
        }

    def _prompt_text(self, choice: int) -> str:
        """What the client sent: decoding a text's ids need not give it back."""
        prompt = self.prompts[choice // self.body.n]
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)

    def _prompt_offsets(self, choice: int) -> list[int]:
        prompt = self.prompts[choice // self.body.n]
        if isinstance(prompt, str):
            starts = self.tokenizer.locate(prompt).offsets[:, 0].tolist()
        else:
            spelled = [self.tokenizer.token_bytes(token) for token in prompt]
            # Some tokenizers put a space before a text, which decoding takes off again.
            offsets = Offsets(len(self._prompt_text(choice)) - len(b"".join(spelled).decode(errors="replace")))
            starts = [max(0, offsets.add(data)) for data in spelled]
        added = len(self.streams[choice].prompt_ids) - len(starts)  # a beginning token
        return [0] * added + starts

    def _logprobs(self, update: Update) -> Object:
        entries = self.new_logprobs(update)
        if update.is_first:
            self._offsets[update.choice] = Offsets(len(self._prompt_text(update.choice)))
        echoed = self._prompt_offsets(update.choice) if self.echo and update.is_first else []
        unscored = self.streams[update.choice].prompt_ids[:1] if echoed else []  # nothing comes before the first token
        tokens = unscored + [entry.id for entry in entries]
        offsets, spell = self._offsets[update.choice], self.tokenizer.token_bytes
        return {
            "tokens": [self.label(token) for token in tokens],
            "token_logprobs": [None] * len(unscored) + [entry.logprob for entry in entries],
            "top_logprobs": [None] * len(unscored) + [self._top(entry) for entry in entries],
            "text_offset": echoed + [offsets.add(spell(token)) for token in tokens[len(echoed) :]],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        return {self.label(token): logprob for token, logprob in [*entry.top, (entry.id, entry.logprob)]}


class Offsets:
    """Counts characters from `start`. A token that is part of one has that character's offset."""

    def __init__(self, start: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._count = start

    def add(self, data: bytes) -> int:
        self._count += len(self._decoder.decode(data[:1]))
        unfinished, _ = self._decoder.getstate()
        offset = self._count if unfinished or not data else self._count - 1
        self._count += len(self._decoder.decode(data[1:]))
        return offset
