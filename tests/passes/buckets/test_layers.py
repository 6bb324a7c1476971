"""The gradients of many small, equal layers, taken in batches."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxopt_fuse as jf
from tests.helpers import count_ops, run_passes
from tests.passes.loops.checks import QUICK, normal
from tests.properties.agreement import assert_agrees


def problem(layers=17, rows=2, width=32, pack=jf.pack, dtype=jnp.float32, precise=()):
    """A step of gradient descent on a residual network, and its arguments."""

    def loss(params, x):
        for n, (weight, bias) in enumerate(params):
            precision = lax.Precision.HIGH if n in precise else None
            x += jnp.tanh(
                jnp.dot(x, weight.astype(dtype), precision=precision) + bias.astype(dtype)
            )
        return jnp.sin(x.astype(jnp.float32)).mean()

    def step(params, x):
        return jax.tree.map(lambda p, g: p - g, params, jax.grad(loss)(params, x))

    def packed(params, x):
        return jf.pack(step(jf.unpack(params), x))

    shapes = (width, width), (width,)
    params = [tuple(normal(*shape, seed=n) / width for shape in shapes) for n in range(layers)]
    return (packed if pack else step), (pack or list)(params), normal(rows, width, dtype=dtype)


def rewrite(fun, *args, target="gpu", **context):
    fused, graph, decisions = run_passes(fun, *args, passes=("buckets",), target=target, **context)
    return fused, graph, [x.code for x in decisions].count("batched-gradients")


def test_eight_layers_share_a_product_and_a_sum():
    fun, *args = problem()
    fused, graph, batches = rewrite(fun, *args)
    _, plain, _ = rewrite(fun, *args, target="cpu")
    assert batches == 2
    for op in "dot_general", "reduce_sum":
        assert count_ops(plain, op) - count_ops(graph, op) == 14
    assert_agrees(fused, fun, args, QUICK)


def test_scales_are_batched_and_a_residual_streams_cotangent_is_stored():
    def loss(params, x):
        for weight, scale in params:
            x += jnp.tanh(x * scale) @ weight
        return jnp.sin(x).mean()

    def step(packed, x):
        params = jf.unpack(packed)
        return jf.pack(jax.tree.map(lambda p, g: p - g, params, jax.grad(loss)(params, x)))

    _, *args = problem(layers=8, width=64)
    fused, graph, batches = rewrite(step, *args)
    assert batches == 2
    fenced = [node.inputs[0].op for node in graph.nodes if node.op == "optimization_barrier"]
    assert fenced.count("add_any") == 7
    assert_agrees(fused, step, args, QUICK)


def test_the_casts_of_half_precision_gradients_are_batched_too():
    _, graph, _ = rewrite(*problem(dtype=jnp.bfloat16))
    casts = (node.outputs[0] for node in graph.nodes if node.op == "convert_element_type")
    assert [x.dtype for x in casts if x.shape == (8, 32, 32)] == [jnp.float32] * 2


def test_only_the_sums_are_batched_where_a_launch_is_little_of_a_products_time():
    _, graph, batches = rewrite(*problem(width=640, layers=8))
    assert batches == 1 and count_ops(graph, "dot_general") == 3 * 8 - 1


def test_layers_of_another_precision_are_kept_apart():
    assert rewrite(*problem(precise=(3, 11)))[2] == 1


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"layers": 7}, {}),
        ({"rows": 64}, {}),  # the stacks would be much of the step's memory
        ({"pack": None}, {}),
        ({}, {"target": "cpu"}),
        ({}, {"auto_sharded": True}),
    ],
    ids=str,
)
def test_other_gradients_are_left_alone(options, context):
    assert rewrite(*problem(**options), **context)[2] == 0
