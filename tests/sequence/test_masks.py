"""The masked ops with `mask=`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxopt_fuse as jf
from tests.passes.loops.checks import QUICK, evaluate
from tests.sequence import checks
from tests.sequence.checks import assert_close, flags, normal, poison
from tests.sequence.test_ops import LABELS, ON_ONE_ROW, X, op, with_derivatives

MASK = flags("00111", "00000", "11010", "01000")


def row_by_row(name, x):
    if name == "loss":
        return optax.softmax_cross_entropy_with_integer_labels(x[MASK], LABELS[MASK]).mean()
    fun, padding = ON_ONE_ROW[name]
    rows = [row[valid] for row, valid in zip(x, MASK, strict=True)]
    if padding is None:
        return jnp.stack([fun(row) if len(row) else jnp.zeros(x.shape[2:]) for row in rows])
    results = jnp.concatenate([fun(row) for row in rows if len(row)])
    return jnp.full_like(x, padding).at[MASK].set(results)


def every_op(x, mask, axis=1):
    labels = jnp.where(mask, LABELS if axis else LABELS.T, -100)
    results = {name: op(name)(x, mask=mask, axis=axis) for name in ON_ONE_ROW}
    results["reverse"] = jf.sequence_mask(results["reverse"], mask=mask, axis=axis)
    return results | {"loss": jf.sequence_cross_entropy(x, labels, mask=mask, axis=axis)}


def derivatives(fun, x):
    """The results are their own cotangents, which puts -inf at the log-softmax's masked steps."""
    return with_derivatives(fun, x, x, fun(x))


def ours(x, mask):
    return derivatives(lambda x: every_op(x, mask), x)


@pytest.fixture(scope="module")
def expected():
    reference = lambda x: {name: row_by_row(name, x) for name in [*ON_ONE_ROW, "loss"]}
    return evaluate(lambda x: derivatives(reference, x), X)


def test_values_and_derivatives_are_those_of_the_true_steps_alone(expected, strict):
    lowered = jax.jit(ours).lower(X, MASK)
    assert_close(lowered.compile(QUICK)(poison(X, MASK), MASK), expected)
    assert not re.search(r"stablehlo\.(while|scatter|custom_call)", lowered.as_text())


def test_time_major_under_vmap(expected):
    mapped = jax.vmap(lambda mask: every_op(X.swapaxes(0, 1), mask, axis=0))
    results = jax.device_get(evaluate(mapped, np.stack([MASK.T & False, MASK.T])))
    for name, (empty, result) in results.items():
        assert_close(result.swapaxes(0, 1) if result.ndim == 3 else result, expected[0][name])
        assert (empty == (-np.inf if name == "log_softmax" else 0)).all()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_batch_sharding_stays_local(expected, axis_type):
    sharding = checks.rows_sharding(axis_type)
    args = jax.device_put((poison(X, MASK), MASK), sharding)
    with jax.set_mesh(sharding.mesh):
        compiled = jax.jit(ours).lower(*args).compile(QUICK)
        results = compiled(*args)
    assert_close(results, expected)
    assert results[2][0].sharding.is_equivalent_to(sharding, 3)
    assert not checks.moves_data_between_devices(compiled)


def test_reverse_leaves_the_false_steps_in_place():
    reversed_rows = jf.sequence_reverse(np.arange(20).reshape(4, 5), mask=MASK.tolist(), axis=1)
    assert reversed_rows.tolist() == [
        [0, 1, 4, 3, 2],
        [5, 6, 7, 8, 9],
        [13, 11, 12, 10, 14],
        [15, 16, 17, 18, 19],
    ]


def test_batches_without_steps():
    for name in ON_ONE_ROW:
        result = jax.eval_shape(lambda name=name: op(name)(X[:, :0], mask=MASK[:, :0], axis=1))
        assert result.shape == ((4, 2) if ON_ONE_ROW[name][1] is None else (4, 0, 2))


def test_no_mask_the_size_of_x_is_kept_for_the_backward_pass():
    saved = checks.saved_for_backward(lambda x: every_op(x, MASK), normal(4, 5, 7))
    assert max(aval.size for aval in saved if aval.dtype == bool) == MASK.size


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": MASK, "lengths": [1] * 4}, ValueError, "lengths or mask, not both"),
        ({"mask": 1 * MASK}, TypeError, r"mask must be boolean.*astype\(bool\)"),
        ({"mask": MASK.T}, ValueError, r"mask must have shape \(4, 5\).*Transpose"),
        ({"mask": MASK[..., None]}, ValueError, "mask must have shape.*Drop its other axes"),
        ({"mask": MASK[0]}, ValueError, "mask must have shape.*broadcast_to"),
        ({"mask": [[True], []]}, ValueError, "mask must hold one boolean per step and row"),
        ({"lengths": MASK}, TypeError, "pass it as mask="),
    ],
)
def test_bad_masks(options, error, message):
    with pytest.raises(error, match=message):
        jf.sequence_sum(X, axis=1, **options)
