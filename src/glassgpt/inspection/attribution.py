"""Direct logit attribution: a logit, split among everything that wrote to the residual stream.

The last hidden state is a sum. Once the final norm's divisor is known, the way from there to a logit is linear, so each
term of the sum has its own share of the logit.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from glassgpt import display
from glassgpt.checkpoint import Checkpoint
from glassgpt.config import in_block
from glassgpt.decoding.sampling import Doubles
from glassgpt.edits import layers_of
from glassgpt.inspection.drawing import plots
from glassgpt.inspection.labels import logit_of
from glassgpt.inspection.tracer import EditedPrompt, Recording, Tracer, read_only

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Attribution:
    answer: str
    minus: str | None
    total: float  # the model's own logit, or difference of two
    embeddings: float
    heads: Doubles = field(repr=False)  # [L, H]
    feed_forward: Doubles = field(repr=False)  # [L]
    biases: float  # those of the attention outputs, the final norm and the head, which no prompt changes
    edits: float  # what edits wrote straight to the residual stream or an attention output

    @property
    def parts(self) -> dict[str, float]:
        """Every part by name, the largest in size first."""
        parts = {"embeddings": self.embeddings, "biases": self.biases, "edits": self.edits}
        parts |= {f"head {layer}.{head}": float(value) for (layer, head), value in np.ndenumerate(self.heads)}
        parts |= {f"feed-forward {layer}": float(value) for layer, value in enumerate(self.feed_forward)}
        return dict(sorted(parts.items(), key=lambda part: -abs(part[1])))

    @property
    def rounding(self) -> float:
        """What the parts fall short of the total by: next to nothing in float32, and more at a lower precision."""
        return self.total - sum(self.parts.values())

    def plot(self) -> "Figure":
        """A map of the heads, with each layer's feed-forward part beside them."""
        values, columns, title = self._map()
        return plots().signed_map(values, range(len(values)), columns, "head, and the feed-forward layer", title)

    def _repr_html_(self) -> str:
        values, columns, title = self._map()
        return display.heat_map(values, [f"layer {layer}" for layer in range(len(values))], columns, title)

    def _map(self) -> tuple[Doubles, list[str], str]:
        title = f"What each part adds to {logit_of(self.answer, self.minus)}, which is {self.total:.2f}"
        return np.column_stack([self.heads, self.feed_forward]), [*map(str, range(self.heads.shape[1])), "ff"], title


def attribute(tracer: Tracer, prompt: EditedPrompt, position: int, contrast: list[tuple[int, int]]) -> Attribution:
    config, checkpoint = tracer.config, tracer.checkpoint

    def record(*sites: str) -> list[Recording]:
        return [Recording(config, site, layers_of(site, config), range(position, position + 1)) for site in sites]

    unedited = record("residual", "attention_output")
    edited = record("residual", "attention_output", "heads", "feed_forward_output")
    before, after = ([hook for made in recordings for hook in made.hooks] for recordings in (unedited, edited))
    tracer.read([(prompt.ids[: position + 1], [*before, *prompt.edits, *after])])
    plain_stream, plain_attention, stream, attention, heads, feed_forward = (
        made.array[:, 0].astype(np.float64) for made in (*unedited, *edited)
    )

    direction, biases = _direction(checkpoint, stream[-1], contrast)
    [out_proj] = config.matrices["out_proj"].parts
    by_head = np.empty(heads.shape[:2])
    for layer, mixed in enumerate(heads):
        name = in_block(layer, out_proj)
        read = direction.astype(np.float32) @ checkpoint.array(f"{name}.weight")
        by_head[layer] = (mixed * read.reshape(mixed.shape)).sum(axis=1)
        biases += float(direction @ checkpoint.array_or_zeros(f"{name}.bias", config.emb_dim))

    written = (stream - plain_stream).sum(axis=0) + (attention - plain_attention).sum(axis=0)
    [logits] = tracer.read_out(stream[-1:].astype(np.float32))
    return Attribution(
        *tracer.describe(contrast),
        total=sum(sign * float(logits[output]) for output, sign in contrast),
        embeddings=float(plain_stream[0] @ direction),
        heads=read_only(by_head),
        feed_forward=read_only(feed_forward @ direction),
        biases=biases,
        edits=float(written @ direction),
    )


def _direction(checkpoint: Checkpoint, last: Doubles, contrast: list[tuple[int, int]]) -> tuple[Doubles, float]:
    """The vector and the constant that make the logit `last @ vector + constant`."""
    config = checkpoint.config
    norm, [head] = config.final_norm.name, config.head.parts
    table = checkpoint.tensors[config.head_weight]
    head_bias = checkpoint.array_or_zeros(f"{head}.bias", config.output_size)
    row, constant = np.zeros(config.emb_dim), 0.0
    for output, sign in contrast:
        row += sign * table.rows(output, output + 1).read()[0].astype(np.float64)
        constant += sign * float(head_bias[output])
    constant += float(row @ checkpoint.array_or_zeros(f"{norm}.shift", config.emb_dim))
    direction = row * checkpoint.array(f"{norm}.scale")
    if config.norm == "layer":  # taking the mean from every term is the same as taking it from the direction
        direction, last = direction - direction.mean(), last - last.mean()
    return direction / np.sqrt(np.mean(last**2) + config.norm_eps), constant
