"""Decides which arguments to donate: those whose next value the function returns.

A wrong donation deletes the user's data and a missed one only costs time, so doubt means no.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterator

from jax.tree_util import treedef_is_leaf

from jaxopt_fuse._ir import Value
from jaxopt_fuse._step.call.signature import Key
from jaxopt_fuse._step.capture import Capture, Part
from jaxopt_fuse._step.donation.succession import Evidence, Succession


@dataclasses.dataclass(frozen=True)
class Donation:
    donated: bool
    reason: str


@dataclasses.dataclass(frozen=True)
class _Match:
    """The result leaves that would replace an argument, and the evidence for each of its leaves."""

    results: frozenset[int]
    evidence: dict[int, Evidence]

    @property
    def best(self) -> Evidence:
        return max(self.evidence.values(), default=Evidence.UNCHANGED)


def decide(capture: Capture, succession: Succession) -> dict[Key, Donation]:
    """A verdict for each argument that holds an array."""
    arguments = {key: part for key, part in capture.arguments.items() if _arrays(capture, part)}
    matcher = _Matcher(capture, succession)
    matches = {key: match for key, part in arguments.items() if (match := matcher.match(part))}
    verdicts = dict.fromkeys(arguments, Donation(False, "its next value is not returned"))
    # One array that happens to look like `x - 0.1 * y` does not make a function an update.
    evidence = [found for match in matches.values() for found in match.evidence.values()]
    is_update = evidence.count(Evidence.CERTAIN) >= (1 if succession.has_gradient else 2)
    structures = collections.Counter(part.treedef for part in arguments.values())
    contenders: list[Key] = []
    for key, match in matches.items():
        treedef = arguments[key].treedef
        is_distinct = structures[treedef] == 1 and not treedef_is_leaf(treedef)
        is_whole = _changes_all(capture, arguments[key], match)
        if match.best == Evidence.UNCHANGED:
            verdicts[key] = Donation(False, "it is returned without an update")
        elif not is_update:
            verdicts[key] = Donation(False, "the function does not look like a training step")
        elif match.best == Evidence.POSSIBLE and not (is_distinct and is_whole):
            verdicts[key] = Donation(False, "a result depends on it, but may not be its next value")
        else:
            contenders.append(key)
    if _only_changes_data(arguments, contenders):
        reason = "it follows a tree that is not updated, as a batch follows a model"
        return verdicts | dict.fromkeys(contenders, Donation(False, reason))
    ranks = {key: (arguments[key].treedef.num_nodes, match.best) for key, match in matches.items()}
    return verdicts | dict(_share_out(contenders, ranks, matches))


def _arrays(capture: Capture, part: Part) -> list[int]:
    return [leaf for leaf in part.leaves if isinstance(capture.inputs[leaf], Value)]


def _changes_all(capture: Capture, part: Part, match: _Match) -> bool:
    """Whether all of `part` but scalars is added to, unlike a batch with one field changed."""
    arrays = (leaf for leaf in _arrays(capture, part) if capture.inputs[leaf].size != 1)
    return all(match.evidence.get(leaf) == Evidence.POSSIBLE for leaf in arrays)


def _only_changes_data(arguments: dict[Key, Part], changed: Collection[Key]) -> bool:
    """Whether the function is like `attack(params, x)`, which descends on `x` instead."""
    trees = {key for key, part in arguments.items() if not treedef_is_leaf(part.treedef)}
    return next(iter(arguments), None) in trees and trees.isdisjoint(changed)


def _share_out(
    contenders: Collection[Key], ranks: dict[Key, tuple[int, Evidence]], matches: dict[Key, _Match]
) -> Iterator[tuple[Key, Donation]]:
    """Give each result to the argument with the largest structure, then the best evidence.

    An argument that is not donated has a claim too: a part of its next value is not another's.
    """
    claims: dict[int, list[tuple[int, Evidence]]] = {}
    for key, rank in ranks.items():
        for result in matches[key].results:
            claims.setdefault(result, []).append(rank)
    for key in contenders:
        if all(sum(other >= ranks[key] for other in claims[r]) == 1 for r in matches[key].results):
            yield key, Donation(True, "its next value is returned")
        else:
            yield key, Donation(False, "the result that it matches may replace another argument")


class _Matcher:
    def __init__(self, capture: Capture, succession: Succession) -> None:
        self._capture = capture
        self._links = succession.links
        self._results = {part for _, part in capture.result.walk()}

    def match(self, part: Part) -> _Match | None:
        """The subtree of the result that best succeeds `part`, or else one for each child."""
        by_shift: dict[int, dict[int, Evidence]] = {}
        for leaf in part.leaves:
            for position, evidence in self._links.get(leaf, {}).items():
                by_shift.setdefault(position - leaf, {})[leaf] = evidence
        for shift in sorted(by_shift, key=lambda shift: -sum(by_shift[shift].values())):
            result = Part(part.start + shift, part.treedef)
            if result in self._results and self._capture.same_types(part, result.start):
                return _Match(frozenset(result.leaves), by_shift[shift])
        # Taking a container apart is safe only if every piece of it is replaced.
        found = []
        for child in part.children() if by_shift else ():
            if (match := self.match(child)) is None:
                return None
            found.append(match)
        if not found or any(match.best == Evidence.UNCHANGED for match in found):
            return None
        results = frozenset().union(*(match.results for match in found))
        return _Match(results, {leaf: e for match in found for leaf, e in match.evidence.items()})
