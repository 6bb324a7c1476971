"""Markdown tables of cases, and the kinds of column that they have."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from examples.benchmarks.manual.results import Record, figures

Column = Callable[[Record], str]

_MIB = 2**20


def number(x: float) -> str:
    """A time or a size."""
    return f"{x:.1f}" if x < 20 else f"{x:,.0f}"


def ratio(x: float) -> str:
    """A speedup, to the digits that its noise allows."""
    return f"{x:.{2 if x < 4 else 1 if x < 20 else 0}f}x"


def of(contender: str, show: Callable[[dict[str, Any]], str]) -> Column:
    """Empty where the contender took no part, and never a figure that cannot be trusted."""

    def column(record: Record) -> str:
        if row := figures(record, contender):
            return show(row)
        took_part = any(x["name"] == contender and "skipped" not in x for x in record["contenders"])
        return "failed" if took_part else ""

    return column


def time(contender: str) -> Column:
    """Microseconds per call."""
    return of(contender, lambda row: number(row["wall_us"]))


def seconds(contender: str) -> Column:
    """Seconds per call."""
    return of(contender, lambda row: number(row["wall_us"] / 1e6))


def speedup(contender: str) -> Column:
    """Over the baseline."""
    return of(contender, lambda row: ratio(row["speedup"]))


def time_and_speedup(contender: str) -> Column:
    """The time, with the speedup in brackets."""
    return of(contender, lambda row: f"{number(row['wall_us'])} ({ratio(row['speedup'])})")


def with_device_time(column: Callable[[str], Column], contender: str) -> Column:
    """`column`, and the time on the device in square brackets if it was profiled."""

    def both(record: Record) -> str:
        busy = figures(record, contender).get("device_us")
        return column(contender)(record) + ("" if busy is None else f" [{number(busy)}]")

    return both


def share(contender: str, peer: str) -> Column:
    """One's time over the other's."""

    def column(record: Record) -> str:
        ours, theirs = figures(record, contender), figures(record, peer)
        return f"{ours['wall_us'] / theirs['wall_us']:.2f}" if ours and theirs else ""

    return column


def mebibytes(key: str, *contenders: str) -> Column:
    """`temp_bytes` or `peak_bytes`, with an arrow from each contender to the next."""
    return change(lambda row: number(row[key] / _MIB), *contenders)


def kernels(*contenders: str) -> Column:
    """Kernels in the compiled program."""
    return change(lambda row: f"{row['kernels']:,}", *contenders)


def change(show: Callable[[dict[str, Any]], str], *contenders: str) -> Column:
    """Empty unless all the contenders are compiled programs with figures."""

    def column(record: Record) -> str:
        rows = [figures(record, contender) for contender in contenders]
        return " → ".join(map(show, rows)) if all("kernels" in row for row in rows) else ""

    return column


def floor(record: Record) -> str:
    """The time that the case's bytes take to move."""
    return number(record["floor_us"]) if "floor_us" in record else ""


def per_step(record: Record) -> str:
    """The time of each generated kernel of `jf.jit`, over the steps of its loop."""
    return ", ".join(map(_two_digits, _times_per_step(record)))


def total_per_step(record: Record) -> str:
    """The same, of all its generated kernels together."""
    return _two_digits(sum(times)) if (times := _times_per_step(record)) else ""


def _times_per_step(record: Record) -> list[float]:
    times = figures(record, "jf.jit").get("generated_us", []) if "steps" in record else []
    return [us / record["steps"] for us in times]


def _two_digits(x: float) -> str:
    return f"{x:#.2g}" if x < 9.9 else f"{x:.0f}"


def table(records: Iterable[Record], columns: Mapping[str, Column]) -> str:
    """A row for each case that was run."""
    run = [record for record in records if record["contenders"]]
    return markdown(list(columns), [[column(x) for column in columns.values()] for x in run])


def markdown(headings: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others figures. Empty columns are left out."""
    if not rows:
        return ""
    rules = ["---"] * labels + ["--:"] * (len(headings) - labels)
    kept = [n for n in range(len(headings)) if any(row[n] for row in rows)]
    lines = ["".join(f"| {line[n]} " for n in kept) + "|" for line in (headings, rules, *rows)]
    return "\n".join(lines).replace("|  ", "| ")
