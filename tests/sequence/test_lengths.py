import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_fuse as jf
from jaxopt_fuse._sequence.lengths import resolve_lengths

X = np.ones((5, 3), np.float32)


def resolved(lengths, steps):
    result = jax.jit(lambda n: resolve_lengths(n, (steps, len(lengths))))(lengths)
    assert result.dtype == jnp.int32
    return result.tolist()


@pytest.mark.parametrize(
    "lengths",
    [
        [0, 2, 5],
        (0.9, 2.5, 5.9),
        np.array([0, 2, 5], np.uint64),
        np.array([0, 2.5, 5], jnp.bfloat16),
        [0, np.int8(2), 5.0],
    ],
)
def test_host_lengths_of_any_dtype_truncate(lengths):
    assert jf.sequence_sum(X, lengths).tolist() == [0, 2, 5]


def test_a_list_may_hold_tracers():
    assert jax.jit(lambda n: jf.sequence_sum(X, [n, 2, 9]))(1).tolist() == [1, 2, 5]


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        (np.int8, [-128, 127], [0, 127]),
        (np.uint8, [0, 255], [0, 255]),
        (np.int32, [-1, 2**31 - 1], [0, 257]),
        (np.uint32, [3, 2**32 - 1], [3, 257]),
        (np.float32, [np.nan, -np.inf, -0.5, 2.9, 1e30, np.inf], [0, 0, 0, 2, 257, 257]),
        (jnp.bfloat16, [256, 258], [256, 257]),
    ],
)
def test_device_lengths_are_clamped(strict, dtype, given, expected):
    assert resolved(np.array(given, dtype), 257) == expected


def test_wide_device_lengths_do_not_wrap(x64):
    assert resolved(np.array([2**32 + 1, -(2**32) + 1]), 7) == [7, 0]


def test_positions_are_not_counted_in_the_dtype_of_the_lengths():
    lengths = jnp.asarray(np.array([256, 260], jnp.bfloat16))
    assert jf.sequence_sum(np.ones((300, 2)), lengths).tolist() == [256, 260]


@pytest.mark.parametrize("bad", [-1, -0.5, 6, np.nan, np.inf])
def test_host_lengths_out_of_range_raise(bad):
    with pytest.raises(ValueError, match=r"lengths\[1\] is .* between 0 and .* 5"):
        jf.sequence_mask(X, [1, bad, 2])


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([True, False, True], "sum it"), (X > 0, "booleans"), (["a"] * 3, "integers or floats")],
)
def test_lengths_that_are_not_numbers_raise(lengths, message):
    with pytest.raises(TypeError, match=message):
        jf.sequence_mask(X, lengths)


@pytest.mark.parametrize("lengths", [2, [1, 2], [[1], [2], [3]]])
def test_misshapen_lengths_raise_without_a_false_hint(lengths):
    with pytest.raises(ValueError, match=r"must have shape \(3,\)") as error:
        jf.sequence_mask(X, lengths)
    assert "axis=" not in str(error.value)


@pytest.mark.parametrize(("axis", "rows"), [(0, 5), (1, 3)])
def test_the_other_axis_is_suggested_when_it_would_fit(axis, rows):
    with pytest.raises(ValueError, match=f"pass axis={1 - axis}"):
        jf.sequence_mask(X, [1] * rows, axis=axis)


def test_axis_and_rank_are_checked():
    assert jf.sequence_sum(X.T, [0, 2, 5], axis=-1).tolist() == [0, 2, 5]
    with pytest.raises(ValueError, match="axis must be 0"):
        jf.sequence_mask(np.ones((2, 2, 2)), axis=2)
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda axis: jf.sequence_mask(X, axis=axis))(0)
    with pytest.raises(ValueError, match="time and a batch axis"):
        jf.sequence_mask(np.ones(3), [1])
