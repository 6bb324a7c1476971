"""Make each row of a `scan` skip its padding, and start again where it is reset.

A batched step has to compute something for a row that skips it. Discarding the result is not
enough: its gradient is zero times a derivative, which is NaN if the step overflowed or read NaN.
So such a row is fed its initial carry and its first valid input again, and the result is discarded.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_fuse._sequence.indexing import take_one
from jaxopt_fuse._sequence.lengths import Lengths, as_array, resolve_lengths
from jaxopt_fuse._sequence.padding import (
    PerStep,
    check_flags,
    check_not_both,
    count_steps,
    is_mask,
    last_step,
    leading,
    per_row,
)


class Item(NamedTuple):
    """What the loop reads at a step, or at each of a block of steps."""

    mark: Any  # tells `Rows` which rows are valid
    reset: Any
    x: Any


def is_shared(shape: tuple[int, ...], dtype: Any) -> bool:
    """Say whether one step's value belongs to all rows: a scalar or a lone key, typed or raw."""
    return not shape or (shape == (2,) and dtype == np.uint32)


def check_rows(
    lengths: Lengths | None,
    mask: PerStep | None,
    resets: PerStep | None,
    loop: tuple[Any, Any, Any],
    steps: int,
) -> tuple[jax.Array | None, jax.Array | None]:
    """Return the valid steps and the resets, after checking them against `(init, xs, ys)`."""
    check_not_both(lengths, mask)
    init, xs, _ = loop
    inputs = [x.shape for x in jax.tree.leaves(xs) if not is_shared(x.shape[1:], x.dtype)]
    carries = [(steps, len(c)) for c in jax.tree.leaves(init) if not is_shared(c.shape, c.dtype)]
    valid = None
    if lengths is not None:
        shape = inputs[0] if inputs else (steps, jnp.asarray(lengths).size)
        valid = resolve_lengths(lengths, shape, suggest_axis=False)
        _check_leaves("lengths", loop, steps, len(valid))
    elif mask is not None:
        mask = as_array(mask, "mask", "one boolean per step and row")
        shape = [*inputs, *carries, (steps, mask.shape[-1] if mask.ndim > 1 else 1)][0]
        valid = jnp.asarray(check_flags(mask, shape, 0, "mask"))
        _check_leaves("mask", loop, steps, shape[1])
    if resets is None:
        return valid, None

    if not carries:
        raise ValueError(
            "resets would reset nothing: no leaf of init has a batch axis, and scalars and lone "
            "PRNG keys are shared by all rows. Give the carry shape (B, ...)."
        )
    resets = jnp.asarray(check_flags(resets, carries[0], 0, "resets"))
    if valid is None:  # nothing is done to inputs or outputs, so they need no rows
        _check_leaves("resets", (init, None, None), steps, resets.shape[1])
    return valid, resets


def _check_leaves(name: str, loop: tuple[Any, Any, Any], steps: int, rows: int) -> None:
    init, xs, ys = loop
    for path, x in jax.tree.leaves_with_path(xs):
        if not is_shared(x.shape[1:], x.dtype) and x.shape[1] != rows:
            raise ValueError(
                f"With {name}, xs{jax.tree_util.keystr(path)} must have shape ({steps}, {rows}, "
                f"...), or be one scalar or PRNG key per step, but has shape {x.shape}."
            )
    for path, leaf in jax.tree.leaves_with_path(init):
        if not is_shared(leaf.shape, leaf.dtype) and len(leaf) != rows:
            raise ValueError(
                f"With {name}, init{jax.tree_util.keystr(path)} must lead with the batch size, "
                f"{rows}, or be a scalar or one PRNG key, but has shape {leaf.shape}. Move its "
                "batch axis to the front, or close over it if it never changes."
            )
    for path, y in jax.tree.leaves_with_path(ys):
        if y.shape[1:2] != (rows,):
            raise ValueError(
                f"With {name}, the output y{jax.tree_util.keystr(path)} of f must lead with the "
                f"batch size, {rows}, but has shape {y.shape[1:]}. Return one value per row and "
                "reduce after the scan, where the padded steps are zero."
            )


@dataclasses.dataclass(frozen=True)
class _Lengths:
    """Rows that end. The mark of a step is its time."""

    lengths: jax.Array
    longest: jax.Array

    def by_row(self, time: jax.Array) -> jax.Array:
        return time < self.lengths

    def by_batch(self, time: jax.Array) -> jax.Array:
        return time < self.longest

    def of_block(self, times: jax.Array) -> jax.Array:
        return times[:, None] < self.lengths[None, :]

    def has_work(self, times: jax.Array) -> jax.Array:
        return self.by_batch(times[0])


class _Mask:
    """Rows with gaps. The mark of a step is its part of the mask, and whether any of it is true."""

    def by_row(self, mark: tuple[jax.Array, jax.Array]) -> jax.Array:
        return mark[0]

    def by_batch(self, mark: tuple[jax.Array, jax.Array]) -> jax.Array:
        return mark[1]

    of_block = by_row

    def has_work(self, marks: tuple[jax.Array, jax.Array]) -> jax.Array:
        return self.by_batch(marks).any()


