"""Changing a graph, and the bodies inside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_fuse import _ir as ir
from tests.helpers import assert_trees_match, count_ops

X = np.array([0.5, -1.0, 2.0, 0.25], np.float32)


def ops(graph):
    return [node.op for node in graph.nodes]


@pytest.fixture
def graph():
    return ir.trace(lambda x: (lax.exp(lax.sin(x)), lax.cos(x)), X)


def test_without_an_edit_the_graph_is_the_same_object(graph):
    editor = ir.Editor(graph)
    editor.call(lax.neg, *graph.inputs)
    editor.replace(graph.outputs, graph.outputs)
    assert editor.finish() is graph


def test_an_edit_makes_a_copy_without_what_became_dead(graph):
    before, editor, sin = str(graph), ir.Editor(graph), graph.nodes[0]
    edit = editor.replace(sin.outputs, editor.call(lax.tan, *sin.inputs, like=sin))
    edited = editor.finish()
    assert ops(edited) == ["tan", "exp", "cos"]
    assert ir.source_line(edited.nodes[0]) == ir.source_line(sin)
    assert not editor.dropped(edit)
    assert str(graph) == before


def test_a_new_value_may_read_a_later_one_and_merges_with_its_twin(graph):
    editor, (sin, _, cos) = ir.Editor(graph), graph.nodes
    new = editor.call(lambda x, c: lax.cos(x) + c, *graph.inputs, *cos.outputs)
    editor.replace(sin.outputs, new)
    assert ops(editor.finish()) == ["cos", "add", "exp"]


def test_replacements_follow_each_other(graph):
    editor, (sin, _, cos) = ir.Editor(graph), graph.nodes
    editor.replace(sin.outputs, cos.outputs)
    editor.replace(cos.outputs, graph.inputs)
    edited = editor.finish()
    assert ops(edited) == ["exp"]
    assert edited.outputs[1] is edited.inputs[0]


@pytest.mark.parametrize("change", [lax.neg, lambda x: x], ids=["through a node", "directly"])
def test_the_edit_that_closes_a_cycle_is_dropped(graph, change):
    editor, (sin, _, cos) = ir.Editor(graph), graph.nodes
    first = editor.replace(sin.outputs, editor.call(change, *cos.outputs))
    second = editor.replace(cos.outputs, editor.call(change, *sin.outputs))
    edited = editor.finish()
    ir.verify(edited)
    assert [editor.dropped(first), editor.dropped(second)].count(True) == 1


@pytest.mark.parametrize(
    "change", [lambda x: x[:2], lambda x: x.astype(jnp.float16), lambda x: jnp.full(x.shape, 1.0)]
)
def test_a_replacement_must_have_the_same_shape_dtype_and_weak_type(graph, change):
    editor = ir.Editor(graph)
    with pytest.raises(TypeError, match="cannot replace"):
        editor.replace(graph.outputs[:1], editor.call(change, *graph.inputs))


def test_an_edit_that_would_reorder_effects_is_dropped():
    def fun(x):
        reference = jax.new_ref(x)
        reference[...] = lax.sin(x)
        return reference[...]

    graph = ir.trace(fun, X)
    (sin,) = (node for node in graph.nodes if node.op == "sin")
    editor = ir.Editor(graph)
    edit = editor.replace(sin.outputs, graph.outputs)
    assert editor.finish() is graph
    assert editor.dropped(edit)
    with pytest.raises(ValueError, match="has effects"):
        editor.replace(graph.outputs, graph.inputs)


def test_a_scan_comes_apart_and_runs_again():
    def fun(w, xs):
        return lax.scan(lambda c, x: (c * w + x, (c, x)), w, xs, reverse=True, unroll=2)

    graph = ir.trace(fun, X[0], X)
    scan = ir.Scan.of(graph.nodes[-1])
    assert (scan.length, scan.reverse, scan.unroll) == (4, True, 2)
    assert scan.split_inputs("wcx") == (["w"], ["c"], ["x"])
    assert_trees_match(scan.emit(X[0], X[0], X)[:2], jax.tree.leaves(fun(X[0], X))[:2])


def expand_tangents(graph):
    """A rewrite that keeps values and can be seen: `tan` becomes `sin / cos`."""
    graph = ir.rewrite_bodies(graph, expand_tangents)
    editor = ir.Editor(graph)
    for node in graph.nodes:
        if node.op == "tan":
            new = editor.call(lambda x: lax.sin(x) / lax.cos(x), *node.inputs, like=node)
            editor.replace(node.outputs, new)
    return editor.finish()


def step(x):
    return lax.tan(x) * X[: len(x)]  # with a constant, which ends up inside the rewritten body


def repeat(x):
    return lax.while_loop(lambda c: c[0] < 2 + x[0], lambda c: (c[0] + 1, step(c[1] / 9)), (0, x))


def per_shard(x):
    mesh = jax.make_mesh(
        (2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    shard = lambda x: lax.psum(step(x), "i")
    return jax.shard_map(shard, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())(x)


recomputed = jax.grad(lambda x: jax.checkpoint(step)(x).sum())
with_own_derivative = jax.custom_jvp(step)
with_own_derivative.defjvps(lambda tangent, *_: tangent)

ENTERED = {
    "scan": lambda x: lax.scan(lambda c, _: (step(c / 9), c), x, length=2),
    "while": repeat,
    "cond": lambda x: lax.switch(x[2].astype(int), [jnp.negative, jnp.abs, step], x),
    "shard_map": per_shard,
    "a checkpoint's backward pass": recomputed,
}

LEFT_ALONE = {
    "a checkpoint's forward pass": jax.checkpoint(step),
    "a custom derivative": with_own_derivative,
    "a batched while": lambda x: jax.vmap(repeat)(x.reshape(2, 2)),
    "branches by platform": lambda x: lax.platform_dependent(x, cpu=step, default=jnp.abs),
    "a loop with effects": lambda x: lax.map(lambda x: jax.debug.print("{}", lax.tan(x)), x),
}


@pytest.mark.parametrize("name", ENTERED)
def test_bodies_are_rewritten(name):
    fun = ENTERED[name]
    graph = ir.trace(fun, X)
    rewritten = expand_tangents(graph)
    assert count_ops(graph, "tan") > 0 == count_ops(rewritten, "tan")
    with jax.default_device(jax.devices("cpu")[0]):
        actual = jax.jit(lambda x: ir.emit(rewritten, x))(X)
        assert_trees_match(actual, jax.tree.leaves(jax.jit(fun)(X)))


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_bodies_are_left_alone(name):
    graph = ir.trace(LEFT_ALONE[name], X)
    assert count_ops(graph, "tan") > 0
    assert expand_tangents(graph) is graph


def test_a_rewritten_checkpoint_keeps_its_barrier():
    rewritten = expand_tangents(ir.trace(recomputed, X))
    assert "optimization_barrier" in jax.jit(lambda x: ir.emit(rewritten, x)).lower(X).as_text()


def test_rewriting_leaves_the_jaxprs_that_jax_caches_alone():
    fun = jax.jit(ENTERED["scan"])
    before = str(jax.make_jaxpr(fun)(X))
    expand_tangents(ir.trace(fun, X))
    assert str(jax.make_jaxpr(fun)(X)) == before
