"""Which result leaves are the next value of which argument leaves, and how sure that is."""

import enum
import functools
import operator
from collections.abc import Iterator

import jax.numpy as jnp

from jaxopt_fuse._ir import Graph, Node, Value, ancestors, bodies, walk
from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._step.capture import Capture
from jaxopt_fuse._step.donation.flow import OTHER, UNKNOWN, Flow, follow

_SLOW_DECAY = 0.8  # below this, `a * m + (1 - a) * g` could be an average of `g` just as well
_ROUNDING = 1e-3


class Evidence(enum.IntEnum):
    UNCHANGED = 0  # the argument itself, or a multiple of it
    POSSIBLE = 1  # a counter, or a sum that holds the argument
    LIKELY = 2  # a moment or an RNN's carry, if the function updates anything at all
    CERTAIN = 3  # a descent step, a slow decay, or a sum of gradients


class _Stage(enum.IntEnum):
    """How far into a training step a value is computed."""

    BEFORE = 0
    GRADIENT = 1
    UPDATED = 2  # from the new parameters
    PREDICTED = 3  # by running the model on the new parameters


class Succession:
    """Attributes:
    has_gradient: Whether the function differentiates something.
    links: For each argument leaf, the evidence that each result leaf succeeds it.
    """

    def __init__(self, capture: Capture) -> None:
        graph = capture.graph
        backward = {node for node in graph.nodes if any(n.is_backward for n in _with_inner(node))}
        heavy = backward | {
            node for node in graph.nodes if any(n.op in MATMULS for n in _with_inner(node))
        }
        self.has_gradient = bool(backward)
        self._inputs = capture.inputs
        self._to_gradient = _operands_of(backward)
        self._read_by_model = _operands_of(heavy)
        seeds = {
            leaf: Flow({index: 1.0}, index)
            for index, leaf in enumerate(capture.inputs)
            if isinstance(leaf, Value)
        }
        flows = follow(graph, seeds)
        self._trained = self._find_trained(graph, flows, backward, heavy)
        self._combined = set() if backward else _from_several_arguments(capture)
        self.links: dict[int, dict[int, Evidence]] = {}
        for position, result in enumerate(capture.outputs):
            if isinstance(result, Value) and (flow := flows.get(result)):
                for leaf in (*flow.terms, flow.root):
                    if leaf is None or leaf == OTHER:
                        continue
                    if (evidence := self._weigh(leaf, result, flow)) is not None:
                        self.links.setdefault(leaf, {})[position] = evidence

    def _find_trained(
        self, graph: Graph, flows: dict[Value, Flow], backward: set[Node], heavy: set[Node]
    ) -> set[Value]:
        """What a gradient goes into, short of the predictions that the updated model makes."""
        stages: dict[Value, _Stage] = {}
        for node in graph.nodes:
            stage = max((stages.get(x, _Stage.BEFORE) for x in node.inputs), default=_Stage.BEFORE)
            if node in backward:
                stage = _Stage.GRADIENT
            elif node in heavy and stage == _Stage.UPDATED:
                stage = _Stage.PREDICTED
            for value in node.outputs:
                is_update = stage == _Stage.GRADIENT and self._holds_parameter(flows.get(value))
                stages[value] = _Stage.UPDATED if is_update else stage
        return {x for x, stage in stages.items() if stage in (_Stage.GRADIENT, _Stage.UPDATED)}

    def _holds_parameter(self, flow: Flow | None) -> bool:
        return flow is not None and any(
            leaf != OTHER and weight >= _SLOW_DECAY and self._inputs[leaf] in self._read_by_model
            for leaf, weight in flow.terms.items()
        )

    def _weigh(self, leaf: int, result: Value, flow: Flow) -> Evidence | None:
        argument = self._inputs[leaf]
        if (argument.shape, argument.dtype) != (result.shape, result.dtype):
            return None
        evidence = self._weigh_sum(leaf, result, flow)
        if flow.recurrent and flow.root == leaf and result is not argument:
            is_trained = evidence == Evidence.CERTAIN and result in self._trained
            return Evidence.CERTAIN if is_trained else Evidence.LIKELY
        return evidence

    def _weigh_sum(self, leaf: int, result: Value, flow: Flow) -> Evidence | None:
        kept = flow.terms.get(leaf, 0.0)
        others = {other: weight for other, weight in flow.terms.items() if other != leaf}
        if not 0 < kept <= 1 + _ROUNDING:
            return None
        is_read = self._inputs[leaf] in self._read_by_model
        if not others:
            counts = result is not self._inputs[leaf] and jnp.issubdtype(result.dtype, jnp.integer)
            return Evidence.POSSIBLE if counts and not is_read else Evidence.UNCHANGED
        if result in self._trained:
            return _weigh_trained(kept, others, is_read)
        if result in self._to_gradient or -1 in others.values():
            return None  # an activation, a batch with noise added, or a difference
        if self.has_gradient:
            return _weigh_bystander(kept, others, is_read)
        evidence = _weigh_without_gradient(kept, others, is_read)
        # What one argument does to itself, as mixup does, cannot show that this is an update.
        if evidence == Evidence.CERTAIN and result not in self._combined:
            return Evidence.LIKELY
        return evidence


