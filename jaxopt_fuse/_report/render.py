"""Tables as text for a terminal, and as HTML for a notebook."""

import html
import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from jaxopt_fuse._report.tables import Table

_INDENT = _GAP = "  "
_NARROWEST_COLUMN = 24
_CODE = re.compile(r"`([^`]+)`")
_GLUE = "\N{NO-BREAK SPACE}"


def as_text(title: str, tables: Sequence[Table], width: int) -> str:
    lines = [_printable(title)]
    for table in tables:
        lines += ["", table.title, *(_INDENT + x for x in _lines(table, width - len(_INDENT)))]
    return "\n".join(line.rstrip() for line in lines)


def _lines(table: Table, width: int) -> Iterator[str]:
    if not table.header:
        for (item,) in table.rows:
            for number, line in enumerate(_wrap(_printable(item), width - 2)):
                yield ("  " if number else "- ") + line
    elif table.rows:
        rows = [list(map(_printable, row)) for row in (table.header, *table.rows)]
        widths = _fit([max(map(len, column)) for column in zip(*rows, strict=True)], width)
        rows.insert(1, ["-" * size for size in widths])
        aligners = [str.rjust if i in table.numeric else str.ljust for i in range(len(widths))]
        for row in rows:
            for cells in itertools.zip_longest(*map(_wrap, row, widths), fillvalue=""):
                parts = zip(aligners, cells, widths, strict=True)
                yield _GAP.join(align(cell, size) for align, cell, size in parts)
    yield from _wrap(table.note, width)


def _fit(widths: list[int], total: int) -> list[int]:
    """Narrow the widest columns until the row fits, or until they would be unreadable."""
    room = total - len(_GAP) * (len(widths) - 1)
    limit = max(widths)
    while limit > _NARROWEST_COLUMN and sum(min(size, limit) for size in widths) > room:
        limit -= 1
    return [min(size, limit) for size in widths]


def _wrap(text: str, width: int) -> list[str]:
    """A short piece of code stays on one line, so that it can be copied."""

    def glue(code: re.Match[str]) -> str:
        return code[0].replace(" ", _GLUE) if len(code[0]) < width else code[0]

    lines = textwrap.wrap(_CODE.sub(glue, text), width, break_on_hyphens=False)
    return [line.replace(_GLUE, " ") for line in lines]


def _printable(text: str) -> str:
    """Names come from the user, and may hold line breaks or terminal escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_html(title: str, tables: Sequence[Table]) -> str:
    """Uses inline styles and the page's own colours, so that it suits light and dark themes."""
    parts = [f"<h3>{html.escape(title)}</h3>"]
    for table in tables:
        parts.append(f'<h4 style="margin:1em 0 0.3em">{html.escape(table.title)}</h4>')
        if table.rows and not table.header:
            items = "".join(f"<li>{_html_text(item)}</li>" for (item,) in table.rows)
            parts.append(f"<ul>{items}</ul>")
        elif table.rows:
            head = _html_row("th", table.header, table.numeric)
            body = "".join(_html_row("td", row, table.numeric) for row in table.rows)
            parts.append(
                '<table style="border-collapse:collapse;margin:0;table-layout:auto">'
                f"<thead>{head}</thead><tbody>{body}</tbody></table>"
            )
        if table.note:
            parts.append(f'<p style="opacity:0.7">{html.escape(table.note)}</p>')
    # Without these classes, a notebook typesets whatever lies between two dollar signs.
    classes, rule = "tex2jax_ignore mathjax_ignore", "border-left:3px solid #8886;padding-left:1em"
    return "\n".join([f'<div class="{classes}" style="{rule}">', *parts, "</div>"])


def _html_text(text: str) -> str:
    return _CODE.sub(r"<code>\1</code>", html.escape(text))


def _html_row(tag: str, cells: Sequence[str], numeric: Sequence[int]) -> str:
    parts = []
    for column, cell in enumerate(cells):
        align = "right;white-space:nowrap" if column in numeric else "left"
        style = f"padding:0.2em 0.8em;vertical-align:top;text-align:{align}"
        parts.append(f'<{tag} style="{style}">{_html_text(cell)}</{tag}>')
    return f'<tr style="border-bottom:1px solid #8884">{"".join(parts)}</tr>'
