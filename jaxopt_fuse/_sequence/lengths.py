"""The rules for per-row lengths, shared by the masked ops and `scan`.

Lengths on the host are checked, because that is free. Lengths on the device are clamped, because
checking them would wait for the device. Either way positions are counted in int32.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_fuse._host.arguments import require_not_deleted, shown

Lengths: TypeAlias = ArrayLike | Sequence[ArrayLike]

_LAYOUTS = ("(T, B, ...)", "(B, T, ...)")


def time_axis(axis: int, shape: Sequence[int], name: str = "x") -> int:
    """Return `axis` as 0 or 1, after checking that `shape` has a time and a batch axis."""
    rank = len(shape)
    if rank < 2:
        raise ValueError(
            f"{name} needs a time and a batch axis, but has shape {tuple(shape)}. "
            "Give a single sequence a batch axis of size 1."
        )
    try:
        index = operator.index(axis)
    except TypeError:
        raise TypeError(
            f"axis must be a Python int, got {shown(axis)}. Under jit, make it a static argument."
        ) from None
    if index not in (0, 1, -rank, 1 - rank):
        raise ValueError(
            f"axis must be 0 for {_LAYOUTS[0]} or 1 for {_LAYOUTS[1]}, got {axis}. "
            "Move the time and batch axes to the front with jnp.moveaxis."
        )
    return index % rank


def check_lengths(
    lengths: Lengths,
    shape: Sequence[int],
    axis: int = 0,
    *,
    name: str = "lengths",
    suggest_axis: bool = True,
) -> jax.Array | np.ndarray:
    """Check `lengths` against a batch of `shape` with time on `axis`, without any device read.

    Host lengths come back as int32. Device lengths come back as they are, for `clamp_lengths`.
    Callers without an `axis` argument pass `suggest_axis=False`.
    """
    array = as_array(lengths, name, "one number per row")
    _check_dtype(array.dtype, name)
    if array.shape != (shape[1 - axis],):
        message = (
            f"{name} must have shape ({shape[1 - axis]},), one length per row of the "
            f"{_LAYOUTS[axis]} batch of shape {tuple(shape)}, but has shape {array.shape}."
        )
        if array.shape == (shape[axis],):
            fix = f"pass axis={1 - axis}" if suggest_axis else "swap its first two axes"
            message += f" If the batch is {_LAYOUTS[1 - axis]}, {fix}."
        raise ValueError(message)
    if isinstance(array, np.ndarray):
        return _check_host_values(array, shape[axis], name)
    return array


def clamp_lengths(lengths: ArrayLike, steps: int) -> jax.Array:
    """Truncate `lengths` to int32 within `[0, steps]`. NaN counts as 0."""
    lengths = jnp.asarray(lengths)
    is_float = jnp.issubdtype(lengths.dtype, jnp.floating)
    if lengths.dtype.itemsize < 4:  # `steps` may not fit the dtype
        lengths = lengths.astype(jnp.float32 if is_float else jnp.int32)
    if is_float:
        lengths = jnp.where(lengths > 0, lengths, 0)
    return jnp.clip(lengths, 0, steps).astype(jnp.int32)


def resolve_lengths(
    lengths: Lengths,
    shape: Sequence[int],
    axis: int = 0,
    *,
    name: str = "lengths",
    suggest_axis: bool = True,
) -> jax.Array:
    """Check and clamp `lengths`: the result is int32, of shape `(B,)`, within `[0, T]`."""
    checked = check_lengths(lengths, shape, axis, name=name, suggest_axis=suggest_axis)
    return clamp_lengths(checked, shape[axis])


def as_array(given: Any, name: str, contents: str) -> jax.Array | np.ndarray:
    """Make an array of an argument, which stays on the host if all of it is there."""
    if isinstance(given, jax.Array):
        require_not_deleted(given, name)
        return given
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given))
    try:
        return jnp.asarray(given) if on_device else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold {contents}: {error}") from None


def _check_dtype(dtype: Any, name: str) -> None:
    if dtype == np.bool_:
        keyword = name.partition("lengths")[0] + "mask"
        raise TypeError(
            f"{name} must be numbers, not booleans. If this is a mask of the valid steps, pass it "
            f"as {keyword}=, or sum it over the time axis."
        )
    if not (jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)):
        raise TypeError(f"{name} must be integers or floats, got dtype {dtype}.")


def _check_host_values(lengths: np.ndarray, steps: int, name: str) -> np.ndarray:
    wide = lengths.astype(np.float64)
    bad = np.flatnonzero(~((wide >= 0) & (np.trunc(wide) <= steps)))
    if bad.size:
        raise ValueError(
            f"{name}[{bad[0]}] is {lengths[bad[0]]}, but a length must be between 0 and the "
            f"number of time steps, {steps}."
        )
    return wide.astype(np.int32)
