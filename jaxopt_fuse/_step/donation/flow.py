"""How much of each argument is left in each result: `p - lr * g` keeps all of `p`, for example."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

from jaxopt_fuse._ir import Graph, Node, Scan, Value, bodies, body, literal
from jaxopt_fuse._ir.primitives import CALLS, REARRANGING

OTHER = -1  # stands for whatever is not linear in an argument

# A scalar that is only known at run time, such as a scheduled learning rate, counts as a small
# positive number. It then keeps its sign, and is never taken for a decay.
UNKNOWN = 1e-9
_MAX_TERMS = 8
_TRANSPARENT = frozenset(
    """
    convert_element_type copy device_put optimization_barrier pvary reduce_precision reshape reshard
    sharding_constraint squeeze stop_gradient
    """.split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Flow:
    """A value as a weighted sum of argument leaves, by position, and of `OTHER`.

    Attributes:
      root: The one leaf that this value is rearranged from or, if `carried`, that started the
        scan which it is the final carry of.
    """

    terms: Mapping[int, float]
    root: int | None = None
    carried: bool = False

    @property
    def weight(self) -> float:
        return max(self.terms.values(), key=abs, default=0.0)

    def scaled(self, factor: float) -> "Flow":
        return Flow({leaf: weight * factor for leaf, weight in self.terms.items()})


_OPAQUE = Flow({OTHER: 1.0})


def follow(graph: Graph, given: Mapping[Value, Flow]) -> dict[Value, Flow]:
    """The flows of the values of `graph`, from those `given`. Loops count as one step."""
    flows = dict(given)
    for node in graph.nodes:
        if not node.is_backward:  # a gradient is never a next value
            operands = [flows.get(value, _OPAQUE) for value in node.inputs]
            for value, flow in zip(node.outputs, _apply(node, operands), strict=False):
                flows.setdefault(value, flow)
    return flows


def _apply(node: Node, operands: list[Flow]) -> Sequence[Flow]:
    op = node.op
    if op in _TRANSPARENT:
        return operands
    if op == "neg":
        return [operands[0].scaled(-1)]
    if op in ("add", "sub"):
        return [_sum(node, operands)]
    if op in ("mul", "div"):
        return [_product(node, operands)]
    if op in ("select_n", "clamp", "max", "min"):
        cases = list(zip(node.inputs, operands, strict=True))[op == "select_n" :]
        return [_richest(flow for value, flow in cases if not _is_scalar(value, node))]
    if op == "dynamic_update_slice" or op.startswith("scatter"):
        return [Flow({**operands[0].terms, OTHER: UNKNOWN})]
    if op in REARRANGING and operands:
        origins = {(flow.root, flow.carried) for flow in operands}
        return (
            [Flow(_OPAQUE.terms, *origins.pop())] * len(node.outputs) if len(origins) == 1 else ()
        )
    return _apply_bodies(node, operands)


def _apply_bodies(node: Node, operands: list[Flow]) -> Sequence[Flow]:
    if node.op in CALLS:
        return _through(bodies(node)[0], operands)
    if node.op == "cond":
        branches = [_through(branch, operands[1:]) for branch in bodies(node)]
        return [_richest(flows) for flows in zip(*branches, strict=True)]
    if node.op == "while":
        return _through(body(node.params["body_jaxpr"]), operands[node.params["cond_nconsts"] :])
    if node.op != "scan":
        return ()
    scan = Scan.of(node)
    consts, init, xs = scan.split_inputs(operands)
    carry, _ = scan.split_outputs(_through(scan.body, [*consts, *init, *(_OPAQUE for _ in xs)]))
    return [Flow(last.terms, first.root, True) for first, last in zip(init, carry, strict=True)]


def _through(graph: Graph, operands: Sequence[Flow]) -> list[Flow]:
    flows = follow(graph, dict(zip(graph.inputs, operands, strict=True)))
    return [flows.get(value, _OPAQUE) for value in graph.outputs]


def _richest(cases: Iterable[Flow]) -> Flow:
    """Of a choice between an update and skipping it, the update."""
    return max(
        cases,
        key=lambda flow: (flow.carried, len(flow.terms), flow.root is not None),
        default=_OPAQUE,
    )


def _is_scalar(value: Value, node: Node) -> bool:
    return literal(value) is not None or (value.size == 1 and node.outputs[0].size != 1)


def _sum(node: Node, operands: Sequence[Flow]) -> Flow:
    terms: dict[int, float] = {}
    signs = 1, -1 if node.op == "sub" else 1
    for value, flow, sign in zip(node.inputs, operands, signs, strict=True):
        if not _is_scalar(value, node):
            for leaf, weight in flow.terms.items():
                terms[leaf] = terms.get(leaf, 0.0) + sign * weight
    return Flow(terms) if 0 < len(terms) <= _MAX_TERMS else _OPAQUE


def _product(node: Node, operands: Sequence[Flow]) -> Flow:
    (left, right), (left_flow, right_flow) = node.inputs, operands
    if _is_scalar(right, node):
        return left_flow.scaled(_factor(right, right_flow, invert=node.op == "div"))
    if node.op == "div":
        return _OPAQUE if _is_scalar(left, node) else _OPAQUE.scaled(left_flow.weight)
    if _is_scalar(left, node):
        return right_flow.scaled(_factor(left, left_flow, invert=False))
    return _OPAQUE.scaled(left_flow.weight * right_flow.weight)


def _factor(scalar: Value, flow: Flow, invert: bool) -> float:
    while scalar.node is not None and scalar.op in _TRANSPARENT and len(scalar.node.inputs) == 1:
        scalar = scalar.node.inputs[0]
    number = literal(scalar)
    if isinstance(number, int | float) and number != 0:
        return 1 / number if invert else number
    # `1 - beta` reads as minus beta, so only a sign that a product or a negation gave is believed.
    return math.copysign(UNKNOWN, flow.weight if scalar.op in ("mul", "neg", "div") else 1)
