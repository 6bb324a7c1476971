"""Scores whose axes are merged or split by a reshape."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_fuse import _ir as ir
from tests.passes.attention.checks import (
    HEADS,
    ROWS,
    SIZE,
    STEPS,
    check,
    operands,
    planned,
    with_gradients,
)
from tests.passes.loops.checks import evaluate

CAUSAL = np.tri(STEPS, dtype=bool)
VALID = (np.arange(STEPS) < np.array([[7], [0]]))[:, None, None]


def merged(q, k, v, mask, shape=(ROWS, HEADS, STEPS, STEPS), softmax=jax.nn.softmax):
    q, k, v = (x.swapaxes(1, 2).reshape(-1, STEPS, SIZE) for x in (q, k, v))
    scores = jnp.where(mask, (q @ k.mT / 4).reshape(shape), -1e9)
    output = softmax(scores.reshape(-1, STEPS, STEPS)) @ v
    return output.reshape(ROWS, HEADS, STEPS, SIZE).swapaxes(1, 2)


def in_a_scan(q, *rest):
    return lax.scan(lambda q, _: (q + merged(q, *rest), None), q, length=2)[0]


def test_the_batch_and_the_heads_as_one_axis():
    check(with_gradients(in_a_scan), *operands(), VALID)


def test_groups_that_are_merged_for_the_softmax():
    def fun(q, k, v):
        scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(ROWS, STEPS, 2, -1, SIZE), k / 4)
        flat = jnp.where(CAUSAL[:, None], scores.reshape(ROWS, STEPS, HEADS, STEPS), -1e9)
        return jnp.einsum("btkgs,bskh->btkgh", jax.nn.softmax(flat).reshape(scores.shape), v)

    (verdict,) = planned(with_gradients(fun), *operands(key_heads=2)).decisions
    assert verdict.applied and "causal" in verdict.message


def test_a_softmax_keeps_its_own_derivative():
    softmax = jax.custom_jvp(
        lambda x: (e := jnp.exp(x - x.max(-1)[..., None])) / e.sum(-1)[..., None]
    )
    softmax.defjvps(lambda tangent, *_: 0 * tangent)
    fun, (q, *rest) = functools.partial(merged, softmax=softmax), (*operands(), VALID)
    result = planned(fun, q, *rest)
    assert result.codes == ["fused-attention"]
    assert not evaluate(lambda q: jax.jvp(lambda q: result.fun(q, *rest), (q,), (q,))[1], q).any()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((STEPS, -1, STEPS), jnp.bfloat16), ((ROWS, HEADS, STEPS, -1), np.float32)]
)
def test_what_is_not_fused_is_not_split(shape, dtype):
    fun = functools.partial(merged, shape=shape)
    args = *operands(dtype=dtype), VALID[0]
    assert str(planned(fun, *args).graph) == str(ir.trace(fun, *args))
