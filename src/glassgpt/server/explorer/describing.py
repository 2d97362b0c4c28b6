"""What the page is told about a model before any prompt."""

from hashlib import sha256

from glassgpt.api import Model
from glassgpt.backend import site_shapes
from glassgpt.errors import GlassGPTError
from glassgpt.server.responses import Object
from glassgpt.server.worker import Worker

EXAMPLES = [
    "When Mary and John went to the store, John gave a drink to",
    "The Eiffel Tower is in the city of",
    "Every effort moves you",
    "one, two, three, four,",
]


def describe(worker: Worker) -> Object:
    lm, config = worker.model, worker.model.config
    inside = {
        "parameters": config.parameter_count,
        "layers": config.n_layers,
        "heads": config.n_heads,
        "width": config.emb_dim,
        "sites": list(site_shapes(config)),
    }
    return {
        "name": worker.name,
        "stamp": stamp(lm),
        "context": lm.context,
        "chat": worker.can_chat,
        "examples": [text for text in EXAMPLES if can_read(lm, text)],
        "inside": None if lm.checkpoint.difference else inside,  # a user's own module shows its logits only
    }


def stamp(lm: Model) -> str:
    """Changes with the weights, the precision, the tokenizer or a template. Replicas of one model agree on it."""
    checkpoint = lm.checkpoint
    facts = lm.config, lm.context, checkpoint.template, checkpoint.chat_template, lm.tokenizer.inner.to_str()
    logits = lm.logits(list(range(min(3, lm.config.vocab_size, lm.context))))
    return sha256(repr(facts).encode() + logits.tobytes()).hexdigest()[:16]


def can_read(lm: Model, text: str) -> bool:
    try:
        lm.encode(text)
    except GlassGPTError:
        return False
    return True
