"""A gradient around the rewritten program sums in the type that the weights are kept in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from tests.helpers import assert_within_ulps
from tests.passes.loops.checks import WIDTH, evaluate, normal, rewrite, with_gradients

W = {name: normal(WIDTH, WIDTH, seed=i, scale=0.2) for i, name in enumerate("xh")}
XS = np.abs(normal(512, 4, WIDTH, scale=0.3))


def mixed(dtype, scale=1):
    def loss(w, xs):
        def step(carry, x):
            h, count = carry
            h = jnp.tanh(x.astype(dtype) @ w["x"].astype(dtype) + h @ w["h"].astype(dtype))
            return (h, count + 1), h

        _, hs = lax.scan(step, (xs[0].astype(dtype), 0), xs)
        return scale * hs.astype(jnp.float32).sum()

    return loss


def error(actual, exact):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(exact), strict=True)
    return np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs])


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(("dtype", "scale"), [(jnp.bfloat16, 1), (jnp.float16, 256)])
def test_a_cast_leaves_the_loop_but_its_gradient_stays(dtype, scale, target):
    loss = mixed(dtype, scale)
    result = rewrite(loss, W, XS, target=target)
    assert set(result.matmuls) == {1}
    ours, plain, exact = (
        evaluate(jax.grad(fun), W, XS) for fun in (result.fun, loss, mixed(jnp.float32, scale))
    )
    assert error(ours, exact) <= 2 * error(plain, exact)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(f, 1),
        lambda f: jax.vmap(jax.grad(f), (None, 2)),
        lambda f: lambda w, xs: jax.jvp(lambda w: f(w, xs), (w,), (w,)),
        lambda f: jax.grad(lambda w, xs: jax.grad(f, 1)(w, xs).sum()),
    ],
    ids=["inputs", "vmap", "jvp", "second"],
)
def test_other_derivatives_agree(transform):
    def loss(w, xs):
        return mixed(jnp.bfloat16)(w, xs.reshape(32, -1, 1) * jnp.ones(WIDTH))

    xs = XS[:32, :, :2]
    actual, expected = (evaluate(transform(jit(loss)), W, xs) for jit in (jf.jit, jax.jit))
    assert_within_ulps(actual, expected, 2 * 2**16)  # two of bfloat16


def test_a_stack_of_one_cast_value_is_summed_at_once():
    def model(dtype):
        def fun(b):
            xs = jnp.asarray(XS[:, 0], dtype)
            _, bs = lax.scan(lambda c, _: (c, b.astype(dtype)), 0, length=len(xs))
            _, hs = lax.scan(lambda h, x: (jnp.tanh(h / 8 + x[0] * x[1]),) * 2, xs[0], (xs, bs))
            return hs.astype(jnp.float32).sum() + with_gradients(jnp.sin, 0)(b)[0].sum()

        return fun

    b = np.full(WIDTH, 0.1, np.float32)
    result = rewrite(model(jnp.bfloat16), b)
    assert "unstacked" in result.codes
    ours, exact = (evaluate(jax.grad(fun), b) for fun in (result.fun, model(jnp.float32)))
    assert error(ours, exact) < 0.01