@dataclasses.dataclass(frozen=True)
class Rows:
    """The valid steps of a batch, and the harmless values that rows compute on at the others."""

    valid: _Lengths | _Mask
    spare_carry: Any
    spare_x: Any
    marks: Any

    @classmethod
    def of(cls, valid: jax.Array, init: Any, xs: Any, steps: int, reverse: bool) -> "Rows":
        xs = lax.stop_gradient(xs)
        if is_mask(valid):
            in_any_row = _most_of_any_row(valid.astype(jnp.int32)) > 0
            spare_x = jax.tree.map(lambda x: _first_true_input(x, valid, in_any_row, reverse), xs)
            return cls(_Mask(), lax.stop_gradient(init), spare_x, (valid, in_any_row))
        spare_x = jax.tree.map(lambda x: _lend_to_empty_rows(x[0], valid), xs)
        lengths = _Lengths(valid, _most_of_any_row(valid))
        return cls(lengths, lax.stop_gradient(init), spare_x, jnp.arange(steps, dtype=jnp.int32))

    def step(self, f: Callable[..., Any], carry: Any, item: Item) -> tuple[Any, Any]:
        """Run `f`, but leave the carry of the rows that skip this step as it is."""
        new, y = f(self._choose(item.mark, carry, self.spare_carry), item.x)
        return self._choose(item.mark, new, carry), y

    def clean(self, items: Item) -> Item:
        """Replace the padding in a block of inputs."""
        choose = jax.vmap(lambda mark, x: self._choose(mark, x, self.spare_x))
        return items._replace(x=choose(items.mark, items.x))

    def blank(self, items: Item, ys: Any) -> Any:
        """Zero the padded steps in a block of outputs."""
        valid = self.valid.of_block(items.mark)
        return jax.tree.map(lambda y: _where(valid, y, jnp.zeros_like(y)), ys)

    def has_work(self, items: Item) -> jax.Array:
        """Say whether any row, on any device, has a valid step in a block."""
        return self.valid.has_work(items.mark)

    def _choose(self, mark: Any, running: Any, skipped: Any) -> Any:
        by_row, by_batch = self.valid.by_row(mark), self.valid.by_batch(mark)

        def choose(a: Any, b: jax.Array) -> jax.Array:
            return _where(by_batch if is_shared(b.shape, b.dtype) else by_row, a, b)

        return jax.tree.map(choose, running, skipped)


def step_over_items(f: Callable[..., Any], init: Any, rows: Rows | None) -> Callable[..., Any]:
    """Turn `f` into a step over an `Item`. Shared leaves belong to no row, and are never reset."""

    def step(carry: Any, item: Item) -> tuple[Any, Any]:
        if item.reset is not None:
            reset = item.reset if rows is None else item.reset & rows.valid.by_row(item.mark)
            carry = jax.tree.map(
                lambda first, c: c if is_shared(c.shape, c.dtype) else _where(reset, first, c),
                init,
                carry,
            )
        return f(carry, item.x) if rows is None else rows.step(f, carry, item)

    return step


def _most_of_any_row(values: jax.Array) -> jax.Array:
    """Return the greatest of `values` along their last axis, on any device.

    Under `shard_map` a step may hold collectives, if only the sum of its weights' gradients. A
    device that skipped a block alone would leave the others waiting.
    """
    most, axes = values.max(-1, initial=0), jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(most, axes) if axes else most


def _first_true_input(
    x: jax.Array, mask: jax.Array, in_any_row: jax.Array, reverse: bool
) -> jax.Array:
    """Return the valid input that the scan comes to first, and so runs from the initial carry."""

    def first(mask: jax.Array) -> jax.Array:
        return last_step(mask, 0) if reverse else mask.argmax(0)

    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):  # any key is harmless
        return x[0]
    if is_shared(x.shape[1:], x.dtype):
        return x[first(in_any_row)]
    inputs = take_one(x, per_row(first(mask), x.ndim, 0), 0)
    return _lend_to_empty_rows(inputs, count_steps(mask, 0))


def _lend_to_empty_rows(first: jax.Array, counts: jax.Array) -> jax.Array:
    """Complete one step's input. Empty rows have no valid one, and borrow from another row."""
    if is_shared(first.shape, first.dtype) or jnp.issubdtype(first.dtype, jax.dtypes.prng_key):
        return first
    # A masked sum picks the row: on a sharded batch, indexing would gather all of them.
    has_steps, rows = counts > 0, jnp.arange(len(first), dtype=jnp.int32)
    lender = rows == jnp.where(has_steps, rows, -1).max(initial=-1)
    loan = _where(lender, first, jnp.zeros_like(first)).sum(0, keepdims=True).astype(first.dtype)
    return _where(has_steps, first, loan)


def _where(valid: jax.Array, a: Any, b: jax.Array) -> jax.Array:
    """Select along the leading axes, which `valid` covers."""
    return jnp.where(leading(valid, b.ndim), a, b)
