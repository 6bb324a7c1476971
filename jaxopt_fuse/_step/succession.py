"""Which result leaves are the next value of which argument leaves, and how sure that is."""

import enum
from collections.abc import Iterator

from jaxopt_fuse._ir import Node, Value, ancestors, bodies, descendants, versions, walk
from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._step.capture import Capture
from jaxopt_fuse._step.flow import OTHER, Flow, follow

_SLOW_DECAY = 0.8  # below this, `a * m + (1 - a) * g` could be an average of `g` just as well
_ROUNDING = 1e-3


class Evidence(enum.IntEnum):
    UNCHANGED = 0  # the argument itself, or a multiple of it
    POSSIBLE = 1  # a counter, or a sum that holds the argument
    LIKELY = 2  # a moment or an RNN's carry, if the function updates anything at all
    CERTAIN = 3  # a descent step, a slow decay, or a sum of gradients


class Succession:
    """Attributes:
    has_gradient: Whether the function differentiates something.
    links: For each argument leaf, the evidence that each result leaf succeeds it.
    """

    def __init__(self, capture: Capture) -> None:
        graph = capture.graph
        backward = {node for node in graph.nodes if any(map(_is_backward, _with_inner(node)))}
        heavy = backward | {
            node for node in graph.nodes if any(n.op in MATMULS for n in _with_inner(node))
        }
        self.has_gradient = bool(backward)
        self._inputs = capture.inputs
        self._from_gradient = descendants(graph, (v for node in backward for v in node.outputs))
        self._to_gradient = _operands_of(backward)
        self._read_by_model = _operands_of(heavy)
        seeds = {
            leaf: Flow({index: 1.0}, index)
            for index, leaf in enumerate(capture.inputs)
            if isinstance(leaf, Value)
        }
        flows = follow(graph, seeds)
        self.links: dict[int, dict[int, Evidence]] = {}
        for position, result in enumerate(capture.outputs):
            if isinstance(result, Value) and (flow := flows.get(result)):
                for leaf in (*flow.terms, flow.root):
                    if leaf is None or leaf == OTHER:
                        continue
                    if (evidence := self._weigh(leaf, result, flow)) is not None:
                        self.links.setdefault(leaf, {})[position] = evidence

    def _weigh(self, leaf: int, result: Value, flow: Flow) -> Evidence | None:
        argument = self._inputs[leaf]
        if (argument.shape, argument.dtype) != (result.shape, result.dtype):
            return None
        evidence = self._weigh_sum(leaf, result, flow)
        if flow.recurrent and flow.root == leaf and result is not argument:
            is_trained = evidence == Evidence.CERTAIN and result in self._from_gradient
            return Evidence.CERTAIN if is_trained else Evidence.LIKELY
        return evidence

    def _weigh_sum(self, leaf: int, result: Value, flow: Flow) -> Evidence | None:
        kept = flow.terms.get(leaf, 0.0)
        others = {other: weight for other, weight in flow.terms.items() if other != leaf}
        if not 0 < kept <= 1 + _ROUNDING:
            return None
        is_read = self._inputs[leaf] in self._read_by_model
        if not others:
            counts = result is not self._inputs[leaf] and result.dtype.kind in "iu" and not is_read
            return Evidence.POSSIBLE if counts else Evidence.UNCHANGED
        trained = result in self._from_gradient
        if not trained and result in self._to_gradient:
            return None  # an activation, or a batch with noise added
        decays = _SLOW_DECAY <= kept < 1
        # Without a gradient in sight, `a - b` is just a difference.
        descends = kept >= _SLOW_DECAY and any(
            weight < 0 and (trained or weight != -1) for weight in others.values()
        )
        has_rival = any(other != OTHER and weight >= 1 for other, weight in others.items())
        if (descends or decays) and not has_rival:
            return Evidence.CERTAIN
        if decays:
            return Evidence.LIKELY
        if is_read:
            return None
        if trained:
            return Evidence.CERTAIN if kept == 1 and not has_rival else Evidence.LIKELY
        return Evidence.POSSIBLE


def _with_inner(node: Node) -> Iterator[Node]:
    yield node
    for inner in bodies(node):
        yield from walk(inner)


def _is_backward(node: Node) -> bool:
    return versions.is_transposed(node.origin.source)


def _operands_of(nodes: set[Node]) -> set[Value]:
    """Every value that `nodes` depend on."""
    above = nodes | ancestors(value for node in nodes for value in node.inputs)
    return {value for node in above for value in node.inputs}
