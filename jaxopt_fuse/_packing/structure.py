"""Reads and edits the structure of a tree without making the tree.

Making one runs the constructors of the user's classes, which may convert or inspect their leaves,
and so can't be given stand-ins for them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from jax.tree_util import PyTreeDef, default_registry, tree_structure

LEAF = tree_structure(0)


def flatten_with_nodes(tree: Any) -> tuple[list[Any], PyTreeDef, list[Any]]:
    """The leaves, the structure, and every node in preorder. No Python runs for each leaf."""
    nodes: list[Any] = []
    leaves, treedef = default_registry.flatten(tree, nodes.append)
    return leaves, treedef, nodes


def root(treedef: PyTreeDef) -> tuple[type, Any]:
    """The class and the static data of the outermost node. The class of a leaf is `object`."""
    return treedef.node_data() or (object, None)


def shell(treedef: PyTreeDef) -> PyTreeDef:
    """The outermost node alone, with a leaf for each child."""
    return _with_children(treedef, [LEAF] * len(treedef.children()))


def ends(treedef: PyTreeDef, *kinds: type) -> Iterator[PyTreeDef]:
    """Each leaf in order, where a node of one of these `kinds` counts as one."""
    pending = [treedef]
    while pending:
        part = pending.pop()
        if root(part)[0] in (object, *kinds):
            yield part
        else:
            pending += reversed(part.children())


def up_to(prefix: PyTreeDef, treedef: PyTreeDef) -> list[PyTreeDef]:
    """The part of `treedef` at each leaf of `prefix`. Raises ValueError if that is no prefix."""
    if prefix == LEAF:
        return [treedef]
    if shell(prefix) != shell(treedef):
        raise ValueError(f"expected {shell(prefix)}, got {shell(treedef)}.")
    pairs = zip(prefix.children(), treedef.children(), strict=True)
    return [part for pair in pairs for part in up_to(*pair)]


def graft(treedef: PyTreeDef, change: Callable[[PyTreeDef], PyTreeDef], *kinds: type) -> PyTreeDef:
    """`treedef`, with `change` applied in order to each of its `ends`."""
    if root(treedef)[0] in (object, *kinds):
        return change(treedef)
    return _with_children(treedef, [graft(child, change, *kinds) for child in treedef.children()])


def _with_children(treedef: PyTreeDef, children: list[PyTreeDef]) -> PyTreeDef:
    return PyTreeDef.from_node_data_and_children(default_registry, treedef.node_data(), children)
