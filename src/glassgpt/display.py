"""HTML for notebooks: bars, coloured text and maps. It has no script, and suits a light or a dark theme."""

import html
import math
import unicodedata
from collections.abc import Sequence

import numpy as np

MAX_BARS, MAX_TOKENS, MAX_COLUMNS = 100, 2000, 48  # more would swell a notebook, and not be read

WARM, COOL = "230,97,1", "49,130,189"
_CODE = "font-family:ui-monospace,monospace;white-space:pre;unicode-bidi:isolate"
_CELL = "padding:2px 6px;border:0;text-align:right;white-space:nowrap"
_ROW = '<tr style="background:none">'


def bars(labels: Sequence[str], probabilities: Sequence[float], rest: str = "") -> str:
    """A bar for each label. With `rest`, a last one of that name holds the probability that is left."""
    rows = [(_token(label), share, COOL) for label, share in zip(labels[:MAX_BARS], probabilities, strict=False)]
    if rest:
        rows.append((_text(rest), max(0.0, 1 - sum(probabilities)), "128,128,128"))
    largest = max((share for _, share, _ in rows), default=0) or 1
    lines = (
        f'{_ROW}<td style="{_CELL}">{label}</td><td style="{_CELL}">{percent(share)}</td><td style="{_CELL}">'
        f'<div style="height:1em;width:{16 * share / largest:.2f}em;background:rgb({colour})"></div></td></tr>'
        for label, share, colour in rows
    )
    return _frame(_table("".join(lines)), _left_out(len(labels), MAX_BARS, "first", "rows"))


def coloured_text(tokens: Sequence[str], surprisals: Sequence[float] | np.ndarray, caption: str) -> str:
    """Text that is darker where it is more surprising. Hovering over a token shows its bits."""
    spans = []
    for token, bits in zip(tokens[:MAX_TOKENS], surprisals, strict=False):
        title, shade = ("not scored", 0.0) if math.isnan(bits) else (f"{bits:.2f} bits", min(1.0, bits / 20))
        text = "↵\n".join(map(_text, token.split("\n")))
        spans.append(f'<span title="{title}" style="{_fill(WARM, shade)}">{text}</span>')
    body = f'<div style="{_CODE};white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.7">{"".join(spans)}</div>'
    return _frame(body, caption, _left_out(len(tokens), MAX_TOKENS, "first", "tokens"))


def heat_map(
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    caption: str,
    *,
    cells: Sequence[Sequence[str]] | None = None,
    middle: float = 0.0,
    reach: float | None = None,
) -> str:
    """A table of values [rows, columns]: blue above `middle` and orange below, at full strength `reach` from it.

    A cell shows its value or, with `cells`, that token.
    """
    reach = reach or float(np.abs(values - middle).max(initial=0)) or 1.0
    shown = range(max(0, len(columns) - MAX_COLUMNS), len(columns))
    heads = "".join(f'<th style="{_CELL}">{_token(columns[j])}</th>' for j in shown)
    lines = [f'{_ROW}<th style="{_CELL}"></th>{heads}</tr>']
    for i, name in enumerate(rows):
        lines.append(f'{_ROW}<th style="{_CELL}">{_text(name)}</th>')
        for j in shown:
            value = float(values[i, j])
            fill = _fill(COOL if value > middle else WARM, min(1.0, abs(value - middle) / reach))
            text = f"{value:z.2f}" if cells is None else _token(cells[i][j])
            lines.append(f'<td title="{value:.4g}" style="{_CELL};{fill}">{text}</td>')
        lines.append("</tr>")
    return _frame(_table("".join(lines)), caption, _left_out(len(columns), MAX_COLUMNS, "last", "columns"))


def page(url: str) -> str:
    """A page of a local server in a frame, and a link for the notebooks that cannot show it."""
    address = html.escape(url)
    return (
        f'<a href="{address}" target="_blank" rel="noopener">{address}</a>'
        f'<iframe src="{address}" title="Explorer" style="width:100%;height:900px;border:0"></iframe>'
    )


def percent(share: float) -> str:
    """To a tenth of a percent or, for a share that would then read as none, to two digits."""
    return f"{share:.1%}" if share >= 0.001 or not share else f"{100 * share:.2g}%"


def _text(text: str) -> str:
    """Characters that would hide or reorder others are spelled out, and no two dollar signs can pair up as TeX."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    plain = (ascii(c)[1:-1] if unicodedata.category(c) in hidden and c not in "\u200c\u200d" else c for c in text)
    return html.escape("".join(plain)).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def _token(token: str) -> str:
    """On one line, with its outer spaces made visible."""
    rest = token.lstrip(" ")
    spaces = len(token) - len(rest), len(rest) - len(rest.rstrip(" "))
    before, after = (f'<span style="opacity:.45">{"·" * count}</span>' if count else "" for count in spaces)
    return f'<span style="{_CODE}">{before}{_text(token.strip(" "))}{after}</span>'


def _fill(colour: str, strength: float) -> str:
    return f"background:rgba({colour},{0.75 * strength:.2f})"


def _table(rows: str) -> str:
    return f'<table style="border-collapse:collapse;table-layout:auto;margin:0">{rows}</table>'


def _left_out(count: int, limit: int, which: str, unit: str) -> str:
    return f"Only the {which} {limit:,} of {count:,} {unit} are shown." if count > limit else ""


def _frame(body: str, *captions: str) -> str:
    caption = _text(" ".join(filter(None, captions)))
    below = f'<div style="opacity:.7;margin-top:4px">{caption}</div>' if caption else ""
    return f'<div class="tex2jax_ignore mathjax_ignore"><div style="overflow-x:auto">{body}</div>{below}</div>'
