"""A carry of many small leaves is packed, so that its update is a few kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_fuse as jf
from jaxopt_fuse._report import hlo
from tests.helpers import kernels
from tests.passes.loops.checks import QUICK, assert_same_results, check, normal, rewrite

PASSES = ("loops", "buckets")
PARAMS = [{"w": normal(4, 4, seed=i, scale=0.5), "b": normal(4, seed=i)} for i in range(6)]
BATCHES = normal(5, 3, 4)
TX = optax.adamw(1e-2, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params))


def loss(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return jnp.mean(x**2)


def train(state, batches):
    def step(state, batch):
        params, opt_state = state
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, opt_state = TX.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    return lax.scan(step, state, batches)


def carry_shapes(result):
    (scan,) = result.loops
    return sorted(value.shape for value in scan.split_inputs(scan.body.inputs)[1])


def count(result, op):
    return sum(node.op == op for node in result.loops[0].body.nodes)


def test_a_hundred_scalars_become_one_vector():
    def decay(scalars, xs):
        return lax.scan(lambda c, x: ({k: 0.9 * v + x for k, v in c.items()}, None), scalars, xs)[0]

    args = {str(i): np.float32(i) for i in range(100)}, normal(5)
    result = check(decay, *args, passes=PASSES)
    assert carry_shapes(result) == [(100,)]
    assert count(result, "mul") == 1


def test_parameters_and_moments_get_matching_buckets():
    state = PARAMS, TX.init(PARAMS)
    result = check(train, state, BATCHES, passes=PASSES)
    assert carry_shapes(result) == [(), (120,), (120,), (120,)]
    assert count(result, "sqrt") == 1


def test_packed_state_stays_packed_through_the_loop():
    state = PARAMS, TX.init(PARAMS)
    assert kernels(jf.jit(train), jf.pack(state), BATCHES) < kernels(jax.jit(train), state, BATCHES)
    packed = lambda state, batches: jf.unpack(jf.jit(train)(jf.pack(state), batches))
    assert_same_results(packed, train, state, BATCHES)


def test_dtypes_and_weak_types_get_buckets_of_their_own():
    def fun(xs):
        init = [1.0] * 4 + [jnp.float32(1)] * 4 + [jnp.int32(1)] * 4, jax.random.key(0)
        step = lambda c, x: (([v * 2 for v in c[0]], jax.random.split(c[1])[0]), c[0][5] + x)
        return lax.scan(step, init, xs, reverse=True)

    assert carry_shapes(check(fun, normal(5))) == [(), (4,), (4,), (4,)]


def test_large_leaves_are_not_copied():
    def fun(carry):
        return lax.scan(lambda c, _: ([v * 0.5 for v in c], None), carry, length=4)[0]

    carry = [jax.ShapeDtypeStruct((size,), jnp.float32) for size in [3] * 8 + [50_000] * 8]
    assert carry_shapes(rewrite(fun, carry)) == [(24,)] + [(50_000,)] * 8


def test_accumulated_gradients_are_not_copied():
    def accumulate(params, batches):
        step = lambda total, x: (jax.tree.map(jnp.add, total, jax.grad(loss)(params, x)), None)
        return lax.scan(step, jax.tree.map(jnp.zeros_like, params), batches)[0]

    assert "packed-carry" not in rewrite(accumulate, PARAMS, BATCHES).codes


def test_leaves_that_may_be_partitioned_stay_apart():
    result = rewrite(train, (PARAMS, TX.init(PARAMS)), BATCHES, auto_sharded=True)
    assert "packed-carry" not in result.codes


def test_python_scalars_going_in_and_coming_out():
    def fun(xs):
        step = lambda c, x: (([v + x for v in c[0]], [1.0] * 4), c[1][0])
        return lax.scan(step, ([0.0] * 8, [xs[0]] * 4), xs)

    result = check(fun, normal(5))
    assert result.codes == ["packed-carry"]
    assert carry_shapes(result) == [(4,), (8,)]


def kernels_in_loops(fun, *args):
    text = jax.jit(fun, compiler_options=QUICK).lower(*args).compile().as_text()
    return sum(kernel.runs for kernel in hlo.kernels(text) if kernel.in_loop)


def cascade(leaves, x, rate):
    """Pairs of a level and a gain, of which each level follows the one before it."""
    new = []
    for level, gain in zip(leaves[::2], leaves[1::2], strict=True):
        new += [x := level + (x - level) / (gain + 2), 1 / (rate + 1 / gain)]
    return new


FUNCTIONS = jnp.sin, jnp.tanh, jnp.exp, jnp.cos
UPDATES = {
    "coupled": cascade,
    "partly coupled": lambda c, x, rate: cascade(c[:10], x, rate) + [rate * v for v in c[10:]],
    "different": lambda c, x, rate: [FUNCTIONS[i % 4](rate * v) + x for i, v in enumerate(c)],
    "to the mean": lambda c, x, rate: [v + rate * (sum(c) / len(c) - v) + x for v in c],
    "in a branch": lambda c, x, rate: lax.cond(x > 0, cascade, lambda c, *_: c, c, x, rate),
    "not elementwise": lambda c, x, rate: [rate * jnp.cumsum(v).reshape(v.shape) + x for v in c],
}


@pytest.mark.parametrize("shape", [(), (5,)])
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "gradient"])
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.usefixtures("on_cpu")
def test_packing_adds_no_kernels(update, transform, shape):
    @transform
    def fun(rate, leaves, xs):
        step = lambda t, c: UPDATES[update](c, xs[t], rate)
        return sum(map(jnp.sum, lax.fori_loop(0, len(xs), step, leaves)))

    args = np.float32(0.5), [np.ones(shape, np.float32)] * 20, normal(8)
    result = rewrite(fun, *args, passes=PASSES, target="cpu")
    if "packed-carry" in result.codes:
        assert kernels_in_loops(result.fun, *args) <= kernels_in_loops(fun, *args)


def test_only_the_leaves_that_gain_are_packed():
    def fun(counts, chain, xs):
        step = lambda c, x: (([n + 1 for n in c[0]], cascade(c[1], x, 0.5)), None)
        return lax.scan(step, (counts, chain), xs)[0]

    args = [np.int32(i) for i in range(9)], [np.float32(1)] * 4, normal(5)
    assert carry_shapes(check(fun, *args, passes=PASSES)) == [()] * 4 + [(9,)]


def test_an_update_in_a_branch_gets_matching_buckets():
    tx = optax.apply_if_finite(optax.adam(1e-2), 3)

    def step(state, batch):
        updates, opt_state = tx.update(jax.grad(loss)(state[0], batch), state[1])
        return (optax.apply_updates(state[0], updates), opt_state), None

    fun = lambda state, batches: lax.scan(step, state, batches)[0]
    result = check(fun, (PARAMS, tx.init(PARAMS)), BATCHES, passes=PASSES)
    assert carry_shapes(result).count((120,)) == 3
