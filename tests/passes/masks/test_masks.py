import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxopt_fuse import _ir as ir
from tests.helpers import assert_trees_equal, count_ops, kernels, run_passes, temp_bytes
from tests.passes.masks import forms
from tests.passes.masks.forms import LENGTHS, B, F, T

SERIAL_OPS = {"scan", "while", "scatter", "scatter-add", "gather", "stack", "unstack", "split"}
MASK_OVER_TIME = forms.MASKING["fori_loop over time"]


def awkward(shape, seed=0, dtype=np.float32):
    """Normal values, with NaN, infinities and zeros of both signs among them."""
    rng = np.random.default_rng(seed)
    special = rng.choice([np.nan, np.inf, -np.inf, -0.0, 0.0], shape)
    return np.where(rng.random(shape) < 0.3, special, rng.normal(size=shape)).astype(dtype)


X = awkward((B, T, F))


def masks(fun, *args):
    return run_passes(fun, *args, passes=("masks",))


def with_backward(fun):
    def both(x, lengths, cotangent):
        result, pull_back = jax.vjp(lambda x: fun(x, lengths), x)
        return result, pull_back(cotangent)[0]

    return both


def assert_same_bits(rewritten, fun, *args):
    actual, expected = jax.jit(rewritten)(*args), jax.jit(fun)(*args)
    assert_trees_equal(actual, expected)
    for got, want in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        zeros = want == 0
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


def assert_vectorised(graph, decisions):
    assert decisions and all(decision.applied for decision in decisions), decisions
    assert not SERIAL_OPS & {node.op for node in ir.walk(graph)}


@pytest.mark.parametrize("name", forms.MASKING)
def test_masking_is_vectorised_forward_and_backward(strict, name):
    fun = forms.MASKING[name]
    args = X, LENGTHS, awkward(jax.eval_shape(fun, X, LENGTHS).shape, seed=1)
    rewritten, graph, decisions = masks(with_backward(fun), *args)
    assert_vectorised(graph, decisions)
    assert len(decisions) >= 2
    assert_same_bits(rewritten, with_backward(fun), *args)


@pytest.mark.parametrize(("loop", "count"), [(forms.over_time, 1), (forms.unrolled, 2)])
def test_masks_that_each_step_stacks_are_stacked_for_all_steps(loop, count):
    """A backward scan is handed the forward one's masks, while unrolled steps make their own."""
    fun, args = with_backward(loop(forms.stacked_masks)), (X, LENGTHS, awkward(X.shape, seed=1))
    rewritten, graph, _ = masks(fun, *args)
    assert [node.op for node in ir.walk(graph) if node.op in SERIAL_OPS] == ["stack"] * count
    assert_same_bits(rewritten, fun, *args)


@pytest.mark.parametrize("name", forms.NEAR_MISSES)
def test_near_misses_are_declined(name):
    fun, code = forms.NEAR_MISSES[name]
    _, graph, (decision,) = masks(fun, X, LENGTHS)
    assert not decision.applied
    assert decision.code == code
    assert str(graph) == str(ir.trace(fun, X, LENGTHS))


@pytest.mark.parametrize("name", ["loop reads the next slice", "unrolled reads the previous slice"])
def test_the_backward_pass_of_a_near_miss_is_declined_too(name):
    fun = with_backward(forms.NEAR_MISSES[name][0])
    _, graph, _ = masks(fun, X, LENGTHS, X)
    assert str(graph) == str(ir.trace(fun, X, LENGTHS, X))


def test_the_loop_over_time_becomes_one_kernel_without_transposes():
    x = awkward((B, 64, 32), dtype=np.float16)
    rewritten, graph, (decision,) = masks(MASK_OVER_TIME, x, LENGTHS)
    assert kernels(jax.jit(rewritten), x, LENGTHS) == 1
    transposed = [node.outputs[0].dtype for node in graph.nodes if node.op == "transpose"]
    assert np.float16 not in transposed
    assert decision.code == "vectorised"
    assert "forms.py:" in decision.source


