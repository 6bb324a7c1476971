"""Loops that take their steps together: stacked layers, and the directions of a layer."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from jaxopt_fuse import _ir as ir
from tests.passes.loops.checks import (
    BATCH,
    WIDTH,
    assert_same_results,
    check,
    evaluate,
    filled,
    lstm,
    lstm_cell,
    lstm_weights,
    normal,
    rewrite,
    with_gradients,
    zero_state,
)

LONG = 48


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    """A block is unrolled, so at their real size these tests would mostly wait for the compiler."""
    monkeypatch.setattr(
        "jaxopt_fuse._passes.loops.backends.staged.schedule._MOST_UNROLLED_BY_INDEX", 2
    )
    monkeypatch.setattr("jaxopt_fuse._passes.loops.backends.staged.schedule._MOST_UNROLLED", 2)
    monkeypatch.setattr(
        "jaxopt_fuse._passes.loops.backends.wavefront.schedule._KERNELS_PER_BLOCK", 0
    )


def sequence(steps=LONG, width=WIDTH):
    return normal(steps, BATCH, width)


def weights(layers=2, **options):
    return [lstm_weights(seed=layer, **options) for layer in range(layers)]


def stack(between=lambda y, x, w: y, **options):
    def model(ws, x):
        finals = []
        for w in ws:
            final, y = lstm(w, x, **options)
            x = between(y, x, w)
            finals.append(final)
        return finals, x

    return with_gradients(model)


def sharing(result):
    return result.codes.count("wavefront")


def delays(result, steps):
    """By how many blocks the last member of each wavefront runs behind the first."""
    outer = [ir.Scan.of(node) for node in result.graph.nodes if node.op == "scan"]
    inner = [(s, ir.Scan.of(n)) for s in outer for n in s.body.nodes if n.op == "scan"]
    return [scan.length - steps // block.length for scan, block in inner]


def members(result):
    """How many layers each batched matmul of a step serves."""
    products = [n for loop in result.loops for n in loop.body.nodes if n.op == "dot_general"]
    return [node.outputs[0].shape[0] for node in products if node.outputs[0].ndim == 3]


@pytest.mark.parametrize(
    ("layers", "steps", "reverse"), [(2, LONG, False), (3, 47, False), (2, 47, True)]
)
def test_stacked_layers_run_in_one_loop_each_way(layers, steps, reverse):
    result = check(stack(reverse=reverse), weights(layers), sequence(steps))
    assert sharing(result) == 2 * layers
    assert delays(result, steps) == [layers - 1] * 2
    assert members(result) == [layers] * 2


def test_a_deep_stack_is_cut_into_several_wavefronts(monkeypatch):
    monkeypatch.setattr("jaxopt_fuse._passes.loops.backends.wavefront.members._MOST_MEMBERS", 2)
    result = check(stack(), weights(4), sequence())
    assert sharing(result) == 8
    assert members(result) == [2] * 4


def batch_major_norm(y, x, w):
    y = y.swapaxes(0, 1)
    y = (y - y.mean(-1, keepdims=True)) * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-2)
    return (y * w["b"][:WIDTH]).swapaxes(0, 1)


def dropout(y, x, w):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, y.shape), y / 0.8, 0)


def by_heads(y, x, w):
    heads = y.reshape(len(y), BATCH, 2, -1)
    return jnp.einsum("tbhi,hij->tbhj", heads, w["b"].reshape(2, 4, 4)).reshape(y.shape)


def gated(y, x, w):
    value, gate = jnp.split(jnp.concatenate([y, x], -1) @ w["x"].reshape(2 * WIDTH, -1), 2, -1)
    return value * jax.nn.sigmoid(gate)


@pytest.mark.parametrize(
    "between", [lambda y, x, w: y + x, batch_major_norm, dropout, by_heads, gated]
)
def test_what_keeps_steps_apart_may_stand_between_layers(between):
    assert sharing(check(stack(between), weights(3), sequence())) == 6


@pytest.mark.parametrize(
    "between",
    [
        lambda y, x, w: y[::-1],
        lambda y, x, w: y - y.mean(0),
        lambda y, x, w: jnp.cumsum(y, 0) / LONG,
        lambda y, x, w: y + y[-1],
        lambda y, x, w: jnp.roll(y, -1, 0),
        lambda y, x, w: y.reshape(BATCH, LONG, WIDTH).swapaxes(0, 1),
        lambda y, x, w: jnp.einsum("tbf,sbf,sbg->tbg", y, y, y) / LONG,
    ],
)
def test_what_mixes_steps_keeps_layers_apart(between):
    assert not sharing(rewrite(stack(between), weights(), sequence()))


def test_swapping_time_with_an_axis_of_its_size_keeps_layers_apart():
    model = stack(lambda y, x, w: y.swapaxes(0, 1))
    assert not sharing(rewrite(model, weights(), normal(LONG, LONG, WIDTH)))


def test_a_decoder_waits_for_its_encoder():
    def model(ws, x):
        state, y = lstm(ws[0], x)
        return lax.scan(functools.partial(lstm_cell, ws[1]), state, y)

    assert not sharing(rewrite(with_gradients(model), weights(), sequence()))


def test_a_layer_waits_for_an_effect_that_follows_one_on_the_layer_below():
    def between(y, x, w):
        jax.debug.callback(lambda total: None, y.sum())
        return y * io_callback(lambda: np.float32(2), jax.ShapeDtypeStruct((), np.float32))

    result = rewrite(stack(between), weights(), sequence())
    assert sharing(result) == 2  # the backward loops


def test_a_layer_waits_for_one_that_runs_the_other_way():
    def model(ws, x):
        return lstm(ws[1], lstm(ws[0], x)[1], reverse=True)

    assert not sharing(rewrite(with_gradients(model), weights(), sequence()))


@pytest.mark.parametrize("steps", [LONG, 47])
def test_two_directions_share_a_loop(steps):
    def model(ws, x):
        return lstm(ws[0], x), lstm(ws[1], x, reverse=True)

    result = check(with_gradients(model), weights(), sequence(steps))
    assert sharing(result) == 4
    assert delays(result, steps) == [0, 0]


@pytest.mark.parametrize("cell", [nn.OptimizedLSTMCell, nn.LSTMCell, nn.GRUCell])
def test_flax_classifier(cell):
    """The first layer has another input and needs no gradient for it; the last is read once."""
    model = nn.Sequential([nn.RNN(cell(WIDTH)), nn.RNN(cell(WIDTH)), lambda y: y[:, -1]])
    x = normal(BATCH, LONG, 5)
    params = filled(jax.eval_shape(model.init, jax.random.key(0), x))
    assert sharing(check(with_gradients(model.apply, argnums=0), params, x)) == 4


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_a_matrix_for_each_gate_costs_a_wavefront_no_more_matmuls(cell):
    """Each layer's backward block has one for its input, and one for each set of weights."""
    model = nn.Sequential([nn.RNN(cell(WIDTH), time_major=True) for _ in range(2)])
    params = filled(jax.eval_shape(model.init, jax.random.key(0), sequence()))
    result = check(with_gradients(model.apply), params, sequence())
    *_, backward = (ir.Scan.of(node) for node in result.graph.nodes if node.op == "scan")
    assert sum(node.op == "dot_general" for node in backward.body.nodes) == 2 * 3


