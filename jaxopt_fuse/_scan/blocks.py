"""Run a loop of any length as a loop over blocks of steps."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._ir import result_types, zeros_of

# (carry, the block's part of xs, the block's number, its count of steps) -> (carry, ys)
Block: TypeAlias = Callable[[Any, Any, Any, int], tuple[Any, Any]]


def block_size(length: int, most: int, multiple_of: int = 1) -> int:
    """A size up to `most`, and not far below it. One that leaves no odd steps is best."""
    sizes = range(most, most // 2, -1)
    return max(sizes, key=lambda size: (length % size == 0, size % multiple_of == 0))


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

    Block `i` starts at step `i * span` in either direction, so only the last can be short. An
    output leads with the block's steps, or with 1. With `checkpoint`, differentiation keeps
    nothing of a block but its first carry.
    """
    count, rest = divmod(length, span)

    def alone(carry: Any, index: int, size: int) -> tuple[Any, Any]:
        def run(carry: Any, part: Any) -> tuple[Any, Any]:
            return block(carry, part, index, size)

        return (jax.checkpoint(run) if checkpoint else run)(carry, _steps(xs, index * span, size))

    def in_loop(carry: Any, item: tuple[jax.Array, Any]) -> tuple[Any, Any]:
        index, part = item
        if rest:
            part = jax.tree.map(lambda x, p: _read_in_place(x, index * span, p), xs, part)
        return block(carry, part, index, span)

    if length <= span:
        return alone(carry, 0, length)
    if checkpoint:  # XLA cannot merge one loop's work with another's, so this needs no barrier
        in_loop = jax.checkpoint(in_loop, prevent_cse=count == 1)
    parts = jax.tree.map(
        lambda x: x.reshape(count, span, *x.shape[1:]), _steps(xs, 0, length - rest)
    )
    items = jnp.arange(count, dtype=jnp.int32), parts
    if not rest:
        carry, ys = lax.scan(in_loop, carry, items, reverse=reverse)
        return carry, jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)

    # Concatenating the short block's outputs would copy all others, so all write into one array.
    _, shapes = result_types(lambda: in_loop(carry, jax.tree.map(lambda x: x[0], items)))
    ys = jax.tree.map(lambda y: _room_for(y, count * y.shape[0] + min(y.shape[0], rest)), shapes)

    def store(ys: Any, index: Any, new: Any) -> Any:
        return jax.tree.map(
            lambda y, n, full: write_block(y, n, index * full.shape[0]), ys, new, shapes
        )

    def step(state: tuple[Any, Any], item: tuple[jax.Array, Any]) -> tuple[Any, None]:
        carry, new = in_loop(state[0], item)
        return (carry, store(state[1], item[0], new)), None

    def last_block(carry: Any, ys: Any) -> tuple[Any, Any]:
        carry, new = alone(carry, count, rest)
        return carry, store(ys, count, new)

    state = last_block(carry, ys) if reverse else (carry, ys)
    state, _ = lax.scan(step, state, items, reverse=reverse)
    return state if reverse else last_block(*state)


def _steps(xs: Any, start: int, size: int) -> Any:
    def take(x: jax.Array) -> jax.Array:
        return x if size == len(x) else lax.slice_in_dim(x, start, start + size)

    return jax.tree.map(take, xs)


def _room_for(like: Any, rows: int) -> jax.Array:
    """Return zeros with the type and sharding of `like`, but `rows` long."""
    return lax.broadcast(zeros_of(like)[0], (rows,))


def write_block(whole: jax.Array, part: jax.Array, start: Any) -> jax.Array:
    sharding = jax.typeof(whole).sharding
    if sharding.mesh.explicit_axes and jax.typeof(part).sharding.mesh.empty:
        part = jax.reshard(part, sharding)  # as a count that began as a Python number
    return lax.dynamic_update_slice_in_dim(whole, part, start, 0, allow_negative_indices=False)


def _read_in_place(whole: jax.Array, start: jax.Array, part: jax.Array) -> jax.Array:
    """Return `part`, which starts at `whole[start]`, with its value read from `whole`.

    Cutting the short block off `xs` would copy the rest, while indexing alone would add a gradient
    of full length for every block. So values come by index and derivatives by the cut. Both
    routes stay differentiable, because JAX drops a custom rule in some higher derivatives.
    """
    value = lax.dynamic_slice_in_dim(whole, start, len(part), allow_negative_indices=False)
    return _with_derivative_of(value, part) if jnp.issubdtype(part.dtype, jnp.inexact) else value


@jax.custom_jvp
def _with_derivative_of(value: jax.Array, twin: jax.Array) -> jax.Array:
    return value


@_with_derivative_of.defjvp
def _take_twin_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_derivative_of(*primals), tangents[1]
