"""Computes masks before they are broadcast, and not after.

Code may combine a mask of keys with an array of ones that is as large as the scores. XLA never
stores that, but cuDNN would be given all of it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ELEMENTWISE
from jaxopt_fuse._passes.attention.axes import Named, arrange, named, number_in, source_of


def shrink_masks(graph: ir.Graph) -> ir.Graph:
    """Only values that have no derivative change, so a backward pass keeps its form."""
    editor = ir.Editor(graph)
    shrunk: dict[ir.Value, ir.Value] = {}  # with the same axes, of which some have length one
    made: set[ir.Value] = set()

    def smallest(value: ir.Value, axes: range) -> Named:
        source = source_of(named(value, axes))
        return named(shrunk[source.value], source.names) if source.value in shrunk else source

    def is_fixed(array: Named) -> bool:
        return (
            _is_discrete(array.value) or array.value in made or number_in(array.value) is not None
        )

    for node in filter(_may_shrink, graph.nodes):
        (result,) = node.outputs
        operands = [smallest(value, range(result.ndim)) for value in node.inputs]
        present = {axis for operand in operands for axis in operand.present}
        shape = tuple(size if axis in present else 1 for axis, size in enumerate(result.shape))
        if shape != result.shape and (_is_discrete(result) or all(map(is_fixed, operands))):
            compute = functools.partial(_compute, node, operands, shape)
            shrunk[result], whole = editor.call(compute, *(x.value for x in operands), like=node)
            made.add(shrunk[result])
            editor.replace([result], [whole])
    return editor.finish()


def _is_discrete(value: ir.Value) -> bool:
    return value.dtype == bool or jnp.issubdtype(value.dtype, jnp.integer)


def _may_shrink(node: ir.Node) -> bool:
    if node.op not in ELEMENTWISE or node.outputs[0].ndim < 2 or node.params.get("sharding"):
        return False
    (result,) = node.outputs
    spec = result.aval.sharding.spec
    return result.size > 0 and not (spec.reduced or spec.unreduced)


def _compute(
    node: ir.Node, operands: Sequence[Named], shape: tuple[int, ...], *arrays: Any
) -> tuple[Any, Any]:
    """The result of `node` in `shape`, and in its own."""
    (result,), axes = node.outputs, range(len(shape))
    aligned = (arrange(x, like.names, axes) for x, like in zip(arrays, operands, strict=True))
    (small,) = ir.bind(node, *(_spread(x, shape, result) for x in aligned))
    small = ir.conform(small, result)
    return small, _spread(small, result.shape, result)


def _spread(array: Any, shape: tuple[int, ...], like: ir.Value) -> Any:
    """`array` in `shape`, placed as `like` is."""
    sharding = like.aval.sharding
    if not sharding.mesh.explicit_axes:
        return ir.varying_like(jnp.broadcast_to(array, shape), like.aval)
    spec = (x if size > 1 else None for x, size in zip(sharding.spec, shape, strict=False))
    placed = sharding.update(spec=jax.P(*spec))
    return ir.varying_like(jax.reshard(jnp.broadcast_to(array, shape), placed), like.aval)
