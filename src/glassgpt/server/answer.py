"""What completions and chat share: from a body to streams, and from their tokens to a response."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from time import time
from typing import Any, NamedTuple

from starlette.responses import Response

from glassgpt.decoding.request import TokenLogprob
from glassgpt.decoding.sampling import Sampling
from glassgpt.results import Stream
from glassgpt.server.bodies import MAX_SEQUENCES, GenerationBody
from glassgpt.server.errors import ApiError
from glassgpt.server.exchange import response_share
from glassgpt.server.job import Update
from glassgpt.server.responses import EventStream, Json, Object, encode
from glassgpt.server.threads import in_thread
from glassgpt.server.worker import Worker
from glassgpt.tokenizer import Tokenizer

MAX_TOKENS = 2**22  # read and written, in one request
MAX_LOGPROBS = 1_000_000  # in one response
LONGEST_TOKEN = 128  # characters; a text with more for each token of the context is refused without being tokenised
# About how many bytes each takes, from its request's start until its JSON has been sent.
SEQUENCE_BYTES, TOKEN_BYTES, SCORED_TOKEN_BYTES, LOGPROB_BYTES = 3000, 80, 250, 200


class Fitted(NamedTuple):
    """A prompt's ids, and settings with which it fits the context."""

    ids: list[int]
    sampling: Sampling


