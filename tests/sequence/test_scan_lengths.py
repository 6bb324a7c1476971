import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from tests.sequence.scan_cells import assert_close, normal, tanh_cell, total

W, H0 = normal(0, 3, 3), normal(1, 4, 3)


def padded(steps, lengths, value=np.nan):
    xs = normal(2, steps, len(lengths), 3)
    xs[np.arange(steps)[:, None] >= np.array(lengths)] = value
    return xs


def row_by_row(f, init, xs, lengths, reverse=False):
    """Scan each row alone and unpadded."""
    carries, outputs = [], []
    for row, length in enumerate(lengths):
        carry, ys = lax.scan(f, init[row : row + 1], xs[:length, row : row + 1], reverse=reverse)
        carries.append(carry)
        outputs.append(jnp.pad(ys, [(0, len(xs) - length), (0, 0), (0, 0)]))
    return jnp.concatenate(carries), jnp.concatenate(outputs, 1)


def results_and_gradients(scan, *args, cell=tanh_cell, **options):
    def loss(w, init, xs):
        results = scan(cell(w), init, xs, **options)
        return total(results), results

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*args)


def add(carry, x):
    return carry + x, carry + x


@pytest.mark.parametrize(
    ("steps", "reverse", "budget", "padding"),
    [(12, False, None, np.nan), (11, True, None, np.inf), (9, False, "sqrt", np.nan)],
)
def test_each_row_gives_what_it_gives_alone(strict, steps, reverse, budget, padding):
    lengths = [steps, 0, 5, 0]
    args = W, H0, padded(steps, lengths, padding)
    options = {"lengths": lengths, "reverse": reverse}
    actual = results_and_gradients(jf.scan, *args, memory_budget=budget, **options)
    assert_close(actual, results_and_gradients(row_by_row, *args, **options))
    (_, _, input_gradient), (carry, ys) = actual
    np.testing.assert_array_equal(carry[1], H0[1])
    assert not np.any(ys[5:, 2])
    assert not np.any(input_gradient[5:, 2])


def test_a_cell_that_cannot_take_zeros_never_sees_them():
    def cell(w):
        return lambda h, x: tanh_cell(w)(h, (x / jnp.linalg.norm(x, axis=1, keepdims=True)) @ w)

    lengths = [0, 4, 2, 0]
    args = W, H0, padded(4, lengths, 0.0)
    assert_close(
        results_and_gradients(jf.scan, *args, cell=cell, lengths=lengths),
        results_and_gradients(row_by_row, *args, cell=cell, lengths=lengths),
    )


def test_a_float16_state_does_not_overflow_in_the_padding():
    def cell(w):
        return lambda h, x: (jax.nn.relu(h @ w + x),) * 2

    xs = np.zeros((64, 2, 3), np.float16)
    xs[:3, 0], xs[:, 1] = 1, -1
    args = (1.3 * np.eye(3)).astype(np.float16), np.zeros((2, 3), np.float16), xs
    assert not np.isfinite(lax.scan(cell(args[0]), *args[1:])[0]).all()
    assert_close(
        results_and_gradients(jf.scan, *args, cell=cell, lengths=[3, 64]),
        results_and_gradients(row_by_row, *args, cell=cell, lengths=[3, 64]),
        tolerance=1e-2,
    )


def test_lengths_on_the_device_are_clamped_and_those_on_the_host_checked():
    xs = np.arange(8.0, dtype=np.float32).reshape(4, 2)
    carry, ys = jf.scan(add, jnp.zeros(2), xs, reverse=True, lengths=jnp.array([9, -1]))
    np.testing.assert_array_equal(carry, [12, 0])
    np.testing.assert_array_equal(ys.T, [[12, 12, 10, 6], [0, 0, 0, 0]])
    with pytest.raises(ValueError, match=r"lengths\[0\] is 9"):
        jf.scan(add, jnp.zeros(2), xs, lengths=[9, 1])


@pytest.mark.parametrize(
    ("make_key", "reverse"), [(jax.random.key, True), (jax.random.PRNGKey, False)]
)
def test_scalars_and_a_lone_key_are_shared(make_key, reverse):
    def step(carry, x):
        key, subkey = jax.random.split(carry["key"])
        h = 0.5 * carry["h"] + x * carry["count"] + jax.random.uniform(subkey)
        return {"h": h, "count": carry["count"] + 1, "key": key}, h

    xs, init = normal(3, 9, 2), {"h": jnp.ones(2), "count": 1, "key": make_key(0)}
    carry, ys = jf.scan(step, init, xs, reverse=reverse, lengths=[2, 5])
    for row, length in enumerate([2, 5]):
        alone, expected = lax.scan(step, init, xs[:length], reverse=reverse)
        assert_close((carry["h"][row], ys[:length, row]), (alone["h"][row], expected[:, row]))
    assert carry["count"] == 6
    assert (carry["key"] == alone["key"]).all()


def test_inputs_may_be_tokens_shared_scalars_or_absent():
    table = jnp.arange(3.0)

    def step(carry, x):
        return add(carry, jnp.take(table, x["token"]) * x["weight"])

    xs = {"token": np.array([[1, 2], [2, 99]]), "weight": np.array([1.0, 10.0], np.float32)}
    np.testing.assert_array_equal(jf.scan(step, jnp.zeros(2), xs, lengths=[2, 1])[0], [21, 2])
    count, _ = jf.scan(lambda c, _: (c + 1, None), jnp.zeros(2), length=7, lengths=[7, 3])
    np.testing.assert_array_equal(count, [7, 3])


