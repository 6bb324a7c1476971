"""Programs on which `jf.jit` once disagreed with `jax.jit`."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match

LENGTHS = np.array([1, 3])
XS = np.random.default_rng(0).standard_normal((3, 2, 4), np.float32)


def codes(fun, *args):
    """Of the plan for a CPU: on a GPU most of these loops become kernels."""
    return {decision.code for decision in jf.explain(jf.jit(fun, target="cpu"), *args).rewrites}


def masked(x, t):
    return jnp.where((t < LENGTHS)[:, None], x[t], 0)


@pytest.mark.parametrize(
    "mask",
    [
        lambda x: lax.fori_loop(0, 3, lambda t, x: x.at[t].set(masked(x, t)), x),
        lambda x: jnp.stack([masked(x, t) for t in range(3)]),
    ],
    ids=["loop", "stack"],
)
def test_second_derivative_of_masking_where_the_first_is_zero(mask):
    gradient = jax.grad(lambda x: jnp.sum(mask(x) ** 2))
    actual, expected = (jax.jvp(jit(gradient), (0 * XS,), (XS,)) for jit in (jf.jit, jax.jit))
    assert_trees_equal(actual, expected)
    assert "vectorised" in codes(gradient, XS)


def test_a_scalar_that_fills_a_leaf_of_one_bucket_and_is_a_leaf_of_another():
    def step(state):
        scalar = jnp.sin(state[0]["b"])
        first, second = jax.tree.map(lambda x: 2 * x, state)
        return {**first, "a": jnp.full(2, scalar)}, {**second, "b": scalar}

    tree = {"a": XS[0, 0, :2], "b": np.array(1, np.float32), "c": XS[1, 0], "d": XS[2].ravel()}
    state = tree, tree
    assert_trees_match(jf.unpack(jf.jit(step)(jf.pack(state))), jax.jit(step)(state))
    assert "fused-update" in codes(step, jf.pack(state))


@pytest.mark.usefixtures("rewrite_tiny_loops")
def test_terms_that_are_quantised_before_a_loop_adds_them_up():
    def fun(w, xs):
        def cell(carry, x):
            h = jnp.tanh(carry[0] @ w + x @ w)
            return (h, carry[1] + (h.T @ x).astype(jnp.float8_e4m3fn).astype(x.dtype)), None

        return lax.scan(cell, (xs[0], jnp.zeros_like(w)), xs)[0]

    w = np.eye(4, dtype=np.float32)
    assert_trees_match(jf.jit(fun)(w, XS), jax.jit(fun)(w, XS))
    assert "thinned" in codes(fun, w, XS)


def test_a_packed_carry_that_holds_python_scalars():
    def fun(xs):
        def step(carry, x):
            arrays, clock, _ = carry
            return ([jnp.sin(array) + x for array in arrays], clock + 0.5, 1.0), None

        return lax.scan(step, ([xs[0]] * 8, 0.0, xs[0]), xs)[0]

    assert_trees_match(jf.jit(fun)(XS[0, 0]), jax.jit(fun)(XS[0, 0]))
    assert "packed-carry" in codes(fun, XS[0, 0])


@pytest.mark.parametrize("closes_over", [False, True])
def test_an_outer_gradient_keeps_its_infinity_where_fusing_repeats_work(closes_over):
    def step(state, grads, size):
        moments = [g / size for g in grads]
        peaks = [jnp.maximum(x, 1 - m) for x, m in zip(state.peaks, moments, strict=True)]
        return state._replace(moments=moments, peaks=peaks)

    def slope(jit, state):
        def loss(size):
            if closes_over:
                moments, peaks = jf.unpack(jit(lambda state: step(state, grads, size))(state))
            else:
                moments, peaks = jf.unpack(jit(step)(state, grads, size))
            return sum(map(jnp.sum, (*moments, *peaks)))

        return jax.grad(loss)(np.float32(2))

    grads = [np.float32([1, np.inf]), np.float32([2, 3, 4]), np.float32([5, 6, 7, 8])]
    state = collections.namedtuple("State", "moments peaks")(*[list(map(np.zeros_like, grads))] * 2)
    assert slope(jf.jit, jf.pack(state)) == slope(jax.jit, state) == -np.inf
