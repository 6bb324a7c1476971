"""Reads and writes at indices that are known only at run time, with JAX's rules for the bounds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxopt_fuse._ir import Node, Value
from jaxopt_fuse._kernels.ops import scalars
from jaxopt_fuse._kernels.ops.elements import At, Fold, Reader, Rule, choose, combiner
from jaxopt_fuse._kernels.ops.index import Index

_SCATTERS = {"scatter": None, **{f"scatter-{op}": op for op in ("add", "sub", "mul", "min", "max")}}


def _start(text: str, room: int) -> Index:
    """A window's start, moved so that the window fits. It has `room` to move in."""
    return Index.of(f"clamp_index({text}, {room})", room + 1)


def _fits(text: str, room: int) -> str:
    return f"u64(i64({text})) <= {room}"


def _starts(array: Value, window: Value, operands: Sequence[Reader]) -> list[Index]:
    sizes = zip(operands, array.shape, window.shape, strict=True)
    return [_start(read(()), whole - part) for read, whole, part in sizes]


def _dynamic_slice(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    starts = _starts(node.inputs[0], result, operands[1:])
    return operands[0]([i + start for i, start in zip(at, starts, strict=True)])


def _dynamic_update_slice(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    update = node.inputs[1]
    starts = _starts(result, update, operands[2:])
    offsets = [(i + x * -1, size) for i, x, size in zip(at, starts, update.shape, strict=True)]
    inside = [condition for offset, size in offsets for condition in offset.is_within(size)]
    return choose(inside, operands[1]([i.clamped(size) for i, size in offsets]), operands[0](at))


def _gather(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    numbers, sizes, array = (
        node.params["dimension_numbers"],
        node.params["slice_sizes"],
        node.inputs[0],
    )
    which = [i for axis, i in enumerate(at) if axis not in numbers.offset_dims]
    offsets = iter([at[axis] for axis in numbers.offset_dims])
    batch = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    source = [
        which[batch[axis]]
        if axis in batch
        else Index()
        if axis in numbers.collapsed_slice_dims
        else next(offsets)
        for axis in range(array.ndim)
    ]
    inside = []
    for column, axis in enumerate(numbers.start_index_map):
        start, room = operands[1]([*which, Index(column)]), array.shape[axis] - sizes[axis]
        source[axis] += _start(start, room)
        inside.append(_fits(start, room))
    if node.params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return operands[0](source)
    return choose(inside, operands[0](source), _fill(node.params["fill_value"], result.dtype))


def _fill(value: Any, dtype: Any) -> str:
    if scalars.type_of(dtype).kind == "k":
        return "~0ull"
    return scalars.constant(np.asarray(value).astype(dtype), dtype)


def _scatter(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> Fold:
    """Each element looks through all the updates in order, so none races with another."""
    numbers, (_, indices, updates) = node.params["dimension_numbers"], node.inputs
    batch = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    looped = [axis for axis in range(indices.ndim - 1) if axis not in batch]
    unbatched = [axis for axis in range(result.ndim) if axis not in numbers.operand_batching_dims]
    spanned = [axis for axis in unbatched if axis not in numbers.inserted_window_dims]
    window = dict(zip(spanned, numbers.update_window_dims, strict=True))
    sizes = {axis: updates.shape[window[axis]] if axis in window else 1 for axis in unbatched}

    def step(old: str, inner: At) -> str:
        given = dict(zip(looped, inner, strict=True)) | {i: at[axis] for i, axis in batch.items()}
        which = [given[axis] for axis in sorted(given)]
        offsets, inside = {axis: at[axis] for axis in unbatched}, []
        for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            start, room = operands[1]([*which, Index(column)]), result.shape[axis] - sizes[axis]
            offsets[axis] += _start(start, room) * -1
            inside += [_fits(start, room)] * (node.params["mode"] != GatherScatterMode.CLIP)
        inside += [x for axis, offset in offsets.items() for x in offset.is_within(sizes[axis])]
        places, rest = {window[a]: offsets[a].clamped(sizes[a]) for a in window}, iter(which)
        new = operands[2]([places[i] if i in places else next(rest) for i in range(updates.ndim)])
        op = _SCATTERS[node.op.replace("_", "-")]
        return choose(inside, combiner(op, result.dtype)[1](old, new) if op else new, old)

    return Fold([indices.shape[axis] for axis in looped], operands[0](at), step)


RULES: dict[str, Rule] = {
    **{name.replace("-", dash): _scatter for name in _SCATTERS for dash in "-_"},
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
}