# Each of these judges a result that is `kept` times an argument, plus `others`. `is_read` says
# whether the model reads that argument.


def _weigh_trained(kept: float, others: dict[int, float], is_read: bool) -> Evidence | None:
    """For a result that a gradient goes into."""
    if any(weight == -1 and (other != OTHER or not is_read) for other, weight in others.items()):
        return None  # a difference, since a step of size 1 can only be a parameter's
    if _moves(kept, others):
        return Evidence.CERTAIN
    if _decays(kept):
        return Evidence.LIKELY
    if is_read:  # `p * (1 - rate * decay) - rate * g`, with a rate that is known at run time
        shrinks = kept == UNKNOWN and others.keys() == {OTHER} and -1 < others[OTHER] < 0
        return Evidence.CERTAIN if shrinks else None
    if kept == 1 and not _has_rival(others):
        return Evidence.CERTAIN if min(others.values()) > 0 else None
    return Evidence.LIKELY


def _weigh_bystander(kept: float, others: dict[int, float], is_read: bool) -> Evidence | None:
    """For a result that the function's gradient does not reach, such as a batch statistic."""
    if _decays(kept) and kept + sum(map(abs, others.values())) <= 1 + _ROUNDING:
        return Evidence.CERTAIN
    return None if is_read or _has_rival(others) else Evidence.POSSIBLE


def _weigh_without_gradient(
    kept: float, others: dict[int, float], is_read: bool
) -> Evidence | None:
    """For a function that differentiates nothing, though it may be given gradients."""
    if _moves(kept, others):
        return Evidence.CERTAIN
    if _decays(kept):
        return Evidence.LIKELY
    return None if is_read or _has_rival(others) else Evidence.POSSIBLE


def _moves(kept: float, others: dict[int, float]) -> bool:
    descends = kept >= _SLOW_DECAY and min(others.values()) < 0
    return (descends or _decays(kept)) and not _has_rival(others)


def _decays(kept: float) -> bool:
    return _SLOW_DECAY <= kept < 1


def _has_rival(others: dict[int, float]) -> bool:
    """Whether the result holds all of another argument, and so may be that one's next value."""
    return any(other != OTHER and weight >= 1 for other, weight in others.items())


def _from_several_arguments(capture: Capture) -> set[Value]:
    """The values that depend on floating-point arrays of more than one argument."""
    sources = {
        leaf: 1 << number
        for number, part in enumerate(capture.arguments.values())
        for leaf in map(capture.inputs.__getitem__, part.leaves)
        if isinstance(leaf, Value) and leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.inexact)
    }
    for node in capture.graph.nodes:
        merged = functools.reduce(operator.or_, (sources.get(x, 0) for x in node.inputs), 0)
        for value in node.outputs:
            sources.setdefault(value, merged)
    return {value for value, merged in sources.items() if merged.bit_count() > 1}


def _with_inner(node: Node) -> Iterator[Node]:
    yield node
    for inner in bodies(node):
        yield from walk(inner)


def _operands_of(nodes: set[Node]) -> set[Value]:
    """Every value that `nodes` depend on."""
    above = nodes | ancestors(value for node in nodes for value in node.inputs)
    return {value for node in above for value in node.inputs}
