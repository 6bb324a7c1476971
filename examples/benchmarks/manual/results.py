"""The JSON file of a section, and which of its figures may be shown."""

import json
import pathlib
from typing import Any

DOCS = pathlib.Path(__file__).resolve().parents[3] / "docs"

Results = dict[str, Any]
Record = dict[str, Any]  # of a case, as `Race` makes it

_BULKY = {"laps_us", "top_kernels"}


def name_of(record: Record) -> str:
    """The name by which `--case` knows it."""
    return f"{record['workload']}/{record['case']}"


def figures(record: Record, contender: str) -> dict[str, Any]:
    """A contender's row, if it and the baseline were timed and agree. Otherwise it is empty."""
    rows = record["contenders"]
    row = next((row for row in rows if row["name"] == contender), {})
    return row if all("wall_us" in x and x.get("agrees", True) for x in (row, *rows[:1])) else {}


def faults(record: Record) -> list[str]:
    """What keeps a case from being complete."""
    name = name_of(record)
    found = [f"{name}: {record['failure']}"] if "failure" in record else []
    for row in record["contenders"]:
        if "failure" in row or row.get("agrees") is False:
            found.append(f"{name}, {row['name']}: {row.get('failure', 'disagrees')}")
    return found


def load(path: pathlib.Path) -> Results:
    """What `save` or `--json` wrote."""
    return json.loads(path.read_text(encoding="utf-8"))


def save(results: Results, path: pathlib.Path) -> None:
    """One line for each case. A command that is killed meanwhile leaves the earlier file whole."""
    heading = json.dumps({key: _compact(x) for key, x in results.items() if key != "cases"})
    cases = ",\n".join(json.dumps(_compact(record)) for record in results["cases"])
    draft = path.with_suffix(".draft")
    draft.write_text(f'{heading[:-1]}, "cases": [\n{cases}\n]}}\n', encoding="utf-8")
    draft.replace(path)


def _compact(value: Any) -> Any:
    """Six digits, and of an exception only its type: a message may hold the machine's paths."""
    if isinstance(value, dict):
        return {
            key: x.partition(":")[0] if key == "failure" else _compact(x)
            for key, x in value.items()
            if key not in _BULKY
        }
    if isinstance(value, list):
        return list(map(_compact, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value
