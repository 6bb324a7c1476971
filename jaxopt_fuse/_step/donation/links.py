"""Which result leaves continue which argument leaves, going by how they are computed."""

import collections
import enum
from collections.abc import Iterator

import jax.numpy as jnp

from jaxopt_fuse._ir import Node, Value, ancestors, bodies, descendants, walk
from jaxopt_fuse._step.capture import Capture, Part
from jaxopt_fuse._step.donation.flow import OTHER, UNKNOWN, Flow, follow

_SLOW_DECAY = 0.8  # below this, `a * m + (1 - a) * g` could be an average of `g` just as well
_HALF = 0.5
_WHOLE = 1 + 1e-3


class Link(enum.IntEnum):
    SCALED = 1  # the argument itself, or a multiple of it
    CHANGED = 2  # the argument with something added, a counter, or the carry that it started
    UPDATED = 3  # a step of descent, a slow decay, or a sum of gradients


class Links:
    """Attributes:
    sources: For each position in the result, how it is linked to each argument leaf.
    trained: The argument leaves that are stepped along the function's own gradient.
    """

    def __init__(self, capture: Capture) -> None:
        graph = capture.graph
        backward = [node for node in graph.nodes if any(n.is_backward for n in _with_inner(node))]
        before = ancestors(value for node in backward for value in node.outputs)
        self._before_gradient = {value for node in before for value in node.inputs}
        self._after_gradient = descendants(graph, (x for node in backward for x in node.outputs))
        seeds = {
            leaf: Flow({index: 1.0}, index)
            for index, leaf in enumerate(capture.inputs)
            if isinstance(leaf, Value)
        }
        flows = follow(graph, seeds)
        self.sources: dict[int, dict[int, Link]] = {}
        self.trained: set[int] = set()
        for position, result in enumerate(capture.outputs):
            if not isinstance(result, Value) or not (flow := flows.get(result)):
                continue
            for leaf in {*flow.terms, flow.root} - {None, OTHER}:
                assert leaf is not None
                argument = capture.inputs[leaf]
                if argument.shape == result.shape and (
                    link := self._weigh(leaf, argument, result, flow)
                ):
                    self.sources.setdefault(position, {})[leaf] = link
                    is_model = argument in self._before_gradient or flow.terms.get(OTHER, 0) < 0
                    if link > Link.SCALED and is_model and self._is_stepped(leaf, result, flow):
                        self.trained.add(leaf)

    def votes(self, result: Part, weakest: Link) -> collections.Counter[int]:
        """How well `result` continues the run of argument leaves from each start."""
        votes: collections.Counter[int] = collections.Counter()
        for position in result.leaves:
            for leaf, link in self.sources.get(position, {}).items():
                if link >= weakest:
                    votes[leaf - position + result.start] += link
        return votes

    def _is_stepped(self, leaf: int, result: Value, flow: Flow) -> bool:
        return result in self._after_gradient and leaf in flow.terms

    def _weigh(self, leaf: int, argument: Value, result: Value, flow: Flow) -> Link | None:
        link = self._weigh_sum(leaf, argument, result, flow)
        is_carry = flow.carried and flow.root == leaf and result is not argument
        return max(link or Link.CHANGED, Link.CHANGED) if is_carry else link

    def _weigh_sum(self, leaf: int, argument: Value, result: Value, flow: Flow) -> Link | None:
        kept = flow.terms.get(leaf, 0.0)
        added = {other: weight for other, weight in flow.terms.items() if other != leaf and weight}
        if not 0 < kept <= _WHOLE:
            return None
        is_read, is_trained = argument in self._before_gradient, result in self._after_gradient
        if not added:
            counts = jnp.issubdtype(result.dtype, jnp.integer) and result is not argument
            return Link.CHANGED if counts and not is_read else Link.SCALED
        if not is_trained and (result in self._before_gradient or (is_read and kept >= 1)):
            return None  # an activation or a prediction, or a batch with noise added
        if any(w == -1 and (other != OTHER or not is_read) for other, w in added.items()):
            return None  # a difference, since a step of size 1 can only be a parameter's
        rivals = [weight for other, weight in added.items() if other != OTHER]
        if self._after_gradient and not is_trained and kept + sum(map(abs, rivals)) > _WHOLE:
            return None  # beside a gradient step, only an average or a total is state
        if kept >= 1 and any(weight >= _HALF for weight in rivals):
            return None  # the other argument may be the one that is continued
        moves = kept < 1 or min(added.values()) < 0 or (is_trained and not is_read)
        if kept >= _SLOW_DECAY and moves and max(rivals, default=0) < 1:
            return Link.UPDATED
        return Link.CHANGED if kept >= _HALF or kept == UNKNOWN else None


def _with_inner(node: Node) -> Iterator[Node]:
    yield node
    for inner in bodies(node):
        yield from walk(inner)
