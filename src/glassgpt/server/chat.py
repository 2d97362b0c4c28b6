"""POST /v1/chat/completions, for models that have a chat template."""

import sys

from fastapi import APIRouter
from starlette.responses import Response

from glassgpt.server.answer import Answer
from glassgpt.server.bodies import ChatBody
from glassgpt.server.errors import ApiError
from glassgpt.server.job import Update
from glassgpt.server.models import Served
from glassgpt.server.responses import Object

router = APIRouter()

ROLE = {"role": "assistant", "content": ""}


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, workers: Served) -> Response:
    """Answer the last message."""
    worker = workers.pick(body.model)
    if worker.model.chat_template is None:
        message = f"{worker.name} is not a chat model, so it has no template; use /v1/completions"
        raise ApiError(400, message, "model", "no_template")
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ; send only one of them", "max_tokens")
    messages = [{"role": message.role, "content": message.text} for message in body.messages]
    answer = ChatCompletion(worker, body, [messages], False, body.top_logprobs if body.logprobs else None)
    return await answer.respond(limits.pop() if limits else None)


class ChatCompletion(Answer):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    prompt_param = "messages"
    default_max_tokens = sys.maxsize  # as many as fit the context

    def length(self, prompt: list[dict[str, str]]) -> int:
        return sum(len(message["content"]) for message in prompt)

    def choice(self, update: Update) -> Object:
        text = "".join(self.streams[update.choice].pieces[update.new])
        return {
            "index": update.choice,
            **({"delta": {"content": text}} if self.body.stream else {"message": {**ROLE, "content": text}}),
            "logprobs": None if self.alternatives is None else self._logprobs(update),
            "finish_reason": update.finish_reason,
        }

    def streamed_choices(self, update: Update) -> list[Object]:
        # The role comes alone: OpenAI's client counts the log-probabilities of a choice's first chunk twice.
        opening = {"index": update.choice, "delta": ROLE, "logprobs": None, "finish_reason": None}
        return [opening, self.choice(update)] if update.is_first else [self.choice(update)]

    def _logprobs(self, update: Update) -> Object:
        content = [
            {**self._token(entry.id, entry.logprob), "top_logprobs": [self._token(*other) for other in entry.top]}
            for entry in self.new_logprobs(update)
        ]
        return {"content": content}

    def _token(self, token: int, logprob: float) -> Object:
        return {"token": self.label(token), "logprob": logprob, "bytes": list(self.tokenizer.token_bytes(token))}
