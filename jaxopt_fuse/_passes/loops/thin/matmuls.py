"""Splits, merges and pads matmuls, so that a step of a recurrence runs as few as possible."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import is_float
from jaxopt_fuse._ir.primitives import ADDITIONS
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._target import PADDED_TILES, Target


@dataclasses.dataclass(frozen=True)
class _Dense:
    """A `dot_general` of a value that varies with a matrix that doesn't."""

    node: ir.Node
    side: int  # which operand is the matrix

    @property
    def input(self) -> ir.Value:
        return self.node.inputs[1 - self.side]

    @property
    def weight(self) -> ir.Value:
        return self.node.inputs[self.side]

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def input_axis(self) -> int:
        """The axis of the input that is summed over."""
        return self.node.params["dimension_numbers"][0][1 - self.side][0]

    @property
    def rows(self) -> int:
        """The axis of the matrix that is summed over."""
        return self.node.params["dimension_numbers"][0][self.side][0]

    @property
    def columns(self) -> int:
        return 1 - self.rows

    @property
    def output_axis(self) -> int:
        """The axis of the result that runs over the matrix's columns."""
        return self.output.ndim - 1 if self.side else 0

    @property
    def parts(self) -> Sequence[ir.Value]:
        """What was concatenated along the summed axis to make the input, or else the input."""
        node = self.input.node
        if node and node.op == "concatenate" and node.params["dimension"] == self.input_axis:
            return node.inputs
        return [self.input]

    @property
    def is_vector(self) -> bool:
        """Whether the input is one row, for which XLA fuses the product with its neighbours."""
        return self.input.size == self.input.shape[self.input_axis]

    @property
    def signature(self) -> Hashable:
        """What two of these must share to become one."""
        types = self.input.dtype, self.weight.dtype, self.output.aval.weak_type
        return self.side, *types, *self.node.params.items()

    def apply(self, x: Any, weight: Any, **changes: Any) -> Any:
        node = copy.copy(self.node)
        node.params = {**node.params, **changes}
        return ir.bind(node, *((x, weight) if self.side else (weight, x)))[0]


def _recurrent_matmuls(loop: Loop) -> list[_Dense]:
    return [dense for dense in _matmuls(loop) if loop.is_recurrent(dense.node)]


def _matmuls(loop: Loop) -> list[_Dense]:
    found = []
    for node in loop.body.nodes:
        side = loop.weight_side(node)
        if node.op != "dot_general" or side is None:
            continue
        (summed, _), (batch, _) = node.params["dimension_numbers"]
        dense = _Dense(node, side)
        if len(summed) == 1 and not batch and dense.weight.ndim == 2 and not _is_split(dense):
            found.append(dense)
    return found


def _is_split(dense: _Dense) -> bool:
    """Whether slicing or joining along the features would move data between devices."""
    return (
        ir.is_partitioned(dense.weight)
        or dense.input.aval.sharding.spec.partitions[dense.input_axis] is not None
        or dense.output.aval.sharding.spec.partitions[dense.output_axis] is not None
    )


def separate(loop: Loop, target: Target) -> Loop:
    """Cut the part that is not recurrent out of `concatenate([x, h]) @ W`, or of its transpose."""
    editor = ir.Editor(loop.body)
    for dense in _recurrent_matmuls(loop):
        cycle = loop.cycles[dense.output]
        users = loop.body.users(dense.output)
        recurs = [loop.cycles.get(part) == cycle for part in dense.parts]
        if not all(recurs):
            order = sorted(range(len(recurs)), key=recurs.__getitem__)  # the recurrent parts last
            by_rows = functools.partial(_by_rows, dense, order, target)
            results = editor.call(by_rows, dense.weight, *dense.parts, like=dense.node)
            editor.replace([dense.output], results)
        elif (
            loop.body.use_count(dense.output) == len(users) == 1
            and users[0].op == "split"
            and users[0].params["axis"] == dense.output_axis
            and any(loop.cycles.get(part) != cycle for part in users[0].outputs)
        ):
            by_columns = functools.partial(_by_columns, dense, users[0].params["sizes"])
            results = editor.call(by_columns, dense.input, dense.weight, like=dense.node)
            editor.replace(users[0].outputs, results)
    return loop.with_body(editor.finish())


