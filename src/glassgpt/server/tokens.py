"""The tokenizer routes, in the form that vLLM gave them and lm-eval expects."""

import threading

from fastapi import APIRouter
from starlette.responses import Response

from glassgpt.server.bodies import DetokenizeBody, TokenizeBody
from glassgpt.server.models import Served
from glassgpt.server.responses import Json
from glassgpt.text.chunks import split_text

router = APIRouter()
_tokenising = threading.Lock()  # one piece at a time: an unbroken text takes up to 500 bytes of memory a character

# Plain functions, which FastAPI runs on other threads: a long text must not hold up the streams.


@router.get("/tokenizer_info")
def tokenizer_info(workers: Served, model: str | None = None) -> Response:
    lm = workers.pick(model).model
    end = lm.tokenizer.token_text(lm.tokenizer.eos_ids[0]) if lm.tokenizer.eos_ids else None
    sizes = {"vocab_size": lm.config.vocab_size, "max_model_len": lm.config.context_length}
    return Json({"eos_token": end, "bos_token": end, "pad_token": None, **sizes})


@router.post("/tokenize")
def tokenize(body: TokenizeBody, workers: Served) -> Response:
    lm = workers.pick(body.model).model
    tokens = []
    for piece in split_text([body.prompt], lm.tokenizer):
        with _tokenising:
            tokens += lm.encode(piece)
    return Json({"tokens": tokens, "count": len(tokens), "max_model_len": lm.config.context_length})


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, workers: Served) -> Response:
    return Json({"prompt": workers.pick(body.model).model.tokenizer.decode(body.tokens)})
