"""Huge steps: no recursion error, and work and memory that grow linearly. Nothing is compiled."""

import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_fuse as jf
from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.pipeline import DEFAULT_PASSES, optimize
from jaxopt_fuse._passes.record import Context

PACKAGE = jf.__path__[0]


def leaves(count):
    return [np.ones(1 + index % 7, np.float32) for index in range(count)]


def packed(tree):
    return jax.eval_shape(jf.pack, tree)


def long_update(equations):
    """One chain of that many equations over a bucket of ten leaves."""

    @jax.jit  # traced once: it is our work on the inlined equations that is of interest
    def hundred(tree):
        for _ in range(5):
            tree = [lax.sub(x, lax.sin(x)) for x in tree]
        return tree

    def step(tree):
        for _ in range(equations // 100):
            tree = hundred(tree)
        return tree

    return step, packed(leaves(10))


def long_recurrence(equations):
    def cell(w, h, x):
        h = h @ w + x @ w
        for _ in range(equations // 8):
            h = lax.sin(h)
        return h, None

    def loss(w, xs):
        return lax.scan(lambda h, x: cell(w, h, x), xs[0], xs)[0].sum()

    return jax.grad(loss), np.ones((3, 3), np.float32), np.ones((4, 3, 3), np.float32)


def long_masking(equations):
    def mask(x, lengths):
        for t in range(len(x)):
            x = x.at[t].set(jnp.where(t < lengths, x[t], 0))
        return x

    return mask, np.ones((equations // 8, 2), np.float32), np.ones(2, np.int32)


def wide_update(count):
    def step(params, grads):
        return [lax.sub(p, lax.mul(np.float32(0.1), g)) for p, g in zip(params, grads, strict=True)]

    return step, packed(leaves(count)), packed(leaves(count))


def wide_optimizer(count):
    """With a global norm, per-leaf norms and a mask."""
    mask = [index % 3 == 0 for index in range(count)]
    tx = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.add_decayed_weights(0.1, mask),
        optax.scale_by_trust_ratio(),
        optax.sgd(0.1, 0.9),
    )

    def step(state, grads):
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    params = leaves(count)
    return step, packed((params, jax.eval_shape(tx.init, params))), params


def lines_run(action):
    """How many lines of our own code `action` runs, which unlike time is the same on each run."""
    count, previous = 0, sys.gettrace()

    def on_line(*_):
        nonlocal count
        count += 1
        return on_line

    sys.settrace(lambda frame, *_: on_line if PACKAGE in frame.f_code.co_filename else None)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_step_of_100_000_equations_is_fused():
    step, tree = long_update(100_000)
    traced = jf.jit(step).trace(tree)
    assert 10_000 <= len(traced.jaxpr.eqns) < 10_010


def test_a_tree_of_10_000_leaves_is_fused_and_donated():
    step, params, grads = wide_update(10_000)
    traced = jf.jit(step).trace(params, grads)
    assert len(traced.jaxpr.eqns) < 10
    assert [info.donated for info in jax.tree.leaves(traced.args_info)] == [True, False]


SIZES = {
    long_update: 500,
    long_recurrence: 400,
    long_masking: 200,
    wide_update: 100,
    wide_optimizer: 21,
}


@pytest.mark.parametrize("build", SIZES)
def test_work_grows_linearly(build):
    def work(size):
        step, *args = build(size)
        # By its platform a GPU gets no kernels, whose work stops growing at a limit.
        return lines_run(lambda: jf.jit(step, target=jax.default_backend()).trace(*args))

    small, medium, large = (work(SIZES[build] * factor) for factor in (1, 2, 4))
    # The second step is twice the first if growth is linear, and four times if it is quadratic.
    assert 1.5 < (large - medium) / (medium - small) < 2.2


@pytest.mark.parametrize("build", [long_update, wide_update])
def test_memory_grows_linearly(build):
    def memory(size):
        step, *args = build(size)
        jaxpr = jax.make_jaxpr(jf.rewrite(step, passes=()))(*args)
        return peak_bytes(lambda: optimize(ir.read(jaxpr), DEFAULT_PASSES, Context()))

    small, large = (memory(SIZES[build] * factor) for factor in (1, 4))
    assert large < 5 * small
