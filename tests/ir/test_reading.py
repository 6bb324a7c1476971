"""From a function to a graph and back, and the questions that can be asked in between."""

import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.mobility import first_outside
from jaxopt_fuse._ir.primitives import MOVABLE
from tests.helpers import assert_trees_equal

X = np.array([1.0, -2.0, 3.0], np.float32)


def ops(graph):
    return [node.op for node in graph.nodes]


def replayed(fun):
    return lambda *args: ir.emit(ir.trace(fun, *args), *args)[0]


def callback(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_plain_jits_are_inlined_twins_merged_and_dead_code_dropped():
    def fun(x):
        jnp.cos(x)
        return jax.jit(jnp.sin)(x) + lax.sin(x)

    assert ops(ir.trace(fun, X)) == ["sin", "add"]


def test_a_jit_with_shardings_stays_whole():
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    assert ops(ir.trace(jax.jit(lax.sin, out_shardings=sharding), X)) == ["jit"]


def test_twins_with_other_parameters_or_constants_stay_apart():
    graph = ir.trace(lambda x: (x**2, x**3, x * 0.0, x * -0.0, x * np.nan, x * np.nan), X)
    assert ops(graph) == ["integer_pow"] * 2 + ["mul"] * 3


def test_calls_to_the_host_are_never_merged():
    assert ops(ir.trace(lambda x: (callback(x), callback(x)), X)) == ["pure_callback"] * 2


def test_effects_are_kept_in_order_though_nothing_reads_them():
    seen = []

    def fun(x):
        for factor in 2, 2, 3:
            jax.debug.callback(lambda value: seen.append(float(value)), x * factor, ordered=True)
        return x

    jax.jit(replayed(fun))(1.0)
    jax.effects_barrier()
    assert seen == [2, 2, 3]


def test_replay_keeps_constants_weak_types_and_keys():
    def fun(x, scale, key):
        return x * jnp.arange(3) + X, scale + 1, jax.random.split(key), 7, x

    args = X, 2.0, jax.random.key(0)
    replay = jax.jit(lambda *args: tuple(ir.emit(ir.trace(fun, *args), *args)))
    assert_trees_equal(replay(*args), jax.jit(fun)(*args))


def test_replay_keeps_custom_derivatives():
    forward, backward = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    forward.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
    backward.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))
    assert jax.grad(replayed(lambda x: forward(backward(x))))(1.0) == 6


def test_a_tracer_from_outside_is_a_constant_that_keeps_its_derivative():
    assert jax.grad(lambda w: replayed(lambda x: w * x)(3.0))(2.0) == 3


def test_replay_keeps_scopes():
    def fun(x):
        with jax.named_scope("outer"):
            return jax.jit(jax.named_scope("inner")(lambda x: lax.sin(x)))(x)

    (equation,) = jax.make_jaxpr(replayed(fun))(X).eqns
    assert str(equation.source_info.name_stack) == "outer/inner"


def test_a_cached_jax_helper_is_blamed_on_the_line_that_calls_it():
    def fun(x, y):
        first = jnp.clip(x, y)
        return jnp.clip(first, y)

    line = inspect.getsourcelines(fun)[1]
    lines = [ir.source_line(node) for node in ir.trace(fun, X, X).nodes]
    assert lines == [f"{__file__}:{line + 1}", f"{__file__}:{line + 2}"]


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.grad, jax.checkpoint, lambda f: lambda x: jax.vmap(f)(jnp.full(1, x))],
)
def test_is_tracing_sees_every_transformation(transform):
    seen = []
    transform(lambda x: (seen.append(ir.is_tracing()), x)[1])(1.0)
    assert seen == [True]
    assert not ir.is_tracing()


def test_literal_reads_only_host_scalars():
    graph = ir.trace(lambda x: (x * 2, x * X), X)
    assert [ir.literal(v) for node in graph.nodes for v in node.inputs] == [None, 2, None, None]


