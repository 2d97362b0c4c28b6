"""Tables, as text and as HTML."""

from html import escape
from typing import NamedTuple


class Table(NamedTuple):
    rows: list[tuple[str, ...]]  # the first holds the headings
    align: str  # "<" or ">" for each column


def as_text(tables: list[Table], note: str | None) -> str:
    """All tables share their column widths, so that the figures line up down the page."""
    widths = [max(len(row[i]) for table in tables for row in table.rows if i < len(row)) for i in range(4)]
    lines = []
    for (headings, *rows), align in tables:
        rule = tuple("─" * width for width in widths)
        for cells in (headings, rule, *rows, ()):
            lines.append("  ".join(map("{:{}{}}".format, cells, align, widths)).rstrip())
    return "\n".join([*lines, note or ""]).rstrip()


def as_html(tables: list[Table], note: str | None) -> str:
    parts = []
    for rows, align in tables:
        parts.append("<table>")
        for number, row in enumerate(rows):
            tag = "td" if number else "th"
            sides = ("left" if side == "<" else "right" for side in align)
            cells = (f'<{tag} style="text-align: {s}">{escape(c)}</{tag}>' for c, s in zip(row, sides, strict=True))
            parts.append(f"<tr>{''.join(cells)}</tr>")
        parts.append("</table>")
    if note:
        parts.append(f"<p>{escape(note)}</p>")
    return "\n".join(parts)