def test_gates_that_read_different_inputs_keep_their_own_gradients():
    def cell(w, h, x):
        update = jax.nn.sigmoid(x @ w["xu"] + h @ w["hu"] + w["b"])
        h = (1 - update) * h + update * jnp.tanh(jnp.sin(x) @ w["xn"] + h @ w["hn"] + w["gain"])
        return h, h

    def model(ws, x):
        for w in ws:
            x = lax.scan(functools.partial(cell, w), jnp.zeros_like(x[0]), x)[1]
        return x

    shapes = dict.fromkeys(("xu", "hu", "xn", "hn"), (WIDTH, WIDTH))
    shapes |= {"b": (WIDTH,), "gain": (BATCH, 1)}
    layer = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    assert sharing(check(with_gradients(model), filled([layer, layer]), sequence())) == 4


def test_flax_bidirectional_with_lengths():
    model = nn.Bidirectional(nn.RNN(nn.GRUCell(WIDTH)), nn.RNN(nn.GRUCell(WIDTH)))
    x, lengths = normal(BATCH, LONG, 5), np.array([LONG, 1, 17], np.int32)
    params = filled(jax.eval_shape(model.init, jax.random.key(0), x))
    apply = functools.partial(model.apply, seq_lengths=lengths, return_carry=True)
    assert sharing(check(with_gradients(apply), params, x)) == 4


