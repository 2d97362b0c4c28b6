"""The tokenizer routes, in the form that vLLM gave them and lm-eval expects."""

from functools import partial

from fastapi import APIRouter
from starlette.responses import Response

from glassgpt.server.bodies import DetokenizeBody, TokenizeBody
from glassgpt.server.models import Served
from glassgpt.server.responses import Json
from glassgpt.server.threads import in_thread

router = APIRouter()


@router.get("/tokenizer_info")
async def tokenizer_info(workers: Served, model: str | None = None) -> Response:
    lm = workers.pick(model).model
    tokenizer = lm.tokenizer
    end = tokenizer.token_text(tokenizer.eos_ids[0]) if tokenizer.eos_ids else None
    start = tokenizer.token_text(tokenizer.start_id) if tokenizer.bos_ids or end else None
    sizes = {"vocab_size": lm.config.vocab_size, "max_model_len": lm.context}
    return Json({"eos_token": end, "bos_token": start, "pad_token": None, **sizes})


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, workers: Served) -> Response:
    lm = workers.pick(body.model).model
    tokens = await in_thread(partial(lm.encode, body.prompt), len(body.prompt))
    if body.add_special_tokens:
        tokens = lm.tokenizer.begin(tokens)
    return Json({"tokens": tokens, "count": len(tokens), "max_model_len": lm.context})


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, workers: Served) -> Response:
    tokenizer = workers.pick(body.model).model.tokenizer
    return Json({"prompt": await in_thread(partial(tokenizer.decode, body.tokens), len(body.tokens))})
