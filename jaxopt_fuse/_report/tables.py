"""Findings arranged as tables of strings, for the terminal and for HTML alike."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxopt_fuse._report.findings import (
    BY_HAND,
    Difference,
    Findings,
    Measurement,
    format_bytes,
    short,
)

_DIFFERENCES_SHOWN = 8


class Table(NamedTuple):
    """A section of the report, or with no header a list. `note` follows any rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()  # the columns to align on the right
    note: str = ""


def title(findings: Findings) -> str:
    name, why = f"{findings.function} on {findings.device}", _why_no_gain(findings)
    return name if why is None else f"Nothing gained for {name}: {why}."


def _why_no_gain(findings: Findings) -> str | None:
    """None if some cost fell, or if a rewrite may save time that has not been measured."""
    before, after, timed = findings.before, findings.after, findings.measurement
    applied = any(x.applied for x in findings.rewrites)
    pairs = zip(dataclasses.astuple(before), dataclasses.astuple(after), strict=True)
    if applied and timed is not None and after.peak_bytes >= before.peak_bytes:
        is_faster = timed.after_seconds < timed.before_seconds
        return None if is_faster else "the rewrites saved neither time nor memory"
    if any(old is not None and new < old for old, new in pairs):
        return None
    if applied:
        return "the rewrites changed none of the costs" if before == after else None
    declined = list(dict.fromkeys(x.code for x in findings.rewrites))
    rewrites = (
        f"rewrites were declined ({', '.join(declined)})" if declined else "no rewrite applies"
    )
    donated = [x for x in findings.donation if x.offered_bytes]
    if not all(x.reason.startswith(BY_HAND) for x in donated):
        return f"{rewrites}, and donation does not lower the peak"
    return f"{rewrites}, and {'nothing more' if donated else 'nothing'} is donated"


def tables(findings: Findings) -> list[Table]:
    sections = [_rewrites(findings), _costs(findings), _donation(findings), _stalls(findings)]
    if findings.measurement is not None:
        sections.append(_differences(findings.measurement))
    advice = [(text,) for text in findings.advice]
    return [*sections, Table("Advice", (), advice, note="" if advice else "None.")]


def _rewrites(findings: Findings) -> Table:
    rows = _counted(
        [
            ("applied" if x.applied else "declined", x.pass_name, short(x.source), x.message)
            for x in findings.rewrites
        ]
    )
    note = "" if rows else "No pass found anything to rewrite."
    return Table("Rewrites", ("", "pass", "where", "what or why"), rows, note=note)


def _costs(findings: Findings) -> Table:
    fields: list[tuple[str, str, Callable[[Any], str]]] = [
        ("kernels", "kernels", str),
        ("kernels per loop step", "kernels_per_loop_step", "{:.1f}".format),
        ("buffers per call", "buffers", str),
        ("temporary memory", "temp_bytes", format_bytes),
        ("peak memory", "peak_bytes", format_bytes),
        ("collectives", "collectives", str),
    ]
    rows = [
        _comparison(label, getattr(findings.before, field), getattr(findings.after, field), show)
        for label, field, show in fields
        if getattr(findings.before, field) is not None
    ]
    if (timed := findings.measurement) is not None:
        rows.append(_comparison("time per call", timed.before_seconds, timed.after_seconds, _time))
    return Table("Before and after", ("", "jax.jit", "jf.jit", "change"), rows, numeric=(1, 2, 3))


def _comparison(label: str, before: float, after: float, show: Callable[[Any], str]) -> list[str]:
    percent = round(100 * (after / before - 1)) if before else 0
    return [label, show(before), show(after), f"{percent:+}%" if percent else ""]


def _donation(findings: Findings) -> Table:
    rows = [
        (
            x.argument,
            format_bytes(x.bytes),
            format_bytes(x.reused_bytes) if x.offered_bytes else "-",
            format_bytes(x.offered_bytes - x.reused_bytes) if x.offered_bytes else "-",
            x.reason,
        )
        for x in findings.donation
    ]
    header = ("argument", "size", "reused", "offered, unused", "why")
    note = "" if rows else "There are no array arguments."
    return Table("Donation", header, rows, numeric=(1, 2, 3), note=note)


def _stalls(findings: Findings) -> Table:
    rows = _counted([(x.kind, short(x.source), x.message) for x in findings.stalls])
    note = "" if rows else "No callbacks, data-dependent loops or conditionals."
    return Table("What can stall the device", ("", "where", "why"), rows, note=note)


def _differences(measurement: Measurement) -> Table:
    ranked = sorted(measurement.differences, key=_relative, reverse=True)
    shown, others = ranked[:_DIFFERENCES_SHOWN], ranked[_DIFFERENCES_SHOWN:]
    rows = [(x.output, f"{x.largest:.2g}", f"{x.magnitude:.2g}") for x in shown]
    note = f"{len(others)} more outputs differ by no more, for their size." if others else ""
    header = ("output", "largest difference", "largest value")
    return Table("Differences in the results", header, rows, numeric=(1, 2), note=note)


def _relative(difference: Difference) -> float:
    return difference.largest / (difference.magnitude or 1)


def _counted(rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Equal rows, as one for each layer of a model, folded into one."""
    return [
        row if count == 1 else (*row[:-1], f"{row[-1]} ({count} times)")
        for row, count in collections.Counter(rows).items()
    ]


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
