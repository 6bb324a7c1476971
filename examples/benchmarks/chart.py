"""Draw the README's chart from files written by `python -m examples.benchmarks --json`."""

import argparse
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from examples.benchmarks.manual import results as files
from examples.benchmarks.manual.columns import ratio

DPI = 130

# Label: (case, contender). Each is compared with the first contender of its case.
BARS = {
    "Kalman filter, gradient": ("scans/kalman/vmap", "jf.jit"),
    "CTC loss, gradient": ("scans/ctc/vmap", "jf.jit"),
    "Mamba's scan, gradient": ("scans/mamba/vmap", "jf.jit"),
    "LSTM gradient, 64 wide": ("cells/lstm/float32/1024x64x64", "jf.jit"),
    "LSTM gradient, 512 wide": ("cells/lstm/bfloat16/512x64x512", "jf.jit"),
    "LSTM gradient, 1500 wide": ("rnn/ptb-large/optimized-lstm", "jf.jit"),
    "AdamW update, ResNet-50": ("update/resnet50/adamw", "jf.jit packed"),
    "Train step, LSTM language model": ("padding_rnn/large", "jf.jit plain"),
    "Train step, deep MLP": ("step/deep-mlp", "jf.jit packed"),
    "Train step, nano GPT": ("step/nano-gpt", "jf.jit packed"),
    "Train step, GPT-2 small": ("step/gpt2", "jf.jit packed"),
    "Train step, BERT": ("transformers/bert", "jf.jit packed"),
    "Train step, ResNet-50": ("step/resnet50", "jf.jit packed"),
}
_COLORS = "#2a6fb0", "#009e73", "#d55e00"


class Bar(NamedTuple):
    """A speedup, and where it was measured."""

    speedup: float
    device: str


def find_bars(runs: Iterable[files.Results]) -> dict[str, Bar]:
    """Those that were measured, and agreed with their baseline. Later runs win."""
    found = {}
    for results in runs:
        records = {files.name_of(record): record for record in results["cases"]}
        for label, (case, contender) in BARS.items():
            if case in records and (row := files.figures(records[case], contender)):
                found[label] = Bar(row["speedup"], results["device"])
    return {label: found[label] for label in BARS if label in found}


def read_speedups(paths: Sequence[pathlib.Path]) -> tuple[dict[str, float], set[str]]:
    """The speedup for each bar that was measured, and the devices used. Later files win."""
    runs = list(map(files.load, paths))
    speedups = {label: bar.speedup for label, bar in find_bars(runs).items()}
    return speedups, {results["device"] for results in runs}


def draw(speedups: Mapping[str, float], device: str) -> Figure:
    """The chart of one device."""
    return draw_bars({label: Bar(speedup, device) for label, speedup in speedups.items()})


def draw_bars(bars: Mapping[str, Bar]) -> Figure:
    """Bars start from the speed of `jax.jit`, on a logarithmic axis. Each device has a colour."""
    figure = Figure(figsize=(7.5, 1.0 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for n, device in enumerate(sorted({bar.device for bar in bars.values()})):
        rows = {y: bar.speedup for y, bar in enumerate(bars.values()) if bar.device == device}
        style = {"left": 1, "height": 0.62, "color": _COLORS[n % len(_COLORS)], "label": device}
        drawn = axes.barh(list(rows), [speedup - 1 for speedup in rows.values()], **style)
        axes.bar_label(drawn, list(map(ratio, rows.values())), padding=4)
    speedups = [bar.speedup for bar in bars.values()]
    limits = min(0.7 * x if x < 1 else 1 for x in speedups), 1.8 * max(1, *speedups)
    axes.set(xscale="log", xlim=limits, xlabel="Speed of jf.jit over jax.jit, logarithmic")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.minorticks_off()
    axes.set_yticks(range(len(bars)), list(bars))
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.benchmarks.chart", description=__doc__
    )
    parser.add_argument("results", nargs="+", type=pathlib.Path, help="JSON files")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("docs/speedups.png"))
    options = parser.parse_args(argv)
    bars = find_bars(map(files.load, options.results))
    if not bars:
        cases = ", ".join(case for case, _ in BARS.values())
        parser.error(f"these files hold none of the chart's cases: {cases}")
    draw_bars(bars).savefig(options.output, dpi=DPI)


if __name__ == "__main__":
    main()
