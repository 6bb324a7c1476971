"""Arrays whose axes are named, so that two arrangements of one array can be told to be the same."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxopt_fuse._ir import Constant, Node, Value, is_float, keeps_precision, literal
from jaxopt_fuse._ir.primitives import RELABELLING

# For each axis its name, or None if the array is constant along it.
Names = tuple[Hashable, ...]

FEATURES = "features"
CAST = "convert_element_type"

ON_NUMBERS: dict[str, Any] = {
    CAST: lambda x: x,
    "add": operator.add,
    "mul": operator.mul,
    "neg": operator.neg,
    "select_n": lambda which, *cases: cases[int(which)],
    "sub": operator.sub,
}


class Named(NamedTuple):
    value: Value
    names: Names

    @property
    def present(self) -> frozenset[Hashable]:
        return frozenset(self.names) - {None}

    @property
    def sizes(self) -> dict[Hashable, int]:
        return {x: n for x, n in zip(self.names, self.value.shape, strict=True) if x is not None}


def named(value: Value, names: Sequence[Hashable]) -> Named:
    """An axis of length one has no name. Nor has any of a scalar, which broadcasts."""
    return Named(
        value, tuple(x if n > 1 else None for x, n in zip(names, value.shape, strict=False))
    )


def moved_axes(node: Node) -> dict[int, int] | None:
    """Where each axis of the operand goes, if `node` only rearranges or repeats whole axes."""
    old, new = node.inputs[0].shape if node.inputs else (), node.outputs[0].shape
    if node.op == "transpose":
        return {source: axis for axis, source in enumerate(node.params["permutation"])}
    if node.op == "broadcast_in_dim":
        return dict(enumerate(map(int, node.params["broadcast_dimensions"])))
    if node.op in ("copy", "name", "stop_gradient", *RELABELLING) or keeps_precision(node):
        return {axis: axis for axis in range(len(old))}
    if node.op == "squeeze" or (node.op == "reshape" and node.params["dimensions"] is None):
        before, after = ([i for i, n in enumerate(shape) if n > 1] for shape in (old, new))
        if [old[i] for i in before] == [new[i] for i in after]:
            return dict(zip(before, after, strict=True))
    return None


def source_of(array: Named, casts: str = "none", whole: bool = False) -> Named:
    """What `array` rearranges. Of casts between floats, "none", "up" or "all" are passed too.

    A source that is `whole` has all the axes of `array`.
    """
    while (node := array.value.node) is not None and node.inputs:
        operand = node.inputs[0]
        if node.op == CAST and is_float(operand) and is_float(array.value):
            is_up = operand.dtype.itemsize < array.value.dtype.itemsize
            if not (
                casts == "all" or (casts == "up" and is_up) or operand.dtype == array.value.dtype
            ):
                break
            array = Named(operand, array.names)
        elif (moved := moved_axes(node)) is not None:
            names = [array.names[moved[i]] if i in moved else None for i in range(operand.ndim)]
            if whole and named(operand, names).present != array.present:
                break
            array = named(operand, names)
        else:
            break
    return array


def number_in(value: Value, depth: int = 6) -> float | None:
    """The number that all of `value` is, if that is known."""
    source = source_of(named(value, [None] * value.ndim)).value
    if isinstance(source, Constant) and is_float(source) and not source.shape:
        return None if isinstance(source.data, jax.core.Tracer) else float(source.data)
    if source.node is None or source.op not in ON_NUMBERS or not is_float(source) or not depth:
        return literal(source)
    numbers = [number_in(x, depth - 1) for x in source.node.inputs]
    return None if None in numbers else computed(source.node, numbers)


def computed(node: Node, numbers: Sequence[Any]) -> float:
    """What one of `ON_NUMBERS` makes of `numbers`."""
    with np.errstate(all="ignore"):
        return float(np.asarray(ON_NUMBERS[node.op](*numbers)).astype(node.outputs[0].dtype))


def names_of_operands(dot: Node, result: Names, summed: Sequence[Hashable]) -> list[Named]:
    """The operands of `dot`, given the names of its result and of the axes that it sums over."""
    contracting, batch = dot.params["dimension_numbers"]
    free, operands = iter(result[len(batch[0]) :]), []
    for side, value in enumerate(dot.inputs):
        given = dict(zip(batch[side], result, strict=False))
        given |= dict(zip(contracting[side], summed, strict=True))
        operands.append(
            named(value, [given[i] if i in given else next(free) for i in range(value.ndim)])
        )
    return operands


def is_scaling(node: Node) -> bool:
    """Whether `node` is an einsum that only multiplies one array by another, of no other axes."""
    if node.op != "dot_general":
        return False
    (summed, _), (batch, _) = node.params["dimension_numbers"]
    return not summed and any(value.ndim == len(batch) for value in node.inputs)


def elementwise_operands(node: Node, result: Names) -> list[Named]:
    """The operands of an elementwise `node`, or of one that `is_scaling`."""
    if is_scaling(node):
        return names_of_operands(node, result, [])
    return [named(value, result) for value in node.inputs]


def arrange(array: Any, names: Names, wanted: Sequence[Hashable]) -> Any:
    """`array` with the `wanted` axes, which are of length one where it has none of that name."""
    array = lax.squeeze(array, [i for i, x in enumerate(names) if x is None])
    present = [x for x in names if x is not None]
    array = lax.transpose(array, [present.index(x) for x in wanted if x in present])
    return lax.expand_dims(array, [i for i, x in enumerate(wanted) if x not in present])
