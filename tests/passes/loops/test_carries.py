"""A carry of many small leaves is packed, so that its update is a few kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match, kernels
from tests.passes.loops.checks import check, normal, rewrite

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
    expected = jax.jit(train)(state, BATCHES)
    assert kernels(jf.jit(train), jf.pack(state), BATCHES) < kernels(jax.jit(train), state, BATCHES)
    assert_trees_match(jf.unpack(jf.jit(train)(jf.pack(state), BATCHES)), expected, rtol=1e-4)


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

    assert not rewrite(accumulate, PARAMS, BATCHES).applied


def test_leaves_that_may_be_partitioned_stay_apart():
    assert not rewrite(train, (PARAMS, TX.init(PARAMS)), BATCHES, auto_sharded=True).applied


def test_python_scalars_going_in_and_coming_out():
    def fun(xs):
        step = lambda c, x: (([v + x for v in c[0]], [1.0] * 4), c[1][0])
        return lax.scan(step, ([0.0] * 8, [xs[0]] * 4), xs)

    assert check(fun, normal(5)).said("packed 12 leaves")
