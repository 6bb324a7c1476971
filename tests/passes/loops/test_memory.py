"""The rewrite saves memory in training, bounds it in inference, and leaves other scans alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.analyse.cut import cheapest_cut
from tests.helpers import temp_bytes
from tests.passes.loops.checks import (
    check,
    lstm,
    lstm_cell,
    lstm_weights,
    normal,
    peak_bytes,
    rewrite,
    with_gradients,
    zero_state,
)

W = lstm_weights(32)
XS = normal(64, 8, 32)
PLATFORM = jax.default_backend()


def test_the_cut_prefers_one_small_value_to_the_large_ones_around_it():
    def fun(x):
        small = jnp.sin(x).sum(axis=0)
        return jnp.exp(small), jnp.cos(small)

    graph = ir.trace(fun, XS)
    (kept,) = cheapest_cut(graph.outputs, lambda value: True, lambda value: value.nbytes)
    assert kept.size == XS[0].size


def test_an_lstm_stores_its_gates_and_state_and_no_more():
    result = rewrite(with_gradients(lstm), W, XS)
    forward = result.loops[0]
    _, stacked = forward.split_outputs(forward.body.outputs)
    assert sum(value.size for value in stacked) == 6 * XS[0].size
    assert "recomputed" in result.codes


def test_training_takes_less_memory():
    gradient = with_gradients(lstm)
    result = rewrite(gradient, W, XS, target=PLATFORM)
    assert result.matmuls == [1, 1]
    assert temp_bytes(jax.jit(result.fun), W, XS) < temp_bytes(jax.jit(gradient), W, XS)


@pytest.mark.parametrize("length", [1024, 1021])
def test_inference_runs_in_blocks(length):
    xs = normal(length, 4, 32)
    result = check(lstm, W, xs, target=PLATFORM)
    assert result.block_loops
    assert result.matmuls[-1] == 1
    assert peak_bytes(result.fun, W, xs) <= 1.1 * peak_bytes(lstm, W, xs)


def test_weight_gradients_are_summed_block_by_block():
    def last_state(w, table):
        step = lambda state, t: (lstm_cell(w, state, table[t])[0], None)
        return lax.scan(step, zero_state(XS), np.arange(70) % 64)[0]

    def model(w, table):
        (c, h), pull_back = jax.vjp(last_state, w, table)
        # Returning the residuals makes them the caller's, so there are none to shrink.
        return pull_back((c, h)), jax.tree.leaves(pull_back)

    result = check(model, W, XS, target="cpu")
    backward = result.block_loops[-1]
    totals = {weight.shape for weight in W.values()}
    assert totals <= {value.shape for value in backward.body.outputs[: backward.num_carry]}
    assert totals.isdisjoint(value.shape for value in result.loops[-1].body.outputs)


@pytest.mark.usefixtures("rewrite_tiny_loops")
def test_inference_makes_no_lasting_copy_of_large_weights():
    def model(w, xs):
        def step(state, x):
            both = jnp.concatenate([w["x"], w["h"]])
            return lstm_cell({**w, "h": both[::2]}, state, x)

        return lax.scan(step, zero_state(xs), xs)

    result = check(model, lstm_weights(128), normal(8, 1, 128))
    assert result.matmuls == [1]
    assert any(node.op == "concatenate" for node in result.loops[0].body.nodes)


def test_a_step_too_large_to_double_is_left_alone():
    result = rewrite(lstm, W, normal(4, 4096, 32))
    assert not result.applied
    assert result.codes == ["no-room"]


def gated(w, xs):
    """A cell with a matrix for each gate."""

    def step(h, x):
        read, keep, write = (x @ u + h @ v for u, v in w)
        h = jax.nn.sigmoid(keep) * h + jax.nn.sigmoid(read) * jnp.tanh(write)
        return h, h

    return lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]


def gated_arguments(steps, batch, width, dtype=np.float32):
    matrix = lambda seed: normal(width, width, seed=seed, scale=width**-0.5, dtype=dtype)
    weights = [(matrix(gate), matrix(gate + 3)) for gate in range(3)]
    return weights, normal(steps, batch, width, dtype=dtype)


def test_a_gpu_takes_blocks_if_partial_results_would_not_fit():
    args = gated_arguments(32, 16, 128)
    assert check(with_gradients(gated), *args).block_loops
    on_cpu = rewrite(with_gradients(gated), *args, target="cpu")
    assert on_cpu.codes.count("thinned") == 2
    assert not on_cpu.block_loops


@pytest.mark.parametrize(
    ("sizes", "is_kept"),
    [
        ((32, 16, 256, jnp.bfloat16), True),  # blocks need float32 sums of all the weights
        ((8, 4, 128, jnp.bfloat16), False),  # here too, but the excess is under 1 MiB
        ((64, 64, 512, jnp.bfloat16), False),  # these matmuls fill the device
    ],
)
def test_a_gpu_does_not_thin_a_loop_that_has_no_room_for_either(sizes, is_kept):
    result = rewrite(with_gradients(gated), *gated_arguments(*sizes))
    assert result.codes.count("thinned") == (1 if is_kept else 2)
    assert (result.matmuls[-1] > 1) == is_kept


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_gradients_of_large_weights_share_no_operand_for_xla_to_join_them_by(dtype):
    graph = rewrite(with_gradients(gated), *gated_arguments(4, 2, 64, dtype)).graph
    products = [node for node in graph.nodes if node.op in ("dot_general", "cond")]
    operands = [x for n in products if n.outputs[0].shape == (64, 64) for x in n.inputs[-2:]]
    assert len(set(operands)) == len(operands) == 12


def test_a_cpu_keeps_a_loop_whose_batch_outweighs_its_weights():
    xs = normal(8, 256, 32)
    assert "fits-in-cache" in rewrite(with_gradients(lstm), W, xs, target="cpu").codes
    assert rewrite(with_gradients(lstm), W, xs, target="gpu").matmuls == [1, 1]


@pytest.mark.parametrize(
    ("batch", "width", "is_kept"),
    [(16, 16, False), (32, 32, True), (32, 320, False), (64, 256, True)],
)
def test_a_cpu_needs_wider_weights_for_a_larger_batch(batch, width, is_kept):
    args = lstm_weights(width), normal(8, batch, width)
    codes = rewrite(with_gradients(lstm), *args, target="cpu").codes
    assert codes.count("fits-in-cache" if is_kept else "thinned") == 2


@pytest.mark.parametrize(
    ("shape", "kept_on"),
    [
        ((8, 1, 32), ("cpu", "gpu")),
        ((8, 2, 32), ("cpu",)),
        ((16, 1, 8), ("cpu",)),
        ((8, 1, 128), ("gpu",)),
        ((8, 1, 1024), ()),
        ((32, 1, 8), ()),
        ((8, 4, 32), ()),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_loop_that_is_next_to_no_work_keeps_its_matmuls(target, shape, kept_on):
    args = lstm_weights(shape[-1]), normal(*shape)
    result = rewrite(with_gradients(lstm), *args, target=target)
    assert ("thinned" in result.codes) == (target not in kept_on)


def mlp_loss(w, x):
    return jnp.mean(jnp.tanh(jnp.tanh(x @ w["x"] + w["b"]) @ w["h"].T))


def gradient_accumulation(w, xs):
    def step(carry, x):
        total, mean, count = carry
        total = jax.tree.map(jnp.add, total, jax.grad(mlp_loss)(w, x))
        return (total, 0.9 * mean + 0.1 * jnp.mean(x @ w["x"]), count + 1), None

    return lax.scan(step, (jax.tree.map(jnp.zeros_like, w), 0.0, 0), xs)[0]


def mapped(w, xs):
    return lax.map(lambda x: mlp_loss(w, x), xs)


def stacked_layers(w, xs):
    def layer(h, weights):
        return h + jnp.tanh(h @ w["x"])[:, :32] @ weights, None

    return lax.scan(layer, xs[0], 0.1 * xs.reshape(-1, 32, 32))[0]


def checkpointed_cell(w, xs):
    return lax.scan(jax.checkpoint(lambda state, x: lstm_cell(w, state, x)), zero_state(xs), xs)


@pytest.mark.parametrize(
    ("fun", "code"),
    [
        (gradient_accumulation, "independent-steps"),
        (with_gradients(mapped), "independent-steps"),
        (with_gradients(stacked_layers), "weights-per-step"),
        (with_gradients(checkpointed_cell), "checkpointed"),
    ],
    ids=["accumulation", "map", "layers", "checkpoint"],
)
def test_scans_that_bound_memory_are_not_harmed(fun, code):
    results = {target: check(fun, W, XS, target=target) for target in ("cpu", "gpu")}
    assert code in results["cpu"].codes
    applied = {d.code for result in results.values() for d in result.decisions if d.applied}
    assert applied <= {"unstacked", "recomputed", "unrolled"}
    result = results[PLATFORM]
    assert temp_bytes(jax.jit(result.fun), W, XS) <= 1.1 * temp_bytes(jax.jit(fun), W, XS)


def test_callbacks_run_once_a_step_in_order():
    seen = []

    def model(w, xs):
        def step(state, x):
            jax.debug.callback(lambda v: seen.append(float(v)), x[0, 0], ordered=True)
            return lstm_cell(w, state, x)

        return lax.scan(step, zero_state(xs), xs)

    result = check(model, W, XS[:5])
    jax.effects_barrier()
    assert seen == list(XS[:5, 0, 0]) * 2
    assert not result.applied
    assert result.codes == ["has-effects"]


def test_a_callback_that_declares_no_effect_is_not_moved():
    def model(w, xs):
        step = lambda state, x: lstm_cell(w, state, jax.pure_callback(np.sin, x, x))
        return lax.scan(step, zero_state(xs), xs)

    result = check(model, W, XS[:5], target="cpu")
    assert not result.applied
    assert result.codes == ["unknown-operation"]
    assert check(model, W, XS[:5], target="gpu").matmuls == [2]


def test_refs_are_read_and_written_in_order():
    def model(w, xs):
        latest = jax.new_ref(xs[0])

        def step(state, x):
            state, h = lstm_cell(w, state, x + latest[...])
            latest[...] = h
            return state, h

        return lax.scan(step, zero_state(xs), xs), latest[...]

    assert not check(model, W, XS[:5]).applied
