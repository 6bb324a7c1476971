"""Loops in a `shard_map`, where some arrays vary over the devices and others don't."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match
from tests.kernels.checks import forced
from tests.properties.check import watching_passes
from tests.sharding.meshes import make_mesh, normal

pytestmark = pytest.mark.usefixtures("on_cpu")

STEPS, BATCH, WIDTH = 67, 16, 32  # so the last block is short
ROWS = P(None, "x")


def recur(step, xs):
    return lax.scan(lambda h, x: (jnp.tanh(step(h, x)),) * 2, xs[0], xs)[1].mean()


def dense(w, xs):
    return recur(lambda h, x: h @ w + x, xs)


def embedding(w, xs):
    return recur(lambda h, x: h @ w + w[x.argmax(-1)], xs)


def elementwise(w, xs):
    return recur(lambda h, x, scale=w[0]: h * scale + x, xs)


def resetting(w, xs):
    step = lambda h, pair: (jnp.tanh((h * (pair[1] % 5 > 0)) @ w + pair[0]),) * 2
    return lax.scan(step, xs[0], (xs, jnp.arange(STEPS)))[1].mean()


def noisy(w, xs):
    def step(carry, x):
        key, own = jax.random.split(carry[1])
        h = jnp.tanh(carry[0] @ w + x) * jax.random.uniform(own, x.shape)
        return (h, key), None

    key = jax.random.fold_in(jax.random.key(0), lax.axis_index("x"))
    return lax.scan(jax.checkpoint(step), (xs[0], key), xs)[0][0].mean()


@pytest.mark.parametrize(
    ("loss", "options", "acts"),
    [
        (embedding, {}, "loops"),
        (resetting, {"target": "sm_90"}, "kernels"),
        (elementwise, {"target": "sm_90"}, "kernels"),
        (noisy, {"target": "sm_90"}, "kernels"),
        (noisy, {"memory_budget": "sqrt"}, "budget"),
        (dense, {"memory_budget": "sqrt"}, "budget"),
    ],
)
@pytest.mark.parametrize("weights_vary", [False, True])
def test_a_data_parallel_gradient(loss, options, acts, weights_vary):
    def shard(w, xs):
        w = lax.pcast(w, "x", to="varying") if weights_vary else w
        return lax.pmean(jax.grad(loss)(w, xs), "x")

    step = jax.shard_map(shard, mesh=make_mesh(), in_specs=(P(), ROWS), out_specs=P())
    args = normal(0, WIDTH, WIDTH) / 4, normal(1, STEPS, BATCH, WIDTH)
    with forced(), watching_passes() as fired:
        actual = jf.jit(step, **options)(*args)
    assert acts in fired
    assert_trees_match(actual, jax.jit(step)(*args), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("lengths", [None, STEPS])
def test_a_scan_stacks_keys_that_vary(lengths):
    def run(scan):
        def shard(xs, keys):
            return jax.random.key_data(scan(lambda h, x: (h + x[0], x[1]), xs[0], (xs, keys))[1])

        keys = jax.random.split(jax.random.key(0), (STEPS, BATCH))
        step = jax.shard_map(shard, mesh=make_mesh(), in_specs=ROWS, out_specs=ROWS)
        return jax.jit(step)(normal(0, STEPS, BATCH), keys)

    lengths = lengths and jnp.full(BATCH // 4, lengths)
    ours = functools.partial(jf.scan, lengths=lengths, memory_budget="sqrt")
    assert_trees_match(run(ours), run(lax.scan))


def test_a_branch_on_data_between_constants_keeps_its_kernel():
    def shard(xs):
        def step(h, x):
            rate = lax.cond(x[0, 0] > 0, lambda: 0.5, lambda: 0.25)
            return (jnp.exp(-rate) * h + x,) * 2

        return lax.scan(step, xs[0], xs)[1]

    step = jax.shard_map(shard, mesh=make_mesh(), in_specs=ROWS, out_specs=ROWS)
    xs = normal(0, STEPS, BATCH, 4)
    with forced(), watching_passes() as fired:
        actual = jf.jit(step, target="sm_90")(xs)
    assert "kernels" in fired
    assert_trees_match(actual, jax.jit(step)(xs), rtol=1e-5, atol=1e-6)
