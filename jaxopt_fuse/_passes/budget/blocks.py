"""Run a loop of any length as a loop over blocks of steps."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

# (carry, the block's part of xs, the block's number, its count of steps) -> (carry, ys)
Block: TypeAlias = Callable[[Any, Any, Any, int], tuple[Any, Any]]


def scan_blocks(
    block: Block,
    carry: Any,
    xs: Any,
    *,
    length: int,
    span: int,
    reverse: bool,
    checkpoint: bool = False,
) -> tuple[Any, Any]:
    """Thread `carry` through `block` for each `span` steps of `xs`, and concatenate its outputs.

    Block `i` starts at step `i * span` in either direction, so only the last can be short. With
    `checkpoint`, differentiation keeps nothing of a block but its first carry.
    """
    count, rest = divmod(length, span)
    values = lax.stop_gradient(xs) if rest else xs

    def run_one(carry: Any, index: Any, part: Any, size: int, in_loop: bool) -> tuple[Any, Any]:
        def run(carry: Any, part: Any) -> tuple[Any, Any]:
            if rest and in_loop:
                part = jax.tree.map(lambda x, p: _read_in_place(x, index * span, p), values, part)
            return block(carry, part, index, size)

        # Inside a loop XLA cannot merge a recomputation with the original, so it needs no barrier.
        return (jax.checkpoint(run, prevent_cse=not in_loop) if checkpoint else run)(carry, part)

    def run_full(carry: Any) -> tuple[Any, Any]:
        head = _steps(xs, 0, count * span)
        if count == 1:
            return run_one(carry, 0, head, span, in_loop=False)
        parts = jax.tree.map(lambda x: x.reshape(count, span, *x.shape[1:]), head)
        carry, ys = lax.scan(
            lambda carry, item: run_one(carry, *item, span, in_loop=True),
            carry,
            (jnp.arange(count, dtype=jnp.int32), parts),
            reverse=reverse,
        )
        return carry, jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)

    def run_rest(carry: Any) -> tuple[Any, Any]:
        return run_one(carry, count, _steps(xs, count * span, length), rest, in_loop=False)

    if not (count and rest):
        return run_full(carry) if count else run_rest(carry)
    if reverse:
        carry, last = run_rest(carry)
        carry, first = run_full(carry)
    else:
        carry, first = run_full(carry)
        carry, last = run_rest(carry)
    return carry, jax.tree.map(lambda *ys: lax.concatenate(ys, 0), first, last)


def _steps(xs: Any, start: int, stop: int) -> Any:
    def take(x: jax.Array) -> jax.Array:
        return x if stop - start == len(x) else lax.slice_in_dim(x, start, stop)

    return jax.tree.map(take, xs)


def _read_in_place(whole: jax.Array, start: jax.Array, part: jax.Array) -> jax.Array:
    """Return `part`, which starts at `whole[start]`, with its value read from `whole`.

    Cutting the short block off `xs` would copy the rest, while indexing alone would add a gradient
    of full length for every block. So values come by index and only derivatives by the cut.
    """
    value = lax.dynamic_slice_in_dim(whole, start, len(part), allow_negative_indices=False)
    return _with_derivative_of(value, part) if jnp.issubdtype(part.dtype, jnp.inexact) else value


@jax.custom_jvp
def _with_derivative_of(value: jax.Array, twin: jax.Array) -> jax.Array:
    return value


@_with_derivative_of.defjvp
def _take_twin_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_derivative_of(*primals), tangents[1]
