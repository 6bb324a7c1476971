"""Hand-written cells: each keeps its results, and only its recurrent matmuls stay in a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_fuse import _ir as ir
from tests.helpers import count_ops
from tests.passes.loops.checks import (
    BATCH,
    WIDTH,
    assert_same_results,
    check,
    lstm,
    lstm_cell,
    lstm_gates,
    lstm_weights,
    normal,
    rewrite,
    with_gradients,
    zero_state,
)

W = lstm_weights()
XS = normal(3, BATCH, WIDTH)


def over_time(cell):
    return lambda w, xs: lax.scan(lambda state, x: cell(w, state, x), zero_state(xs), xs)


def layer_norm(w, state, x):
    gates = x @ w["x"] + state[1] @ w["h"]
    return lstm_gates(state[0], jax.nn.standardize(gates) * w["b"] + 0.1)


def peepholes(w, state, x):
    peep = jnp.tile(state[0], 4) * w["b"]
    return lstm_gates(state[0], x @ w["x"] + state[1] @ w["h"] + peep)


def einsum(w, state, x):
    by_gate = w["h"].reshape(WIDTH, 4, WIDTH)
    recurrent = jnp.einsum("hgk,bh->bgk", by_gate, state[1]).reshape(BATCH, -1)
    return lstm_gates(state[0], jnp.einsum("bi,ig->bg", x, w["x"]) + recurrent)


def output_projection(w, state, x):
    state, h = lstm_cell(w, state, x)
    return state, jax.nn.log_softmax(h @ w["x"])


def masked_weights(w, state, x):
    keep = np.arange(4 * WIDTH) % 3 > 0
    return lstm_cell({**w, "h": jnp.where(keep, w["h"], 0) / 0.7}, state, x)


def relu_and_cond(w, state, x):
    state, h = lstm_cell(w, state, jax.nn.relu(x))
    return state, lax.cond(x[0, 0] > 0, jnp.cos, jax.nn.softplus, h)


def previous_input(w, state, x):
    return (x, jnp.tanh((state[0] @ w["x"] + state[1] @ w["h"])[:, :WIDTH])), state[1]


@pytest.mark.parametrize(
    "cell", [lstm_cell, layer_norm, peepholes, einsum, output_projection, masked_weights]
)
def test_one_matmul_is_left_in_each_direction(cell):
    assert check(with_gradients(over_time(cell)), W, XS).matmuls == [1, 1]


@pytest.mark.parametrize("cell", [relu_and_cond, previous_input])
def test_other_work_in_the_body(cell):
    assert sum(check(with_gradients(over_time(cell)), W, XS).matmuls) == 2


def test_a_recurrence_without_a_matmul_keeps_none():
    def cell(w, state, x):
        gate = jax.nn.sigmoid(x @ w["x"][:, :WIDTH])
        h = gate * state[1] + (1 - gate) * (x @ w["h"][:, :WIDTH])
        return (state[0], h), h

    assert check(with_gradients(over_time(cell)), W, XS).matmuls == [0, 0]


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_dropout_with_a_key_in_the_carry_draws_the_same_masks(impl):
    def model(w, xs, key):
        def step(carry, x):
            key, subkey = jax.random.split(carry[1])
            state, h = lstm_cell(w, carry[0], x * jax.random.bernoulli(subkey, 0.5, x.shape))
            return (state, key), h

        return lax.scan(step, (zero_state(xs), key), xs)

    result = check(with_gradients(model), W, XS, jax.random.key(0, impl=impl))
    assert result.matmuls == [0, 1, 1]


def test_an_embedding_gets_one_scatter_after_the_loop():
    def model(w, table, tokens):
        return lax.scan(lambda s, t: lstm_cell(w, s, table[t]), zero_state(XS), tokens)

    tokens = np.array([[0, 1, 1], [49, 1, 7], [7, 7, 0]])
    result = check(with_gradients(model), W, normal(50, WIDTH), tokens)
    assert result.matmuls == [1, 1]
    assert [node.op for node in result.graph.nodes].count("scatter-add") == 1
    assert all(value.shape != (3, 50, WIDTH) for n in result.graph.nodes for value in n.outputs)


def two_layers_concatenated(weights, xs):
    def step(states, x):
        new = []
        for w, (c, h) in zip(weights, states, strict=True):
            state, x = lstm_gates(c, jnp.concatenate([x, h], axis=-1) @ w)
            new.append(state)
        return new, x

    return lax.scan(step, [zero_state(xs)] * 2, xs)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_layers_in_one_body_get_a_loop_each_with_half_the_matrix(target):
    weights = [normal(2 * WIDTH, 4 * WIDTH, seed=seed, scale=0.3) for seed in range(2)]
    result = check(with_gradients(two_layers_concatenated), weights, XS, target=target)
    dots = [n for scan in result.loops for n in scan.body.nodes if n.op == "dot_general"]
    assert [dot.inputs[1].shape for dot in dots] == [(WIDTH, 4 * WIDTH)] * 4


@pytest.mark.usefixtures("rewrite_tiny_loops")
def test_a_matrix_on_the_left_of_a_concatenation_is_split_too():
    def model(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(w @ jnp.concatenate([h, x])),) * 2, xs[0], xs)

    result = check(with_gradients(model), normal(WIDTH, 2 * WIDTH, scale=0.3), XS[:, 0])
    dots = [n for scan in result.loops for n in scan.body.nodes if n.op == "dot_general"]
    assert [max(x.size for x in dot.inputs) for dot in dots] == [WIDTH * WIDTH] * 2


def test_an_awkward_width_is_padded_once_outside_the_loop():
    w, xs = lstm_weights(width=520), normal(2, 2, 520)
    result = check(with_gradients(lstm), w, xs)
    dots = [n for scan in result.loops for n in scan.body.nodes if n.op == "dot_general"]
    assert [dot.inputs[0].shape for dot in dots] == [(2, 544), (2, 2176)]
    assert all(dot.inputs[1].node is None for dot in dots)


def test_precision_and_result_type_stay_on_every_matmul():
    def cell(w, state, x):
        dot = lambda a, b: jnp.dot(a, b, precision="high", preferred_element_type=jnp.float32)
        half = lambda a: a.astype(jnp.bfloat16)
        return lstm_gates(state[0], dot(half(x), half(w["x"])) + dot(state[1], w["h"]))

    result = rewrite(with_gradients(over_time(cell)), W, XS)
    dots = [node for node in ir.walk(result.graph) if node.op == "dot_general"]
    assert result.matmuls == [1, 1]
    assert {dot.params["precision"] for dot in dots} == {(lax.Precision.HIGH,) * 2}
    assert {dot.outputs[0].dtype for dot in dots} == {np.dtype("float32")}


def test_gates_of_which_one_is_weakly_typed():
    def model(w, xs):
        weak = jnp.where(w > 0, 0.25, -0.25)

        def step(h, x):
            h = jnp.where(x > 0, jnp.tanh(lax.dot(h, weak)), jnp.where(lax.dot(h, w) > 0, 1.0, 0.5))
            return h, h

        return lax.scan(step, jnp.full(xs.shape[1:], 0.5), xs)

    assert check(model, normal(WIDTH, WIDTH), XS).codes == ["thinned"]


def test_a_backward_rule_that_sums_a_weakly_typed_gate():
    @jax.custom_vjp
    def layer(biases, ws, xs):
        return xs

    def backward(ws, gs):
        def step(state, g):
            h, totals = state
            gates = jnp.where(h + g > 0, 1.0, -1.0), jnp.tanh(h + g)
            totals = [t + lax.reduce_sum(x, (0,)) for t, x in zip(totals, gates, strict=True)]
            return (gates[0] @ ws[0] + gates[1] @ ws[1], totals), None

        (_, totals), _ = lax.scan(step, (gs[0], [gs[0, 0], gs[0, 1]]), gs, reverse=True)
        return totals, None, None

    layer.defvjp(lambda biases, ws, xs: (xs, ws), backward)
    ws = [normal(WIDTH, WIDTH, seed=seed) for seed in range(2)]
    assert "thinned" in check(with_gradients(layer, argnums=0), [normal(WIDTH)] * 2, ws, XS).codes


def test_counters_and_totals_keep_their_weak_types():
    def model(w, xs):
        def step(carry, x):
            state, count, total = carry
            state, h = lstm_cell(w, state, x * count)
            return (state, count + 2, total + 0.5), (h, count, 1.0)

        return lax.scan(step, (zero_state(xs), 1, 0.0), xs, reverse=True)

    result = check(model, W, XS)
    assert [scan.num_carry for scan in result.loops] == [2]


def test_a_running_total_that_is_also_read_stays_in_the_loop():
    def model(w, xs):
        def step(carry, x):
            state, h = lstm_cell(w, carry[0], x)
            return (state, carry[1] + h), carry[1] + h

        return lax.scan(step, (zero_state(xs), xs[0]), xs)

    assert [scan.num_carry for scan in check(model, W, XS).loops] == [3]


def test_a_total_of_quantised_terms_keeps_their_rounding():
    def model(w, xs):
        def step(carry, x):
            state, h = lstm_cell(w, carry[0], x)
            return (state, carry[1] + (h.T @ x).astype(jnp.float8_e4m3fn).astype(x.dtype)), h

        return lax.scan(step, (zero_state(xs), jnp.zeros((WIDTH, WIDTH))), xs)

    assert check(model, W, XS).codes == ["thinned"]


def test_nan_stays_in_its_own_row():
    xs = XS.copy()
    xs[1, 0, 0] = np.nan
    result = check(with_gradients(lstm, argnums=1), W, xs)
    assert result.matmuls == [1, 1]


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.05, 0.05),))


def clipped_output(w, state, x):
    (c, h), _ = lstm_cell(w, state, x)
    h = clip_gradient(h)
    return (c, h), h @ w["x"] + jnp.tile(h, 4)


def clipped_weight(w, state, x):
    return lstm_cell({**w, "h": clip_gradient(w["h"])}, state, x)


@pytest.mark.parametrize(("cell", "matmuls"), [(clipped_output, [1]), (clipped_weight, [2])])
def test_a_gradient_that_clips_survives_grad_outside(cell, matmuls):
    model = over_time(cell)
    result = rewrite(model, W, XS)
    assert result.matmuls == matmuls
    assert_same_results(with_gradients(result.fun), with_gradients(model), W, XS)


@pytest.mark.parametrize(("target", "copies"), [("cpu", 1), ("gpu", 0)])
def test_a_cpu_copies_out_the_row_that_a_step_cuts_into_gates(target, copies):
    result = check(lstm, lstm_weights(), normal(64, BATCH, WIDTH), target=target)
    assert {count_ops(scan.body, "cond") for scan in result.loops} == {copies}


def test_a_row_that_is_read_whole_is_not_copied():
    def elman(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(x @ w[0] + h @ w[1]),) * 2, xs[0], xs)

    w = [normal(WIDTH, WIDTH, seed=seed, scale=0.3) for seed in (1, 2)]
    result = check(elman, w, normal(64, BATCH, WIDTH), target="cpu")
    assert result.matmuls == [1]
    assert count_ops(result.graph, "cond") == 0


def test_a_copied_row_can_be_differentiated_and_mapped():
    w, xs = lstm_weights(), normal(2, 64, BATCH, WIDTH)
    rewritten = rewrite(lstm, w, xs[0], target="cpu").fun
    ours, theirs = (jax.vmap(with_gradients(f), (None, 0)) for f in (rewritten, lstm))
    assert_same_results(ours, theirs, w, xs)
