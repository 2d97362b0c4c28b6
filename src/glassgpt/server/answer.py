"""What completions and chat share: from a body to requests, and from their tokens to a response."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import cache, partial
from random import Random
from time import time
from typing import Any

from starlette.responses import Response

from glassgpt.api import Prompt
from glassgpt.decoding.request import Request, TokenLogprob
from glassgpt.decoding.sampling import Sampling
from glassgpt.server.bodies import MAX_SEQUENCES, GenerationBody
from glassgpt.server.errors import ApiError
from glassgpt.server.job import Update
from glassgpt.server.responses import EventStream, Json
from glassgpt.server.worker import Worker

MAX_LOGPROBS = 1_000_000  # in one response; each takes about 250 bytes of memory
LONGEST_TOKEN = 128  # characters, in GPT-2; by it a text far too long is refused without being tokenised
Object = dict[str, Any]


class Answer(ABC):
    """The answer to one body. Choice `i` belongs to prompt `i // n`."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    default_max_tokens: int

    def __init__(self, worker: Worker, body: GenerationBody, echo: bool, alternatives: int | None) -> None:
        self.worker, self.body, self.echo, self.alternatives = worker, body, echo, alternatives
        self.tokenizer = worker.model.tokenizer
        self.requests: list[Request] = []
        self.head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time()),
            "model": worker.name,
        }

    @abstractmethod
    def choice(self, update: Update) -> Object:
        """An entry of `choices`. A whole choice is one update that holds everything."""

    def streamed_choices(self, update: Update) -> list[Object]:
        """Each becomes a chunk."""
        return [self.choice(update)]

    async def respond(self, prompts: Sequence[Prompt], max_tokens: int | None) -> Response:
        self.worker.check_room()  # before the work of tokenising
        await asyncio.to_thread(self._prepare, prompts, max_tokens)
        if self.body.stream:
            return EventStream(self._chunks())
        with self.worker.submit(self.requests, streamed=False) as job:
            async for _ in job:
                pass
        return self._whole() if self.alternatives is None else await asyncio.to_thread(self._whole)

    def new_logprobs(self, update: Update) -> list[TokenLogprob]:
        """An update's share of the request's log-probabilities. With echo, the first update has the prompt's."""
        request = self.requests[update.choice]
        scored = request.prompt_length - request.score_from
        return request.logprobs[update.new.start and scored + update.new.start : scored + update.new.stop]

    def _prepare(self, prompts: Sequence[Prompt], max_tokens: int | None) -> None:
        model, n = self.worker.model, self.body.n
        if len(prompts) * n > MAX_SEQUENCES:
            message = f"prompts × n may be {MAX_SEQUENCES:,}, not {len(prompts):,} × {n}; send several requests"
            raise ApiError(400, message, "prompt")
        asked = self.body.sampling(self.default_max_tokens if max_tokens is None else max_tokens)
        model.request([0], asked)  # checks logit_bias against the vocabulary, once for all
        score_from = 1 if self.echo and self.alternatives is not None else None
        fit = cache(partial(self._fit, asked, may_shorten=max_tokens is None))  # a long logit_bias is slow to check
        logprobs = 0
        for prompt in prompts:
            if isinstance(prompt, str) and len(prompt) > LONGEST_TOKEN * model.config.context_length:
                raise self._too_long(f"the prompt has {len(prompt):,} characters; shorten it", "prompt")
            ids, dropped = model.window(prompt)
            sampling = fit(len(ids) + dropped)
            if self.alternatives is not None:
                logprobs += n * (self.echo * len(ids) + sampling.max_tokens) * (self.alternatives + 1)
            if logprobs > MAX_LOGPROBS:
                message = f"a response may hold {MAX_LOGPROBS:,} log-probabilities; send several requests"
                raise ApiError(400, message, "logprobs")
            for i in range(n):
                request = Request(ids, sampling, self.tokenizer, score_from=score_from, alternatives=self.alternatives)
                if i:  # not seed + i, which would repeat the choices of the next seed
                    request.seed = Random(f"{request.seed} {i}").getrandbits(64)
                self.requests.append(request)

    def _fit(self, sampling: Sampling, length: int, may_shorten: bool) -> Sampling:
        context = self.worker.model.config.context_length
        if length + sampling.max_tokens <= context:
            return sampling
        if may_shorten and length < context:
            return replace(sampling, max_tokens=context - length)
        new = 1 if may_shorten else sampling.max_tokens
        needs = f"the request needs {length:,} for the prompt and {new:,} for the completion"
        param = "prompt" if length >= context else "max_tokens"
        raise self._too_long(f"{needs}; shorten the prompt or lower max_tokens", param)

    def _too_long(self, detail: str, param: str) -> ApiError:
        limit = f"this model's maximum context length is {self.worker.model.config.context_length:,} tokens"
        return ApiError(400, f"{limit}, and {detail}", param, "context_length_exceeded")

    def _whole(self) -> Response:
        updates = [Update(i, slice(0, len(r.pieces)), r.finish_reason) for i, r in enumerate(self.requests)]
        return Json({**self.head, "choices": [self.choice(update) for update in updates], "usage": self._usage()})

    async def _chunks(self) -> AsyncGenerator[list[Object], None]:
        with_usage = self.body.stream_options.include_usage
        head = {**self.head, "usage": None} if with_usage else self.head
        with self.worker.submit(self.requests) as job:
            async for updates in job:
                yield [{**head, "choices": [choice]} for update in updates for choice in self.streamed_choices(update)]
        if with_usage:
            yield [{**head, "choices": [], "usage": self._usage()}]

    def _usage(self) -> Object:
        read = sum(request.prompt_length for request in self.requests[:: self.body.n])
        written = sum(len(request.pieces) for request in self.requests)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def label(self, token: int) -> str:
        """A token's text or, where it is part of a character, its bytes. Replacement characters would collide."""
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
