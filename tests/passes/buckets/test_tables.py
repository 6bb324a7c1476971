"""The gradient of a large embedding table, made after the others of a global norm."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_fuse import _ir as ir
from tests.helpers import run_passes
from tests.passes.loops.checks import QUICK, normal
from tests.properties.agreement import assert_agrees


def problem(words=2**15, norm=optax.tree.norm, make=normal):
    def loss(params, tokens):
        return jnp.sin(params["table"][tokens] @ params["dense"]).sum()

    def clipped(params, tokens):
        grads = jax.grad(loss)(params, tokens)
        scale = 1 / norm(grads)
        return grads["table"][:8] * scale, grads["dense"] * scale

    return clipped, {"table": make(words, 64), "dense": normal(64, 128)}, np.array([1, 5, 1])


def rewrite(fun, *args, target="gpu", **context):
    fused, graph, decisions = run_passes(fun, *args, passes=("buckets",), target=target, **context)
    return fused, graph, [x.code for x in decisions]


@pytest.mark.parametrize("make", [normal, lambda *shape: jnp.full(shape, 0.1)], ids=["", "weak"])
def test_the_table_waits_for_the_other_gradients(make):
    fun, *args = problem(make=make)
    fused, graph, codes = rewrite(fun, *args)
    assert codes == ["delayed-table"]
    (scatter,) = (node for node in graph.nodes if node.op == "scatter-add")
    products = {node for node in graph.nodes if node.op == "dot_general"}
    assert products <= ir.ancestors(scatter.inputs[:1])
    assert_agrees(fused, fun, args, QUICK)


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"words": 64}, {}),
        ({"norm": lambda grads: 2.0}, {}),
        ({}, {"target": "cpu"}),
        ({}, {"auto_sharded": True}),
    ],
    ids=["small", "no norm", "cpu", "sharded"],
)
def test_other_tables_are_left_alone(options, context):
    assert not rewrite(*problem(**options), **context)[2]
