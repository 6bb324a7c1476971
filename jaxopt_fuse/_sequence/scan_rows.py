"""Make each row of a `scan` stop at its own length.

A batched step has to compute something for a row that has ended. Discarding the result is not
enough: its gradient is zero times a derivative, which is NaN if the step overflowed or read NaN.
So an ended row is fed its initial carry and its first input again, and the result is discarded.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_fuse._sequence.lengths import Lengths, resolve_lengths


def is_shared(shape: tuple[int, ...], dtype: Any) -> bool:
    """Say whether one step's value belongs to all rows: a scalar or a lone key, typed or raw."""
    return not shape or (shape == (2,) and dtype == np.uint32)


def row_lengths(lengths: Lengths, init: Any, xs: Any, ys: Any, steps: int) -> jax.Array:
    """Return `lengths` as int32, after checking that the loop's arrays have one row for each."""
    batched = [x.shape for x in jax.tree.leaves(xs) if not is_shared(x.shape[1:], x.dtype)]
    shape = batched[0] if batched else (steps, jnp.asarray(lengths).size)
    resolved = resolve_lengths(lengths, shape, suggest_axis=False)
    rows = len(resolved)
    for path, x in jax.tree.leaves_with_path(xs):
        if not is_shared(x.shape[1:], x.dtype) and x.shape[1] != rows:
            raise ValueError(
                f"With lengths, xs{jax.tree_util.keystr(path)} must have shape ({steps}, {rows}, "
                f"...), or be one scalar or PRNG key per step, but has shape {x.shape}."
            )
    for path, leaf in jax.tree.leaves_with_path(init):
        if not is_shared(leaf.shape, leaf.dtype) and len(leaf) != rows:
            raise ValueError(
                f"With lengths, init{jax.tree_util.keystr(path)} must lead with the batch size, "
                f"{rows}, or be a scalar or one PRNG key, but has shape {leaf.shape}. Move its "
                "batch axis to the front, or close over it if it never changes."
            )
    for path, y in jax.tree.leaves_with_path(ys):
        if y.shape[1:2] != (rows,):
            raise ValueError(
                f"With lengths, the output y{jax.tree_util.keystr(path)} of f must lead with the "
                f"batch size, {rows}, but has shape {y.shape[1:]}. Return one value per row and "
                "reduce after the scan, where the padded steps are zero."
            )
    return resolved


@dataclasses.dataclass(frozen=True)
class Rows:
    """The lengths of a batch, and the harmless values that its ended rows compute on."""

    lengths: jax.Array
    longest: jax.Array
    spare_carry: Any
    spare_x: Any

    @classmethod
    def of(cls, lengths: jax.Array, init: Any, xs: Any) -> "Rows":
        spare_x = jax.tree.map(lambda x: _first_input(x, lengths), lax.stop_gradient(xs))
        return cls(lengths, _longest(lengths), lax.stop_gradient(init), spare_x)

    def freeze(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """Turn `f` into a step over `(time, x)` that leaves the carry of ended rows as it is."""

        def step(carry: Any, item: tuple[jax.Array, Any]) -> tuple[Any, Any]:
            time, x = item
            new, y = f(self._choose(time, carry, self.spare_carry), x)
            return self._choose(time, new, carry), y

        return step

    def clean(self, times: jax.Array, xs: Any) -> Any:
        """Replace the padding in a block of `xs`."""
        return jax.vmap(lambda time, x: self._choose(time, x, self.spare_x))(times, xs)

    def blank(self, times: jax.Array, ys: Any) -> Any:
        """Zero the padded steps in a block of outputs."""
        valid = times[:, None] < self.lengths[None, :]
        return jax.tree.map(lambda y: _where(valid, y, jnp.zeros_like(y)), ys)

    def _choose(self, time: jax.Array, running: Any, ended: Any) -> Any:
        by_row, by_batch = time < self.lengths, time < self.longest

        def choose(a: Any, b: jax.Array) -> jax.Array:
            return _where(by_batch if is_shared(b.shape, b.dtype) else by_row, a, b)

        return jax.tree.map(choose, running, ended)


def _longest(lengths: jax.Array) -> jax.Array:
    """Return the greatest length on any device.

    Under `shard_map` a step may hold collectives, if only the sum of its weights' gradients. A
    device that skipped a block alone would leave the others waiting.
    """
    longest, axes = lengths.max(initial=0), jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(longest, axes) if axes else longest


def _first_input(x: jax.Array, lengths: jax.Array) -> jax.Array:
    """Return the first step of `x`. Empty rows have none, and borrow from another row."""
    first = x[0]
    if is_shared(first.shape, first.dtype) or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return first
    # A masked sum picks the row: on a sharded batch, indexing would gather all of them.
    has_steps, rows = lengths > 0, jnp.arange(len(lengths), dtype=jnp.int32)
    lender = rows == jnp.where(has_steps, rows, -1).max(initial=-1)
    loan = _where(lender, first, jnp.zeros_like(first)).sum(0, keepdims=True).astype(x.dtype)
    return _where(has_steps, first, loan)


def _where(valid: jax.Array, a: Any, b: jax.Array) -> jax.Array:
    """Select along the leading axes, which `valid` covers."""
    return jnp.where(lax.expand_dims(valid, range(valid.ndim, b.ndim)), a, b)
