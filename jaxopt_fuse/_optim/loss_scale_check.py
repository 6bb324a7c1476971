"""Notice, while a step is traced, that its gradients were taken without the loss scale.

Only proof counts: the backward pass is in this very trace, it does not read the scale, and nothing
after it could be dividing by a scale that came some other way.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import jax

from jaxopt_fuse._ir import Constant, Graph, Node, Value, ancestors, bodies, history, literal, walk

# A constant divisor from here on is taken for a fixed loss scale, not a count of micro-batches.
_SMALLEST_FIXED_SCALE = 128


def warn_if_unscaled(gradients: Any, scale: Any) -> None:
    """Warn if `gradients` can be seen to come from a loss that was not multiplied by `scale`."""
    leaves = [leaf for leaf in jax.tree.leaves(gradients) if isinstance(leaf, jax.core.Tracer)]
    if not leaves:
        return
    graph = history([*leaves, *jax.tree.leaves(scale)])
    computed, scales = graph.outputs[: len(leaves)], graph.outputs[len(leaves) :]
    if not _sources(computed).isdisjoint(_sources(scales)):
        return
    needed = ancestors(computed)
    graph = Graph(graph.inputs, (node for node in graph.nodes if node in needed), computed)
    if any(node.is_backward for node in walk(graph)) and not _may_unscale(graph, set()):
        warnings.warn(
            "This jf.loss_scaled optimizer is given the gradients of a loss that was never scaled, "
            "so small float16 gradients still round to zero. Take them with "
            "jf.scaled_value_and_grad(loss_fn, opt_state) in place of jax.grad or "
            "jax.value_and_grad.",
            RuntimeWarning,
            stacklevel=4,
        )


def _sources(values: Iterable[Value]) -> set[Value]:
    """The inputs of the trace that `values` depend on, and `values` themselves."""
    values = set(values)
    operands = (value for node in ancestors(values) for value in node.inputs)
    return values.union(x for x in operands if x.node is None and not isinstance(x, Constant))


def _may_unscale(graph: Graph, gradients: set[Value]) -> bool:
    """Whether `gradients`, or those that `graph` computes, may be divided by a loss scale."""
    for node in graph.nodes:
        reads_gradients = not gradients.isdisjoint(node.inputs)
        if node.is_backward:
            gradients.update(node.outputs)
            continue
        if reads_gradients and _may_divide_by_scale(node, gradients):
            return True
        for inner in bodies(node):
            given = {x for x in inner.inputs if x.shape} if reads_gradients else set()
            if _may_unscale(inner, given):
                return True
            reads_gradients |= not given.isdisjoint(inner.outputs)
        if reads_gradients:
            gradients.update(node.outputs)
    return False


def _may_divide_by_scale(node: Node, gradients: set[Value]) -> bool:
    factors = [x for x in node.inputs if x not in gradients and _is_uniform(x)]
    if node.op not in ("mul", "div") or not factors:
        return False
    number = literal(factors[0])
    if number is None:
        return True
    if node.op == "div":
        return abs(number) >= _SMALLEST_FIXED_SCALE
    return 0 < abs(number) <= 1 / _SMALLEST_FIXED_SCALE


def _is_uniform(value: Value) -> bool:
    return value.size == 1 or value.op == "broadcast_in_dim"
