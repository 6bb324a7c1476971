"""Scans that have no weights to thin out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from examples.models.scans import FORMS, WORKLOADS
from jaxopt_fuse import _ir as ir
from tests.helpers import assert_trees_match, count_ops, temp_bytes
from tests.passes.loops.checks import check, evaluate, normal, rewrite

pytestmark = pytest.mark.usefixtures("on_cpu")


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, np.float32)


def iterations(graph):
    """Of each outermost scan."""
    scans = [ir.Scan.of(node) for node in graph.nodes if node.op == "scan"]
    return [scan.length // scan.unroll for scan in scans]


def returns(rewards, **options):
    step = lambda later, reward: (reward + 0.9 * later,) * 2
    return lax.scan(step, rewards[0], rewards, reverse=True, **options)[1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_each_benchmark_is_unrolled_at_full_size(name, form):
    fun, shapes = WORKLOADS[name].program(form=form)
    result = rewrite(fun, *shapes)
    assert result.codes.count("unrolled") == (1 if name == "gae" else 2)
    assert max(iterations(result.graph)) <= WORKLOADS[name].full["T"] / 4


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["mamba", "ctc", "kalman"])
def test_a_small_benchmark_keeps_its_gradient(name, target):
    fun, _ = WORKLOADS[name].program(small=True, form="batched")
    args = WORKLOADS[name].arguments(small=True, form="batched")
    result = rewrite(fun, *args, target=target)
    assert ("expanded-linalg" in result.codes) == ((name, target) == ("kalman", "gpu"))
    assert result.applied or name != "mamba"
    assert_trees_match(evaluate(result.fun, *args), evaluate(fun, *args), rtol=1e-4, atol=1e-4)


def test_a_fori_loop_is_a_scan_too():
    fun = lambda x: lax.fori_loop(0, 640, lambda i, x: jnp.sin(x) + i % 3, x)
    assert iterations(check(fun, normal(4)).graph) == [20]


def test_steps_that_are_left_over_copy_no_array():
    result = rewrite(returns, shape(1009, 256))
    assert iterations(result.graph)[0] < 64
    assert temp_bytes(jax.jit(result.fun), shape(1009, 256)) < 0.2 * 1009 * 256 * 4


def test_a_short_inner_loop_is_unrolled_with_the_outer_one():
    def fun(xs):
        settle = lambda h, x: (lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h + x), h), h)
        return lax.scan(settle, xs[0], xs)

    result = check(fun, normal(128, 4))
    assert result.codes == ["unrolled"] * 2 and iterations(result.graph)[0] < 32


def test_a_cell_that_is_scanned_over_one_step_is_thinned():
    def fun(w, xs):
        cell = lambda h, x: (jnp.tanh(x @ w + h @ w.T),) * 2
        return lax.scan(lambda h, x: lax.scan(cell, h, x[None]), xs[0], xs)

    assert check(fun, normal(8, 8, scale=0.3), normal(32, 4, 8)).codes == ["inlined", "thinned"]


def layers(ws, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0]


LEFT = {
    "no-launches": (returns, [shape(1000, 16)], "cpu"),
    "unrolled-by-hand": (lambda x: returns(x, unroll=2), [shape(1000, 16)], "gpu"),
    "no-room": (layers, [shape(12, 512, 512), shape(8, 512)], "gpu"),
    "no-gain": (layers, [shape(48, 4096, 4096), shape(8192, 4096)], "gpu"),
    "tiny": (returns, [shape(1, 16)], "gpu"),
}


@pytest.mark.parametrize("code", LEFT)
def test_a_scan_that_would_not_gain_is_left(code):
    fun, shapes, target = LEFT[code]
    result = rewrite(fun, *shapes, target=target)
    assert result.codes == [code] and not result.applied


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_residual_that_is_a_sum_of_known_values_is_not_stored(target):
    def loss(scale, table, shifts):
        return lax.scan(lambda c, y: (c + scale * (table + y), None), table, shifts)[0].mean()

    def held(steps):
        args = np.float32(2), normal(64, 64), normal(steps)
        result = check(jax.grad(loss), *args, target=target)
        assert "recomputed" in result.codes
        return temp_bytes(jax.jit(result.fun), *args)

    assert held(256) < 1.5 * held(64)


def test_a_residual_that_takes_a_function_is_stored():
    def loss(table, shifts):
        return lax.scan(lambda c, y: (c * jnp.exp(table + y), None), table, shifts)[0].mean()

    result = rewrite(jax.grad(loss, 1), shape(64, 64), shape(32), target="cpu")
    assert count_ops(result.graph, "exp") == 1
