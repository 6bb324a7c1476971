"""Recurrent networks in training: a kernel in each direction, and large matmuls around them."""

import dataclasses
import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from examples.models.rnn import LayerNormLSTMCell, SLSTMCell
from jaxopt_fuse import _ir as ir
from jaxopt_fuse._kernels.cuda.nvrtc import compile_to_ptx
from jaxopt_fuse._passes.loops.backends import kernel
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import named
from tests.helpers import assert_trees_match
from tests.kernels.checks import forced
from tests.passes.loops.checks import (
    evaluate,
    filled,
    lstm,
    lstm_gates,
    lstm_weights,
    normal,
    rewrite,
    with_gradients,
)

WIDTH = 20
XS = normal(3, 5, WIDTH)  # rows, steps, features


def planned(fun, *args, target="sm_90"):
    return rewrite(fun, *args, target=target, passes=("loops", "kernels"))


def kernels_of(result):
    return [node.params["kernel"] for node in ir.walk(result.graph) if node.op == "loop_kernel"]


def on_the_chip(fun, *args):
    with forced(is_by_rows=False):
        result = planned(fun, *args)
    assert not result.loops, [x.message for x in result.decisions]
    return result


def check(fun, *args):
    """Returns how many matrices each kernel holds."""
    result = on_the_chip(fun, *args)
    assert_trees_match(evaluate(result.fun, *args), evaluate(fun, *args), rtol=1e-4, atol=2e-5)
    return [kernel.source.count("Weights<") for kernel in kernels_of(result)]


def linen(layer, xs=XS, **options):
    variables = filled(jax.eval_shape(layer.init, jax.random.key(0), xs))
    return with_gradients(functools.partial(layer.apply, **options)), variables, xs


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.MGUCell, LayerNormLSTMCell, SLSTMCell])
def test_linen_cells(cell):
    assert check(*linen(nn.RNN(cell(WIDTH)))) == [1, 1]


def test_a_cell_whose_checkpoint_saves_its_products():
    cell = nn.remat(nn.GRUCell, policy=jax.checkpoint_policies.dots_saveable)
    assert len(check(*linen(nn.RNN(cell(WIDTH))))) == 2


def test_two_directions_with_lengths():
    layer = nn.Bidirectional(nn.RNN(nn.GRUCell(WIDTH)), nn.RNN(nn.SimpleCell(WIDTH)))
    assert check(*linen(layer, seq_lengths=np.array([5, 1, 3]), return_carry=True)) == [1] * 4


def test_the_gates_of_a_single_row_share_one_product():
    assert check(*linen(nn.RNN(nn.GRUCell(WIDTH)), normal(17, WIDTH))) == [1, 1]


def test_a_state_of_one_number_that_reads_many_features():
    def model(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h + x @ w),) * 2, xs[0, :, 0], xs)

    assert check(model, normal(64, scale=0.1), normal(7, 3, 64)) == [1]


def test_an_equinox_cell_under_vmap():
    eqx = pytest.importorskip("equinox")
    cell = filled(jax.eval_shape(lambda: eqx.nn.GRUCell(WIDTH, WIDTH, key=jax.random.key(0))))
    row = lambda cell, xs: lax.scan(lambda h, x: (cell(x, h),) * 2, jnp.zeros(WIDTH), xs)
    fun = with_gradients(jax.vmap(row, (None, 0)))
    assert check(fun, cell, XS) == [1, 1]
    launches = (node for node in on_the_chip(fun, cell, XS).graph.nodes if node.op == "loop_kernel")
    assert all(x.shape[-1] != len(XS) for node in launches for x in (*node.inputs, *node.outputs))


def test_peepholes_a_projection_dropout_and_resets():
    def model(w, xs, resets, key):
        def step(carry, item):
            (c, h), (key, subkey), (x, reset) = carry[0], jax.random.split(carry[1]), item
            c, h = (jnp.where(reset[:, None], 0, state) for state in (c, h))
            h = h * jax.random.bernoulli(subkey, 0.8, h.shape)
            (c, wide), _ = lstm_gates(c, x @ w["x"] + h @ w["h"][:9] + jnp.tile(c, 4) * w["b"])
            h = wide @ w["h"][:, :9]
            return ((c, h), key), h

        return lax.scan(step, ((xs[0], xs[0, :, :9]), key), (xs, resets))[1]

    args = lstm_weights(WIDTH), XS, normal(3, 5) > 0.5, jax.random.key(0)
    assert check(with_gradients(model), *args)[-2:] == [2, 2]


