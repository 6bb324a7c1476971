"""Changes to a packed tree: those made by `replace`, and writes to a copy, which are lost."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef, keystr

from jaxopt_fuse._packing.layout import Layout
from jaxopt_fuse._packing.structure import flatten_with_nodes


class Copy:
    """A part of a packed tree that has been handed out as `name`, and what it held then."""

    def __init__(self, name: str, make: Callable[[], Any]) -> None:
        self.name = name
        self.tree = make()
        self._leaves, self._treedef = jax.tree.flatten(self.tree)
        self._unheld = self._references()

    def edit(self) -> str | None:
        """The path of something that has been written to, if anything has."""
        treedef: PyTreeDef
        leaves, treedef = jax.tree.flatten_with_path(self.tree)
        if treedef != self._treedef:
            return self.name
        pairs = zip(leaves, self._leaves, strict=True)
        return next(
            (self.name + keystr(path) for (path, new), old in pairs if new is not old), None
        )

    def matters(self) -> bool:
        """Whether it has been written to, or somebody still could."""
        return self.edit() is not None or self._references() > self._unheld

    def _references(self) -> int:
        """To its containers. Those without leaves may be shared by the whole program."""
        nodes = flatten_with_nodes(self.tree)[2]
        leaves = set(map(id, self._leaves))
        return sum(sys.getrefcount(x) for x in nodes if id(x) not in leaves and not _is_empty(x))


def _is_empty(node: Any) -> bool:
    return node is None or (isinstance(node, tuple) and not node)


def replace_parts(tree: Any, parts: Mapping[str, Any]) -> Any:
    """`tree` with the fields or keys of these names replaced."""
    node: PyTreeDef
    children, node = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    names = [keystr(path, simple=True) for path, _ in children]
    fields = [x.name for x in dataclasses.fields(tree)] if dataclasses.is_dataclass(tree) else []
    if unknown := parts.keys() - {*names, *fields}:
        raise ValueError(
            f"replace got {min(unknown)!r}, but the packed {type(tree).__name__} has no such "
            f"field or key. Choose from {list(dict.fromkeys(names + fields))}."
        )
    new = node.unflatten(parts.get(name, x) for name, (_, x) in zip(names, children, strict=True))
    statics = {name: part for name, part in parts.items() if name not in names}
    return dataclasses.replace(new, **statics) if statics else new


def as_members(layout: Layout, leaves: list[Any]) -> list[Any]:
    """`leaves`, in which a Python number or other weak value takes on the dtype of its bucket."""
    dtypes = {member: bucket.dtype for bucket in layout.buckets for member in bucket.members}
    return [_as_member(x, dtypes[i]) if i in dtypes else x for i, x in enumerate(leaves)]


def _as_member(leaf: Any, dtype: np.dtype) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    is_weak = type(leaf) in (int, float, complex) or getattr(leaf, "weak_type", False)
    if is_weak and jnp.result_type(leaf, dtype) == dtype:
        return jnp.asarray(leaf, dtype)
    return jnp.asarray(leaf) if isinstance(leaf, np.generic | bool) else leaf
