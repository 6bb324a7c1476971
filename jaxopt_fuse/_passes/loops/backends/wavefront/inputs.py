"""Computes a few steps of a loop's xs from the same steps of the layers below it.

Between two stacked layers there may be transposes, dropout, a norm, a projection or a residual
connection. None of them mixes time steps, so each can run on a block as it does on the whole.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ELEMENTWISE, REDUCTIONS


class Timed(NamedTuple):
    """A value and its time axis, or None if every step reads all of it."""

    value: ir.Value
    axis: int | None


@dataclasses.dataclass(frozen=True)
class BlockInputs:
    """How to get blocks of `xs` from blocks of `sources` and from `outside`.

    Attributes:
      sources: The stacked results of other loops that `xs` depend on.
      outside: What else they read, all of which is known before those loops start.
      recipe: The operands of each value in between, earliest first.
    """

    xs: Sequence[ir.Value]
    sources: Sequence[ir.Value]
    outside: Sequence[Timed]
    recipe: Mapping[Timed, Sequence[Timed]]

    def read(self, given: Mapping[ir.Value, Any], start: Any, size: int) -> list[Any]:
        """What `size` steps from `start` need of `outside`."""
        return [
            given[value]
            if axis is None
            else lax.dynamic_slice_in_dim(
                given[value], start, size, axis, allow_negative_indices=False
            )
            for value, axis in self.outside
        ]

    def compute(self, outside: Sequence[Any], sources: Sequence[Any], size: int) -> list[Any]:
        arrays = dict(zip(self.outside, outside, strict=True))
        arrays.update(zip((Timed(value, 0) for value in self.sources), sources, strict=True))
        for result, operands in self.recipe.items():
            arrays[result] = _apply(result, size, [arrays[operand] for operand in operands])
        return [arrays[Timed(x, 0)] for x in self.xs]


def find_inputs(
    graph: ir.Graph, xs: Sequence[ir.Value], stacks: Collection[ir.Value], late: Container[ir.Value]
) -> BlockInputs | None:
    """The inputs of `xs`, if they depend on the `late` values only through steps of `stacks`."""
    sources, outside, recipe = [], [], {}
    pending = list(dict.fromkeys(Timed(x, 0) for x in xs))
    seen = set(pending)
    for timed in pending:  # grows as we go
        value, axis = timed
        if value in stacks and axis == 0:
            sources.append(value)
        elif value not in late and (axis is None or value.op != "broadcast_in_dim"):
            outside.append(timed)
        elif axis is None or value.node is None or not (axes := _operand_axes(value.node, axis)):
            return None
        else:
            recipe[timed] = list(map(Timed, value.node.inputs, axes))
            pending += [operand for operand in dict.fromkeys(recipe[timed]) if operand not in seen]
            seen.update(recipe[timed])
    position = {value: index for index, node in enumerate(graph.nodes) for value in node.outputs}
    in_order = sorted(recipe, key=lambda timed: position[timed.value])
    return BlockInputs(xs, sources, outside, {timed: recipe[timed] for timed in in_order})


def _operand_axes(node: ir.Node, axis: int) -> Sequence[int | None]:
    """Where the operands have the result's `axis`; nothing if `node` may mix positions on it."""
    params, first, shape = node.params, node.inputs[0], node.outputs[0].shape
    if node.op in ELEMENTWISE:
        return [axis if x.ndim and x.shape[axis] == shape[axis] else None for x in node.inputs]
    if node.op == "transpose":
        return [params["permutation"][axis]]
    if node.op == "broadcast_in_dim":
        kept = (i for i, to in enumerate(params["broadcast_dimensions"]) if to == axis)
        return [next((i for i in kept if first.shape[i] == shape[axis]), None)]
    if node.op in REDUCTIONS or node.op == "squeeze":
        dropped = params["dimensions" if node.op == "squeeze" else "axes"]
        return [[i for i in range(first.ndim) if i not in dropped][axis]]
    if node.op in ("concatenate", "split"):
        along = params["axis" if node.op == "split" else "dimension"]
        return [] if along == axis else [axis] * len(node.inputs)
    if node.op == "reshape" and params["dimensions"] is None:
        before = math.prod(shape[:axis])
        same = (i for i, size in enumerate(first.shape) if size == shape[axis])
        return [i for i in same if math.prod(first.shape[:i]) == before][:1]
    return _matmul_axes(node, axis) if node.op == "dot_general" else []


def _matmul_axes(node: ir.Node, axis: int) -> list[int | None]:
    summed, batch = node.params["dimension_numbers"]
    left, right = (
        [i for i in range(operand.ndim) if i not in (*summed[side], *batch[side])]
        for side, operand in enumerate(node.inputs)
    )
    origins = [*zip(*batch, strict=True), *((i, None) for i in left), *((None, i) for i in right)]
    return list(origins[axis])


def _apply(result: Timed, size: int, operands: Sequence[Any]) -> Any:
    """`size` steps of `result`. Only two of the operations have its length among their params."""
    (value, axis), node = result, result.value.node
    assert node is not None
    shape = [size if i == axis else length for i, length in enumerate(value.shape)]
    if node.op == "broadcast_in_dim":
        return lax.broadcast_in_dim(operands[0], shape, node.params["broadcast_dimensions"])
    if node.op == "reshape":
        return lax.reshape(operands[0], shape)
    return ir.bind(node, *operands)[value.index]
