"""Rewrite the tables of docs/benchmarks.md, and redraw the chart, from the files in docs/results.

A section that has no file keeps its text. This measures nothing, and needs no GPU.
"""

import argparse
import pathlib
import re
import textwrap
from collections.abc import Mapping, Sequence

from examples.benchmarks import chart
from examples.benchmarks.manual import results as files
from examples.benchmarks.manual.results import Results
from examples.benchmarks.manual.sections import SECTIONS


def read_results(folder: pathlib.Path) -> dict[str, Results]:
    """The results of each section that has some."""
    paths = sorted(folder.glob("*.json"))
    if unknown := [path.name for path in paths if path.stem not in SECTIONS]:
        raise ValueError(f"{folder} has files that are named after no section: {unknown}")
    return {path.stem: files.load(path) for path in paths}


def rewrite(page: str, measured: Mapping[str, Results]) -> str:
    """`page`, with new text between the markers of each measured section."""
    for name, results in measured.items():
        begin, end = f"<!-- begin {name} -->\n", f"<!-- end {name} -->"
        if page.count(begin) != 1 or page.count(end) != 1:
            raise ValueError(f"the page needs one line {begin.strip()} and one line {end}")
        before, after = page.partition(begin)[0], page.partition(end)[2]
        page = f"{before}{begin}\n{render(name, results)}\n\n{end}{after}"
    return page


def render(name: str, results: Results) -> str:
    """A section's command, machine and tables, and what is missing from them."""
    paragraphs = [_caption(name, results), *SECTIONS[name].tables(results)]
    if faults := [fault for record in results["cases"] for fault in files.faults(record)]:
        paragraphs.append("\n".join(["Incomplete:\n", *(f"- {fault}" for fault in faults)]))
    return "\n\n".join(filter(None, paragraphs))


def unsupported_figures(readme: str, page: str) -> list[str]:
    """The README's speedups that the page doesn't have."""
    speedups = re.compile(r"(?<![\w.])\d+(?:\.\d+)?x\b")
    return sorted(set(speedups.findall(readme)) - set(speedups.findall(page)))


def _caption(name: str, results: Results) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    device = "the CPU" if results["device"] == "cpu" else f"one {results['device']}"
    text = f"On {device} ({results['host']}), with {versions}."
    if "bytes_per_second" in results:
        text += f" Its memory moved {results['bytes_per_second'] / 1e9:,.0f} GB/s."
    text += f" From [{name}.json](results/{name}.json)."
    return f"`{results['arguments']}`\n\n{textwrap.fill(text, 105, break_on_hyphens=False)}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.benchmarks.publish", description=__doc__
    )
    parser.add_argument(
        "--docs", type=pathlib.Path, default=files.DOCS, help="a copy of docs/ to work on instead"
    )
    docs = parser.parse_args(argv).docs
    page = docs / "benchmarks.md"
    try:
        measured = read_results(docs / "results")
        text = rewrite(page.read_text(encoding="utf-8"), measured)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if docs.resolve() == files.DOCS and any(results["tiny"] for results in measured.values()):
        parser.error("toy sizes are not for the manual; remove what --tiny measured")
    page.write_text(text, encoding="utf-8")

    for name in SECTIONS:
        cases = measured[name]["cases"] if name in measured else []
        complete = f"{sum(not files.faults(record) for record in cases)} of {len(cases)} cases"
        print(f"{name}: {complete if cases else 'no results, so its text is kept'}")
    if bars := chart.find_bars(measured.values()):
        chart.draw_bars(bars).savefig(docs / "speedups.png", dpi=chart.DPI)
        print(f"The chart has {len(bars)} of its {len(chart.BARS)} bars.")
    readme = (files.DOCS.parent / "README.md").read_text(encoding="utf-8")
    if stale := unsupported_figures(readme, text):
        print(f"Update these in the README, which the tables no longer have: {', '.join(stale)}")


if __name__ == "__main__":
    main()
