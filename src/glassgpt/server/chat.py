"""POST /v1/chat/completions, for models that were fine-tuned on instructions."""

import sys
from collections.abc import Mapping, Sequence
from itertools import groupby

from fastapi import APIRouter
from starlette.responses import Response

from glassgpt.server.answer import Answer, Object
from glassgpt.server.bodies import ChatBody, Message
from glassgpt.server.errors import ApiError
from glassgpt.server.job import Update
from glassgpt.server.models import Served
from glassgpt.template import apply_template

router = APIRouter()

ROLE = {"role": "assistant", "content": ""}


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, workers: Served) -> Response:
    """Answer the last message."""
    worker = workers.pick(body.model)
    template = worker.model.checkpoint.template
    if template is None:
        message = f"{worker.name} was not fine-tuned on instructions, so it has no template; use /v1/completions"
        raise ApiError(400, message, "model", "no_template")
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    prompt = word_conversation(template, body.messages)
    answer = ChatCompletion(worker, body, echo=False, alternatives=body.top_logprobs if body.logprobs else None)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    return await answer.respond([prompt], limit)


def word_conversation(template: Mapping[str, str], messages: Sequence[Message]) -> str:
    """The system text, then each user turn in the template and followed by its reply, with blank lines between."""
    turns = [message for message in messages if message.role in ("user", "assistant")]
    if not turns or turns[-1].role != "user":
        raise ApiError(400, "the conversation must end with a message from the user", "messages")
    prompt = "".join(f"{m.text}\n\n" for m in messages if m.role in ("system", "developer") and m.text)
    for role, run in groupby(turns, key=lambda message: message.role):
        text = "\n\n".join(message.text for message in run)
        prompt += apply_template(template, text) if role == "user" else f"{text}\n\n"
    return prompt


class ChatCompletion(Answer):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    default_max_tokens = sys.maxsize  # as many as fit the context

    def choice(self, update: Update) -> Object:
        text = "".join(self.requests[update.choice].pieces[update.new])
        return {
            "index": update.choice,
            **({"delta": {"content": text}} if self.body.stream else {"message": {**ROLE, "content": text}}),
            "logprobs": None if self.alternatives is None else self._logprobs(update),
            "finish_reason": update.finish_reason,
        }

    def streamed_choices(self, update: Update) -> list[Object]:
        # The role comes alone: OpenAI's client counts the log-probabilities of a choice's first chunk twice.
        opening = {"index": update.choice, "delta": ROLE, "logprobs": None, "finish_reason": None}
        return [opening, self.choice(update)] if update.new.start == 0 else [self.choice(update)]

    def _logprobs(self, update: Update) -> Object:
        content = [
            {**self._token(entry.id, entry.logprob), "top_logprobs": [self._token(*other) for other in entry.top]}
            for entry in self.new_logprobs(update)
        ]
        return {"content": content}

    def _token(self, token: int, logprob: float) -> Object:
        return {"token": self.label(token), "logprob": logprob, "bytes": list(self.tokenizer.token_bytes(token))}