def _by_rows(dense: _Dense, order: Sequence[int], target: Target, weight: Any, *parts: Any) -> Any:
    weights = _slices(weight, [part.shape[dense.input_axis] for part in parts], dense.rows)
    if not is_float(dense.output) or dense.output.dtype.itemsize >= 4:
        return functools.reduce(lax.add, (dense.apply(parts[i], weights[i]) for i in order))
    # One matmul sums in float32 and rounds once, and so must its parts, which may cancel.
    if not target.has_mixed_matmul:
        parts, weights = jax.tree.map(lambda x: x.astype(np.float32), (parts, weights))
    wide = {"preferred_element_type": np.dtype(np.float32)}
    products = (dense.apply(parts[i], weights[i], **wide) for i in order)
    return functools.reduce(lax.add, products).astype(dense.output.dtype)


def _by_columns(dense: _Dense, sizes: Sequence[int], x: Any, weight: Any) -> list[Any]:
    return [dense.apply(x, part) for part in _slices(weight, sizes, dense.columns)]


def _slices(array: Any, sizes: Iterable[int], axis: int) -> list[Any]:
    bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [lax.slice_in_dim(array, start, stop, axis=axis) for start, stop in bounds]


def widen(loop: Loop) -> Loop:
    """Let a gradient's matmuls give the float32 that they are cast to, which lets them merge."""
    editor = ir.Editor(loop.body)
    for dense in _matmuls(loop) if loop.computes_gradients else ():
        users = loop.body.users(dense.output)
        if loop.body.use_count(dense.output) == len(users) == 1 and _is_cast_up(users[0]):
            wide = functools.partial(dense.apply, preferred_element_type=np.dtype(np.float32))
            editor.replace(
                users[0].outputs, editor.call(wide, dense.input, dense.weight, like=dense.node)
            )
    return loop.with_body(editor.finish())


def _is_cast_up(node: ir.Node) -> bool:
    old, new = node.inputs[0], node.outputs[0]
    is_wide = new.dtype == np.float32 and not new.aval.weak_type
    return (
        node.op == "convert_element_type" and is_float(old) and old.dtype.itemsize == 2 and is_wide
    )


def merge(loop: Loop, *, always: bool = False) -> Loop:
    """Join matmuls that share their input, then recurrent ones whose results are added.

    Unless `always`, not those of a single row, nor those whose weights outweigh their inputs.
    """
    loop = _merge_shared(loop, always)
    return _merge_added(loop, [x for x in _recurrent_matmuls(loop) if always or not x.is_vector])


def merge_after(loop: Loop) -> Loop:
    """Join added matmuls that only read the recurrence, as those of an input's gradient do."""
    after = [dense for dense in _matmuls(loop) if not loop.is_recurrent(dense.node)]
    return _merge_added(
        loop, [dense for dense in after if dense.input in loop.cycles and not dense.is_vector]
    )


def _merge_shared(loop: Loop, always: bool) -> Loop:
    groups = collections.defaultdict(list)
    for dense in _matmuls(loop):
        cycle = loop.cycles.get(dense.output)
        activations = loop.length * (dense.input.size + dense.output.size)
        is_worth_a_copy = not dense.is_vector if cycle else dense.weight.size <= activations
        if always or is_worth_a_copy:
            groups[dense.input, cycle, dense.signature].append(dense)
    editor = ir.Editor(loop.body)
    for first, *others in groups.values():
        if others:
            weights = [dense.weight for dense in (first, *others)]
            side_by_side = functools.partial(_side_by_side, first)
            results = editor.call(side_by_side, first.input, *weights, like=first.node)
            editor.replace([dense.output for dense in (first, *others)], results)
    return loop.with_body(editor.finish())


def _side_by_side(dense: _Dense, x: Any, *weights: Any) -> Sequence[Any]:
    product = dense.apply(x, lax.concatenate(weights, dense.columns))
    return lax.split(
        product, [weight.shape[dense.columns] for weight in weights], dense.output_axis
    )


