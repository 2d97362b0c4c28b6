"""Figures for inspections and sweeps. They use no global pyplot state, and a notebook shows each once."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from glassgpt.backend import Floats
from glassgpt.inspection.labels import labels, lens_rows

COLOURS = "Blues"
MOST_LABELS = 48  # with more tokens than this, an axis shows positions
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 8}  # a token such as "$^$" is no formula


class Plot(Figure):
    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def attention(tokens: Sequence[str], heads: Sequence[tuple[int, int]], weights: Floats) -> Figure:
    columns = math.ceil(math.sqrt(len(heads)))
    rows = math.ceil(len(heads) / columns)
    labelled = len(tokens) <= (MOST_LABELS if len(heads) == 1 else MOST_LABELS // 3)
    side = 6 if len(heads) == 1 else 2.4
    figure = Plot((columns * side + 1.5, rows * side + 0.7), layout="compressed")
    future = ~np.tri(len(tokens), dtype=bool)
    for i, ((layer, head), matrix) in enumerate(zip(heads, weights, strict=True)):
        axes = figure.add_subplot(rows, columns, i + 1)
        image = axes.imshow(np.ma.array(matrix, mask=future), cmap=COLOURS, vmin=0, vmax=1)
        axes.set_title(f"layer {layer}, head {head}", fontsize=10)
        if labelled:
            axes.set_xticks(range(len(tokens)), labels(tokens), rotation=90, **PLAIN)
            axes.set_yticks(range(len(tokens)), labels(tokens), **PLAIN)
        axes.tick_params(labelleft=i % columns == 0, labelbottom=i + columns >= len(heads))
    figure.supylabel("this token", fontsize=10)
    figure.supxlabel("attends to", fontsize=10)
    figure.colorbar(image, ax=figure.axes, format=PercentFormatter(1), shrink=0.6)
    return figure


def lens(tokens: Sequence[str], guesses: Sequence[Sequence[str]], probabilities: Floats) -> Figure:
    figure = Plot((len(tokens) * 0.95 + 2.2, len(guesses) * 0.32 + 1.1), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(probabilities, cmap=COLOURS, vmin=0, vmax=1, aspect="auto", origin="lower")
    for y, row in enumerate(guesses):
        for x, guess in enumerate(labels(row)):
            colour = "white" if probabilities[y, x] > 0.6 else "black"
            axes.text(x, y, guess, ha="center", va="center", color=colour, **PLAIN)
    axes.set_xticks(range(len(tokens)), labels(tokens), **PLAIN)
    axes.set_yticks(range(len(guesses)), lens_rows(len(guesses)), fontsize=8)
    axes.set(title="The likeliest next token, layer by layer", xlabel="after this token")
    figure.colorbar(image, format=PercentFormatter(1))
    return figure


def bars(tokens: Sequence[str], probabilities: Floats) -> Figure:
    figure = Plot((6, len(tokens) * 0.3 + 1), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(tokens)), probabilities, color="#3182bd"), fmt="{:.1%}", padding=3, fontsize=8)
    axes.set_yticks(range(len(tokens)), labels(tokens, 24), **PLAIN)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.set_title("The next token")
    return figure


def signed_map(values: np.ndarray, layers: Sequence[int], columns: Sequence[str], axis: str, title: str) -> Figure:
    """Layers down and `columns` across, blue above zero and red below."""
    size = min(max(len(columns) * 0.4 + 2.2, 6.5), 16), min(len(layers) * 0.3 + 2, 12)
    figure = Plot(size, layout="constrained")
    axes = figure.subplots()
    reach = float(np.abs(values).max()) or 1
    figure.colorbar(axes.imshow(values, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto"), label="logits")
    if len(columns) <= MOST_LABELS:
        axes.set_xticks(range(len(columns)), labels(columns), rotation=90 if axis == "position" else 0, **PLAIN)
    axes.set_yticks(range(len(layers)), [str(layer) for layer in layers], **PLAIN)
    axes.set(xlabel=axis, ylabel="layer")
    axes.set_title(title, **PLAIN).set_fontsize(10)
    return figure
