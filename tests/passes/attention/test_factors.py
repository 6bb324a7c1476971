"""Factors outside the scores: on widened queries and keys, and on the weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.passes.attention.checks import (
    HALF,
    HEADS,
    ROWS,
    STEPS,
    attend,
    check,
    operands,
    planned,
    with_gradients,
)
from tests.passes.attention.test_near_misses import codes, with_cotangent
from tests.passes.loops.checks import normal

VALID = np.arange(STEPS) < np.array([[7], [STEPS]])
PAIRS = (VALID[:, :, None] & VALID[:, None, :])[:, None]


def widened(scale, hide=lambda x: x):
    def fun(q, k, v):
        scores = jnp.einsum("btnh,bsnh->bnts", *scale(jnp.float32(q), jnp.float32(k)))
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(hide(scores)).astype(v.dtype), v)

    return fun


@pytest.mark.parametrize(
    ("scale", "hide"),
    [
        (lambda q, k: (q / jnp.sqrt(24.0), k), lambda x: x),
        (lambda q, k: (0.3 * q, k * 0.7), lambda x: x + jnp.where(PAIRS, 0, -1e38)),
        (lambda q, k: (q, k / 3), lambda x: x / 2 + jnp.where(PAIRS, 0, -1e4)),
    ],
)
def test_operands_that_are_widened_and_then_scaled(scale, hide):
    check(with_gradients(widened(scale, hide)), *operands())


def test_flax_weights_in_float32_over_one_key_head():
    def fun(q, k, v):
        k, v = (jnp.repeat(x, HEADS, 2) for x in (k, v))
        weights = nn.dot_product_attention_weights(q, k, dtype=jnp.float32)
        return jnp.einsum("bnts,bsnh->btnh", weights.astype(v.dtype), v)

    check(with_gradients(fun), *operands(key_heads=1))


@pytest.mark.parametrize(
    "scale",
    [
        lambda q, k: (3 / q, k),
        lambda q, k: (q + 3, k),
        lambda q, k: (q * 0, k),
        lambda q, k: (q * normal(HEADS, 1), k),
        lambda q, k: (q / k.max(), k),
    ],
)
def test_other_arithmetic_in_float32_makes_them_wide(scale):
    assert codes(widened(scale)) == ["full-precision"]


def gated(gate):
    return lambda q, k, v, by: attend(q, k, v, softmax=lambda x: gate(jax.nn.softmax(x), by))


BY_HEAD = gated(lambda p, by: jnp.einsum("...nts,n->...nts", p, by))
HEAD_MASK = np.int32([1, 0, 2, 1])


@pytest.mark.parametrize(
    ("fun", "by"),
    [
        (BY_HEAD, HEAD_MASK),
        (jax.checkpoint(BY_HEAD), HEAD_MASK.astype(HALF)),
        (gated(lambda p, by: jnp.einsum("tb,bnts->bnts", by, p)), normal(STEPS, ROWS, dtype=HALF)),
        (gated(lambda p, by: by[:, None, :, None] * p), VALID.astype(HALF)),
        (gated(jnp.multiply), HALF(0.5)),
    ],
    ids=["heads", "checkpoint", "transposed", "queries", "number"],
)
def test_weights_with_one_factor_for_all_keys(fun, by):
    check(with_gradients(fun), *operands(), by)


@jax.custom_jvp
def with_its_own_rule(scores, where):
    return jax.nn.softmax(scores, where=where)


@with_its_own_rule.defjvp
def _rule(primals, tangents):
    weights, where = with_its_own_rule(*primals), primals[1]
    mean = (weights * tangents[0]).sum(-1, keepdims=True, where=where)
    return weights, weights * jnp.where(where, tangents[0] - mean, 0)


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("softmax", [jax.nn.softmax, with_its_own_rule])
def test_weights_that_are_masked_again_by_a_constant(softmax, wrap):
    fun = lambda *qkv: attend(*qkv, softmax=lambda x: softmax(x, where=PAIRS))
    check(with_gradients(wrap(fun)), *operands())


@pytest.mark.parametrize(
    ("fun", "by", "argnums"),
    [
        (gated(lambda p, by: jnp.einsum("bnts,s->bnts", p, by)), normal(STEPS, dtype=HALF), (0,)),
        (BY_HEAD, HEAD_MASK.astype(HALF), (0, 3)),
        (gated(jnp.multiply), normal(ROWS, HEADS, STEPS, 1, dtype=HALF), (3,)),
        (gated(lambda p, by: with_cotangent(lambda g: g / by)(p * by)), HALF(3), (0,)),
        (gated(lambda p, by: with_cotangent(lambda g: g * by)(p)), HALF(3), (0,)),
    ],
    ids=["by key", "learned", "learned for each query", "only forward", "only backward"],
)
def test_other_factors_on_the_weights(fun, by, argnums):
    assert "fused-attention" not in planned(with_gradients(fun, argnums), *operands(), by).codes