def test_cells_that_differ_in_a_constant_stay_apart():
    def model(ws, x):
        for w, decay in zip(ws, (0.5, 0.25), strict=True):

            def cell(state, x, w=w, decay=decay):
                return lstm_cell(w, (decay * state[0], state[1]), x)

            x = lax.scan(cell, zero_state(x), x)[1]
        return x

    assert not sharing(rewrite(with_gradients(model), weights(), sequence()))


def test_idle_members_leak_no_nan_into_a_second_derivative():
    """Before its first block a layer runs on zeros, which this one cannot take."""
    model = stack(lambda y, x, w: y * lax.rsqrt(jnp.sum(y * y, -1, keepdims=True)))
    args = weights(), sequence()
    result = rewrite(model, *args)
    assert sharing(result) == 4

    def penalty(gradients):
        return jax.grad(lambda *args: jnp.mean(gradients(*args)[0][1] ** 2))

    expected = penalty(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(evaluate(expected, *args)))
    assert_same_results(penalty(result.fun), expected, *args)


@pytest.mark.parametrize(("steps", "loops"), [(LONG, 4), (3, 0)])
@pytest.mark.usefixtures("rewrite_tiny_loops")
def test_a_backward_pass_can_be_transposed(steps, loops):
    """As an iterative solver does to its operator. With few steps the weights are the bulk."""
    ws, x = weights(), normal(steps, 1, WIDTH)

    def pull_back(cotangent):
        return jax.vjp(lambda x: lstm(ws[1], lstm(ws[0], x)[1])[1], x)[1](cotangent)[0]

    def transposed(fun):
        return lambda y: jax.linear_transpose(jax.jit(fun), x)(y)

    result = rewrite(pull_back, x)
    assert {"thinned", "wavefront"} & set(result.codes)
    assert sharing(result) == loops
    assert_same_results(transposed(result.fun), transposed(pull_back), x)


def test_micro_batches_do_not_hold_their_residuals_at_once():
    def model(w, first, second):
        return [with_gradients(lstm)(w, x) for x in (first, second)]

    assert not sharing(rewrite(model, lstm_weights(), sequence(), sequence()))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (stack(), {"target": "cpu"}),
        (stack(), {"auto_sharded": True}),
        (stack(), {"memory_budget": 2**30}),
        (stack(unroll=2), {}),
    ],
)
def test_settings_that_keep_layers_apart(model, options):
    assert not sharing(rewrite(model, weights(), sequence(), **options))


@pytest.mark.parametrize(("steps", "width", "loops"), [(512, 256, 4), (8, 256, 0), (512, 2048, 0)])
def test_only_many_small_steps_gain(monkeypatch, steps, width, loops):
    monkeypatch.undo()
    layer = {"x": (width, 4 * width), "h": (width, 4 * width), "b": (4 * width,)}
    w = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in layer.items()}
    x = jax.ShapeDtypeStruct((steps, 32, width), np.float32)
    assert sharing(rewrite(stack(), [w, w], x)) == loops