def test_values_know_their_size_even_if_they_are_keys():
    array, key = ir.trace(lambda x, key: (x, key), X, jax.random.key(0)).inputs
    assert (array.size, array.nbytes, key.size, key.nbytes) == (3, 12, 1, 8)


@pytest.fixture
def diamond():
    return ir.trace(lambda x, y: (s := lax.sin(x), s * s + lax.cos(y)), X, X)


def test_users_count_each_operand_and_the_result(diamond):
    sin, mul, *_ = diamond.nodes
    assert diamond.users(sin.outputs[0]) == [mul, mul]
    assert diamond.use_count(sin.outputs[0]) == 3


def test_ancestors_and_descendants(diamond):
    sin, mul, cos, add = diamond.nodes
    assert ir.ancestors(mul.outputs) == {sin, mul}
    assert ir.ancestors(add.outputs, stop=mul.outputs) == {cos, add}
    assert ir.descendants(diamond, cos.inputs) == {*cos.inputs, *cos.outputs, *add.outputs}


def test_a_subgraph_may_start_from_one_result_of_a_node_that_it_also_runs():
    graph = ir.trace(lambda x: lax.sub(*lax.split(x, (1, 1))), X[:2])
    part = ir.subgraph(graph, [*graph.inputs, graph.nodes[0].outputs[0]], graph.outputs)
    assert ir.emit(part, X[:2], np.float32([10])) == [12]


def test_verify_rejects_a_value_that_is_read_too_early(diamond):
    ir.verify(diamond)
    with pytest.raises(ValueError, match="nothing before it computes"):
        ir.verify(ir.Graph(diamond.inputs, diamond.nodes[::-1], diamond.outputs))
    with pytest.raises(ValueError, match="the result reads"):
        ir.verify(ir.Graph(diamond.inputs, diamond.nodes[:-1], diamond.outputs))


def test_the_verifier_finds_a_node_twice_a_wrong_type_and_effects_out_of_order():
    def fun(x, n):
        jax.debug.print("first", ordered=True)
        jax.debug.print("second", ordered=True)
        return jnp.sin(x)

    graph = ir.trace(fun, X, np.int32(1))
    first, second, sine = graph.nodes
    ir.verify_rewrite(graph, graph)
    on_integer = ir.Node(
        lax.neg_p, graph.inputs[1:], {}, [sine.outputs[0].aval], sine.origin, False
    )
    for nodes, outputs, message in [
        ([first, second, sine, sine], sine.outputs, "twice"),
        ([second, first, sine], sine.outputs, "effects"),
        ([first, sine], sine.outputs, "effects"),
        ([first, second], graph.inputs[1:], "the results are"),
        ([first, second, on_integer], on_integer.outputs, "results of <neg"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ir.verify_rewrite(graph, ir.Graph(graph.inputs, nodes, outputs))


def test_a_graph_prints_one_line_for_each_node():
    assert str(ir.trace(lambda x: x * 2, X)).splitlines() == [
        "graph(%0: float32[3]):",
        "  %1: float32[3] = mul(%0, 2.0)",
        "  return %1",
    ]


@pytest.mark.parametrize(
    ("step", "pure"),
    [(jax.nn.relu, True), (callback, False), (lambda x: (jax.debug.print("{}", x), x)[1], False)],
)
def test_a_loop_is_as_pure_as_all_that_is_inside_it(step, pure):
    graph = ir.trace(lambda x: lax.fori_loop(0, 2, lambda _, x: jax.checkpoint(step)(x), x), X)
    assert (first_outside(graph.nodes, MOVABLE) is None) == pure


def test_a_notebook_cell_is_named_as_in_a_traceback(monkeypatch):
    compiler = pytest.importorskip("IPython.core.compilerop").CachingCompiler()
    monkeypatch.setattr("IPython.get_ipython", lambda: types.SimpleNamespace(compile=compiler))
    code = "lambda x: -x"
    negate = eval(compile(code, compiler.cache(code, number=3), "eval"))
    (node,) = ir.trace(negate, 1.0).nodes
    assert ir.source_line(node) == "In[3]:1"