def test_no_steps_return_the_initial_carry():
    carry, ys = jf.scan(tanh_cell(W), H0, np.zeros((0, 4, 3), np.float32), lengths=[0] * 4)
    np.testing.assert_array_equal(carry, H0)
    assert ys.shape == (0, 4, 3)


@pytest.mark.parametrize(
    ("init", "xs", "y", "message"),
    [
        ({"h": np.zeros((2, 4))}, np.zeros((5, 4)), None, r"init\['h'\] must lead with.* 4"),
        (np.zeros(4), [np.zeros((5, 4)), np.zeros((5, 3))], None, r"xs\[1\] must have shape"),
        (np.zeros(4), np.zeros((5, 4)), {"loss": 0.0}, r"y\['loss'\] of f must lead with"),
        (np.zeros(4), np.zeros((4, 5)), None, "swap its first two axes"),
        (0.0, {"time": np.zeros(5)}, None, r"cannot share both a carry and xs\['time'\]"),
    ],
)
def test_a_leaf_without_rows_is_named(init, xs, y, message):
    with pytest.raises(ValueError, match=message):
        jf.scan(lambda carry, _: (carry, y), init, xs, reverse=True, lengths=[1, 2, 3, 4])


@pytest.mark.parametrize(("reverse", "budget"), [(False, None), (True, "sqrt")])
def test_work_stops_at_the_longest_row_in_both_passes(reverse, budget):
    calls = []

    @jax.custom_vjp
    def spy(h):
        jax.debug.callback(lambda _: calls.append("forward"), h)
        return h

    def pull_back(_, gradient):
        jax.debug.callback(lambda _: calls.append("backward"), gradient)
        return (gradient,)

    spy.defvjp(lambda h: (spy(h), None), pull_back)

    @jax.jit
    @jax.grad
    def gradient(xs, lengths):
        step = lambda h, x: (spy(jnp.tanh(h + x)), None)
        options = {"reverse": reverse, "lengths": lengths, "memory_budget": budget}
        return jf.scan(step, jnp.zeros(2), xs, **options)[0].sum()

    for longest in (0, 20, 256):
        calls.clear()
        jax.block_until_ready(gradient(normal(0, 256, 2), np.array([0, longest])))
        jax.effects_barrier()
        assert longest <= calls.count("backward") < longest + 32
        # Without a budget, a step with effects is not run again.
        assert longest <= calls.count("forward") <= calls.count("backward") * (2 if budget else 1)
    assert gradient._cache_size() == 1


def test_eager_calls_reuse_one_program():
    traces = []

    def step(carry, x):
        traces.append(None)
        return add(carry, x)

    xs = np.ones((6, 2), np.float32)
    jf.scan(step, jnp.zeros(2), xs, lengths=[1, 2])
    traces.clear()
    np.testing.assert_array_equal(jf.scan(step, jnp.zeros(2), xs, lengths=[6, 3])[0], [6, 3])
    assert not traces


def test_forward_mode_and_vmap_over_lengths():
    batches, xs = [[5, 2, 0, 1], [0, 0, 0, 0]], padded(7, [5, 2, 0, 1])

    def derivative(scan, lengths):
        run = lambda w, xs: scan(tanh_cell(w), H0, xs, lengths=lengths)
        return jax.jvp(run, (W, xs), (W, xs))

    actual = jax.jit(jax.vmap(lambda lengths: derivative(jf.scan, lengths)))(np.array(batches))
    for index, lengths in enumerate(batches):
        expected = jax.jit(lambda lengths=lengths: derivative(row_by_row, lengths))()
        assert_close(jax.tree.map(lambda x, i=index: x[i], actual), expected)


def collectives_in_loops(text):
    """Count the collectives outside the entry computation."""
    return len(re.findall(r" (?:all-\w+|collective-\w+)(?:-start)?\(", text.split("\nENTRY")[0]))


@pytest.mark.parametrize(("axis_type", "steps"), [(AxisType.Auto, 6), (AxisType.Explicit, 7)])
def test_a_sharded_batch_stays_sharded_and_needs_no_collective_per_step(axis_type, steps):
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), ("data",), axis_types=(axis_type,))
    lengths = np.array([steps, 0, 5, 0])
    xs = padded(steps, lengths)

    def run(init, xs, lengths, scan=jf.scan):
        results, pullback = jax.vjp(lambda *a: scan(tanh_cell(W), *a, lengths=lengths), init, xs)
        return results, pullback(results)

    expected = jax.jit(lambda *args: run(*args, lengths, row_by_row))(H0, xs)
    shardings = [NamedSharding(mesh, spec) for spec in (P("data"), P(None, "data"), P("data"))]
    with jax.set_mesh(mesh):
        args = jax.device_put([H0, xs, lengths], shardings)
        compiled = jax.jit(run).lower(*args).compile()
        actual = compiled(*args)
    assert_close(*jax.device_get((actual, expected)))
    assert all(ys.sharding.is_equivalent_to(shardings[1], 3) for _, ys in actual)
    assert collectives_in_loops(compiled.as_text()) == 0


def test_inside_shard_map_all_devices_skip_the_same_blocks():
    def loss(w, init, xs, lengths):
        return total(jf.scan(tanh_cell(w), init, xs, lengths=lengths))

    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    specs = P(), P("data"), P(None, "data"), P("data")
    args = W, H0, padded(6, [6, 0, 2, 1]), np.array([6, 0, 2, 1])
    sharded = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=specs, out_specs=P())
    assert_close(*jax.device_get((jax.jit(sharded)(*args), jax.jit(jax.grad(loss))(*args))))
