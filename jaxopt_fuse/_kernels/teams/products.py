"""Finds the products of a step whose weights are the same in all steps."""

import dataclasses
import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from jax import lax

from jaxopt_fuse._ir import Node, Value
from jaxopt_fuse._kernels.ops import scalars
from jaxopt_fuse._kernels.rows import Rows
from jaxopt_fuse._kernels.step import Step

_SMALLEST = 64  # weights of a head; fewer would be mostly padding


class Axes(NamedTuple):
    """What the axes of an array are to a product. Those of rows are in none of these."""

    heads: tuple[int, ...]
    depth: tuple[int, ...]
    columns: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Weights:
    """A matrix, or one for each head.

    Attributes:
      rows: Its axes that differ among rows, as in an ensemble, each with that axis of the rows.
      format: The fastest way to multiply by it that is as precise as the user asked for, by its
        name in `weights.cuh`.
    """

    value: Value
    axes: Axes
    rows: tuple[tuple[int, int], ...]
    format: str

    @property
    def shape(self) -> list[int]:
        """The number of heads, the depth, and the number of columns."""
        return [math.prod(self.value.shape[axis] for axis in axes) for axes in self.axes]


class Product(NamedTuple):
    weights: Weights
    operand: Value
    operand_axes: Axes
    result_axes: Axes


class Products(NamedTuple):
    """Attributes:
    apart: The axes of the rows along which weights differ.
    copies, rows_alike: How many sets of weights there are, and how many rows have each.
    """

    nodes: Mapping[Node, Product]
    apart: Set[int]
    copies: int
    rows_alike: int


def find_products(step: Step, rows: Rows) -> Products:
    """Those in which each row multiplies one vector, or one for each head, by weights."""
    found = {}
    for node in (node for node in step.body.nodes if node.op == "dot_general"):
        is_fixed = [value in step.in_memory for value in node.inputs]
        types = {scalars.type_of(value.dtype).name for value in (*node.inputs, *node.outputs)}
        is_candidate = types == {"float"} and sum(is_fixed) == 1 and step.length is not None
        if is_candidate and (product := _read(node, is_fixed.index(True), rows)):
            found[node] = product
    apart = {row for product in found.values() for _, row in product.weights.rows}
    copies = math.prod(rows.shape[row] for row in apart)
    return Products(found, apart, copies, rows.count // copies)


def _read(node: Node, side: int, rows: Rows) -> Product | None:
    summed, batch = node.params["dimension_numbers"]
    matrix, operand, result = node.inputs[side], node.inputs[1 - side], node.outputs[0]
    local = rows.local_axes(result)
    heads = [n for n in range(len(batch[0])) if n in local]
    free = [axis for axis in range(matrix.ndim) if axis not in (*summed[side], *batch[side])]
    first = result.ndim - len(free) if side else len(batch[0])
    columns = tuple(range(first, first + len(free)))

    def axes(side: int, columns: Sequence[int]) -> Axes:
        return Axes(tuple(batch[side][n] for n in heads), tuple(summed[side]), tuple(columns))

    apart = [(axis, rows.axes[result][n]) for n, axis in enumerate(batch[side]) if n not in local]
    weights = Weights(matrix, axes(side, free), tuple(apart), _format(node))
    count, depth, width = weights.shape
    is_one_vector = rows.local_size(operand) == count * depth
    if not is_one_vector or not set(columns) <= set(local) or depth * width < _SMALLEST:
        return None
    return Product(weights, operand, axes(1 - side, ()), Axes(tuple(heads), (), columns))


def _format(node: Node) -> str:
    first, second = (str(value.dtype) for value in node.inputs)
    if first == second != "float32":
        return {"bfloat16": "BFloat16", "float16": "Float16"}[first]
    return "TensorFloat32" if _may_round(node.params["precision"]) else "Exact"


def _may_round(precision: Any) -> bool:
    """Whether XLA, too, would keep just ten bits of float32 operands."""
    if isinstance(precision, tuple) and all(isinstance(x, lax.Precision) for x in precision):
        return lax.Precision.HIGHEST not in precision
    presets = lax.DotAlgorithmPreset
    return precision in (None, presets.DEFAULT, presets.TF32_TF32_F32)
