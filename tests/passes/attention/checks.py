"""Spellings of attention, and a comparison of a fused one with the original."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import count_ops
from tests.passes.loops.checks import evaluate, normal, rewrite

ROWS, STEPS, HEADS, SIZE = 2, 12, 4, 16
HALF = jnp.bfloat16


def operands(steps=STEPS, key_steps=None, key_heads=HEADS, dtype=HALF, size=SIZE):
    shapes = (steps, HEADS), *[(key_steps or steps, key_heads)] * 2
    return [normal(ROWS, *x, size, seed=n, dtype=dtype) for n, x in enumerate(shapes)]


def attend(q, k, v, change=lambda scores: scores, softmax=jax.nn.softmax):
    scores = change(jnp.einsum("btnh,bsnh->bnts", q, k) / SIZE**0.5)
    return jnp.einsum("bnts,bsnh->btnh", softmax(scores).astype(v.dtype), v)


def with_gradients(fun, argnums=(0, 1, 2)):
    def loss(*args):
        output = fun(*args)
        return jnp.sum(output * normal(*output.shape, seed=9)), output

    return jax.grad(loss, argnums, has_aux=True)


def planned(fun, *args):
    return rewrite(fun, *args, target="sm_90", passes=("attention",))


def assert_as_accurate(ours, fun, args, exact=None):
    """At most twice as far from float32 as the original is, with the same NaNs.

    The original is compiled in full. Unoptimised, it can compute a score both with and without an
    FMA, so that none equals its row's maximum and the gradient of `max` divides by zero.
    """
    actual, expected = evaluate(ours, *args), jax.jit(fun)(*args)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    widen = lambda x: x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x
    exact = jax.jit(exact or fun)(*jax.tree.map(widen, args))
    results = [[np.float64(x) for x in jax.tree.leaves(tree)] for tree in (actual, expected, exact)]
    floor = 1e-3 * max(np.linalg.norm(np.nan_to_num(x)) for x in results[2])
    for mine, theirs, truth in zip(*results, strict=True):
        np.testing.assert_array_equal(np.isnan(mine), np.isnan(theirs))
        errors = [np.linalg.norm(np.nan_to_num(x - truth)) for x in (mine, theirs)]
        assert errors[0] <= 2 * errors[1] + floor
        assert np.linalg.norm(np.nan_to_num(mine - theirs)) <= 50 * floor


def check(fun, *args, exact=None):
    """Returns the verdicts' messages."""
    result = planned(fun, *args)
    assert set(result.codes) == {"fused-attention"}, [x.message for x in result.decisions]
    assert count_ops(result.graph, "exp") == 0
    assert_as_accurate(result.fun, fun, args, exact)
    return " ".join(x.message for x in result.decisions)
