"""Arithmetic on a whole stack moves into the step that reads it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_trees_match
from tests.kernels.checks import forced
from tests.passes.loops.checks import evaluate, normal, rewrite

XS = normal(6, 6, 6)


def decay(xs):
    return lax.scan(lambda h, x: (0.5 * h + x, h), jnp.zeros(xs.shape[1:], xs.dtype), xs)[1]


def check(fun, *args, target="sm_90"):
    with forced():
        result = rewrite(fun, *args, target=target, passes=("loops", "kernels"))
    assert_trees_match(evaluate(result.fun, *args), evaluate(fun, *args), rtol=1e-5, atol=1e-5)
    return result


@pytest.mark.parametrize(
    "produce",
    [
        lambda x, s: 2 * x + s,
        lambda x, s: (s - x.transpose(1, 2, 0)).transpose(0, 2, 1) * 3,
        lambda x, s: jnp.maximum(x * x, jnp.full(x.shape, s)).T,
        lambda x, s: lax.select(x > s, jnp.ones_like(x), jnp.zeros_like(x)),
    ],
    ids=["affine", "between transposes", "squared", "through booleans"],
)
def test_only_transposes_are_left_outside(produce):
    result = check(lambda x, s: decay(produce(x, s)), XS, np.float32(0.3))
    outside = {node.op for node in result.graph.nodes if node.outputs[0].shape == XS.shape}
    assert "computed-in-step" in result.codes
    assert outside <= {"transpose", "jit"}


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: (lambda y: (decay(y), y))(2 * x),
        lambda x: decay(x * x[::-1]),
        lambda x: decay(x * x[:1]),
        lambda x: decay(jnp.exp(x)),
        lambda x: lax.scan(lambda h, y: (h + y, h), x[0], x > 0)[1],
        lambda x: lax.scan(lambda h, y: (h @ x[0] / 6 + y, h), x[0], 2 * x)[1],
    ],
    ids=["read elsewhere", "two stacks", "a row", "costly", "narrower", "a network"],
)
def test_what_stays_outside(fun):
    assert "computed-in-step" not in check(fun, XS).codes


@pytest.mark.parametrize(
    "produce",
    [
        lambda x: x.astype(jnp.float8_e4m3fn).astype(float),
        lambda x: x.astype(jnp.int4).astype(float),
        lambda x: abs(x * (1 + 1j)),
    ],
    ids=["float8", "int4", "complex"],
)
def test_a_type_that_would_cost_the_kernel_stays_outside(produce):
    codes = check(lambda x: decay(2 * produce(x)), XS).codes
    assert codes == ["computed-in-step", "one-kernel"]


def test_a_cpu_keeps_it_outside():
    assert "computed-in-step" not in check(lambda x: decay(2 * x), XS, target="cpu").codes


def test_a_result_that_only_the_loss_reads_is_not_stored():
    def loss(gates, inputs):
        def step(h, pair):
            return (pair[0] * h + pair[1],) * 2

        states = jax.vmap(lambda *xs: lax.scan(step, xs[1][0], xs)[1])(gates, inputs)
        return jnp.sum(states**2)

    gates = normal(64, 4, 1024, scale=0.5)
    result = check(jax.grad(loss, (0, 1)), gates, gates + 1)
    forward, _ = (node for node in result.graph.nodes if node.op == "loop_kernel")
    assert [value.size for value in forward.outputs].count(gates.size) == 1
