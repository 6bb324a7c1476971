"""Forward and backward of one LSTM layer on a padded batch, as its longest row gets shorter."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

import jaxopt_fuse as jf
from examples.benchmarks.case import Case, Contender
from examples.benchmarks.workloads.scan_memory import lstm_arguments, lstm_gradient


def gradient_with_lengths(weights: Any, xs: jax.Array, lengths: jax.Array) -> Any:
    """One compiled program serves all lengths."""
    return lstm_gradient(functools.partial(jf.scan, lengths=lengths), weights, xs)


def contenders(steps: int, batch: int, width: int) -> list[Contender]:
    """No lengths, every row at full length, and no row past an eighth of the steps."""
    args = lstm_arguments(steps, batch, width, width)
    longest = steps // 8
    full = np.full(batch, steps, np.int32)
    short = np.linspace(1, longest, batch).astype(np.int32)
    with_lengths = jax.jit(gradient_with_lengths)
    return [
        Contender("no lengths", jax.jit(functools.partial(lstm_gradient, lax.scan)), args),
        Contender(f"longest row {steps}", with_lengths, (*args, full)),
        Contender(f"longest row {longest}", with_lengths, (*args, short), result=None),
    ]


def cases(tiny: bool) -> Iterator[Case]:
    """Sizes are steps, rows and hidden units."""
    for steps, batch, width in [(16, 2, 4)] if tiny else [(256, 32, 128), (256, 64, 512)]:
        build = functools.partial(contenders, steps, batch, width)
        yield Case(f"T={steps} width={width}", build, tolerance=5e-3)
