"""Tables as text for a terminal, and as HTML for a notebook."""

import html
import io
import re
from collections.abc import Sequence
from typing import Any

from jaxopt_fuse._report.tables import Table

_CODE = re.compile(r"`([^`]+)`")
_GLUE = "\ue000"  # stands for a space at which no line may break; `_printable` lets none through
_RULE_UNDER_HEADER = "    \n    \n -  \n    \n    \n    \n    \n    \n"


def as_text(title: str, tables: Sequence[Table], width: int) -> str:
    """Plain text, with no colours. Rich is imported only here, since it takes a while."""
    from rich.console import Console
    from rich.padding import Padding

    output = io.StringIO()
    console = Console(
        file=output, width=width, color_system=None, force_jupyter=False, legacy_windows=False
    )
    console.print(_plain(title))
    for table in tables:
        console.print("", table.title, sep="\n", markup=False)
        parts = [_rich_table(table)] if table.rows else []
        for part in [*parts, _plain(table.note)] if table.note else parts:
            console.print(Padding(part, (0, 0, 0, 2)))
    return "\n".join(map(str.rstrip, output.getvalue().replace(_GLUE, " ").splitlines()))


def _rich_table(table: Table) -> Any:
    import rich.box
    import rich.table

    if not table.header:
        items = rich.table.Table.grid("", rich.table.Column(overflow="fold"), padding=(0, 1))
        for (item,) in table.rows:
            items.add_row("-", _plain(item))
        return items
    box = rich.box.Box(_RULE_UNDER_HEADER, ascii=True)
    grid = rich.table.Table(box=box, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for column, name in enumerate(table.header):
        justify: Any = "right" if column in table.numeric else "left"
        grid.add_column(name, justify=justify, overflow="fold")
    for row in table.rows:
        grid.add_row(*map(_plain, row))
    return grid


def _plain(text: str) -> Any:
    """`text`, in which rich reads no markup. A piece of code stays whole, so it can be copied."""
    from rich.text import Text

    return Text(_CODE.sub(lambda code: code[0].replace(" ", _GLUE), _printable(text)))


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
