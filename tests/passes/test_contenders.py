"""What is compared with its own maximum is computed once, so that some element wins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from jaxopt_fuse import _ir as ir
from tests.helpers import assert_trees_match
from tests.kernels.checks import forced
from tests.passes.loops.checks import normal
from tests.properties import programs
from tests.properties.check import check


def top(a):
    return a.max(1, keepdims=True)


def pooled(a):
    return a * top(a)


@jax.custom_vjp
def custom_top(a):
    return top(a)


@jax.custom_vjp
def custom_maximum(a, b):
    return jnp.maximum(a, b)


@jax.custom_jvp
def fires(a):
    return (a >= 0).astype(a.dtype)


custom_top.defvjp(lambda a: (top(a), (a, top(a))), lambda r, g: (g * (r[0] == r[1]),))
custom_maximum.defvjp(
    lambda a, b: (jnp.maximum(a, b), (a, b, jnp.maximum(a, b))),
    lambda r, g: (g * (r[0] == r[2]), g * (r[1] == r[2])),
)
fires.defjvps(lambda tangent, *_: tangent / 4)

PICKS = {
    "max": pooled,
    "winner": lambda a: a * (a >= top(a)),
    "median": lambda a: jnp.where(a < jnp.median(a[:, :7], 1, keepdims=True), 0, a),
    "segments": lambda a: a * jax.ops.segment_max(a.T, jnp.arange(8) // 4, 2).T.repeat(4, 1),
    "gap": lambda a: a * (a - top(a) >= 0),
    "sign": lambda a: a * (1 + jnp.sign(a - lax.stop_gradient(top(a)))),
    "floor": lambda a: a * (1 + jnp.floor((a - lax.stop_gradient(top(a))) / 8)),
    "spike": lambda a: a * fires(a - lax.stop_gradient(top(a))),
    "custom rule": lambda a: a * custom_top(a),
}


@pytest.mark.usefixtures("rewrite_tiny_loops", "kernels_run")
@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("name", PICKS)
def test_the_gradient_of_a_cell_that_picks_among_its_units(name, target):
    check_cell(lambda w, h, x: PICKS[name](1.3 * jax.nn.sigmoid(h @ w + x) + 0.7 * x), target)


@pytest.mark.usefixtures("rewrite_tiny_loops", "kernels_run")
@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_custom_rule_that_compares_with_a_function_of_the_input(target):
    def cell(w, h, x):
        return custom_maximum(1.3 * jax.nn.sigmoid(h @ w + x) + 0.7 * x, 0.3 * x + 0.9)

    check_cell(cell, target)


@pytest.mark.usefixtures("rewrite_tiny_loops")
def test_a_maximum_in_an_unrolled_step():
    check_cell(lambda w, h, x: h / 2 + pooled(x * w[0] + 0.3), "gpu", {"recomputed"})


def pooling_its_input(w, h, x):
    return jnp.tanh(h @ w + pooled(x * w[0] + 0.3))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="XLA fuses across barriers on a CPU")
@pytest.mark.usefixtures("rewrite_tiny_loops")
def test_a_maximum_that_leaves_the_loop():
    """On a CPU with JAX 0.12, `jax.jit` loses a winner here itself."""
    check_cell(pooling_its_input, "gpu", reference=jax.disable_jit())


@pytest.mark.usefixtures("rewrite_tiny_loops")
def test_a_maximum_stays_in_its_loop_on_a_cpu():
    check_cell(pooling_its_input, "cpu", {"exact-tie"})


def check_cell(cell, target, codes=frozenset({"thinned", "one-kernel"}), reference=jax.jit):
    def loss(w, xs):
        step = lambda h, x: (cell(w, h, x),) * 2
        return jnp.sum(lax.scan(step, jnp.zeros_like(xs[0]), xs)[1] ** 2)

    fun, args = jax.grad(loss, (0, 1)), (normal(8, 8, scale=0.3), normal(6, 4, 8))
    with forced():
        ours = jf.jit(fun, target=target)
        assert_trees_match(ours(*args), reference(fun)(*args), rtol=1e-4, atol=1e-3)
        assert codes & {x.code for x in jf.explain(ours, *args).rewrites}


def test_a_gradient_through_a_packed_update_with_a_maximum():
    assert "buckets/fused-update" in check(programs.generate(614396))


@pytest.mark.parametrize(
    ("test", "found"),
    [
        (lambda a, y: a.max() == a.T, ["sin"]),
        (lambda a, y: a > a.mean(), ["sin"]),
        (lambda a, y: a > 0, []),
        (lambda a, y: a != a, []),
        (lambda a, y: a == jnp.cos(y).max(), []),
        (lambda a, y: y == y.max() + a, []),
    ],
    ids=["maximum", "mean", "number", "itself", "another's", "an argument"],
)
def test_which_values_contend(test, found):
    x = np.ones((2, 2), np.float32)
    graph = ir.trace(lambda x, y: test(jnp.sin(x), y), x, x)
    assert [value.op for value in ir.contenders(graph)] == found