def test_the_backward_pass_no_longer_stores_the_masks():
    x = awkward((B, 64, 32), dtype=np.float16)
    both = with_backward(MASK_OVER_TIME)
    rewritten, _, _ = masks(both, x, LENGTHS, x)
    assert temp_bytes(jax.jit(rewritten), x, LENGTHS, x) < x.size / 8
    assert_same_bits(rewritten, both, x, LENGTHS, x)


def test_a_float_mask_stays_a_product():
    x = np.full_like(X, np.nan)
    rewritten, graph, decisions = masks(forms.MASKING["fori_loop times a float mask"], x, LENGTHS)
    assert_vectorised(graph, decisions)
    assert np.isnan(jax.jit(rewritten)(x, LENGTHS)).all()


def test_other_code_is_left_alone_without_comment():
    def fun(x, n):
        valid = (jnp.arange(T) < n[:, None])[..., None]
        softmaxes = jax.nn.softmax(x + -1e9 * ~valid, 1), jax.nn.softmax(x, 1, where=valid)
        rnn = lax.scan(lambda h, row: (jnp.tanh(h @ row.T @ row) * 2, h), x[0], x)
        rotated = jnp.stack([x[..., 0] * 2 - x[..., 1], x[..., 0] + x[..., 1] * 2], -1)
        return softmaxes, rnn, rotated, x * valid, lax.map(lambda row: row @ row.T, x)

    _, graph, decisions = masks(fun, X, LENGTHS)
    assert not decisions
    assert str(graph) == str(ir.trace(fun, X, LENGTHS))


NO_MASK = {
    "an index for each row": lambda x, n: x[jnp.arange(B), n],
    "two clipped arrays": lambda x, n: jnp.stack([jnp.where(y > 0, y, 0) for y in (x, jnp.sin(x))]),
    "two writes": lambda x, n: x.at[0].set(jnp.sin(x[1])).at[1].set(x[2] * 2),
    "a running sum": forms.over_time(lambda x, t, n: x.at[:, t].set(x[:, t - 1] + 1), 1),
    "a ring buffer": lambda x, n: lax.fori_loop(0, n[0], lambda i, x: x.at[i % B].set(x[0]), x),
    "a product of rows": lambda x, n: lax.scan(lambda c, i: (c * x[i], None), x[0], n),
    "a reset": lambda x, n: lax.scan(lambda c, row: (jnp.where(c > 1, 0, c + row), c), x[0], x),
}


@pytest.mark.parametrize("fun", NO_MASK.values(), ids=NO_MASK)
def test_steps_without_a_mask_get_no_verdict(fun):
    assert masks(fun, X, LENGTHS)[2] == []


def test_a_few_small_fills_of_a_large_array_are_declined():
    large = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    _, graph, (decision,) = masks(lambda x: x.at[0, 5:].set(0).at[1, 9:].set(0), large)
    assert decision.code == "too-sparse"
    assert count_ops(graph, "scatter") == 2


def test_counters_weak_types_and_several_arrays_are_kept():
    def fun(x, tokens, n, start):
        def step(carry, t):
            x, tokens, count, same = carry
            x = x.at[:, t].multiply((t < n)[:, None].astype(x.dtype))
            tokens = tokens.at[:, t].set(jnp.where(t < n, tokens[:, t], count))
            return (x, tokens, count + 3, same), (count, same)

        return lax.scan(step, (x, tokens, start, 1.5), jnp.arange(T), reverse=True)

    args = X, np.arange(B * T, dtype=np.int32).reshape(B, T), LENGTHS, 7
    rewritten, graph, decisions = masks(fun, *args)
    assert_vectorised(graph, decisions)
    assert_same_bits(rewritten, fun, *args)


def test_a_partly_masked_array_that_is_also_returned_is_kept():
    def fun(x, n):
        half = forms.unrolled(forms.in_place, range(3))(x, n)
        return half, forms.unrolled(forms.in_place, range(3, T))(half, n)

    rewritten, graph, decisions = masks(fun, X, LENGTHS)
    assert_vectorised(graph, decisions)
    assert_same_bits(rewritten, fun, X, LENGTHS)


