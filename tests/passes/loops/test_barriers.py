"""The barriers and copies that steer XLA. They change no value, so only the program shows them."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.backends.staged import schedule
from jaxopt_fuse._target import MOST_STACKED
from tests.helpers import count_ops
from tests.passes.loops.checks import (
    BATCH,
    QUICK,
    WIDTH,
    check,
    lstm,
    lstm_gates,
    lstm_weights,
    normal,
    rewrite,
    with_gradients,
    zero_state,
)

BARRIER = "optimization_barrier"
W = lstm_weights()
XS = normal(64, BATCH, WIDTH)


def nodes(graph, op):
    return [node for node in graph.nodes if node.op == op]


def sources(values, *ops):
    """Where the ways back from `values` first meet a barrier, one of `ops`, or an input."""
    found = ir.frontier(values, lambda value: value.op in (BARRIER, None, *ops))
    return {value for value in found if not isinstance(value, ir.Constant)}


def is_indexed(scan):
    """Whether a step is given only its number, and hides that before it looks up its rows."""
    numbers = {x for node in nodes(scan.body, "dynamic_slice") for x in sources(node.inputs[1:])}
    xs = scan.split_inputs(scan.body.inputs)[2]
    return [x.shape for x in xs] == [()] and {number.op for number in numbers} == {BARRIER}


def elman(unit):
    def model(ws, xs):
        for w in ws:
            step = lambda h, x, w=w: (unit(x @ w[0] + h @ w[1]),) * 2
            xs = lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]
        return xs

    return model


def elman_weights(layers):
    return [
        [normal(WIDTH, WIDTH, seed=2 * i + j, scale=0.3) for j in (0, 1)] for i in range(layers)
    ]


def test_steps_look_their_rows_up_by_a_hidden_number_only_in_training():
    assert list(map(is_indexed, rewrite(with_gradients(lstm), W, XS).loops)) == [True, True]
    assert list(map(is_indexed, rewrite(lstm, W, XS).loops)) == [False]


def test_a_relu_network_in_training_is_scheduled_as_differentiated():
    """It stores no less for being rewritten, so only its backward loop shows that it trains."""
    result = check(with_gradients(elman(jax.nn.relu)), elman_weights(1), XS)
    unstacked = ["unstacked"] if jax.__version_info__ >= (0, 12, 2) else []
    assert result.codes == [*unstacked, "thinned", "thinned"]
    assert list(map(is_indexed, result.loops)) == [True, True]


def test_what_a_step_computes_for_its_matmul_is_written_once():
    def model(w, xs):
        step = lambda h, x: (jnp.tanh(x @ w[0] + (jax.nn.sigmoid(x) * h) @ w[1]),) * 2
        return lax.scan(step, xs[0], xs)

    (scan,) = rewrite(model, *elman_weights(1), XS).loops
    (matmul,) = nodes(scan.body, "dot_general")
    assert [x.op for x in matmul.inputs] == [BARRIER, None]


def test_a_step_is_not_fused_into_the_next():
    result = rewrite(with_gradients(lstm), W, jax.ShapeDtypeStruct((512, 32, WIDTH), jnp.float32))
    forward = result.loops[0]
    carry, _ = forward.split_outputs(forward.body.outputs)
    assert [value.op for value in carry] == [BARRIER] * 2
    # Nor is it split in two: the output reads the new state from before its barrier.
    assert not any(map(forward.body.users, carry))


def test_the_sums_of_a_layer_norm_read_one_array():
    def model(w, xs):
        def step(state, x):
            return lstm_gates(state[0], jax.nn.standardize(x @ w["x"] + state[1] @ w["h"]))

        return lax.scan(step, zero_state(xs), xs)

    (scan,) = rewrite(model, W, XS).loops
    first, second = (sources(node.inputs) for node in nodes(scan.body, "reduce_sum"))
    assert first == second
    assert [(value.op, value.shape) for value in first] == [(BARRIER, (BATCH, 4 * WIDTH))]


def test_a_step_that_is_not_unrolled_has_no_barrier():
    w = {name: jax.ShapeDtypeStruct((4096, 16384), jnp.float32) for name in "xh"}
    w["b"] = jax.ShapeDtypeStruct((16384,), jnp.float32)
    result = rewrite(with_gradients(lstm), w, jax.ShapeDtypeStruct((16, 1024, 4096), jnp.float32))
    assert result.codes.count("thinned") == 2
    assert [count_ops(scan.body, BARRIER) for scan in result.loops] == [0, 0]


def test_a_long_iteration_stacks_its_results_in_groups():
    result = rewrite(with_gradients(lstm), W, normal(256, BATCH, WIDTH))
    outer = [ir.Scan.of(node) for node in nodes(result.graph, "scan")]
    assert all(256 // scan.length > MOST_STACKED for scan in outer)
    assert all(scan.length <= MOST_STACKED for scan in result.loops)


@pytest.mark.usefixtures("on_cpu")
def test_a_cpu_still_copies_the_row_once_it_is_compiled():
    rewritten = rewrite(lstm, W, XS, target="cpu").fun
    assert " conditional(" in jax.jit(rewritten).lower(W, XS).compile(QUICK).as_text()


def test_the_backward_pass_shares_no_layout_of_the_weights_with_the_forward_pass():
    xs = jax.ShapeDtypeStruct((512, 32, WIDTH), jnp.float32)
    graph = rewrite(with_gradients(elman(jnp.tanh)), elman_weights(1), xs).graph
    weights = set(graph.inputs[:-1])
    forward, backward = (sources(node.inputs, "scan") for node in nodes(graph, "scan"))
    assert weights <= forward
    assert weights.isdisjoint(backward)


def test_each_backward_loop_stacks_into_a_shape_of_its_own_if_memory_is_short(monkeypatch):
    """XLA makes all empty stacks of one shape at once, and would hold them from the start."""
    monkeypatch.setattr(schedule, "early_bytes", lambda *args: 2**40)

    def model(ws, xs):
        return elman(jnp.sin)(ws[1:], elman(jnp.tanh)(ws[:1], xs))

    graph = rewrite(with_gradients(model), elman_weights(2), XS).graph
    scans = [ir.Scan.of(node) for node in nodes(graph, "scan")]
    shapes = [{y.shape for y in scan.split_outputs(scan.node.outputs)[1]} for scan in scans]
    assert [scan.reverse for scan in scans] == [False, False, True, True]
    for index in (2, 3):
        assert shapes[index] and shapes[index].isdisjoint(set().union(*shapes[:index]))
