"""A sum that leaves a loop keeps its dtype, its casts and its terms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import assert_trees_equal, assert_trees_match, count_ops
from tests.passes.loops.checks import QUICK, evaluate, normal, rewrite
from tests.properties.agreement import assert_as_accurate
from tests.properties.totals import WIDTH, arguments, running_total

ARGS = W, _, XS, PS, QS = arguments()


def both(fun, *args, **options):
    result = rewrite(fun, *args, **options)
    assert {"thinned", "merged-total"} & set(result.codes)
    return evaluate(result.fun, *args), evaluate(fun, *args)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("term", [lambda p, q: p, lambda p, q: jnp.round(p).T @ jnp.sign(q)])
def test_float32_terms_are_summed_in_float64(term):
    fun = running_total(lambda p, q, h, big: [term(p, q)], jnp.float64)
    assert_trees_match(*both(fun, *ARGS), rtol=1e-13, atol=0)


@pytest.mark.parametrize(
    "terms",
    [
        lambda p, q, h, big: [p - q],
        lambda p, q, h, big: [(h * 1e-9).astype(jnp.float16).astype(h.dtype)],
        lambda p, q, h, big: [(p * 30).astype(jnp.float16).astype(h.dtype)],
        lambda p, q, h, big: [(p > q).astype(h.dtype) - p.astype(jnp.int32).astype(h.dtype) % 2],
        lambda p, q, h, big: [jnp.sign(p - q) * (big * big)],
        lambda p, q, h, big: [p * 1e34 / big],
    ],
    ids=["difference", "underflow", "overflow", "integers", "infinite factor", "tiny factor"],
)
@pytest.mark.usefixtures("on_cpu")
def test_each_step_computes_its_whole_term(terms):
    assert_trees_match(*both(running_total(terms), *ARGS), atol=0)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.int8, jnp.uint32])
def test_a_narrow_total_rounds_or_wraps_in_every_step(dtype):
    fun = running_total(lambda p, q, h, big: [p.astype(jnp.int32)], dtype)
    assert_trees_equal(*both(fun, *ARGS))


@pytest.mark.usefixtures("on_cpu")
def test_terms_that_cancel_from_one_step_to_the_next():
    ps = np.stack([PS, -QS], 1).reshape(-1, *PS.shape[1:])[: len(PS)]
    fun, args = running_total(lambda p, q, h, big: [p]), (*ARGS[:3], ps, QS)
    result = rewrite(fun, *args)
    assert "thinned" in result.codes
    assert_as_accurate(result.fun, fun, args, QUICK)


def gradient(drive):
    """The gradient by `v` of a cell whose input is `drive(v, p, q)`."""

    def loss(v, w, ps, qs):
        def step(h, item):
            h = drive(v, *item).astype(h.dtype) + jnp.tanh(h @ w)
            return h, h

        return lax.scan(step, jnp.zeros(ps.shape[1:], w.dtype), (ps, qs))[1].sum()

    return jax.grad(loss)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "drive",
    [lambda v, p, q: p * v[0] - q * v[0], lambda v, p, q: p @ v - q @ v],
    ids=["scale", "matrix"],
)
def test_the_shares_of_a_weight_that_is_used_twice_cancel_in_the_step(drive, target):
    args = W, 0 * W, PS, QS
    result = rewrite(gradient(drive), *args, target=target)
    assert max(result.matmuls) == 1
    assert_as_accurate(result.fun, gradient(drive), args, QUICK)


def half(x, dtype=jnp.bfloat16):
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("drive", "dtype"),
    [
        (lambda v, p, q: half(p) @ half(v), np.float32),
        (lambda v, p, q: jnp.dot(half(p), half(v), preferred_element_type=p.dtype), np.float32),
        (lambda v, p, q: half(p, jnp.float16) @ half(v, jnp.float16), np.float32),
        (lambda v, p, q: p @ v.astype(p.dtype), jnp.bfloat16),
        (lambda v, p, q: p @ v.astype(p.dtype), jnp.float16),
        (lambda v, p, q: p @ (0.5 * v * jnp.tri(WIDTH)) + q @ (v - v.T), np.float32),
    ],
)
def test_a_gradient_still_reaches_its_matmul(drive, dtype):
    result = rewrite(gradient(drive), W.astype(dtype), W, XS[:32], XS[32:64])
    assert result.matmuls == [1, 1]


@pytest.mark.usefixtures("on_cpu")
def test_a_gradient_that_goes_through_float16_and_back_underflows():
    fun = gradient(lambda v, p, q: p @ half(v, jnp.float16).astype(p.dtype))
    assert_trees_equal(*both(fun, W, W, 1e-10 * XS, XS))


@pytest.mark.usefixtures("x64")
def test_the_gradient_of_float64_weights_is_summed_in_float64():
    fun = gradient(lambda v, p, q: p @ v.astype(p.dtype))
    args = W.astype(np.float64), 0 * W, np.round(PS * 100), QS
    assert_trees_match(*both(fun, *args), rtol=1e-13, atol=0)


def test_a_float16_convolution_does_not_overflow_a_float32_gradient():
    def drive(v, p, q):
        operands = half(p[:, None], jnp.float16), half(v[None, :1, :3], jnp.float16)
        return lax.conv_general_dilated(*operands, (1,), "SAME")[:, 0]

    assert_trees_match(*both(gradient(drive), W, 0 * W, PS / 100, QS), rtol=2e-3)


def test_merging_matmuls_leaves_the_rest_of_their_sum_alone():
    def fun(w, ps, qs):
        def step(h, item):
            h = jnp.tanh(h @ w + jnp.sin(h) @ w.T + (item[0] + -item[1]))
            return h, h

        return lax.scan(step, ps[0] * 0, (ps, qs))[1]

    args = W / 2, PS, QS
    result = rewrite(fun, *args)
    assert set(result.matmuls) == {1}
    assert_as_accurate(result.fun, fun, args, QUICK)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_halves_of_a_narrow_matmul_are_added_before_they_are_rounded(dtype, target):
    def fun(w, xs):
        def step(h, x):
            y = jnp.concatenate([x, h], 1) @ jnp.concatenate([w, -w])
            return jnp.minimum(y * y + 100, 100), y

        return lax.scan(step, jnp.full_like(xs[0], 100), xs)[1]

    args = W.astype(dtype), (100 + XS).astype(dtype)
    result = rewrite(fun, *args, target=target)
    assert "thinned" in result.codes
    assert_as_accurate(result.fun, fun, args, QUICK)


def test_a_total_over_leaves_leaves_its_other_terms_alone():
    def fun(leaves, p, q):
        return sum(map(jnp.sum, leaves)) + (p + -q)

    args = [normal(3, seed=i) for i in range(6)], np.float32(1e8), np.float32(1e8)
    assert_trees_match(*both(fun, *args, passes=("buckets",)))


@pytest.mark.usefixtures("x64")
def test_a_total_over_leaves_stays_in_float64():
    def fun(leaves):
        return sum(leaf.sum().astype(jnp.float64) for leaf in leaves)

    leaves = [np.full(2, 10.0**i, np.float32) for i in range(9)]
    assert_trees_equal(*both(fun, leaves, passes=("buckets",)))


@pytest.mark.usefixtures("x64")
def test_a_masking_loop_wraps_a_64_bit_counter():
    def fun(count, xs):
        step = lambda n, x: (n + np.uint64(2**62 + 12345), jnp.where(x > 0, x, 0))
        return lax.scan(step, count, xs)

    args = np.uint64(1), XS[:7]
    result = rewrite(fun, *args, passes=("masks",))
    assert count_ops(result.graph, "scan") == 0
    assert_trees_equal(evaluate(result.fun, *args), evaluate(fun, *args))
