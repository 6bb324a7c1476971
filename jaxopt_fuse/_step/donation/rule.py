"""Decides whether a function is a train step, and which results succeed which arguments.

This says only what could be updated in place. Whether the caller still wants the old value is not
in the arithmetic: `ledger` finds that out, call by call.
"""

import collections
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from jax.tree_util import PyTreeDef, treedef_is_leaf

from jaxopt_fuse._step.capture import Capture, Part
from jaxopt_fuse._step.donation.links import Link, Links
from jaxopt_fuse._step.objects.frozen import Frozen

_OPTIMIZER_MODULES = "optax.", "jaxopt_fuse._optim."


@dataclasses.dataclass(frozen=True)
class State:
    """The arguments whose next values a function returns. Positions count unpacked leaves.

    Attributes:
      successors: For each of their leaves, the position of its next value in the result.
      updated: Those in a part that is plainly updated, and does not merely flow into a result.
      is_train_step: Whether the function donates by itself.
    """

    successors: dict[int, int]
    updated: set[int]
    is_train_step: bool


def find_state(capture: Capture, links: Links) -> State:
    given = {kind for part in capture.arguments.values() for kind in _optimizers(part.treedef)}
    optimizes = not given.isdisjoint(_optimizers(capture.result.treedef))
    successors: dict[int, int] = {}
    updated: set[int] = set()
    taken: set[int] = set()
    for argument, result in _candidates(capture, links):
        if taken.isdisjoint(result.leaves) and successors.keys().isdisjoint(argument.leaves):
            successors.update(zip(argument.leaves, result.leaves, strict=True))
            taken.update(result.leaves)
            is_trained = optimizes and not links.trained.isdisjoint(argument.leaves)
            is_moved = links.votes(result, Link.UPDATED)[argument.start] > 0
            if is_trained or is_moved or any(_optimizers(argument.treedef)):
                updated.update(argument.leaves)
    trained = links.trained.intersection(successors)
    trees = (part for part in capture.arguments.values() if not treedef_is_leaf(part.treedef))
    steps_a_tree = any(not trained.isdisjoint(part.leaves) for part in trees)
    packed = (range(start, start + len(x.shapes)) for start, x in capture.layouts.items())
    updates_packed = any(not updated.isdisjoint(leaves) for leaves in packed)
    return State(successors, updated, optimizes or steps_a_tree or updates_packed)


def _candidates(capture: Capture, links: Links) -> list[tuple[Part, Part]]:
    """Parts of the arguments and of the result that may be pairs, the most likely first."""
    parts = {part for argument in capture.arguments.values() for _, part in argument.walk()}
    stateful = collections.defaultdict(list)
    for part in parts:
        if _is_state(part.treedef):
            stateful[part.treedef].append(part.start)
    ranks = {}
    for _, result in capture.result.walk():
        votes = links.votes(result, Link.CHANGED)
        for start in {*votes, *stateful.get(result.treedef, ())}:
            argument = Part(start, result.treedef)
            if argument in parts and capture.same_shapes(argument, result.start):
                ranks[argument, result] = -result.treedef.num_nodes, -votes[start], start
    return sorted(ranks, key=ranks.__getitem__)


def _is_state(treedef: PyTreeDef) -> bool:
    """Whether a tree of this structure can only be returned as the next value of another."""
    node = treedef.node_data()
    return node is not None and (node[0] is Frozen or _belongs_to_optimizer(node[0]))


def _optimizers(treedef: PyTreeDef) -> Iterator[type]:
    """The types of optimizer state in a tree, even of state that holds no array."""
    pending = [treedef]
    for part in pending:
        kind, data = part.node_data() or (object, None)
        kinds = data.types() if kind is Frozen and data is not None else [kind]
        yield from filter(_belongs_to_optimizer, kinds)
        pending += part.children()


def _belongs_to_optimizer(kind: type) -> bool:
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx is not None and issubclass(kind, nnx.OptState):
        return True
    return any(base.__module__.startswith(_OPTIMIZER_MODULES) for base in kind.__mro__)
