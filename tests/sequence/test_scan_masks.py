"""`scan` with `mask=` and `resets=`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from tests.kernels.checks import check
from tests.passes.loops.checks import QUICK, with_gradients
from tests.sequence.checks import flags, poison
from tests.sequence.scan_cells import (
    assert_close,
    normal,
    tanh_cell,
    temporary_bytes,
    total,
)
from tests.sequence.test_scan_lengths import H0, W, add, collectives_in_loops

# Left padding, an empty row, gaps, and two steps that no row takes. Some resets are masked.
MASK = flags("0001101", "0000000", "0110001", "0101100").T
RESETS = flags("0010100", "0100000", "0011000", "0100110").T
LENGTHS = np.array([7, 0, 3, 5])
XS = normal(2, 7, 4, 3)


def valid_steps(options):
    return options.get("mask", np.arange(7)[:, None] < options.get("lengths", np.full(4, 7)))


def by_hand(counts=False, resets=None, reverse=False, **options):
    """Run each row alone in NumPy, over its true steps. Gradients are central differences."""

    def results(w, init, xs):
        carry, ys = init.copy(), np.zeros_like(xs)
        for row, valid in enumerate(valid_steps(options).T):
            for count, t in enumerate(np.flatnonzero(valid)[:: -1 if reverse else 1]):
                h = init[row] if resets is not None and resets[t, row] else carry[row]
                x = xs[t, row] / np.linalg.norm(xs[t, row]) @ w
                carry[row] = np.tanh(h @ w + x * (1 + counts * count / 4))
                ys[t, row] = 2 * carry[row]
        return carry, ys

    args = [x.astype(np.float64) for x in (W, H0, XS)]
    gradients = tuple(map(np.zeros_like, args))
    for arg, gradient in zip(args, gradients, strict=True):
        for index, value in np.ndenumerate(arg.copy()):
            for change in 1e-6, -1e-6:
                arg[index] = value + change
                gradient[index] += sum(np.sin(x).sum() for x in results(*args)) / (2 * change)
            arg[index] = value
    return jax.tree.map(np.float32, (gradients, results(*args)))


def results_and_gradients(w, h, xs, counts=False, **options):
    """The cell cannot take zeros. With `counts`, it reads a counter that the rows share."""

    def loss(w, h, xs):
        def step(carry, x):
            x = (x / jnp.linalg.norm(x, axis=1, keepdims=True)) @ w
            h, y = tanh_cell(w)(carry[0], x * carry[1] if counts else x)
            return (h, carry[1] + 0.25) if counts else (h,), y

        carry, ys = jf.scan(step, (h, 1.0) if counts else (h,), xs, **options)
        return total((carry[0], ys)), (carry[0], ys)

    return jax.grad(loss, (0, 1, 2), has_aux=True)(w, h, xs)


@pytest.fixture(scope="module")
def expected():
    return by_hand(mask=MASK, resets=RESETS)


@pytest.mark.parametrize(
    ("options", "budget"),
    [
        ({"mask": MASK, "reverse": True}, 10**9),
        ({"resets": RESETS, "reverse": True}, None),
        ({"resets": RESETS, "lengths": LENGTHS}, "sqrt"),
        ({"mask": MASK, "resets": RESETS, "counts": True, "reverse": True}, "sqrt"),
    ],
)
def test_each_row_gives_what_it_gives_alone(strict, options, budget):
    fun = lambda *args: results_and_gradients(*args, memory_budget=budget, **options)
    actual = jax.jit(fun, compiler_options=QUICK)(W, H0, poison(XS, valid_steps(options)))
    assert_close(actual, by_hand(**options), tolerance=2e-5)


def test_vmap_over_masks_and_resets(expected):
    def fun(mask, resets):
        return results_and_gradients(W, H0, poison(XS, MASK), mask=mask, resets=resets)

    mapped = jax.jit(jax.vmap(fun), compiler_options=QUICK)
    results = jax.device_get(mapped(np.stack([MASK, MASK & False]), np.stack([RESETS, ~RESETS])))
    assert_close(jax.tree.map(lambda x: x[0], results), expected, tolerance=2e-5)
    (w_gradient, _, x_gradient), (carry, ys) = jax.tree.map(lambda x: x[1], results)
    assert not (w_gradient.any() or x_gradient.any() or ys.any())
    np.testing.assert_array_equal(carry, H0)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Manual])
def test_a_sharded_batch_stays_sharded(expected, axis_type):
    def fun(w, h, xs, mask, resets):
        return results_and_gradients(w, h, xs, mask=mask, resets=resets)

    is_manual = axis_type == AxisType.Manual
    axis_types = (AxisType.Auto if is_manual else axis_type,)
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("data",), axis_types=axis_types)
    specs = P(), P("data"), *[P(None, "data")] * 3
    if is_manual:
        fun = jax.shard_map(fun, mesh=mesh, in_specs=specs, out_specs=(specs[:3], specs[1:3]))
    with jax.set_mesh(mesh):
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        args = jax.device_put([W, H0, poison(XS, MASK), MASK, RESETS], shardings)
        actual = jax.jit(fun, compiler_options=QUICK)(*args)
    assert_close(*jax.device_get((actual, expected)), tolerance=2e-5)
    assert actual[1][1].sharding.is_equivalent_to(shardings[2], 3)


def test_a_sharded_batch_needs_no_collective_per_step():
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), ("data",))
    args = jax.device_put((XS, MASK, RESETS), NamedSharding(mesh, P(None, "data")))
    loss = lambda xs, mask, resets: total(jf.scan(add, H0, xs, mask=mask, resets=resets))
    text = jax.jit(jax.grad(loss), compiler_options=QUICK).lower(*args).compile().as_text()
    assert collectives_in_loops(text) == 0
    assert "all-gather" not in text


def test_a_reset_stops_nan_and_needs_no_rows_in_inputs_or_outputs():
    def step(h, x):
        return h + x.sum(), h.min()

    xs, resets = np.float32([[np.nan] * 3, [1] * 3, [2] * 3]), flags("010", "011").T
    carry, ys = jf.scan(step, np.float32([10, 20]), xs, resets=resets)
    assert (carry.tolist(), ys.tolist()) == ([19, 26], [10, 10, 13])


def test_a_shared_input_is_not_read_where_all_rows_skip_it():
    def loss(w):
        step = lambda h, x: (h + w * x["time"] * jax.random.bernoulli(x["key"], 1.0), None)
        times = np.where(MASK.any(1), np.arange(7), np.nan).astype(np.float32)
        xs = {"time": times, "key": jax.random.split(jax.random.key(0), 7)}
        return jf.scan(step, jnp.zeros(4), xs, mask=MASK)[0].sum()

    assert jax.jit(jax.grad(loss), compiler_options=QUICK)(1.0) == MASK.nonzero()[0].sum()


def test_blocks_that_no_row_takes_are_skipped():
    calls = []

    @jax.jit
    def count(mask):
        step = lambda h, _: (jax.debug.callback(calls.append, h) or h + 1, None)
        return jf.scan(step, jnp.zeros(2), length=256, mask=mask)[0]

    mask = np.zeros((256, 2), bool)
    mask[100, 0] = mask[-20:, 1] = True
    assert count(mask).tolist() == [1, 20]
    jax.effects_barrier()
    assert 21 <= len(calls) <= 64


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.usefixtures("on_cpu")
def test_budgets_bound_the_memory_of_resets_alone():
    def nbytes(budget):
        def loss(h, resets):
            step = lambda h, _: (jnp.sin(h), None)
            return total(jf.scan(step, h, length=400, resets=resets, memory_budget=budget))

        return temporary_bytes(jax.jit(jax.grad(loss)), normal(0, 4, 256), np.ones((400, 4), bool))

    budget = nbytes(None) // 4
    assert max(nbytes("sqrt"), nbytes(budget)) <= budget


@pytest.mark.usefixtures("kernels_run")
@pytest.mark.parametrize("names", [("resets",), ("mask", "resets")])
def test_both_passes_become_kernels(names):
    def fun(w, xs, h, options):
        step = lambda h, x: (jnp.tanh(w * h + x),) * 2
        return jf.scan(step, h, xs, reverse="mask" not in names, **options)

    given = {"mask": np.tile(MASK, (4, 1))[:24], "resets": np.tile(RESETS, (4, 1))[:24]}
    xs = normal(3, 24, 4, 3)
    args = W[0], poison(xs, given["mask"]) if "mask" in names else xs, H0
    options = {name: given[name] for name in names}
    result = check(with_gradients(fun, (0, 1, 2)), *args, options, atol=1e-4)
    assert sum(x.code == "one-kernel" for x in result.decisions) >= 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": MASK, "lengths": LENGTHS}, ValueError, "lengths or mask, not both"),
        ({"mask": 1 * MASK}, TypeError, "mask must be boolean"),
        ({"resets": 1.0 * RESETS}, TypeError, r"resets must be boolean.*astype\(bool\)"),
        ({"mask": MASK.T}, ValueError, r"mask must have shape \(7, 4\).*Transpose"),
        ({"resets": RESETS[:, :2]}, ValueError, r"resets must have shape \(7, 4\)"),
        ({"mask": MASK, "init": H0.T}, ValueError, "With mask, init must lead with"),
        ({"resets": RESETS, "init": [H0, W]}, ValueError, r"With resets, init\[1\] must lead"),
        ({"resets": RESETS, "init": 0.0}, ValueError, "resets would reset nothing"),
        ({"mask": MASK, "init": 0, "xs": XS[:, 0, 0]}, ValueError, "With mask.*cannot share both"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jf.scan(lambda carry, _: (carry, None), **{"init": H0, "xs": XS} | options)
