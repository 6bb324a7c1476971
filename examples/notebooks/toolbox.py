"""What the notebooks share: data, timing, and the look of the plots."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from IPython.display import Markdown

from jaxopt_fuse._report.hlo import count_kernels as count_kernels

GREY, BLUE, GREEN, ORANGE = "#808080", "#0072b2", "#009e73", "#d55e00"

Batch = tuple[np.ndarray, np.ndarray]


def start() -> None:
    """Set the style of the plots, and say which machine the figures come from."""
    plt.rcParams.update(
        {
            "figure.figsize": (8, 3.2),
            "figure.constrained_layout.use": True,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlelocation": "left",
            "axes.titlesize": "medium",
            "legend.frameon": False,
        }
    )
    device = jax.devices()[0]
    cpu = f"{os.cpu_count()} {platform.machine()} CPU cores"
    print(f"JAX {jax.__version__} on {cpu if device.platform == 'cpu' else device.device_kind}")


def digits(steps: int, batch_size: int = 64) -> tuple[list[Batch], Batch]:
    """A training batch for each step, and a test set, of scikit-learn's 8x8 handwritten digits."""
    from sklearn.datasets import load_digits  # slow to import, and not every notebook needs it

    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32), labels.astype(np.int32)
    rng = np.random.default_rng(0)
    test, train = np.split(rng.permutation(len(labels)), [360])
    batches = rng.choice(train, (steps, batch_size))
    return [(images[rows], labels[rows]) for rows in batches], (images[test], labels[test])


def race(
    runs: Mapping[str, Callable[[], Any]], calls: int = 1, rounds: int = 7
) -> dict[str, float]:
    """The median milliseconds per call. The runs take turns, so that noise hits them all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + rounds):
        for name, run in runs.items():
            begin = time.perf_counter()
            for _ in range(calls):
                result = run()
            jax.block_until_ready(result)
            times[name].append((time.perf_counter() - begin) / calls * 1e3)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def stepping(step: Callable[..., Any], state: Any, *args: Any) -> Callable[[], Any]:
    """A run for `race` that feeds each state that `step` returns into its next call."""

    def run() -> Any:
        nonlocal state
        state = step(state, *args)
        return state

    return run


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markdown:
    """A table of labels, in the first column, and figures."""
    lines = [header, [":--", *["--:"] * (len(header) - 1)], *rows]
    return Markdown("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))