def test_reading_the_original_leaves_one_backward_step_unmerged():
    """JAX adds the gradient of the overwritten array between those of the first two steps."""
    fun = with_backward(lambda x, n: forms.copying(x, n, x))
    rewritten, graph, _ = masks(fun, X, LENGTHS, X)
    assert (count_ops(graph, "scatter"), count_ops(graph, "gather")) == (0, 1)
    assert_same_bits(rewritten, fun, X, LENGTHS, X)


def test_the_gradient_of_a_fill_value_keeps_its_order_of_summation():
    def loss(value, x):
        step = lambda x, t, n: x.at[:, t].set(jnp.where((t < n)[:, None], x[:, t], value))
        return (forms.over_time(step)(x, LENGTHS) * x).sum()

    _, graph, decisions = masks(jax.value_and_grad(loss), 1.0, X)
    assert [decision.applied for decision in decisions] == [True, False]
    assert count_ops(graph, "scan") == 1


def test_loops_inside_loops_and_branches():
    def mask_row(i, x, n):
        step = lambda t, row: row.at[t].set(jnp.where(t < n[i], row[t], 0))
        return x.at[i].set(lax.fori_loop(0, T, step, x[i]))

    def fun(x, n):
        nested = lambda x: lax.fori_loop(0, B, lambda i, x: mask_row(i, x, n), x)
        return lax.cond(n[0] > 0, nested, jnp.negative, x)

    rewritten, graph, decisions = masks(fun, X, LENGTHS)
    assert_vectorised(graph, decisions)
    assert_same_bits(rewritten, fun, X, LENGTHS)


def test_a_loop_inside_a_differentiated_scan_over_layers():
    def layers(x, n):
        return lax.scan(lambda x, _: (jnp.sort(MASK_OVER_TIME(x, n)), None), x, length=2)[0]

    rewritten, graph, _ = masks(with_backward(layers), X, LENGTHS, X)
    # From JAX 0.12.2 on, the inner backward loop reads its indices from a stack, so it stays.
    expected = [2, 2] if jax.__version_info__ < (0, 12, 2) else [2, 2, 6]
    assert [node.params["length"] for node in ir.walk(graph) if node.op == "scan"] == expected
    assert_same_bits(rewritten, with_backward(layers), X, LENGTHS, X)


def test_a_rewritten_loop_can_be_differentiated_and_mapped():
    rewritten, graph, decisions = masks(MASK_OVER_TIME, X, LENGTHS)
    assert_vectorised(graph, decisions)
    transform = lambda fun: jax.jit(jax.vmap(with_backward(fun), (None, 0, None)))
    args = X, np.stack([LENGTHS, LENGTHS[::-1]]), X
    assert_trees_equal(transform(rewritten)(*args), transform(MASK_OVER_TIME)(*args))


@pytest.mark.parametrize("manual", [False, True])
def test_sharded_rows(manual):
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("rows",), axis_types=(AxisType.Auto,))
    rows = PartitionSpec("rows")
    fun = with_backward(MASK_OVER_TIME)
    if manual:
        fun = jax.shard_map(fun, mesh=mesh, in_specs=rows, out_specs=rows)
    args = jax.device_put((X, LENGTHS, X), NamedSharding(mesh, rows))
    rewritten, graph, decisions = masks(fun, *args)
    assert_vectorised(graph, decisions)
    assert_same_bits(rewritten, fun, *args)
    assert "all-gather" not in jax.jit(rewritten).lower(*args).compile().as_text()


def test_explicit_shardings_are_declined():
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("rows",), axis_types=(AxisType.Explicit,))
    args = jax.device_put((X, LENGTHS), NamedSharding(mesh, PartitionSpec("rows")))
    with jax.set_mesh(mesh):
        _, _, (decision,) = masks(forms.scan_with_counter, *args)
    assert decision.code == "partitioned"
