"""Which steps of a batch count, given as lengths or as a mask.

The operations take either, as one array called `valid`: `(B,)` lengths, or booleans laid out like
the first two axes of the batch. Lengths stay lengths, which are smaller and need no search.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxopt_fuse._sequence.lengths import Lengths, as_array, check_lengths, clamp_lengths

PerStep: TypeAlias = ArrayLike | Sequence[Any]

_LAYOUTS = ("(steps, rows)", "(rows, steps)")


def check_valid(
    lengths: Lengths | None,
    mask: PerStep | None,
    shape: Sequence[int],
    axis: int,
    *,
    names: tuple[str, str] = ("lengths", "mask"),
    suggest_axis: bool = True,
) -> jax.Array | np.ndarray:
    """Check whichever of the two is given, for `clamp`. With neither, every row is full."""
    check_not_both(lengths, mask, names)
    if mask is not None:
        return check_flags(mask, shape, axis, names[1])
    if lengths is None:
        lengths = np.full(shape[1 - axis], shape[axis])
    return check_lengths(lengths, shape, axis, name=names[0], suggest_axis=suggest_axis)


def check_not_both(
    lengths: Lengths | None, mask: PerStep | None, names: tuple[str, str] = ("lengths", "mask")
) -> None:
    if lengths is not None and mask is not None:
        raise ValueError(
            f"Give {names[0]} or {names[1]}, not both. To apply both, pass only {names[1]}, and "
            "make it False from each row's length on."
        )


def check_flags(
    flags: PerStep, shape: Sequence[int], axis: int, name: str
) -> jax.Array | np.ndarray:
    """Check that `flags` holds a boolean for each step and row of a batch of `shape`."""
    array = as_array(flags, name, "one boolean per step and row")
    if array.dtype != np.bool_:
        raise TypeError(
            f"{name} must be boolean, got dtype {array.dtype}. Convert zeros and ones with "
            ".astype(bool), and anything else with a comparison, such as tokens != 0."
        )
    check_per_step(array, shape, axis, name)
    return array


def check_per_step(
    array: jax.Array | np.ndarray, shape: Sequence[int], axis: int, name: str
) -> None:
    """Check that `array` is laid out like the first two axes of a batch of `shape`."""
    wanted = tuple(shape[:2])
    if array.shape == wanted:
        return
    if array.shape == wanted[::-1]:
        fix = "Transpose it."
    elif array.ndim > 2:
        fix = "Drop its other axes, by indexing or reducing them."
    else:
        fix = "Give one entry per step and row; jnp.broadcast_to repeats any that are shared."
    raise ValueError(
        f"{name} must have shape {wanted}, the {_LAYOUTS[axis]} of the batch, but has shape "
        f"{array.shape}. {fix}"
    )


def is_mask(valid: Any) -> bool:
    return valid.dtype == np.bool_


def clamp(valid: jax.Array, steps: int) -> jax.Array:
    """Make checked lengths int32 within `[0, steps]`, as the functions below expect them."""
    return valid if is_mask(valid) else clamp_lengths(valid, steps)


def count_steps(valid: jax.Array, axis: int) -> jax.Array:
    """Return the int32 number of valid steps in each row."""
    return valid.sum(axis, dtype=jnp.int32) if is_mask(valid) else valid


def last_step(valid: jax.Array, axis: int) -> jax.Array:
    """Return the int32 position of each row's last valid step, or 0 if it has none."""
    if is_mask(valid):
        return jnp.where(valid, positions(valid.shape, axis), 0).max(axis)
    return jnp.maximum(valid - 1, 0)


def positions(shape: Sequence[int], axis: int) -> jax.Array:
    """Return the int32 step numbers, shaped to broadcast against `shape`."""
    thin = tuple(size if dim == axis else 1 for dim, size in enumerate(shape))
    return lax.broadcasted_iota(jnp.int32, thin, axis)


def per_row(values: jax.Array, rank: int, axis: int) -> jax.Array:
    """Shape one value per row to broadcast against a batch of `rank` with time on `axis`."""
    return lax.expand_dims(values, [dim for dim in range(rank) if dim != 1 - axis])


def leading(values: jax.Array, rank: int) -> jax.Array:
    """Shape `values` to broadcast against the first axes of an array of `rank`."""
    return lax.expand_dims(values, range(values.ndim, rank))


def valid_steps(valid: jax.Array, shape: Sequence[int], axis: int) -> jax.Array:
    """Return which steps are not padding, shaped to broadcast against `shape`."""
    if is_mask(valid):
        return leading(valid, len(shape))
    return positions(shape, axis) < per_row(valid, len(shape), axis)


@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def fill_padding(x: jax.Array, valid: jax.Array, axis: int, value: ArrayLike = 0) -> jax.Array:
    """Replace the padded steps of `x` by `value`.

    The checkpoint makes the backward pass keep `valid` instead of a mask the size of `x`.
    """
    return jnp.where(valid_steps(valid, x.shape, axis), x, jnp.asarray(value).astype(x.dtype))
