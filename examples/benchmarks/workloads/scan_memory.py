"""Forward and backward of one long LSTM layer, with and without a memory budget."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import jaxopt_fuse as jf
from examples.benchmarks import data
from examples.benchmarks.case import Args, Case, Contender
from examples.benchmarks.lineups import fresh
from examples.models.rnn import LSTMState, lstm_update

MIB = 2**20


def lstm_arguments(steps: int, batch: int, features: int, width: int) -> Args:
    """The weights of `lstm_gradient`, and inputs of shape `(steps, batch, features)`."""
    weights = {
        "input": data.normal((features, 4 * width), scale=features**-0.5, seed=1),
        "hidden": data.normal((width, 4 * width), scale=width**-0.5, seed=2),
        "bias": data.normal((4 * width,), scale=0.1, seed=3),
    }
    return weights, data.normal((steps, batch, features))


def lstm_gradient(scan: Callable[..., Any], weights: Any, xs: jax.Array) -> Any:
    """The loss and weight gradients of an LSTM with one scalar output for each row and step."""

    def loss(weights: Any) -> jax.Array:
        def step(state: LSTMState, x: jax.Array) -> tuple[LSTMState, jax.Array]:
            memory, hidden = state
            gates = x @ weights["input"] + hidden @ weights["hidden"] + weights["bias"]
            memory, read = lstm_update(memory, gates)
            hidden = read * jnp.tanh(memory)
            return (memory, hidden), hidden.sum(-1)

        zeros = jnp.zeros((xs.shape[1], len(weights["hidden"])))
        return jnp.mean(scan(step, (zeros, zeros), xs)[1] ** 2)

    return jax.value_and_grad(loss)(weights)


def explicit(sizes: tuple[int, int, int, int], budgets: dict[str, Any]) -> list[Contender]:
    """`lax.scan` against `jf.scan` with each budget, all under `jax.jit`."""
    scans: dict[str, Any] = {"lax.scan": lax.scan}
    for label, budget in budgets.items():
        scans[f"jf.scan {label}"] = functools.partial(jf.scan, memory_budget=budget)
    args = lstm_arguments(*sizes)
    return [
        Contender(name, jax.jit(functools.partial(lstm_gradient, scan)), args)
        for name, scan in scans.items()
    ]


def unmodified(sizes: tuple[int, int, int, int], budgets: dict[str, Any]) -> list[Contender]:
    """`flax.linen.RNN` under `jax.jit`, against `jf.jit` with each budget."""
    steps, batch, features, width = sizes
    model = nn.RNN(nn.OptimizedLSTMCell(width))
    xs = data.normal((batch, steps, features))
    args = data.random_variables(model, xs), xs
    gradient = jax.value_and_grad(lambda variables, xs: jnp.mean(model.apply(variables, xs) ** 2))
    return [Contender("jax.jit", jax.jit(fresh(gradient)), args)] + [
        Contender(f"jf.jit {label}", jf.jit(fresh(gradient), memory_budget=budget), args)
        for label, budget in budgets.items()
    ]


def cases(tiny: bool) -> Iterator[Case]:
    """Sizes are steps, rows, input features and hidden units."""
    sqrt = {"sqrt": "sqrt"}
    if tiny:
        yield Case("scan", functools.partial(explicit, (64, 4, 4, 8), sqrt))
        yield Case("flax", functools.partial(unmodified, (64, 4, 4, 8), sqrt))
        return
    for name, build, sizes, budgets in [
        ("scan T=1000", explicit, (1000, 32, 16, 128), {**sqrt, "8 MiB": 8 * MIB}),
        ("scan T=997", explicit, (997, 32, 16, 128), sqrt),
        ("scan T=10000", explicit, (10_000, 32, 16, 128), sqrt),
        ("flax T=1000", unmodified, (1000, 32, 16, 128), {**sqrt, "64 MiB": 64 * MIB}),
        ("flax T=1000 wide", unmodified, (1000, 64, 512, 512), {**sqrt, "no budget": None}),
    ]:
        yield Case(name, functools.partial(build, sizes, budgets), tolerance=5e-3)
