"""The gradients of biases and scales, summed over the batch in two stages."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxopt_fuse import _ir as ir
from tests.helpers import run_passes
from tests.passes.loops.checks import QUICK, filled, normal
from tests.properties.agreement import assert_agrees


def problem(rows=(8, 128), norm=nn.LayerNorm, dtype=jnp.float32):
    """The gradient function of a three-layer network, and its arguments."""
    layers = [f for _ in range(3) for f in (nn.Dense(6, dtype=dtype), nn.tanh, norm(dtype=dtype))]
    model, x = nn.Sequential(layers), normal(*rows, 6)
    variables = filled(jax.eval_shape(model.init, jax.random.key(0), x))

    def loss(params, x):
        y, _ = model.apply({**variables, "params": params}, x, mutable="batch_stats")
        return jnp.mean(jnp.sin(y.astype(jnp.float32)))

    return jax.grad(loss), variables["params"], x


def rewrite(fun, *args, target="gpu", **context):
    return run_passes(fun, *args, passes=("buckets",), target=target, **context)


def longest_sum(graph):
    sums = (node for node in ir.walk(graph) if node.op == "reduce_sum")
    return max(node.inputs[0].size // node.outputs[0].size for node in sums)


@pytest.mark.parametrize(("rows", "longest"), [((8, 128), 32), ((1100,), 44)])
def test_all_layers_share_the_second_stage(rows, longest):
    fun, *args = problem(rows)
    fused, graph, decisions = rewrite(fun, *args)
    assert_agrees(fused, fun, args, QUICK)
    assert [decision.code for decision in decisions] == ["split-sums"]
    assert longest_sum(graph) == longest


def test_a_barrier_keeps_the_two_stages_from_becoming_one_sum_again():
    _, graph, _ = rewrite(*problem())
    (joined,) = (node for node in graph.nodes if node.op == "concatenate")
    assert [part.op for part in joined.inputs] == ["optimization_barrier"] * 9


def test_half_precision_is_no_less_accurate():
    fun, *args = problem(dtype=jnp.bfloat16)
    fused, _, decisions = rewrite(fun, *args)
    assert decisions

    def flat(fun):
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.jit(fun)(*args))])

    reference = flat(problem()[0])
    ours, theirs = (np.linalg.norm(flat(f) - reference) for f in (fused, fun))
    assert ours <= 2 * theirs


def test_sums_that_wait_for_each_other_are_not_joined():
    def batch_norm(dtype):
        return nn.BatchNorm(use_running_average=False, dtype=dtype)

    fun, *args = problem(norm=batch_norm)
    fused, _, decisions = rewrite(fun, *args)
    assert "split-sums" in [decision.code for decision in decisions]
    assert_agrees(fused, fun, args, QUICK)


@pytest.mark.parametrize(
    ("rows", "context"),
    [
        ((512,), {}),
        ((8192,), {}),
        ((1031,), {}),
        ((1024,), {"target": "cpu"}),
        ((1024,), {"auto_sharded": True}),
    ],
)
def test_other_sums_are_left_alone(rows, context):
    _, graph, decisions = rewrite(*problem(rows), **context)
    assert not decisions
    assert longest_sum(graph) == rows[0]


def test_a_sum_that_shards_its_result_is_left_alone():
    def loss(biases, x):
        for bias in biases:
            x = jnp.sin(x + lax.broadcast_in_dim(bias, x.shape, (1,), out_sharding=P()))
        return x.sum()

    with jax.set_mesh(jax.make_mesh((1,), ("model",), (AxisType.Explicit,))):
        biases = [jax.device_put(normal(4, seed=i), P("model")) for i in range(4)]
        _, _, decisions = rewrite(jax.grad(loss), biases, normal(1024, 4))
    assert not decisions


def test_an_unreduced_sum_is_left_alone():
    def total(biases, x):
        return sum(jnp.sum(lax.broadcast(bias, (1024,)) * x) for bias in biases)

    with jax.set_mesh(jax.make_mesh((1,), ("data",), (AxisType.Explicit,))):
        biases = [jax.device_put(normal(4, seed=i), P(reduced={"data"})) for i in range(4)]
        x = jax.device_put(normal(1024, 4), P(reduced={"data"}))
        _, _, decisions = rewrite(jax.grad(total), biases, x)
    assert not decisions
