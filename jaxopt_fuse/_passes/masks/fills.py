"""Runs of `x.at[i, n:].set(v)`: one scalar written into windows of different sizes."""

import collections
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_fuse._ir import Editor, Graph, Node, Value
from jaxopt_fuse._passes.masks.steps import Steps
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.indices import HostValues
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._scan.windows import (
    WRITES,
    Window,
    as_write,
    repeated_scalar,
)
from jaxopt_fuse._target import Target

_MAX_WINDOWS_PER_ROW = 4


def rewrite_fills(editor: Editor, host: HostValues, context: Context) -> None:
    """Replace each run of fills by one select."""
    seen: set[Node] = set()
    for node in reversed(editor.graph.nodes):
        fill = as_fill(node.outputs[0], host) if node.op in WRITES and node not in seen else None
        if fill is None:
            continue
        result, scalar = node.outputs[0], fill[2]
        array, windows = _follow_run(editor.graph, result, scalar, host, seen)
        axis = _row_axis(windows)
        if axis is None:
            continue
        try:
            _check_gain(result, windows, context.target)
            steps = Steps(editor, node, len(windows), result.size)
            select = functools.partial(fill_windows, windows, axis)
            steps.replace([result], [steps.call(select, array, scalar)])
            context.applied(
                node, "merged-fills", f"merged {len(windows)} fills of slices into one select"
            )
        except Refusal as reason:
            context.declined(node, reason.code, f"kept {len(windows)} fills of slices: {reason}")


def as_fill(value: Value, host: HostValues) -> tuple[Value, Window, Value] | None:
    """The array, window and scalar, if `value` is that array with the window set to the scalar."""
    write = as_write(value, host.one_step) if WRITES.get(value.op or "") == "set" else None
    scalar = None if write is None else repeated_scalar(write.update)
    if write is None or write.array is None or scalar is None:
        return None
    return write.array, write.window, scalar


def fill_windows(
    windows: Sequence[Window], axis: int, x: jax.Array, scalar: jax.Array
) -> jax.Array:
    """Set `windows` of `x`, each of one slice along `axis`, to `scalar`."""
    layers: list[list[Window]] = [[] for _ in range(_most_per_row(windows, axis))]
    depth: collections.Counter[int] = collections.Counter()
    for window in windows:
        row = window.starts[0, axis]
        layers[depth[row]].append(window)
        depth[row] += 1
    inside = functools.reduce(lax.bitwise_or, [_covered(layer, axis, x.shape) for layer in layers])
    return jnp.where(inside, scalar, x)


def _covered(windows: Sequence[Window], axis: int, shape: tuple[int, ...]) -> jax.Array:
    """Which elements lie in one of `windows`, of which each slice along `axis` has at most one."""
    starts, stops = np.zeros((2, shape[axis], len(shape)), np.int32)
    for window in windows:
        row = window.starts[0, axis]
        starts[row], stops[row] = window.starts[0], window.starts[0] + window.sizes
    inside = lax.broadcast_in_dim(stops[:, axis] > 0, shape, (axis,))
    for dim, size in enumerate(shape):
        if dim != axis and any(window.sizes[dim] != size for window in windows):
            position = lax.broadcasted_iota(jnp.int32, shape, dim)
            inside &= position >= lax.broadcast_in_dim(starts[:, dim], shape, (axis,))
            inside &= position < lax.broadcast_in_dim(stops[:, dim], shape, (axis,))
    return inside


def _follow_run(
    graph: Graph, value: Value, scalar: Value, host: HostValues, seen: set[Node]
) -> tuple[Value, list[Window]]:
    """The array under the run of fills with `scalar` that ends in `value`, and their windows."""
    windows: list[Window] = []
    while value.node is not None and (not windows or graph.use_count(value) == 1):
        fill = as_fill(value, host)
        if fill is None or fill[2] is not scalar:
            break
        seen.add(value.node)
        windows.append(fill[1])
        value = fill[0]
    return value, windows


def _row_axis(windows: Sequence[Window]) -> int | None:
    """The axis along which the windows are single slices, and spread over the most of them."""
    rank = len(windows[0].sizes)
    axes = [axis for axis in range(rank) if all(window.sizes[axis] == 1 for window in windows)]
    axis = min(axes, key=functools.partial(_most_per_row, windows), default=None)
    if axis is None or _most_per_row(windows, axis) > min(_MAX_WINDOWS_PER_ROW, len(windows) - 1):
        return None
    return axis


def _most_per_row(windows: Sequence[Window], axis: int) -> int:
    return max(collections.Counter(window.starts[0, axis] for window in windows).values())


def _check_gain(result: Value, windows: Sequence[Window], target: Target) -> None:
    """A select reads and writes the whole array, where a fill costs its window and a kernel."""
    filled = sum(math.prod(window.sizes) for window in windows) * result.dtype.itemsize
    if result.nbytes > 2 * filled + len(windows) * target.launch_bytes // 2:
        raise Refusal(
            "too-sparse", "they touch too little of the array to pay for a pass over all of it"
        )
