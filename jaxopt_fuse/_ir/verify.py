"""Checks that a pass has left a graph well formed."""

from collections.abc import Iterable
from typing import Any

from jaxopt_fuse._ir.bodies import Scan, bodies
from jaxopt_fuse._ir.graph import Constant, Graph, Node, Value
from jaxopt_fuse._ir.primitives import PURE


def verify(graph: Graph) -> None:
    """Raise if a value is read before it is computed, or is computed twice."""
    known = set(graph.inputs)
    for node in graph.nodes:
        _require(known, node.inputs, node)
        if any(value in known and value not in graph.inputs for value in node.outputs):
            raise ValueError(f"{node} is in the graph twice")
        known.update(node.outputs)
    _require(known, graph.outputs, "the result")


def verify_rewrite(before: Graph, after: Graph) -> None:
    """`verify`, and raise if a type is wrong, or the effects are not those of `before` in order.

    This asks JAX for the type of every node, which is too slow for anything but tests.
    """
    verify(after)
    _require_types("the inputs", after.inputs, [value.aval for value in before.inputs])
    _require_types("the results", after.outputs, [value.aval for value in before.outputs])
    old, new = ([id(node.params) for node in x.nodes if node.effects] for x in (before, after))
    if old != new:
        raise ValueError("the effects have changed, or their order has")
    for node in after.nodes:
        _verify_types(node)


def _verify_types(node: Node) -> None:
    if node.op in PURE:
        with node.origin.context.manager:
            found, _ = node.primitive.abstract_eval(*(x.aval for x in node.inputs), **node.params)
        results = found if node.primitive.multiple_results else [found]
        _require_types(f"the results of {node}", node.outputs, results)
    elif node.op == "scan":
        scan = Scan.of(node)
        count = scan.num_consts + scan.num_carry
        ports = [value.aval for value in scan.body.inputs[:count]]
        _require_types(f"the operands of {node}", node.inputs[:count], ports)
    elif node.op == "cond":
        ports = [value.aval for value in bodies(node)[0].inputs]
        _require_types(f"the operands of {node}", node.inputs[1:], ports)


def _require(known: set[Value], values: Iterable[Value], reader: object) -> None:
    for value in values:
        if value not in known and not isinstance(value, Constant):
            raise ValueError(f"{reader} reads {value}, which nothing before it computes")


def _require_types(subject: str, values: Iterable[Value], avals: Iterable[Any]) -> None:
    found = [(value.shape, value.dtype) for value in values]
    expected = [(value.shape, value.dtype) for value in map(Value, avals)]
    if found != expected:
        raise TypeError(f"{subject} are {found}, and should be {expected}")
