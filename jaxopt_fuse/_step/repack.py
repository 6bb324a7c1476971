"""Finds the parts of a result that are to come back packed, and packs them."""

import bisect
import collections
from collections.abc import Mapping, Sequence
from typing import Any

from jax.tree_util import PyTreeDef

from jaxopt_fuse._packing.layout import Layout
from jaxopt_fuse._packing.packed import pack_leaves
from jaxopt_fuse._packing.structure import shell
from jaxopt_fuse._step.capture import Capture, Part
from jaxopt_fuse._step.donation.links import Link, Links


def choose_layouts(
    capture: Capture, links: Links | None, successors: Mapping[int, int]
) -> dict[Part, Layout]:
    """Each part of the result is packed as the most similar part of the arguments is.

    Parameters, gradients and moments share one structure, so among several the one whose values
    flow into the result wins; then the outermost; then the packed one. State, whose leaves have
    `successors`, stays packed even if the step changes a dtype or a kind of memory.
    """
    if not capture.layouts:
        return {}
    starts = sorted(capture.layouts)
    models: dict[PyTreeDef, list[tuple[int, Part]]] = {}
    for argument in capture.arguments.values():
        for depth, part in argument.walk():
            models.setdefault(part.treedef, []).append((depth, part))

    def packed_in(model: Part) -> dict[int, Layout]:
        first, last = (bisect.bisect_left(starts, at) for at in (model.start, model.leaves.stop))
        found = {start: capture.layouts[start] for start in starts[first:last]}
        return {s: x for s, x in found.items() if x.treedef.num_nodes <= model.treedef.num_nodes}

    relevant = {
        treedef for treedef, parts in models.items() if any(packed_in(part) for _, part in parts)
    }

    def fits(model: Part, start: int) -> bool:
        pairs = enumerate(model.leaves, start)
        return all(successors.get(x) == new for new, x in pairs) or capture.same_types(model, start)

    chosen: dict[Part, Layout] = {}
    pending = [capture.result]
    while pending:
        part = pending.pop()
        candidates = models[part.treedef] if part.treedef in relevant else []
        candidates = [pair for pair in candidates if fits(pair[1], part.start)]
        if not candidates:
            pending += part.children()
            continue
        votes = links.votes(part, Link.SCALED) if links else collections.Counter()
        ranks = [(votes[m.start], -depth, bool(packed_in(m))) for depth, m in candidates]
        _, model = candidates[ranks.index(max(ranks))]
        for start, layout in packed_in(model).items():
            chosen[Part(start - model.start + part.start, layout.treedef)] = layout
    return chosen


def rebuild(part: Part, leaves: Sequence[Any], layouts: Mapping[Part, Layout]) -> Any:
    """The tree that `part` describes, packed where `layouts` says."""
    own = leaves[part.start : part.leaves.stop]
    if part in layouts and (layout := layouts[part].refit(own)) is not None:
        return pack_leaves(layout, own)
    inside = {other: layout for other, layout in layouts.items() if other.start in part.leaves}
    inside.pop(part, None)
    if part.treedef.node_data() is None or not inside:
        return part.treedef.unflatten(own)
    children, start = [], part.start
    for child in part.treedef.children():
        children.append(rebuild(Part(start, child), leaves, inside))
        start += child.num_leaves
    return shell(part.treedef).unflatten(children)
