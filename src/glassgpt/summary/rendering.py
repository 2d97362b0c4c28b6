"""A summary's tables, as text and as HTML."""

from html import escape
from typing import TYPE_CHECKING, NamedTuple

from rich.filesize import decimal

from glassgpt.summary.counts import Count
from glassgpt.summary.stages import AXES, axis_sizes, product

if TYPE_CHECKING:
    from glassgpt.summary import Summary


class Table(NamedTuple):
    rows: list[tuple[str, ...]]  # the first holds the headings
    align: str  # "<" or ">" for each column


def tables(summary: "Summary") -> list[Table]:
    parameters, costs = summary.parameters, summary.costs

    def row(name: str, part: Count) -> tuple[str, ...]:
        return name, part.arithmetic, f"{part.count:,}"

    def share(name: str, part: Count, whole: int) -> tuple[str, ...]:
        return *row(name, part), f"{part.count / whole:.1%}"

    sizes = axis_sizes(summary.config, summary.batch_size, summary.tokens)
    axes = [(meaning, axis, f"{sizes[axis]:,}") for axis, meaning in AXES.items()]
    stages = [(name, stage.axes, product(stage.shape)) for name, stage in summary.stages.items()]

    one_block = sum(part.count for part in parameters.block.values())
    block = [share(name, part, one_block) for name, part in parameters.block.items()]
    block.append(("one block", "", f"{one_block:,}", ""))
    model = [share(name, part, parameters.total) for name, part in parameters.components.items()]
    tied, untied = ("total, tied head", parameters.tied), ("total, untied head", parameters.untied)
    own, other = (tied, untied) if summary.config.tie_weights else (untied, tied)
    model += [(own[0], "this model", f"{own[1]:,}", ""), (other[0], "for comparison", f"{other[1]:,}", "")]

    stored = {"weights": costs.weight_bytes, "key-value cache": costs.cache_bytes}
    memory = [(name, part.arithmetic, decimal(part.count)) for name, part in stored.items()]
    flops = [
        row("blocks' matrices + head", costs.matrix_flops),
        row(f"attention at token {summary.tokens:,}", costs.attention_flops),
        ("total", "", f"{costs.matrix_flops.count + costs.attention_flops.count:,}"),
    ]
    return [
        Table([("Size", "Axis", "Value"), *axes], "<<>"),
        Table([("Stage", "Axes", "Shape"), *stages], "<<>"),
        Table([("Parameters of a block", "Arithmetic", "Count", "Share"), *block], "<<>>"),
        Table([("Parameters of the model", "Arithmetic", "Count", "Share"), *model], "<<>>"),
        Table([("Memory in float32", "Arithmetic", "Size"), *memory], "<<>"),
        Table([("FLOPs per token", "Arithmetic", "Count"), *flops], "<<>"),
    ]


def as_text(summary: "Summary") -> str:
    """All tables share their column widths, so that the figures line up down the page."""
    found = tables(summary)
    widths = [max(len(row[i]) for table in found for row in table.rows if i < len(row)) for i in range(4)]
    lines = []
    for (headings, *rows), align in found:
        rule = tuple("─" * width for width in widths)
        for cells in (headings, rule, *rows, ()):
            lines.append("  ".join(map("{:{}{}}".format, cells, align, widths)).rstrip())
    return "\n".join(lines[:-1])


def as_html(summary: "Summary") -> str:
    parts = []
    for rows, align in tables(summary):
        parts.append("<table>")
        for number, row in enumerate(rows):
            tag = "td" if number else "th"
            sides = ("left" if side == "<" else "right" for side in align)
            cells = (f'<{tag} style="text-align: {s}">{escape(c)}</{tag}>' for c, s in zip(row, sides, strict=True))
            parts.append(f"<tr>{''.join(cells)}</tr>")
        parts.append("</table>")
    return "\n".join(parts)
