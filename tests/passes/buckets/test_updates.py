import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from jaxopt_fuse._ir import trace
from jaxopt_fuse._packing.api import open_tree, pack_like
from jaxopt_fuse._passes.buckets import segments
from tests.helpers import assert_within_ulps, count_ops, kernels, run_passes
from tests.trees import layers, updater


def coin_flips(params):
    rng = np.random.default_rng(3)
    return jax.tree.map(lambda _: bool(rng.integers(2)), params)


def by_hand(state, grads):
    params, velocity = state
    new_params, new_velocity = {}, {}
    for name in params:
        new_velocity[name] = {k: 0.9 * velocity[name][k] + grads[name][k] for k in "wb"}
        new_params[name] = {k: params[name][k] - 0.1 * new_velocity[name][k] for k in "wb"}
    return new_params, new_velocity


OPTIMIZERS = {
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "decay on matrices": optax.adamw(
        0.1, weight_decay=0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    ),
    "decay at random": optax.adamw(0.1, weight_decay=0.1, mask=coin_flips),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)),
    "finite check": optax.apply_if_finite(optax.adam(0.1), 3),
    "lamb": optax.lamb(0.1, weight_decay=0.1),
    "lars": optax.lars(1.0, weight_decay=0.1),
    "block rms": optax.chain(optax.clip_by_block_rms(0.5), optax.sgd(0.1, 0.9)),
}


def rewritten(step, state, *args, **context):
    """`step` on packed state after the pass, its graph and its decisions."""

    def packed_step(packed, *args):
        return pack_like(step(open_tree(packed), *args), packed)

    return run_passes(packed_step, jf.pack(state), *args, passes=("buckets",), **context)


def check(step, state, *args, **context):
    fused, graph, decisions = rewritten(step, state, *args, **context)
    result = jax.jit(fused)(jf.pack(state), *args)
    assert_within_ulps(jf.unpack(result), jax.jit(step)(state, *args))
    return graph, decisions


def applied(decisions):
    return {decision.code for decision in decisions if decision.applied}


def arithmetic(graph):
    return sum(count_ops(graph, op) for op in ("mul", "add", "div", "sqrt", "is_finite"))


@pytest.mark.parametrize(
    ("name", "target", "size", "written"),
    [
        ("lamb", "gpu", 2**19, 2),
        ("lamb", "gpu", 2**10, 0),
        ("lamb", "cpu", 2**19, 0),
        ("lars", "gpu", 2**19, 0),
        ("clipped", "gpu", 2**19, 0),
    ],
)
def test_large_moments_are_written_before_norms_read_them(name, target, size, written):
    params = [np.linspace(-i, 1, size, dtype=np.float32) for i in range(5)]
    tx = OPTIMIZERS[name]
    run = check if written else rewritten
    *_, graph, _ = run(updater(tx), (params, tx.init(params)), params[::-1], target=target)
    assert sum(value.op == "optimization_barrier" for value in graph.outputs) == written


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_work_does_not_grow_with_the_number_of_leaves(tx):
    def setup(count):
        params = layers(count) | {"gain": np.array(1.5, np.float32)}
        grads = layers(count, seed=1) | {"gain": np.ones((), np.float32)}
        return updater(tx), (params, tx.init(params)), grads

    few, decisions = check(*setup(6), target="gpu")
    _, many, _ = rewritten(*setup(18), target="gpu")
    assert arithmetic(many) == arithmetic(few)
    assert count_ops(many, "reduce_sum") == count_ops(few, "reduce_sum")
    assert all(decision.applied for decision in decisions)


def test_a_hand_written_loop_fuses_and_is_recorded_at_its_line(strict):
    state, grads = (layers(20), layers(20, seed=2)), layers(20, seed=1)
    graph, decisions = check(by_hand, state, grads)
    assert arithmetic(graph) == 3
    assert all(__file__ in decision.source for decision in decisions)
    assert kernels(jf.jit(by_hand), jf.pack(state), grads) <= 4
    assert arithmetic(trace(by_hand, state, grads)) == 120


def test_each_side_of_a_partition_is_fused_on_its_own():
    tx = optax.partition({True: optax.adam(0.1), False: optax.sgd(0.1, 0.9)}, coin_flips)
    params = layers(12)
    graph, _ = check(updater(tx), (params, tx.init(params)), layers(12, seed=1))
    assert count_ops(graph, "sqrt") == 1


