"""Whether steps that were left alone hold a mask at all, and so are worth a verdict."""

from collections.abc import Iterable

from jaxopt_fuse._ir import Node, Value, ancestors, literal
from jaxopt_fuse._passes.masks.steps import can_lift, is_inexact
from jaxopt_fuse._scan.windows import WRITES

_SAME_VALUES = "broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"


def has_mask(nodes: Iterable[Node]) -> bool:
    """Whether one of `nodes` multiplies by booleans, or selects by something beside the data."""
    return any(
        (node.op == "mul" and any(map(_is_boolean, node.inputs)))
        or (node.op == "select_n" and _selects_by_mask(node))
        for node in nodes
    )


def writes_a_selection(nodes: Iterable[Node]) -> bool:
    """Whether one of `nodes` writes a slice of data that a select has made, by whatever test."""
    written = (value for node in nodes if node.op in WRITES for value in node.inputs[1:])
    return any(x.op == "select_n" and is_inexact(x.outputs[0]) for x in light_steps_to(written))


def light_steps_to(values: Iterable[Value]) -> set[Node]:
    """The operations that make `values`, back to the first that no masking step would apply."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().node
        if node is not None and node not in found and can_lift(node):
            found.add(node)
            pending += node.inputs
    return found


def _is_boolean(value: Value) -> bool:
    while value.dtype != bool and value.node is not None and value.op in _SAME_VALUES:
        value = value.node.inputs[0]
    return value.dtype == bool


def _selects_by_mask(node: Node) -> bool:
    """A ReLU, a remainder and the wrapping of a negative index all test what they select."""
    predicate, *cases = node.inputs
    tested, selected = _sources([predicate]), _sources(cases)
    is_constant = all(value.node is not None for value in selected)
    if is_constant and not is_inexact(node.outputs[0]):
        return False
    return tested.isdisjoint(cases) and not any(map(is_inexact, tested & selected))


def _sources(values: list[Value]) -> set[Value]:
    operands = (value for node in ancestors(values) for value in node.inputs)
    return {value for value in (*values, *operands) if literal(value) is None}
