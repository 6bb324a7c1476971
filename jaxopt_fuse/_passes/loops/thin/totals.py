"""Takes the totals over all steps that `analyse.sums` has found, in at least float32."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.analyse.sums import Sums, scales_of, wide
from jaxopt_fuse._scan.blocks import scan_blocks
from jaxopt_fuse._scan.loop import Loop


def widen(array: Any) -> Any:
    """`array` in float32 if it is a narrower float."""
    return array.astype(wide(array.dtype))


def over_time(sums: Sums, stacked: Mapping[ir.Value, Any], span: int | None = None) -> list[Any]:
    """The totals of `sums.sources` over some steps. Those of several blocks can be added.

    With a `span`, each matmul takes no more steps than that at a time.
    """

    def total(value: ir.Value) -> Any:
        if (node := value.node) not in sums.nodes or node.op not in _CONTRACTIONS:
            return jnp.sum(widen(stacked[value]), axis=0)
        operands = [stacked[operand] for operand in node.inputs[-2:]]
        contract = functools.partial(_CONTRACTIONS[node.op], node, wide(value.dtype))
        if span is None or span >= len(operands[0]):
            return contract(*operands)
        return scan_blocks(
            lambda total, parts, *_: (total + contract(*parts), None),
            ir.zeros_of(value.aval, wide(value.dtype)),
            operands,
            length=len(operands[0]),
            span=span,
            reverse=False,
        )[0]

    return list(map(total, sums.sources))


def add_up(
    sums: Sums,
    loop: Loop,
    carry: Sequence[Any],
    sources: Sequence[Any],
    fixed: Mapping[ir.Value, Any],
) -> list[Any]:
    """`carry`, with what the steps add to each accumulator, given their totals `over_time`."""
    totals = dict(zip(sums.sources, sources, strict=True))
    for node in sums.nodes:
        if node.op == "convert_element_type":
            totals[node.outputs[0]] = totals[node.inputs[0]].astype(wide(node.outputs[0].dtype))
        elif node.op not in _CONTRACTIONS:
            scales = scales_of(loop, node)
            operands = [
                widen(jnp.asarray(fixed[v])) if v in scales else totals[v] for v in node.inputs
            ]
            totals.update(zip(node.outputs, ir.bind(node, *operands), strict=True))
    carry = list(carry)
    for index, term in sums.terms.items():
        carry[index] = carry[index] + totals[term]
    return carry


def _shift(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def contract_stacks(node: ir.Node, dtype: Any, left: Any, right: Any) -> Any:
    """The `dot_general` of `node`, summed over one more leading axis of both operands."""
    params = node.params
    (left_summed, right_summed), (left_batch, right_batch) = params["dimension_numbers"]
    summed = (0, *_shift(left_summed)), (0, *_shift(right_summed))
    return lax.dot_general(
        left,
        right,
        (summed, (_shift(left_batch), _shift(right_batch))),
        precision=params["precision"],
        preferred_element_type=dtype,
        out_sharding=params["out_sharding"],
    )


def _total_dot(node: ir.Node, dtype: Any, left: Any, right: Any) -> Any:
    dot = functools.partial(contract_stacks, node, dtype)
    return (
        dot(left, right) if dtype == left.dtype == right.dtype else widened_on_cpu(dot, left, right)
    )


def widened_on_cpu(dot: Callable[..., Any], *operands: Any) -> Any:
    """XLA's CPU back end has no kernel for some layouts of narrow operands with a wide result."""
    return lax.platform_dependent(*operands, cpu=lambda *x: dot(*map(widen, x)), default=dot)


def _total_convolution(node: ir.Node, dtype: Any, left: Any, right: Any) -> Any:
    """A convolution sums over its input features, so time joins those."""
    numbers = node.params["dimension_numbers"]

    def fold(array: Any, axis: int) -> Any:
        return lax.collapse(jnp.moveaxis(array, 0, axis + 1), axis, axis + 2)

    operands = fold(left, numbers.lhs_spec[1]), fold(right, numbers.rhs_spec[1])
    if node.outputs[0].dtype == jnp.float16:  # which a sum over all steps may overflow
        params = {**node.params, "preferred_element_type": jnp.dtype(dtype)}
        return node.primitive.bind(*map(widen, operands), **params)
    return ir.bind(node, *operands)[0].astype(dtype)


def _total_scatter(node: ir.Node, dtype: Any, indices: Any, updates: Any) -> Any:
    numbers = node.params["dimension_numbers"]
    numbers = numbers._replace(
        update_window_dims=_shift(numbers.update_window_dims),
        scatter_indices_batching_dims=_shift(numbers.scatter_indices_batching_dims),
    )
    zeros = ir.zeros_of(node.outputs[0].aval, dtype)
    return lax.scatter_add(zeros, indices, updates.astype(dtype), numbers, mode=node.params["mode"])


_CONTRACTIONS = {
    "dot_general": _total_dot,
    "conv_general_dilated": _total_convolution,
    "scatter-add": _total_scatter,
}
