"""What every back end must get right. A new one needs only an entry in `PROGRAMS`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_fuse._passes.loops import backends
from tests.helpers import assert_trees_match
from tests.passes.loops.checks import QUICK, evaluate, normal, rewrite
from tests.properties.agreement import assert_as_accurate

STEPS = 48


def network(scan, w, xs):
    def cell(carry, x):
        h = jnp.tanh(x @ w + carry[0] @ w.T)
        return (h, carry[1] + 1), h

    return scan(cell, (jnp.zeros_like(xs[0]), 0), xs)


def many_leaves(scan, w, xs):
    def step(leaves, x):
        return [jnp.tanh(0.5 * leaf + x.sum()) for leaf in leaves], x * leaves[0]

    return scan(step, list(w) + list(2 * w), xs)


def running_maximum(scan, w, xs):
    def step(carry, x):
        top, key, count = carry
        key, subkey = jax.random.split(key)
        top = jnp.maximum(top * w[0], x + jax.random.uniform(subkey, x.shape))
        return (top, key, count + 1), (top, count)

    (top, _, count), ys = scan(step, (xs[0], jax.random.key(0), 0), xs)
    return top, count, ys


# For each back end: a program that it takes, and the code of its verdict.
PROGRAMS = {
    "staged": (network, "thinned"),
    "packed": (many_leaves, "packed-carry"),
    "unrolled": (running_maximum, "unrolled"),
    "kernel": (running_maximum, "one-kernel"),
}


@pytest.fixture(params=backends.BACKENDS, ids=lambda backend: backend.__name__.split(".")[-1])
def run(request, monkeypatch):
    """Gives the program as written and as only this back end runs it, with their arguments."""
    monkeypatch.setattr(backends, "BACKENDS", (request.param,))
    model, code = PROGRAMS[request.param.__name__.split(".")[-1]]
    if request.param.PASS == "kernels":
        request.getfixturevalue("kernels_run")

    def run(steps=STEPS, reverse=False):
        fun = functools.partial(model, functools.partial(lax.scan, reverse=reverse))
        args = normal(8, 8, scale=0.3), normal(steps, 3, 8)
        result = rewrite(fun, *args, target="sm_90", passes=("loops", "kernels"))
        assert code in result.codes
        return result.fun, fun, args

    return run


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [STEPS, 53], ids=["even", "prime"])
def test_values_and_types(run, steps, reverse):
    ours, theirs, args = run(steps, reverse)
    types = (jax.tree.map(jax.typeof, jax.eval_shape(fun, *args)) for fun in (ours, theirs))
    assert next(types) == next(types)
    assert_trees_match(evaluate(ours, *args), evaluate(theirs, *args), atol=1e-5)


def test_accuracy(run):
    ours, theirs, args = run()
    floats = lambda fun: lambda *args: [x for x in jax.tree.leaves(fun(*args)) if x.ndim > 1]
    assert_as_accurate(floats(ours), floats(theirs), args, QUICK)


def test_a_nan_reaches_only_what_it_reached(run):
    ours, theirs, (w, xs) = run()
    xs[STEPS // 2, 1, 2] = np.nan
    actual, expected = (jax.tree.map(np.isnan, evaluate(fun, w, xs)) for fun in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def total(fun):
    return lambda *args: sum(jnp.sum(jnp.cos(x)) for x in jax.tree.leaves(fun(*args)) if x.ndim > 1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda fun: jax.grad(total(fun), (0, 1)),
        lambda fun: lambda w, xs: jax.jvp(total(fun), (w, xs), (w, xs))[1] / STEPS,
        lambda fun: lambda w, xs: jax.vmap(fun, (None, 0))(w, jnp.stack([xs, -xs])),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_transformations_around_it(run, transform):
    ours, theirs, args = run(steps=19)
    actual, expected = (evaluate(transform(fun), *args) for fun in (ours, theirs))
    scale = max(float(np.abs(x).max()) for x in jax.tree.leaves(expected))
    assert_trees_match(actual, expected, atol=1e-5 * scale)
