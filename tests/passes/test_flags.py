"""A product with booleans clears a NaN where it does under `jax.jit`; its near misses do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match
from tests.kernels.checks import forced
from tests.passes.loops.checks import normal

VALID = np.arange(32).reshape(4, 8) % 3 > 0
XS = np.where(VALID, normal(6, 4, 8), np.float32([np.nan, -np.inf] * 4))
W = normal(8, 8, scale=0.3)


@pytest.fixture(autouse=True)
def _every_loop_rewritten(rewrite_tiny_loops, kernels_run):
    with forced():
        yield


def check(fun, target, code):
    """Returns whether all results are finite."""
    ours, args = jf.jit(fun, target=target), (W, XS, VALID)
    expected = jax.jit(fun)(*args)
    assert_trees_match(ours(*args), expected, atol=1e-5)
    assert code in {x.code for x in jf.explain(ours, *args).rewrites}
    return all(np.isfinite(x).all() for x in jax.tree.leaves(expected))


def decaying(term):
    return lambda w, xs, valid: lax.scan(
        lambda h, x: (h / 2 + term(x, valid),) * 2, jnp.zeros_like(xs[0]), xs
    )


@jax.custom_jvp
def spike(x):
    return (x > -9).astype(x.dtype)


spike.defjvps(lambda tangent, *_: tangent)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, valid: x * valid,
        lambda x, valid: jnp.isfinite(x).astype(x.dtype) * x,
        lambda x, valid: x * (valid * 1.0),
        lambda x, valid: x * lax.stop_gradient(valid + 0.0),
        lambda x, valid: x * spike(x),
        lambda x, valid: jnp.exp(~valid * -jnp.inf),
    ],
    ids=["argument", "computed", "times one", "plus zero", "custom derivative", "infinity"],
)
def test_a_kernel_clears_what_is_masked(term):
    assert check(decaying(term), "sm_90", "one-kernel")


@pytest.mark.parametrize(
    "term",
    [
        lambda x, valid: x * valid[0],
        lambda x, valid: x * jnp.broadcast_to(valid[0], x.shape),
        lambda x, valid: x * valid.astype(int),
        lambda x, valid: x * (2.0 - valid),
    ],
    ids=["smaller", "broadcast", "integers", "arithmetic"],
)
def test_other_products_keep_their_nans(term):
    assert not check(decaying(term), "sm_90", "one-kernel")


def test_a_vmapped_while_loop():
    def row(x, valid):
        return lax.while_loop(lambda h: h.sum() < 50, lambda h: h + 1 + abs(x) * valid, 0.0 * valid)

    assert check(lambda w, xs, valid: jax.vmap(row)(xs[0], valid), "sm_90", "one-kernel")


@pytest.mark.parametrize(
    ("target", "code"), [("cpu", "thinned"), ("gpu", "thinned"), ("sm_90", "one-kernel")]
)
def test_a_network_whose_mask_is_the_same_in_each_step(target, code):
    def fun(w, xs, valid):
        step = lambda h, x: (jnp.tanh(h @ w + (x * valid) @ w),) * 2
        return lax.scan(step, jnp.zeros_like(xs[0]), xs)

    assert check(fun, target, code)


@pytest.mark.parametrize(
    "fun",
    [
        lambda w, xs, valid: lax.map(lambda x: x * valid, xs),
        lambda w, xs, valid: jnp.stack([xs[t] * valid for t in range(6)]),
    ],
    ids=["loop", "stack"],
)
def test_masking_that_is_vectorised(fun):
    assert check(fun, "cpu", "vectorised")


def test_a_shard_of_data_and_a_mask_that_all_shards_have(on_cpu):
    mesh, rows = jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), PartitionSpec("x")
    each = lambda xs, valid: lax.map(lambda x: x * valid, xs)
    mapped = jax.shard_map(each, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
    assert check(lambda w, xs, valid: mapped(xs, valid), "cpu", "vectorised")


@pytest.mark.parametrize("split", ["flags", "factor", "both"])
@pytest.mark.parametrize("is_number", [False, True])
def test_a_product_stays_partitioned(split, is_number, on_cpu):
    mesh = jax.make_mesh((2,), "x", (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
    rows, whole = (jax.NamedSharding(mesh, PartitionSpec(*axes)) for axes in ("x", ()))
    x = jax.device_put(XS[0], whole if split == "flags" else rows)
    valid = jax.device_put(VALID, whole if split == "factor" else rows)
    fun = lambda x, valid: x + 2.0 * valid if is_number else x * valid
    actual, expected = (jit(fun)(x, valid) for jit in (jf.jit, jax.jit))
    assert_trees_match(actual, expected)
    assert actual.sharding == expected.sharding


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_recomputed_factor_passes_a_nan_on(target):
    def loss(xs, w):
        def step(h, x):
            a = h @ w + jnp.where(jnp.isfinite(x), x, 0)
            h = jnp.tanh(a) * (a > 0)
            return h, h

        return jnp.sum(lax.scan(step, jnp.zeros_like(xs[0]), xs)[1][-1] * XS[0])

    assert not check(lambda w, xs, valid: jax.grad(loss)(xs, w), target, "recomputed")


def test_a_program_that_no_pass_changes_keeps_its_product():
    fun = lambda x, valid: x * valid
    ours, theirs = (jit(fun).lower(XS[0], VALID).as_text() for jit in (jf.jit, jax.jit))
    assert "multiply" in ours and ours == theirs