def test_gates_that_read_different_inputs_keep_their_own_gradients():
    def model(w, xs):
        def cell(h, x):
            update = jax.nn.sigmoid(x @ w["xu"] + h @ w["hu"] + w["b"])
            new = jnp.tanh(jnp.sin(x) @ w["xn"] + h @ w["hn"] + w["gain"])
            return ((1 - update) * h + update * new,) * 2

        return lax.scan(cell, xs[0], xs)[1]

    shapes = dict.fromkeys(("xu", "hu", "xn", "hn"), (WIDTH, WIDTH)) | {
        "b": (WIDTH,),
        "gain": (5, 1),
    }
    weights = filled({name: jax.ShapeDtypeStruct(x, np.float32) for name, x in shapes.items()})
    assert check(with_gradients(model), weights, XS) == [1, 1]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_as_accurate_as_without_kernels(dtype):
    xs = normal(4, 24, WIDTH)
    fun, *args = linen(nn.RNN(nn.GRUCell(WIDTH, dtype=dtype)), xs)
    exact = evaluate(*linen(nn.RNN(nn.GRUCell(WIDTH)), xs))

    def error(fun):
        pairs = zip(*map(jax.tree.leaves, (evaluate(fun, *args), exact)), strict=True)
        return np.mean([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs])

    result = on_the_chip(fun, *args)
    assert [x.source.count("Weights<") for x in kernels_of(result)] == [1, 1]
    assert error(result.fun) <= 1.1 * error(rewrite(fun, *args).fun)


def test_inference_runs_in_blocks_with_odd_steps_left_over():
    args = lstm_weights(WIDTH), normal(211, 4, WIDTH)
    with forced(is_by_rows=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "_whole_offer", mock.Mock(side_effect=Refusal("no-gain", "")))
        result = planned(lstm, *args)
    assert "in blocks of" in result.decisions[-1].message and len(kernels_of(result)) == 2
    assert_trees_match(evaluate(result.fun, *args), evaluate(lstm, *args), atol=1e-5)


def test_inference_joins_and_casts_large_weights_without_a_copy():
    layer, xs = nn.RNN(nn.LSTMCell(72, dtype=jnp.bfloat16)), normal(2, 20, 72)
    variables = filled(jax.eval_shape(layer.init, jax.random.key(0), xs))
    variables = jax.tree.map(lambda x: x / 4, variables)
    result = on_the_chip(layer.apply, variables, xs)
    assert [kernel.source.count("Weights<") for kernel in kernels_of(result)] == [2]
    assert all(x.size < 72 * 72 for node in result.graph.nodes for x in node.outputs)
    actual, expected = (evaluate(fun, variables, xs) for fun in (result.fun, layer.apply))
    assert_trees_match(actual, expected, atol=0.02)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_inside_a_shard_map_on_an_auto_mesh():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    rows = jax.P(None, "rows")
    layer = jax.shard_map(
        lambda *args: lstm(*args)[1], mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows
    )
    xs = jax.device_put(normal(20, 6, WIDTH), jax.NamedSharding(mesh, rows))
    with forced(is_by_rows=False):
        result = planned(with_gradients(layer), lstm_weights(WIDTH), xs)
    assert [kernel.source.count("Weights<") for kernel in kernels_of(result)] == [1, 1]


def test_a_gradient_of_a_gradient_sees_the_plain_loops():
    fun, *args = with_gradients(lstm), lstm_weights(WIDTH), XS
    penalty = lambda fun: jax.grad(lambda *args: jnp.sum(fun(*args)[0][1] ** 2))
    actual = evaluate(penalty(on_the_chip(fun, *args).fun), *args)
    assert_trees_match(actual, evaluate(penalty(fun), *args), rtol=1e-4, atol=1e-4)


def large(width, batch=64, target="sm_90"):
    shape = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    w = {"x": shape(width, 4 * width), "h": shape(width, 4 * width), "b": shape(4 * width)}
    return planned(with_gradients(lstm), w, shape(256, batch, width), target=target)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100"])
def test_each_card_gets_a_team_that_it_can_run(target):
    kernels, card = kernels_of(large(256, batch=8, target=target)), named(target)
    assert len(kernels) == 2 and all(kernel.runs_on(card) for kernel in kernels)
    assert {(x.team > 1, x.is_cluster, x.needs_mma) for x in kernels} == {
        (True, target in ("sm_90", "sm_100"), target != "sm_75")
    }
    assert b".entry loop" in compile_to_ptx(kernels[1].source, target)


def test_a_kernel_is_not_launched_on_a_card_that_lacks_what_it_needs():
    one_block, cluster, scattered = (kernels_of(large(n, 16))[0] for n in (64, 256, 768))
    assert one_block.runs_on(named("sm_80")) and not one_block.runs_on(named("sm_75"))
    assert cluster.runs_on(named("sm_100")) and not cluster.runs_on(named("sm_80"))
    share = lambda processors: dataclasses.replace(named("sm_90"), processors=processors)
    assert scattered.runs_on(share(2 * scattered.team))
    assert not scattered.runs_on(share(2 * scattered.team - 1))


def test_weights_that_do_not_fit_are_thinned():
    result = large(2048)
    assert result.codes.count("thinned") == result.codes.count("large-weights") == 2
