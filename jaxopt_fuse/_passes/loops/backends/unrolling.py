"""Runs a loop a block of steps at a time, whether or not the block size divides its length."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends.timing import host_seconds
from jaxopt_fuse._target import MOST_STACKED

# An iteration should keep the device busy for much longer than the host takes to launch it.
_LAUNCHES_PER_ITERATION = 100 / 3
_HOST_SHARE = 0.5  # of a loop's time on the device; the rest of the program needs the host too

# Maps a carry, the xs of some consecutive steps and their number to a carry and those steps' ys.
Steps = Callable[[Any, list[Any], int], tuple[Any, list[Any]]]


def best_unroll(length: int, seconds: float, kernels: float, most: int, site: Site) -> int:
    """How many steps, up to `most`, make an iteration. Each has these `seconds` and `kernels`."""
    sizes = list(range(1, most + 1))
    if not site.around.repeated:  # a short loop ends before the host has set up many copies
        host = {n: host_seconds(length, kernels, min(n, length), site.target) for n in sizes}
        allowed = max(min(host.values()), _HOST_SHARE * length * seconds)
        sizes = [size for size in sizes if host[size] <= allowed]
    wanted = min(
        max(sizes), math.ceil(_LAUNCHES_PER_ITERATION * site.target.launch_seconds / seconds)
    )
    near = [size for size in sizes if wanted // 2 < size < 2 * wanted] or sizes
    return min(near, key=lambda size: (length % size != 0, abs(size - wanted), -size))


def in_blocks(
    steps: Steps, carry: Any, xs: list[Any], length: int, block: int, reverse: bool
) -> tuple[Any, list[Any]]:
    """What `steps(carry, xs, length)` returns, from calls that each take at most `block` steps."""
    if block >= length:
        return steps(carry, xs, length)
    if length % block:
        return _in_uneven_blocks(steps, carry, xs, length, block, reverse)
    count = length // block
    blocks = [lax.reshape(x, (count, block, *x.shape[1:])) for x in xs]
    carry, ys = lax.scan(lambda c, x: steps(c, x, block), carry, blocks, count, reverse)
    return carry, [lax.collapse(y, 0, 2) for y in ys]


def unrolled(
    step: Callable[..., Any], reverse: bool, carry: Any, xs: list[Any], length: int
) -> tuple[Any, Any]:
    """`lax.scan` with no loop. The ys are stacked in two rounds if they are too many for one."""
    sizes = [n for n in range(MOST_STACKED, 1, -1) if length % n == 0]
    if length <= MOST_STACKED or not sizes:
        return lax.scan(step, carry, xs, length, reverse, unroll=length)
    group, count = sizes[0], length // sizes[0]
    groups = [lax.reshape(x, (count, group, *x.shape[1:])) for x in xs]
    steps = functools.partial(unrolled, step, reverse, length=group)
    carry, ys = lax.scan(steps, carry, groups, count, reverse, unroll=count)
    return carry, jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)


def _in_uneven_blocks(
    steps: Steps, carry: Any, xs: list[Any], length: int, block: int, reverse: bool
) -> tuple[Any, list[Any]]:
    """Works in place, since cutting the odd steps off and joining them on copies everything."""
    count, odd = divmod(length, block)

    def advance(carry: Any, start: Any, size: int) -> tuple[Any, list[Any]]:
        return steps(carry, [lax.dynamic_slice_in_dim(x, start, size) for x in xs], size)

    def write(buffers: list[Any], ys: list[Any], start: Any) -> list[Any]:
        return jax.tree.map(
            lambda b, y: lax.dynamic_update_slice_in_dim(b, y, start, 0), buffers, ys
        )

    def next_block(state: tuple[Any, list[Any]], start: Any) -> tuple[Any, None]:
        carry, ys = advance(state[0], start, block)
        return (carry, write(state[1], ys, start)), None

    first = length - odd if reverse else 0
    carry, ys = advance(carry, first, odd)
    blank = [lax.broadcast(lax.index_in_dim(y, 0, keepdims=False), (length,)) for y in ys]
    starts = lax.iota("int32", count) * block + (0 if reverse else odd)
    state, _ = lax.scan(next_block, (carry, write(blank, ys, first)), starts, reverse=reverse)
    return state