def test_mixed_dtypes_share_float32_moments():
    tx = optax.adam(0.1, mu_dtype=jnp.float32)
    params, grads = ({"a": layers(3, s), "b": layers(3, s, jnp.bfloat16)} for s in (0, 1))
    step, state = updater(tx), (params, tx.init(params))
    assert count_ops(rewritten(step, state, grads)[1], "sqrt") <= 2
    result = jf.jit(step)(jf.pack(state), grads)
    assert_within_ulps(jf.unpack(result), jax.jit(step)(state, grads), 2)


def test_a_masked_out_leaf_is_untouched_by_the_step_it_skips():
    params, grads = layers(), layers(seed=1)
    params["layer0"]["b"][0] = np.inf  # 0 * inf would make this NaN
    tx = OPTIMIZERS["decay on matrices"]
    graph, _ = check(updater(tx), (params, tx.init(params)), grads)
    assert count_ops(graph, "sqrt") == 1


@pytest.mark.parametrize("name", ["lamb", "block rms"])
def test_a_nan_stays_in_its_leaf(name):
    params, grads, tx = layers(), layers(seed=1), OPTIMIZERS[name]
    grads["layer2"]["w"][0, 0] = np.nan
    fused, _, decisions = rewritten(updater(tx), (params, tx.init(params)), grads)
    assert "batched-reductions" in applied(decisions)
    result, _ = jf.unpack(jax.jit(fused)(jf.pack((params, tx.init(params))), grads))
    assert sum(bool(np.isnan(leaf).any()) for leaf in jax.tree.leaves(result)) == 1


def test_leaves_that_need_each_other_are_not_merged_into_a_cycle():
    def step(state):
        a = state["a"] * 2 + jnp.ones(2)
        return {"a": a, "b": state["b"] * 2 + jnp.cumsum(a)}

    _, decisions = check(step, {"a": np.ones(2, "f"), "b": np.ones(2, "f")})
    assert decisions


def test_unrelated_updates_are_declined():
    def step(state):
        return {"a": jnp.sin(state["a"]), "b": jnp.exp(state["b"])}

    _, decisions = check(step, {"a": np.ones(2, "f"), "b": np.ones(3, "f")})
    assert [(d.applied, d.code) for d in decisions] == [(False, "leaves-differ")]


def test_a_transposed_leaf_is_not_taken_for_the_leaf():
    square = {name: np.arange(9, dtype="f").reshape(3, 3) for name in "ab"}
    _, decisions = check(lambda state: jax.tree.map(lambda x: x + (x.T + x[:1]), state), square)
    assert "fused-update" in applied(decisions)


def test_a_custom_derivative_survives_an_outer_grad():
    @jax.custom_jvp
    def sign(x):
        return jnp.sign(x)

    sign.defjvp(lambda primals, tangents: (sign(*primals), tangents[0]))

    def step(state):
        return jax.tree.map(lambda x: x - 0.1 * sign(x) * jax.lax.stop_gradient(x), state)

    def total(run, state):
        return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(jf.unpack(run(state))))

    assert "fused-update" in applied(rewritten(step, layers(2))[2])
    packed = jax.grad(total, 1)(jf.jit(step), jf.pack(layers(2)))
    assert_within_ulps(jf.unpack(packed), jax.grad(total, 1)(jax.jit(step), layers(2)))


def test_a_long_chain_needs_no_recursion():
    def step(state):
        for _ in range(600):
            state = [x * 1.001 + 0.5 for x in state]
        return state

    _, graph, _ = rewritten(step, [np.ones(2, "f"), np.ones(3, "f")])
    assert arithmetic(graph) == 1200


def test_a_global_norm_of_plain_leaves_is_one_reduction_unless_they_may_be_sharded():
    grads = layers(10)
    fused, graph, _ = run_passes(optax.tree.norm, grads, passes=("buckets",))
    assert count_ops(graph, "reduce_sum") == 1
    assert_within_ulps(jax.jit(fused)(grads), jax.jit(optax.tree.norm)(grads))
    _, graph, _ = run_passes(optax.tree.norm, grads, passes=("buckets",), auto_sharded=True)
    assert count_ops(graph, "reduce_sum") == 20


def test_a_norm_that_is_also_reported_per_leaf_keeps_both():
    def step(params):
        squares = jax.tree.map(lambda x: jnp.sum(x * x), params)
        total = sum(jax.tree.leaves(squares))
        return jax.tree.map(lambda x: x / total, params), {"each": squares}, total

    report = jf.explain(jf.jit(step), jf.pack(layers()))
    assert "batched-reductions" in applied(report.rewrites)
    assert_within_ulps(jf.unpack(jf.jit(step)(jf.pack(layers()))), jax.jit(step)(layers()))


