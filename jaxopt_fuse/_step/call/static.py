"""Leaves that are not arrays. They cross `jax.jit` inside the tree's structure."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import valid_jaxtype
from jax.tree_util import PyTreeDef

from jaxopt_fuse._packing.api import close_gaps
from jaxopt_fuse._step.objects.equinox import inside_modules


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that the function is compiled for.

    `kind` keeps 1, 1.0 and True apart, and `digest` an object from itself after it was changed.
    They are compared first, so that the value's own `__eq__` meets only its like.
    """

    kind: type
    digest: int | None
    value: Any


def static(value: Any) -> Static:
    try:
        return Static(type(value), hash(value), value)
    except TypeError:  # which a result may be
        return Static(type(value), None, value)


def is_static(node: Any) -> bool:
    return isinstance(node, Static)


def hide_statics(tree: Any, name: str) -> Any:
    """The argument `name` with each static leaf in a `Static`; the same object if it has none."""
    tree = close_gaps(tree)
    treedef: PyTreeDef
    leaves, treedef = jax.tree.flatten(tree)
    flags = find_statics(leaves, treedef)
    if not any(flags):
        return tree
    for index in itertools.compress(range(len(leaves)), flags):
        try:
            hash(leaves[index])
        except TypeError:
            path, leaf = jax.tree.leaves_with_path(tree)[index]
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, which is neither "
                "an array nor a pytree, and cannot be static because it is not hashable. Register "
                "its class as a pytree, make it hashable, or close over it."
            ) from None
    return treedef.unflatten(static(x) if f else x for x, f in zip(leaves, flags, strict=True))


def show_statics(tree: Any) -> Any:
    """Undo `hide_statics`."""
    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


def find_statics(leaves: Sequence[Any], treedef: PyTreeDef) -> list[bool]:
    """Which leaves are static: those that JAX cannot trace, and numbers in an equinox module.

    Equinox keeps settings such as a dropout rate as plain leaves, and branches on them.
    """
    kinds = set(map(type, leaves))
    odd = {kind for kind in kinds if not _is_array_type(kind)}
    if not odd:
        return [False] * len(leaves)
    return [
        type(leaf) in odd and not _is_traceable(leaf, in_module)
        for leaf, in_module in zip(leaves, inside_modules(treedef), strict=True)
    ]


@functools.lru_cache(maxsize=256)
def _is_array_type(kind: type) -> bool:
    return issubclass(
        kind, jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct | np.ndarray | np.generic
    )


def _is_traceable(leaf: Any, in_module: bool) -> bool:
    if isinstance(leaf, bool | int | float | complex):
        return not in_module
    return isinstance(leaf, jax.Array) or (not isinstance(leaf, str) and valid_jaxtype(leaf))
