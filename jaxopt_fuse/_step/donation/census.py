"""Flattens the arguments of a call, and counts the references to each of their nodes.

JAX flattens a tree by sorting the keys of every dict and building a structure, which then has to be
compared with the one expected. For a structure that keeps coming, a `Reader` does both in under
half the time, with straight-line code that looks each key up.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.tree_util import PyTreeDef, default_registry

from jaxopt_fuse._packing.structure import flatten_with_nodes

# The leaves and structure of `(args, kwargs)`, and the reference count of each node, in preorder.
Census = tuple[list[Any], PyTreeDef, list[int]]

_registry: Any = default_registry


class Reader:
    """Takes apart the trees of one structure."""

    def __init__(self, treedef: PyTreeDef) -> None:
        self._treedef = treedef
        self._nodes = _compile_walk(treedef)
        self._leaves = picker([path[-1] for path in paths_to_leaves(treedef)])

    def __call__(self, tree: Any) -> tuple[Any, PyTreeDef, list[Any]] | None:
        """The leaves, structure and nodes of `tree`, or None if it has another structure."""
        try:
            nodes = self._nodes(tree)
        except (KeyError, ValueError, TypeError):  # other keys or children, or data without `==`
            return None
        if nodes is None:
            return None
        leaves = self._leaves(nodes)
        if any(map(_registry.is_node, set(map(type, leaves)))):
            return None
        return leaves, self._treedef, nodes


def take_census(
    args: tuple[Any, ...], kwargs: dict[str, Any], readers: Iterable[Reader | None] = ()
) -> Census:
    """Counts are comparable only if this is the first thing that a call does.

    They are the same whether or not one of `readers` fits.
    """
    for read in readers:
        if read is not None and (found := read((args, kwargs))) is not None:
            break
    else:
        found = flatten_with_nodes((args, kwargs))
    return found[0], found[1], list(map(sys.getrefcount, found[2]))


def paths_to_leaves(treedef: PyTreeDef) -> list[tuple[int, ...]]:
    """For each leaf, the preorder numbers of the nodes from the root down to it."""
    paths = []
    pending: list[tuple[PyTreeDef, tuple[int, ...]]] = [(treedef, ())]
    for number in range(treedef.num_nodes):
        part, above = pending.pop()
        if part.node_data() is None:
            paths.append((*above, number))
        pending += ((child, (*above, number)) for child in reversed(part.children()))
    return paths


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes these items of a sequence, at the speed of C."""
    start = indices[0] if indices else 0
    if list(indices) == list(range(start, start + len(indices))):
        return operator.itemgetter(slice(start, start + len(indices)))
    several = operator.itemgetter(*indices)
    return lambda items: list(several(items))


def _compile_walk(treedef: PyTreeDef) -> Callable[[Any], list[Any] | None]:
    """A function from a tree to its nodes in preorder, which checks every container.

    It goes level by level, so a tree that differs near the root is soon refused. Keys and other
    data of the user's stay out of the source.
    """
    scope: dict[str, Any] = {"__name__": __name__, "open_node": _registry.flatten_one_level}
    names: dict[int, str] = {}

    def constant(value: Any) -> str:
        name = names.setdefault(id(value), f"c{len(names)}")
        scope[name] = value
        return name

    lines = []
    pending = [(0, treedef)]
    for number, part in pending:
        if (description := part.node_data()) is None:
            continue
        (kind, data), node, children = description, f"n{number}", []
        for child in part.children():
            children.append(f"n{number + 1}")
            pending.append((number + 1, child))
            number += child.num_nodes
        lines.append(f"if type({node}) is not {constant(kind)}: return")
        if kind is dict:
            lines.append(f"if len({node}) != {len(children)}: return")
            lines += (f"{x} = {node}[{constant(k)}]" for x, k in zip(children, data, strict=True))
        else:
            is_named_tuple = data is None and issubclass(kind, tuple) and hasattr(kind, "_fields")
            expected = constant(kind if is_named_tuple else data)
            lines.append(f"[{', '.join(children)}], data = open_node({node})")
            lines.append(f"if data is not {expected} and data != {expected}: return")
    lines.append(f"return [{', '.join(f'n{x}' for x in range(treedef.num_nodes))}]")
    exec(compile("\n    ".join(["def walk(n0):", *lines]), "<jaxopt_fuse census>", "exec"), scope)
    return scope.pop("walk")  # or it would be in a cycle with its globals, and so would the data
