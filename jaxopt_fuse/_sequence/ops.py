"""Masked operations along the time axis: the public functions and their argument checks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_fuse._host.arguments import as_jax_array, diagnosing
from jaxopt_fuse._sequence import kernels
from jaxopt_fuse._sequence.lengths import Lengths, as_array, time_axis
from jaxopt_fuse._sequence.padding import PerStep, check_valid


def sequence_mask(
    x: ArrayLike,
    lengths: Lengths | None = None,
    *,
    mask: PerStep | None = None,
    axis: int = 0,
    value: ArrayLike = 0,
) -> jax.Array:
    """Replace the padded steps of each row by `value`.

    Args:
        x: A batch of any dtype, `(T, B, ...)` or `(B, T, ...)`.
        lengths: The number of valid steps in each of the `B` rows; `None` means `T`.
        mask: In place of `lengths`, booleans shaped like the first two axes: true at valid steps.
        axis: The time axis, 0 or 1.
        value: A scalar, or an array that broadcasts to `x`. It is cast to the dtype of `x`.

    Returns:
        An array like `x`. The gradient with respect to the padding is zero.

    Raises:
        TypeError: If `lengths` is boolean or not numeric, or `mask` is not boolean.
        ValueError: If a shape or `axis` doesn't fit, both `lengths` and `mask` are given, a length
            on the host is outside `[0, T]`, or `x` is an integer array that cannot hold `value`.

    Example:
        >>> jf.sequence_mask(jnp.array([[1, 2, 3], [4, 5, 6]]), [1, 2], axis=1).tolist()
        [[1, 0, 0], [4, 5, 0]]
        >>> jf.sequence_mask(jnp.array([[1, 2, 3]]), mask=[[False, True, True]], axis=1).tolist()
        [[0, 2, 3]]
    """
    x = as_jax_array(x, "x")
    return _along_time(kernels.mask, x, lengths, mask, axis, _fill_value(value, x))


def sequence_last(
    x: ArrayLike, lengths: Lengths | None = None, *, mask: PerStep | None = None, axis: int = 0
) -> jax.Array:
    """Take the last valid step of each row.

    Arguments and errors are those of `sequence_mask`.

    Returns:
        An array of shape `(B, ...)`, zero for an empty row.

    Example:
        >>> jf.sequence_last(jnp.array([[1, 2, 3], [4, 5, 6]]), [2, 0], axis=1).tolist()
        [2, 0]
    """
    return _along_time(kernels.last, x, lengths, mask, axis)


def sequence_reverse(
    x: ArrayLike, lengths: Lengths | None = None, *, mask: PerStep | None = None, axis: int = 0
) -> jax.Array:
    """Reverse the valid steps of each row among themselves.

    Arguments and errors are those of `sequence_mask`.

    Returns:
        An array like `x`, with the padding where it was.

    Example:
        >>> jf.sequence_reverse(jnp.array([[1, 2, 3], [4, 5, 6]]), [2, 3], axis=1).tolist()
        [[2, 1, 3], [6, 5, 4]]
    """
    return _along_time(kernels.reverse, x, lengths, mask, axis)


def sequence_sum(
    x: ArrayLike, lengths: Lengths | None = None, *, mask: PerStep | None = None, axis: int = 0
) -> jax.Array:
    """Add up the valid steps of each row, in float32 if `x` is narrower.

    Arguments and errors are those of `sequence_mask`.

    Returns:
        An array of shape `(B, ...)` with the dtype `jnp.sum` gives, zero for an empty row.

    Example:
        >>> jf.sequence_sum(jnp.array([[1.0, jnp.nan], [3.0, 4.0]]), [1, 2], axis=1).tolist()
        [1.0, 7.0]
    """
    return _along_time(kernels.total, x, lengths, mask, axis)


def sequence_mean(
    x: ArrayLike, lengths: Lengths | None = None, *, mask: PerStep | None = None, axis: int = 0
) -> jax.Array:
    """Average the valid steps of each row, in float32 if `x` is narrower.

    Arguments and errors are those of `sequence_mask`.

    Returns:
        An array of shape `(B, ...)` with the dtype `jnp.mean` gives, zero for an empty row.

    Example:
        >>> jf.sequence_mean(jnp.array([[1.0, 2.0], [3.0, 4.0]]), [0, 2], axis=1).tolist()
        [0.0, 3.5]
    """
    return _along_time(kernels.mean, x, lengths, mask, axis)


def sequence_max(
    x: ArrayLike, lengths: Lengths | None = None, *, mask: PerStep | None = None, axis: int = 0
) -> jax.Array:
    """Take the largest valid step of each row. Ties share the gradient equally.

    Arguments and errors are those of `sequence_mask`; complex `x` raises `TypeError`.

    Returns:
        An array of shape `(B, ...)`, zero for an empty row.

    Example:
        >>> jf.sequence_max(jnp.array([[-3, -2, 9], [4, 5, 6]]), [2, 0], axis=1).tolist()
        [-2, 0]
    """
    return _along_time(kernels.maximum, _real(x, "x"), lengths, mask, axis)


def sequence_softmax(
    x: ArrayLike, lengths: Lengths | None = None, *, mask: PerStep | None = None, axis: int = 0
) -> jax.Array:
    """Compute `exp(x[t]) / sum(exp(x[valid]))` over the valid steps of each row.

    Arguments and errors are those of `sequence_mask`; complex `x` raises `TypeError`.

    Returns:
        A floating-point array shaped like `x`, zero at padded steps.

    Example:
        >>> jf.sequence_softmax(jnp.ones((2, 3)), [2, 0], axis=1).tolist()
        [[0.5, 0.5, 0.0], [0.0, 0.0, 0.0]]
    """
    return _along_time(kernels.softmax, _real(x, "x"), lengths, mask, axis)


def sequence_log_softmax(
    x: ArrayLike, lengths: Lengths | None = None, *, mask: PerStep | None = None, axis: int = 0
) -> jax.Array:
    """Compute `x[t] - log(sum(exp(x[valid])))` over the valid steps of each row.

    Arguments and errors are those of `sequence_mask`; complex `x` raises `TypeError`.

    Returns:
        A floating-point array shaped like `x`, `-inf` at padded steps.

    Example:
        >>> jf.sequence_log_softmax(jnp.ones((1, 2)), [1], axis=1).tolist()
        [[0.0, -inf]]
    """
    return _along_time(kernels.log_softmax, _real(x, "x"), lengths, mask, axis)


def sequence_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    lengths: Lengths | None = None,
    *,
    mask: PerStep | None = None,
    axis: int = 0,
) -> jax.Array:
    """Average `-log_softmax(logits)[label]` over all the valid tokens of the batch.

    Args:
        logits: Scores of shape `(T, B, ..., V)` or `(B, T, ..., V)`.
        labels: Integers with the shape of `logits` less its last axis. Padded labels may hold
            anything; a valid one outside `[0, V)` makes the loss NaN.
        lengths: The number of valid steps in each of the `B` rows; `None` means `T`.
        mask: In place of `lengths`, booleans shaped like the first two axes: true at valid steps.
        axis: The time axis, 0 or 1.

    Returns:
        A scalar, float32 unless `logits` is wider. It is 0 if no token is valid.

    Raises:
        TypeError: If `labels` are not integers, `logits` are complex, `lengths` is boolean or
            `mask` is not.
        ValueError: If a shape or `axis` doesn't fit, both `lengths` and `mask` are given, or a
            length on the host is outside `[0, T]`.

    Example:
        >>> labels = jnp.array([[1, -100]])
        >>> loss = jf.sequence_cross_entropy(jnp.zeros((1, 2, 4)), labels, [1], axis=1)
        >>> round(float(jnp.exp(loss)), 3)
        4.0
    """
    logits, labels = _real(logits, "logits"), as_jax_array(labels, "labels")
    if logits.ndim < 3 or not logits.shape[-1]:
        raise ValueError(f"logits must be (T, B, ..., V) or (B, T, ..., V), got {logits.shape}.")
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels must have shape {logits.shape[:-1]}, one class per token, but have shape "
            f"{labels.shape}. Convert one-hot labels with argmax(-1)."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integer class numbers, got dtype {labels.dtype}.")
    return _along_time(kernels.cross_entropy, logits, lengths, mask, axis, labels)


def _along_time(
    kernel: Callable[..., jax.Array],
    x: ArrayLike,
    lengths: Lengths | None,
    mask: PerStep | None,
    axis: int,
    *extra: Any,
) -> jax.Array:
    x = as_jax_array(x, "x")
    axis = time_axis(axis, x.shape)
    valid = check_valid(lengths, mask, x.shape, axis)
    with diagnosing(_require_numbers, x, "x"):
        return kernel(x, valid, axis, *extra)


def _require_numbers(x: jax.Array, name: str) -> None:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} must hold numbers, not PRNG keys. Use jax.random.key_data.")


def _real(x: ArrayLike, name: str) -> jax.Array:
    x = as_jax_array(x, name)
    _require_numbers(x, name)
    if jnp.iscomplexobj(x):
        raise TypeError(f"{name} must be real, got dtype {x.dtype}. Pass its real part or its abs.")
    return x


def _fill_value(value: ArrayLike, x: jax.Array) -> ArrayLike:
    """Check that `value` can stand in `x`, and cast it already if it is on the host."""
    given = as_array(value, "value", "numbers")
    shape = given.shape
    sizes = zip(reversed(shape), reversed(x.shape), strict=False)
    if len(shape) > x.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"value of shape {shape} does not broadcast to x of shape {x.shape}.")
    if isinstance(given, jax.Array):
        return given
    _require_numbers(x, "x")
    if not (jnp.issubdtype(given.dtype, jnp.number) or given.dtype == np.bool_):
        raise TypeError(f"value must be a number or an array of numbers, got {value!r}.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = (given if jnp.iscomplexobj(x) else given.real).astype(x.dtype)
    is_cut = not jnp.iscomplexobj(x) and np.iscomplexobj(given) and np.any(given.imag)
    if is_cut or (not jnp.issubdtype(x.dtype, jnp.inexact) and np.any(cast != given)):
        raise ValueError(f"x has dtype {x.dtype}, which cannot hold value={value}. Cast x first.")
    return cast