def label(tokenizer: Tokenizer, token: int) -> str:
    """A token's text or, where it is part of a character, its bytes. Replacement characters would collide."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Answer(ABC):
    """The answer to one body. Choice `i` belongs to prompt `i // n`."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    prompt_param: str
    default_max_tokens: int

    def __init__(
        self, worker: Worker, body: GenerationBody, prompts: Sequence[Any], echo: bool, alternatives: int | None
    ) -> None:
        self.worker, self.body, self.prompts, self.echo, self.alternatives = worker, body, prompts, echo, alternatives
        self.model, self.tokenizer = worker.model, worker.model.tokenizer
        self.label = cache(partial(label, self.tokenizer))
        self.streams: list[Stream] = []
        self.head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time()),
            "model": worker.name,
        }

    @abstractmethod
    def length(self, prompt: Any) -> int:
        """A prompt's characters or ids."""

    @abstractmethod
    def choice(self, update: Update) -> Object:
        """An entry of `choices`. A whole choice is one update that holds everything."""

    def streamed_choices(self, update: Update) -> list[Object]:
        """Each becomes a chunk."""
        return [self.choice(update)]

    async def respond(self, max_tokens: int | None) -> Response:
        count, n = len(self.prompts), self.body.n
        if count * n > MAX_SEQUENCES:
            message = f"prompts × n may be {MAX_SEQUENCES:,}, not {count:,} × {n}; send several requests"
            raise ApiError(400, message, self.prompt_param)
        self.worker.check_room(count * n)  # before the work of tokenising
        fitted = await in_thread(partial(self._fit_prompts, max_tokens), sum(map(self.length, self.prompts)))
        tokens, memory = self._measure(fitted)
        await response_share.get().reserve(memory)
        self.streams = await in_thread(partial(self._prepare, fitted), tokens)
        if self.body.stream:
            return EventStream(self._chunks())
        with self.worker.submit(self.streams, streamed=False) as job:
            async for _ in job:
                pass
        return await in_thread(self._whole, memory // TOKEN_BYTES)

    def new_logprobs(self, update: Update) -> list[TokenLogprob]:
        """An update's share of its stream's log-probabilities. With echo, the first update has the prompt's."""
        stream = self.streams[update.choice]
        scored = len(stream.prompt_ids) - 1 if self.echo else 0
        start = 0 if update.is_first else scored + update.new.start
        return stream.logprobs[start : scored + update.new.stop]

    def _fit_prompts(self, max_tokens: int | None) -> list[Fitted]:
        asked = self.body.sampling(self.default_max_tokens if max_tokens is None else max_tokens)
        fit = cache(partial(self._fit, asked, may_shorten=max_tokens is None))  # a long logit_bias is slow to check
        fitted = []
        for prompt in self.prompts:
            if self.length(prompt) > LONGEST_TOKEN * self.model.context:
                detail = f"the prompt has {self.length(prompt):,} characters or ids; shorten it"
                raise self._too_long(detail, self.prompt_param)
            ids, dropped = self.model.window(prompt)
            fitted.append(Fitted(ids, fit(len(ids) + dropped)))
        return fitted

    def _fit(self, sampling: Sampling, length: int, may_shorten: bool) -> Sampling:
        context = self.model.context
        if length + sampling.max_tokens <= context:
            return sampling
        if may_shorten and length < context:
            return replace(sampling, max_tokens=context - length)
        new = 1 if may_shorten else sampling.max_tokens
        needs = f"the request needs {length:,} for the prompt and {new:,} for the completion"
        param = self.prompt_param if length >= context else "max_tokens"
        raise self._too_long(f"{needs}; shorten the prompt or lower max_tokens", param)

    def _too_long(self, detail: str, param: str) -> ApiError:
        limit = f"this model's maximum context length is {self.model.context:,} tokens"
        return ApiError(400, f"{limit}, and {detail}", param, "context_length_exceeded")

    def _measure(self, fitted: list[Fitted]) -> tuple[int, int]:
        """The most tokens that the request can come to, and the most memory."""
        n = self.body.n
        read, written = n * sum(len(one.ids) for one in fitted), n * sum(one.sampling.max_tokens for one in fitted)
        scored = logprobs = 0
        if self.alternatives is not None:
            scored = read + written if self.echo else written
            logprobs = scored * (self.alternatives + 1)
        if read + written > MAX_TOKENS:
            message = f"a request may read and write {MAX_TOKENS:,} tokens; lower max_tokens, or send several requests"
            raise ApiError(400, message, "max_tokens")
        if logprobs > MAX_LOGPROBS:
            message = f"a response may hold {MAX_LOGPROBS:,} log-probabilities; lower max_tokens, or send several"
            raise ApiError(400, message, "logprobs")
        memory = n * len(fitted) * SEQUENCE_BYTES + (read + written) * TOKEN_BYTES
        return read + written, memory + scored * SCORED_TOKEN_BYTES + logprobs * LOGPROB_BYTES

    def _prepare(self, fitted: list[Fitted]) -> list[Stream]:
        score_from = 1 if self.echo and self.alternatives is not None else None
        return [
            self.model.prepare(ids, sampling, score_from=score_from, alternatives=self.alternatives, choice=i)
            for ids, sampling in fitted
            for i in range(self.body.n)
        ]

    def _whole(self) -> Response:
        """Encoded a choice at a time: as Python objects, log-probabilities take several times the room."""
        updates = (Update(i, slice(0, len(s.pieces)), s.finish_reason) for i, s in enumerate(self.streams))
        choices = b",".join(encode(self.choice(update)) for update in updates)
        data = b'%b,"choices":[%b],"usage":%b}' % (encode(self.head)[:-1], choices, encode(self._usage()))
        return Response(data, media_type=Json.media_type)

    async def _chunks(self) -> AsyncGenerator[Iterable[Object], None]:
        with_usage = self.body.stream_options.include_usage
        head = {**self.head, "usage": None} if with_usage else self.head

        def chunks(updates: list[Update]) -> Iterator[Object]:
            return ({**head, "choices": [choice]} for update in updates for choice in self.streamed_choices(update))

        with self.worker.submit(self.streams) as job:
            async for updates in job:
                yield chunks(updates)
        if with_usage:
            yield [{**head, "choices": [], "usage": self._usage()}]

    def _usage(self) -> Object:
        read = sum(len(stream.prompt_ids) for stream in self.streams[:: self.body.n])
        written = sum(len(stream.pieces) for stream in self.streams)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
