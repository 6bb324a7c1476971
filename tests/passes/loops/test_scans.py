"""The ways in which a scan can be set up, nested and transformed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from jaxopt_fuse import _ir as ir
from jaxopt_fuse._scan.blocks import scan_blocks
from tests.helpers import assert_trees_equal
from tests.passes.loops.checks import (
    BATCH,
    STEPS,
    WIDTH,
    assert_same_results,
    check,
    evaluate,
    lstm,
    lstm_cell,
    lstm_weights,
    normal,
    rewrite,
    with_gradients,
    zero_state,
)

W = lstm_weights()
XS = normal(STEPS, BATCH, WIDTH)


def simple(w, xs, **options):
    def step(h, x):
        h = jnp.tanh(x @ w["x"][:, :WIDTH] + h @ w["h"][:, :WIDTH])
        return h, h

    return lax.scan(step, jnp.ones(xs.shape[1:]), xs, **options)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_reverse(target):
    model = functools.partial(lstm, reverse=True)
    assert check(with_gradients(model), W, XS, target=target).matmuls == [1, 1]


@pytest.mark.parametrize("length", [0, 1])
def test_too_few_steps_to_gain_anything(length):
    assert not check(with_gradients(simple), W, XS[:length]).applied


@pytest.mark.parametrize("reverse", [False, True])
def test_a_prime_length_is_unrolled_too(reverse):
    model = functools.partial(simple, reverse=reverse)
    result = check(with_gradients(model), W, normal(17, BATCH, WIDTH))
    assert sorted(scan.unroll for scan in result.loops) == [1, 1, 4, 4]  # one step is left over


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("block", [2, 3, 9])
def test_blocks_visit_every_step_in_order(block, reverse):
    def steps(carry, xs, _, length):
        return lax.scan(lambda c, x: (3 * c + x[0], [c]), carry, xs, length, reverse)

    xs = [np.arange(STEPS, dtype=np.int32)]
    blocked = functools.partial(scan_blocks, length=STEPS, span=block, reverse=reverse)
    actual = evaluate(lambda xs: blocked(steps, jnp.int32(1), xs), xs)
    assert_trees_equal(actual, evaluate(lambda xs: steps(jnp.int32(1), xs, 0, STEPS), xs))


@pytest.mark.parametrize(("length", "barriers"), [(5, 2), (6, 0), (7, 1)])
def test_only_a_checkpointed_block_that_runs_once_needs_a_barrier(length, barriers):
    """XLA removes a loop of one iteration, and could then undo the recomputation."""

    def loss(h, xs):
        steps = lambda h, xs, *_: lax.scan(lambda h, x: (jnp.sin(h * x), None), h, xs)
        return scan_blocks(steps, h, xs, length=length, span=3, reverse=False, checkpoint=True)[0]

    text = jax.jit(jax.grad(loss)).lower(1.0, normal(length)).as_text()
    assert text.count("optimization_barrier") == barriers


def copies_of_the_step(scan):
    inner = [ir.Scan.of(node) for node in scan.body.nodes if node.op == "scan"]
    return scan.unroll * (sum(map(copies_of_the_step, inner)) or 1)


@pytest.mark.parametrize(
    ("target", "chosen", "expected"),
    [("cpu", 1, 1), ("gpu", 1, 16), ("cpu", 3, 3), ("gpu", 3, 3)],
)
def test_unroll_is_ours_to_choose_only_if_the_user_did_not(target, chosen, expected):
    model = with_gradients(functools.partial(lstm, unroll=chosen))
    result = rewrite(model, W, normal(256, BATCH, WIDTH), target=target)
    outermost = [ir.Scan.of(node) for node in result.graph.nodes if node.op == "scan"]
    assert list(map(copies_of_the_step, outermost)) == [expected] * 2


@pytest.mark.parametrize(("steps", "expected"), [(4, 4), (8, 2), (32, 4), (64, 8)])
def test_a_short_loop_gets_few_copies_of_its_step(steps, expected):
    result = rewrite(with_gradients(lstm), W, normal(steps, BATCH, WIDTH))
    assert [scan.unroll for scan in result.loops] == [expected] * 2


@pytest.mark.parametrize(
    ("around", "expected"),
    [
        (lambda fun, chunks: lax.map(fun, chunks), 8),
        (lambda fun, chunks: lax.cond(chunks.sum() > 0, fun, fun, chunks[0]), 2),
    ],
)
def test_a_short_loop_that_runs_many_times_a_call_is_unrolled_in_full(around, expected):
    def model(w, chunks):
        return around(functools.partial(with_gradients(lstm), w), chunks)

    result = rewrite(model, W, normal(3, 8, BATCH, WIDTH))
    assert {scan.unroll for scan in result.loops} == {expected}


def test_a_fully_unrolled_scan():
    assert check(with_gradients(functools.partial(simple, unroll=True)), W, XS).matmuls == [1, 1]


def test_a_step_that_fills_the_gpu_is_not_unrolled():
    w = {name: jax.ShapeDtypeStruct((4096, 16384), jnp.float32) for name in "xh"}
    w["b"] = jax.ShapeDtypeStruct((16384,), jnp.float32)
    result = rewrite(with_gradients(lstm), w, jax.ShapeDtypeStruct((16, 1024, 4096), jnp.float32))
    assert result.matmuls == [1, 1]
    assert [scan.unroll for scan in result.loops] == [1, 1]


def test_only_the_inner_of_two_nested_scans_is_vectorised():
    def model(w, chunks):
        return lax.scan(lambda total, xs: (total + simple(w, xs)[0], None), chunks[0, 0], chunks)

    result = check(with_gradients(model), W, normal(2, 3, BATCH, WIDTH))
    assert result.matmuls == [1, 1]
    assert [node.op for node in result.graph.nodes].count("scan") == 2


def test_vmap_over_weights():
    ensemble = jax.tree.map(lambda *w: np.stack(w), W, lstm_weights(seed=1))
    assert check(with_gradients(jax.vmap(simple, (0, None))), ensemble, XS).matmuls == [1, 1]


def test_per_example_gradients():
    assert check(jax.vmap(with_gradients(simple), (None, 1)), W, XS).matmuls == [1, 1]


def test_fori_loop_with_static_bounds():
    def model(w, xs):
        def step(t, carry):
            state, h = lstm_cell(w, carry[0], xs[t])
            return state, carry[1].at[t].set(h)

        return lax.fori_loop(0, len(xs), step, (zero_state(xs), jnp.zeros_like(xs)))

    assert sum(check(with_gradients(model), W, XS, target="cpu").matmuls) == 2


@pytest.mark.parametrize("length", [STEPS, 11])
def test_inference_and_grad_outside(length):
    xs = normal(length, BATCH, WIDTH)
    result = check(simple, W, xs)
    assert set(result.matmuls) == {1}
    assert_same_results(with_gradients(result.fun), with_gradients(simple), W, xs)


def test_second_derivatives_through_a_rewritten_gradient():
    gradient = lambda w, xs: with_gradients(simple)(w, xs)[0]
    result = rewrite(gradient, W, XS[:3])
    assert_same_results(with_gradients(result.fun), with_gradients(gradient), W, XS[:3])


def test_a_forward_scan_with_two_backward_scans():
    def model(w, xs):
        (h, ys), pull_back = jax.vjp(simple, w, xs)
        return pull_back((h, ys)), pull_back((-h, xs))

    assert check(model, W, XS, target="cpu").matmuls == [1, 1, 1]


def test_a_scan_inside_a_checkpointed_layer():
    assert check(with_gradients(jax.checkpoint(simple)), W, XS, target="cpu").matmuls == [1] * 3


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_blocks_of_a_memory_budget_are_rewritten_whole(target):
    w, xs = lstm_weights(64), normal(400, 8, 64)
    result = rewrite(with_gradients(lstm), w, xs, memory_budget="sqrt", target=target)
    assert result.matmuls == [1, 1, 1]
    assert all(scan.node in result.graph.nodes for scan in result.block_loops)


def test_strict_promotion_and_float64(strict, x64):
    w, xs = jax.tree.map(np.float64, (W, XS))
    model = lambda w, xs: lstm({**w, "b": w["b"][None]}, xs)
    assert check(with_gradients(model), w, xs, target="cpu").matmuls == [1, 1]


def test_bfloat16_weight_gradients_are_summed_in_float32():
    w = lstm_weights(64, dtype=jnp.bfloat16)
    xs = normal(512, 4, 64, dtype=jnp.bfloat16)
    gradient = jax.grad(lambda w, xs: jnp.sum(lstm(w, xs)[1].astype(jnp.float32) ** 2))
    exact = jax.jit(gradient)(*jax.tree.map(np.float32, (w, xs)))

    def errors(grads):
        norm = np.linalg.norm
        return [norm(np.float32(grads[name]) - exact[name]) / norm(exact[name]) for name in w]

    assert max(errors(jf.jit(gradient)(w, xs))) < 0.01
    assert max(errors(jax.jit(gradient)(w, xs))) > 0.05


def test_decisions_name_the_users_line():
    decisions = rewrite(with_gradients(simple), W, XS).decisions
    assert decisions
    assert all("test_scans.py:" in decision.source for decision in decisions)