@pytest.mark.parametrize("spare_work", [0, 2**23])
def test_segment_reductions_match_numpy(spare_work):
    sizes = [1, 7, 8, 8, 24, 64, 64, 640]
    flat = np.random.default_rng(0).integers(0, 50, sum(sizes)).astype(np.int32)
    pieces = np.split(flat, np.cumsum(sizes)[:-1])

    def reduce(flat):
        cases = (flat, "reduce_sum"), (flat > 0, "reduce_and"), (flat == 0, "reduce_or")
        return [segments.reduce_segments(x, sizes, op, spare_work) for x, op in cases]

    expected = [[f(piece) for piece in pieces] for f in (np.sum, np.all, lambda x: not x.all())]
    assert [result.tolist() for result in jax.jit(reduce)(flat)] == expected


@pytest.mark.parametrize("name", ["lamb", "lars"])
def test_norms_of_leaves_that_share_a_short_row(name):
    """With AVX-512, JAX 0.11.2 crashes on these sizes unless the sums have their own kernel."""
    rng, tx = np.random.default_rng(0), OPTIMIZERS[name]
    params, grads = (
        [rng.normal(size=size).astype(np.float32) for size in [40] * 2 + [72] * 3 + [88] * 3]
        for _ in range(2)
    )
    _, decisions = check(updater(tx), (params, tx.init(params)), grads)
    assert {"batched-reductions", "fused-update"} <= applied(decisions)


@pytest.mark.parametrize(
    ("platform", "sizes", "barriers"),
    [("cpu", [40, 72], 1), ("cpu", [64, 128], 0), ("cuda", [40, 72], 0)],
)
def test_only_a_cpu_sums_short_rows_in_a_kernel_of_their_own(platform, sizes, barriers):
    sums = jax.jit(lambda flat: segments.reduce_segments(flat, sizes, "reduce_sum", 2**23))
    lowered = sums.trace(np.ones(sum(sizes), "f")).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count("optimization_barrier") == barriers


def test_a_deep_models_vectors_are_copied_out_together_and_its_gradients_collected_early():
    def step(params, x):
        def loss(params):
            return sum(
                jnp.tanh(x[:, : len(p["w"])] @ p["w"] + p["b"]).sum() for p in params.values()
            )

        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params))

    x = np.ones((2, 5), "f")
    graph, _ = check(step, layers(16), x, target="gpu")
    barriers = [len(node.inputs) for node in graph.nodes if node.op == "optimization_barrier"]
    assert sorted(barriers) == [1, 1, 16]
    _, graph, _ = rewritten(step, layers(4), x, target="cpu")
    assert count_ops(graph, "optimization_barrier") == 0


def test_reading_biases_does_not_cost_a_copy_of_their_bucket():
    def loss(params, x):
        for w, b in params:
            x = jnp.tanh(x @ w + b)
        return jnp.sum((x - b) ** 2)

    def step(params, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value

    rng, x = np.random.default_rng(0), np.ones((3, 8), "f")
    params = [[rng.normal(0, 0.3, shape).astype("f") for shape in [(8, 8), 8]] for _ in range(16)]
    packed, fused = jf.pack(params), jf.jit(step)
    (bucket,) = jax.tree.leaves(packed)
    program = fused.lower(packed, x).compile().as_text()
    assert f"f32[{bucket.size}]{{0}} parameter(" in program
    assert f"f32[{bucket.size}]{{0}} copy(" not in program
    assert_within_ulps(jf.unpack(fused(packed, x)[0]), jax.jit(step)(params, x)[0])


def test_a_masked_out_inf_does_not_reach_an_outer_gradient():
    def step(state, factor):
        return [state[0] * 0.5 * factor, state[1] * 0.5, state[2] * 0.5 * factor]

    def slope(run, state):
        total = lambda factor: sum(x.sum() for x in jf.unpack(run(state, factor)))
        return jax.grad(total)(2.0)

    state = [np.ones(2, "f"), np.full(3, np.inf, "f"), np.ones(4, "f")]
    assert count_ops(rewritten(step, state, 2.0)[1], "select_n")
    assert slope(jf.jit(step), jf.pack(state)) == slope(jax.jit(step), state) == 3
