"""One description for the many primitives that read or write a rectangular part of an array."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxopt_fuse._ir import Node, Value, literal
from jaxopt_fuse._scan.refusal import Refusal

# The contents of an index operand, one flattened row per step, or `None` if they are unknown.
Indices = Callable[[Value], np.ndarray | None]

# How each writing primitive combines the new elements with the old.
WRITES = {
    "dynamic_update_slice": "set",
    "scatter": "set",
    "scatter-add": "add",
    "scatter-mul": "mul",
}
INDEXED_READS = frozenset({"dynamic_slice", "gather"})
_COPIES = frozenset(
    {"broadcast_in_dim", "convert_element_type", "pvary", "reshape", "rev", "slice", "transpose"}
)


@dataclasses.dataclass(frozen=True)
class Window:
    """The part of an array that each step touches. `starts` has one row per step."""

    starts: np.ndarray
    sizes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Read:
    """The result holds the elements of `window`, in their order."""

    array: Value
    window: Window


@dataclasses.dataclass(frozen=True)
class Write:
    """`update` is combined into `window` of `array`, where `None` stands for zeros."""

    array: Value | None
    window: Window
    update: Value
    combine: str


@dataclasses.dataclass(frozen=True)
class Block:
    """The windows of all the steps together: step `i` has slice `rows[i]` along `axis`."""

    axis: int
    rows: range
    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, windows: Sequence[Window]) -> Block:
        starts = np.concatenate([window.starts for window in windows])
        sizes = windows[0].sizes
        moving = np.flatnonzero((starts != starts[0]).any(axis=0))
        if len(moving) != 1 or any(window.sizes != sizes for window in windows):
            raise Refusal("irregular-slices", "the steps do not move along one axis")
        axis = int(moving[0])
        strides = set(np.diff(starts[:, axis]).tolist())
        if sizes[axis] != 1 or strides not in ({1}, {-1}):
            raise Refusal("irregular-slices", "the steps do not take consecutive slices")
        first, stride, count = int(starts[0, axis]), strides.pop(), len(starts)
        rows = range(first, first + stride * count, stride)
        lowest = tuple(starts.min(axis=0).tolist())
        return cls(axis, rows, lowest, (*sizes[:axis], count, *sizes[axis + 1 :]))


def as_read(value: Value, indices: Indices) -> Read | None:
    """Describe `value` as a window of another array, if it is one, known and in bounds."""
    node = value.node
    if node is None or not node.inputs:
        return None
    array, window = node.inputs[0], _read_window(value, node, indices)
    if window is None:
        return None
    while array.node is not None and array.op == "split":  # JAX splits many pieces in stages
        window = Window(window.starts + _piece_starts(array, array.node), window.sizes)
        array = array.node.inputs[0]
    return Read(array, window)


def as_write(value: Value, indices: Indices) -> Write | None:
    """Describe `value` as an array with one window changed, if that is known and in bounds."""
    node = value.node
    if node is None or (node.op not in WRITES and node.op != "pad"):
        return None
    if node.op == "pad":
        return _pad_as_write(node)
    if node.op == "dynamic_update_slice":
        array, update, *starts = node.inputs
        window = _window(array, range(array.ndim), starts, update.shape, indices)
    else:
        array, index, update = node.inputs
        window = _scatter_window(node, array, index, update, indices)
    return None if window is None else Write(array, window, update, WRITES[node.op])


def repeated_scalar(value: Value) -> Value | None:
    """The scalar that every element of `value` is a copy of, if there is one."""
    while value.ndim and value.node and value.op in ("broadcast_in_dim", "reshape", "squeeze"):
        value = value.node.inputs[0]
    return None if value.ndim else value


def unmoved(value: Value) -> Value:
    """The value that the elements of `value` were copied or cast from."""
    while value.node is not None and value.op in _COPIES:
        value = value.node.inputs[0]
    return value


def is_zeros(value: Value | None) -> bool:
    """Whether `value` is known to hold only positive zeros."""
    number = 0 if value is None else literal(unmoved(value))
    return number is not None and number == 0 and not np.signbit(np.real(number))


def _read_window(value: Value, node: Node, indices: Indices) -> Window | None:
    array, params = node.inputs[0], node.params
    if node.op == "slice" and set(params["strides"] or ()) <= {1}:
        return Window(np.array([params["start_indices"]]), value.shape)
    if node.op == "split":
        return Window(_piece_starts(value, node), value.shape)
    if node.op == "unstack":
        axis = params["axis"]
        starts = value.index * (np.arange(array.ndim) == axis)
        return Window(starts[None], (*value.shape[:axis], 1, *value.shape[axis:]))
    if node.op == "dynamic_slice":
        return _window(array, range(array.ndim), node.inputs[1:], value.shape, indices)
    if node.op == "gather" and not params["dimension_numbers"].operand_batching_dims:
        axes = params["dimension_numbers"].start_index_map
        return _window(array, axes, node.inputs[1:], params["slice_sizes"], indices)
    return None


def _piece_starts(piece: Value, split: Node) -> np.ndarray:
    starts = np.zeros((1, piece.ndim), np.int64)
    starts[0, split.params["axis"]] = sum(split.params["sizes"][: piece.index])
    return starts


def _pad_as_write(node: Node) -> Write | None:
    update, padding = node.inputs
    config = np.array(node.params["padding_config"], np.int64).reshape(-1, 3)
    if not is_zeros(padding) or (config < 0).any() or config[:, 2].any():
        return None
    return Write(None, Window(config[None, :, 0], update.shape), update, "set")


def _scatter_window(
    node: Node, array: Value, index: Value, update: Value, indices: Indices
) -> Window | None:
    numbers = node.params["dimension_numbers"]
    if numbers.operand_batching_dims:
        return None
    spans = iter([update.shape[axis] for axis in numbers.update_window_dims])
    sizes = [
        1 if axis in numbers.inserted_window_dims else next(spans) for axis in range(array.ndim)
    ]
    return _window(array, numbers.scatter_dims_to_operand_dims, [index], sizes, indices)


def _window(
    array: Value,
    axes: Sequence[int],
    operands: Sequence[Value],
    sizes: Sequence[int],
    indices: Indices,
) -> Window | None:
    """The one window whose starts along `axes` are the elements of `operands`."""
    several = any(np.prod(operand.shape[:-1]) != 1 for operand in operands)
    if several or sum(operand.size for operand in operands) != len(axes):
        return None
    known = [numbers for numbers in map(indices, operands) if numbers is not None]
    if len(known) < len(operands):
        return None
    starts = np.zeros((max(map(len, known), default=1), array.ndim), np.int64)
    for axis, column in zip(axes, (column for part in known for column in part.T), strict=True):
        starts[:, axis] = column
    # Out of bounds, some primitives clamp, some drop and some fill.
    in_bounds = (starts >= 0).all() and (starts <= np.subtract(array.shape, sizes)).all()
    return Window(starts, tuple(sizes)) if in_bounds else None