def _merge_added(loop: Loop, candidates: Iterable[_Dense]) -> Loop:
    body = loop.body
    mergeable = {dense.output: dense for dense in candidates if body.use_count(dense.output) == 1}
    editor = ir.Editor(body)
    visited: set[ir.Node] = set()
    for node in reversed(body.nodes):
        if node.op not in ADDITIONS or node in visited:
            continue
        terms = addends(node, body, mergeable, visited)
        groups: dict[Hashable, list[ir.Value]] = collections.defaultdict(list)
        for term in terms:
            is_candidate = term in mergeable and term.shape == node.outputs[0].shape
            cycle = loop.cycles.get(term)
            key = (mergeable[term].signature, cycle) if is_candidate else len(groups)
            groups[key].append(term)
        if len(groups) == len(terms):
            continue
        sums = [
            group[0] if len(group) == 1 else _end_to_end(editor, [mergeable[t] for t in group])
            for group in groups.values()
        ]
        total = editor.call(lambda *parts: functools.reduce(lax.add, parts), *sums, like=node)
        editor.replace(node.outputs, total)
    return loop.with_body(editor.finish())


def addends(
    root: ir.Node, body: ir.Graph, wanted: Container[ir.Value], visited: set[ir.Node]
) -> list[ir.Value]:
    """The terms, from left to right, of the sum that ends at `root`, whose nodes join `visited`.

    A part that holds none of `wanted` stays one term, since its own terms may cancel.
    """
    tree = [root]
    for node in tree:  # grows as we go
        tree += [
            v.node for v in node.inputs if v.node and v.op in ADDITIONS and body.use_count(v) == 1
        ]
    visited.update(tree)
    opened: dict[ir.Value, list[ir.Value]] = {}
    for node in reversed(tree):
        if node is root or any(value in wanted or value in opened for value in node.inputs):
            opened[node.outputs[0]] = [t for v in node.inputs for t in opened.pop(v, [v])]
    return opened[root.outputs[0]]


def _end_to_end(editor: ir.Editor, group: Sequence[_Dense]) -> ir.Value:
    first = group[0]

    def product(*operands: Any) -> Any:
        inputs, weights = operands[: len(group)], operands[len(group) :]
        return first.apply(
            lax.concatenate(inputs, first.input_axis), lax.concatenate(weights, first.rows)
        )

    operands = [*(dense.input for dense in group), *(dense.weight for dense in group)]
    return editor.call(product, *operands, like=first.node)[0]


def align(loop: Loop) -> Loop:
    """Pad the summed axis of each recurrent matmul with zeros, to a size that a GPU divides well.

    XLA spreads that axis over thread blocks. If it has to pad for this itself, it copies the
    weights in every iteration of the loop.
    """
    editor = ir.Editor(loop.body)
    for dense in _recurrent_matmuls(loop):
        size = dense.input.shape[dense.input_axis]
        extra = max(
            (-size % tile for tile in PADDED_TILES if -size % tile <= size // 16), default=0
        )
        if dense.is_vector or size < PADDED_TILES[-1] or size % PADDED_TILES[1] == 0 or not extra:
            continue
        padded = functools.partial(_padded, dense, extra)
        product, unpadded = editor.call(padded, dense.weight, *dense.parts, like=dense.node)
        editor.replace([dense.output], [product])
        if len(dense.parts) > 1:  # one kernel then serves its other readers too
            editor.replace([dense.input], [unpadded])
    return loop.with_body(editor.finish())


def _padded(dense: _Dense, extra: int, weight: Any, *parts: Any) -> tuple[Any, Any]:
    def join_zeros(arrays: Sequence[Any], axis: int) -> Any:
        shape = (*arrays[0].shape[:axis], extra, *arrays[0].shape[axis + 1 :])
        return lax.concatenate([*arrays, lax.full_like(arrays[0], 0, shape=shape)], axis)

    x = join_zeros(parts, dense.input_axis)
    unpadded = lax.slice_in_dim(x, 0, -extra, axis=dense.input_axis)
    return dense.apply(x, join_zeros([weight], dense.rows)), unpadded
