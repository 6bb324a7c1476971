"""Tells the parameters, each moment and the other parts of a state apart, by structure alone.

Each role gets buckets of its own. Two roles of the same shapes are then cut at the same places, so
that an update is elementwise over whole buckets and can run in place. A subtree's roles do not
depend on what surrounds it, so packing parameters and optimizer state apart gives matching buckets.
A wrong guess costs speed and nothing else.

These rules are part of the stored format: changing them changes which checkpoints open.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jax.tree_util import PyTreeDef

_LAYERS_IN_A_LIST = 3
_LAYERS_ANYWHERE = 5
_ONE_LAYER = 2  # twins of a weight and a bias are the gates of a cell, not roles


@dataclasses.dataclass(frozen=True)
class _Parts:
    roles: list[range]
    has_record: bool  # holds a named tuple with leaves, as an optimizer's state does


def find_roles(treedef: PyTreeDef, shapes: Sequence[Any]) -> list[range]:
    """The positions, among the leaves, of each role of a tree whose leaves have these shapes."""
    return _parts(treedef, 0, shapes).roles


def _parts(treedef: PyTreeDef, start: int, shapes: Sequence[Any]) -> _Parts:
    whole = [range(start, start + treedef.num_leaves)] if treedef.num_leaves else []
    node = treedef.node_data()
    if node is None or not whole:
        return _Parts(whole, False)
    kind, keys = node
    children = treedef.children()
    if _holds_layers(kind, keys, children):
        return _Parts(whole, False)
    parts = list(_parts_of_each(children, start, shapes))
    roles = [role for part in parts for role in part.roles]
    is_record = issubclass(kind, tuple) and hasattr(kind, "_fields")
    has_record = is_record or any(part.has_record for part in parts)
    # Twins that were found further down, as two moments are, need less weight to stay apart.
    share = 1 / 4 if len(roles) > len(parts) else 1 / 2
    return _Parts(roles if has_record or _has_twins(roles, shapes, share) else whole, has_record)


def _parts_of_each(
    children: Sequence[PyTreeDef], start: int, shapes: Sequence[Any]
) -> Iterator[_Parts]:
    for child in children:
        yield _parts(child, start, shapes)
        start += child.num_leaves


def _holds_layers(kind: type, keys: Any, children: Sequence[PyTreeDef]) -> bool:
    """Whether a node repeats one structure as a model repeats a layer: often, or by number."""
    names = keys if kind is dict else [""] * len(children)
    alike = collections.defaultdict(list)
    for name, child in zip(names, children, strict=True):
        if child.num_leaves > 1:
            alike[child].append(str(name))
    enough = _LAYERS_IN_A_LIST if kind is list else _LAYERS_ANYWHERE
    return any(len(group) >= enough or _are_numbered(group) for group in alike.values())


def _are_numbered(names: Sequence[str]) -> bool:
    stems = [re.sub(r"\d+", "", name) for name in names if re.search(r"\d", name)]
    return len(set(stems)) < len(stems)


def _has_twins(roles: Sequence[range], shapes: Sequence[Any], share: float) -> bool:
    """Whether copies of one subtree, as in `(params, velocity)`, are over `share` of all."""
    copies = collections.Counter(tuple(shapes[role.start : role.stop]) for role in roles)
    total = sum(map(len, roles))
    return any(
        count > 1 and len(twin) > _ONE_LAYER and count * len(twin) > share * total
        for twin, count in copies.items()
    )
