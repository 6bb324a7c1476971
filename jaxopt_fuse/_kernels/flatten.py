"""Writes a step without calls, branches or inner loops, in the operations that have rules."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import CALLS
from jaxopt_fuse._ir.versions import expansion
from jaxopt_fuse._scan.refusal import Refusal

_MOST_OPERATIONS = 3000


def flatten(graph: ir.Graph) -> ir.Graph:
    """The same function. Raises a `Refusal` if it would be too long, or has no fixed length."""
    if _count_operations(graph) > _MOST_OPERATIONS:
        raise Refusal("large-step", f"its step has over {_MOST_OPERATIONS} operations for a kernel")
    flat = ir.trace(functools.partial(_run, graph), *(value.aval for value in graph.inputs))
    return ir.select_by_flags(flat)


def require_no_effects(node: ir.Node) -> None:
    if node.effects:
        raise Refusal("has-effects", "its step has side effects, which a kernel cannot have")


def _count_operations(graph: ir.Graph) -> int:
    def count(node: ir.Node) -> int:
        copies = node.params["length"] if node.op == "scan" else 1
        return copies * sum(map(_count_operations, _bodies(node))) or 1

    return sum(map(count, graph.nodes))


def _bodies(node: ir.Node) -> Sequence[ir.Graph]:
    if (function := _stands_for(node)) is not None:
        return [ir.trace(function, *(value.aval for value in node.inputs))]
    return ir.bodies(node)


def _stands_for(node: ir.Node) -> Callable[..., Sequence[Any]] | None:
    """An inner loop may have become a kernel already."""
    return node.params["plain"] if node.op == "loop_kernel" else expansion(node.op, node.params)


def _run(graph: ir.Graph, *arguments: Any) -> list[Any]:
    arrays = dict(zip(graph.inputs, arguments, strict=True))

    def look_up(value: ir.Value) -> Any:
        return value.data if isinstance(value, ir.Constant) else arrays[value]

    for node in graph.nodes:
        results = _apply(node, list(map(look_up, node.inputs)))
        arrays.update(zip(node.outputs, results, strict=True))
    return list(map(look_up, graph.outputs))


def _apply(node: ir.Node, operands: list[Any]) -> Sequence[Any]:
    require_no_effects(node)
    if (node.op in CALLS and node.op != "shard_map") or _stands_for(node):
        return _run(_bodies(node)[0], *operands)
    if node.op in ("optimization_barrier", "random_clone"):  # they only instruct XLA and JAX
        return operands
    if ir.keeps_precision(node):  # a kernel rounds every result
        return operands
    if node.op == "platform_index":  # which a forward pass may stack for the backward one
        return [jnp.full((), _for_cuda(node.params["platforms"]), node.outputs[0].dtype)]
    if node.op in ("concatenate", "pad", "split") and _has_empty(node):
        return _around_empty(node, *operands)
    if node.op == "cond":
        return _branches(node, *operands)
    if node.op == "scan" and node.params["length"]:
        return _steps(ir.Scan.of(node), operands)
    if node.op in ("argmax", "argmin"):
        return [_arg_extreme(node, *operands)]
    if node.op in ("empty", "empty2"):
        return [jnp.zeros(node.outputs[0].shape, node.outputs[0].dtype)]
    if node.op == "reshape" and node.params["dimensions"] is not None:
        return [
            lax.transpose(operands[0], node.params["dimensions"]).reshape(node.outputs[0].shape)
        ]
    if node.op == "scatter" and ir.bodies(node):
        raise Refusal("unknown-operation", "a kernel has no scatter that applies a function")
    if ir.bodies(node) and not node.op.startswith("scatter"):
        raise Refusal("unknown-operation", f"a kernel has no {node.op}")
    # In a `shard_map`, the choice among a `cond`'s results may vary where their own type does not.
    if node.op == "pvary":
        return [ir.varying_like(operands[0], node.outputs[0].aval)]
    types = list(map(jax.typeof, operands))
    if [x.manual_axis_type for x in types] != [x.aval.manual_axis_type for x in node.inputs]:
        operands = [ir.varying_like(x, *types) for x in operands]
    return ir.bind(node, *operands)


def _has_empty(node: ir.Node) -> bool:
    sizes = [x.size for x in (*node.inputs, *node.outputs)]
    return not all(sizes) and any(x.size for x in node.outputs)


def _around_empty(node: ir.Node, *operands: Any) -> list[Any]:
    """Leaves no reader of an empty part, of which the gradient of `cumprod` has several."""
    if node.op == "concatenate":
        return [lax.concatenate([x for x in operands if jnp.size(x)], node.params["dimension"])]
    if node.op == "pad":
        return [lax.broadcast(operands[1], node.outputs[0].shape)]
    ends = itertools.pairwise(itertools.accumulate(node.params["sizes"], initial=0))
    return [lax.slice_in_dim(operands[0], *x, axis=node.params["axis"]) for x in ends]


def _branches(node: ir.Node, index: Any, *operands: Any) -> list[Any]:
    """All branches run, and one's results are kept."""
    branches = ir.bodies(node)
    if (platforms := node.params.get("branches_platforms")) is not None:
        return _run(branches[_for_cuda(platforms)], *operands)
    cases = zip(*(_run(branch, *operands) for branch in branches), strict=True)
    return [
        lax.select_n(index, *(ir.conform(x, value) if ir.is_float(value) else x for x in results))
        for results, value in zip(cases, node.outputs, strict=True)
    ]


def _for_cuda(platforms: Sequence[Sequence[str] | None]) -> int:
    for number, names in enumerate(platforms):
        if names is None or "cuda" in names:
            return number
    raise Refusal("unknown-operation", "its step has no version for CUDA")


def _steps(scan: ir.Scan, operands: list[Any]) -> list[Any]:
    consts, carry, xs = scan.split_inputs(operands)
    ys: list[Any] = [None] * scan.length
    for step in range(scan.length)[:: -1 if scan.reverse else 1]:
        x = [lax.index_in_dim(array, step, keepdims=False) for array in xs]
        carry, ys[step] = scan.split_outputs(_run(scan.body, *consts, *carry, *x))
    return [*carry, *map(jnp.stack, zip(*ys, strict=True))]


def _arg_extreme(node: ir.Node, x: Any) -> Any:
    """The first NaN, or else the first extreme."""
    (axis,), dtype = node.params["axes"], node.outputs[0].dtype
    extreme = (jnp.max if node.op == "argmax" else jnp.min)(x, axis, keepdims=True)
    positions = lax.broadcasted_iota(dtype, x.shape, axis)
    return jnp.min(jnp.where((x == extreme) | (x != x), positions, x.shape[axis] - 1), axis)
