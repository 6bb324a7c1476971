"""Draw the README's chart from files written by `python -m examples.benchmarks --json`."""

import argparse
import json
import pathlib
from collections.abc import Sequence

from matplotlib.figure import Figure

# Label: (workload, case, contender). Each is compared with the first contender of its case.
BARS = {
    "AdamW update, ResNet-50": ("update", "resnet50/adamw", "jf.jit packed"),
    "LSTM gradient, 1500 wide, 35 steps": ("rnn", "ptb-large/optimized-lstm", "jf.jit"),
    "LSTM gradient, 512 wide, 512 steps": ("rnn", "long/optimized-lstm", "jf.jit"),
    "Train step, deep MLP": ("step", "deep-mlp", "jf.jit packed"),
    "Train step, LSTM language model": ("padding_rnn", "large", "jf.jit plain"),
    "Train step, nano GPT": ("step", "nano-gpt", "jf.jit packed"),
    "Train step, GPT-2 small": ("step", "gpt2", "jf.jit packed"),
}


def read_speedups(paths: Sequence[pathlib.Path]) -> tuple[dict[str, float], set[str]]:
    """The speedup for each bar that was measured, and the devices used. Later files win."""
    measured, devices = {}, set()
    for path in paths:
        results = json.loads(path.read_text())
        devices.add(results["device"])
        for case in results["cases"]:
            for row in case["contenders"]:
                if "speedup" in row:
                    measured[case["workload"], case["case"], row["name"]] = row["speedup"]
    return {label: measured[key] for label, key in BARS.items() if key in measured}, devices


def draw(speedups: dict[str, float], device: str) -> Figure:
    figure = Figure(figsize=(7.5, 0.9 + 0.36 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), list(speedups.values()), height=0.62, color="#2a6fb0")
    axes.bar_label(bars, [f"{x:.{2 if x < 2 else 1}f}x" for x in speedups.values()], padding=4)
    axes.axvline(1, color="#222222", linewidth=1, linestyle="--")
    axes.set_xlabel(f"Speed of jf.jit over jax.jit (dashed), on {device}")
    axes.invert_yaxis()
    axes.margins(x=0.09)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.benchmarks.chart", description=__doc__
    )
    parser.add_argument("results", nargs="+", type=pathlib.Path, help="JSON files")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("docs/speedups.png"))
    options = parser.parse_args(argv)
    speedups, devices = read_speedups(options.results)
    if not speedups:
        parser.error(
            "these files hold none of the chart's cases; run update, step, rnn and padding_rnn"
        )
    if len(devices) > 1:
        parser.error(f"these files come from different devices: {sorted(devices)}")
    draw(speedups, *devices).savefig(options.output, dpi=130)


if __name__ == "__main__":
    main()
