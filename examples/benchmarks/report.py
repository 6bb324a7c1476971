"""Results as text, and a description of the machine that gave them."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Callable
from typing import Any

import jax

_MIB = 2**20
_PACKAGES = ("jaxopt-fuse", "jax", "jaxlib", "optax", "flax", "numpy", "torch")

_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("wall us", "wall_us", "{:.1f}".format),
    ("spread", "spread", "{:.1%}".format),
    ("speedup", "speedup", "{:.2f}x".format),
    ("kernels", "kernels", str),
    ("temp MiB", "temp_bytes", lambda size: f"{size / _MIB:.1f}"),
    ("peak MiB", "peak_bytes", lambda size: f"{size / _MIB:.1f}"),
    ("trace s", "trace_s", "{:.1f}".format),
    ("XLA s", "compile_s", "{:.1f}".format),
    ("distance", "distance", "{:.0e}".format),
]


def environment() -> dict[str, Any]:
    """The hardware and the versions."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "device": jax.devices()[0].device_kind,
        "host": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "versions": versions,
    }


def format_environment(facts: dict[str, Any]) -> str:
    """One line for the top of a run."""
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return f"{facts['device']}; {facts['host']}; {versions}"


def format_case(record: dict[str, Any]) -> str:
    """A table with one row for each contender."""
    title = f"\n{record['workload']}: {record['case']}"
    if "failure" in record:
        return f"{title}  {_remark(record)}"
    if "floor_us" in record:
        title += f"  (memory floor {record['floor_us']:.1f} us)"
    rows: list[dict[str, Any]] = record["contenders"]
    columns = [["", *(row["name"] for row in rows)]]
    for heading, key, show in _COLUMNS:
        cells = ["" if row.get(key) is None else show(row[key]) for row in rows]
        if any(cells):
            columns.append([heading, *cells])
    widths = [max(map(len, column)) for column in columns]
    lines = [title]
    for row, (name, *cells) in zip([{}, *rows], zip(*columns, strict=True), strict=True):
        aligned = [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), _remark(row)]
        lines.append("  ".join(aligned).rstrip())
    return "\n".join(lines)


def format_profile(record: dict[str, Any], *, list_kernels: bool) -> str:
    """Each contender's device time and, if asked, its costliest kernels."""
    lines = [f"\n{record['workload']}: {record['case']}, on the device, per call"]
    for row in record["contenders"]:
        if "device_us" not in row:
            lines += [f"{row['name']}: {remark}"] if (remark := _remark(row)) else []
            continue
        lines.append(f"{row['name']}: {row['device_us']:.1f} us in {row['launches']:g} launches")
        if row.get("generated_us") and "steps" in record:
            each = ", ".join(f"{us / record['steps']:.3g}" for us in row["generated_us"])
            lines.append(f"  generated kernels, us per step: {each}")
        if list_kernels:
            lines += [
                f"{kernel['us']:10.1f} us {kernel['count']:6g}x  {kernel['name'][:70]}"
                for kernel in row["top_kernels"]
            ]
    return "\n".join(lines)


def _remark(row: dict[str, Any]) -> str:
    if "failure" in row:
        return f"FAILED {row['failure'].splitlines()[0][:200]}"
    if "skipped" in row:
        return f"skipped: {row['skipped']}"
    if row.get("agrees") is False:
        return "DISAGREES" if row["distance"] is not None else "DISAGREES: NaN, Inf or other shapes"
    return f"compiled {row['late_compiles']} more" if row.get("late_compiles") else ""
