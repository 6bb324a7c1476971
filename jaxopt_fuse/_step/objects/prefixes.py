"""Shardings that have the shape of an nnx object, as `nnx.prefix` makes them."""

import dataclasses
import sys
from typing import Any

import jax
from jax.tree_util import keystr

from jaxopt_fuse._step.objects.freezing import value_of


@dataclasses.dataclass(frozen=True)
class ByPath:
    """Chooses the sharding of each variable by its path, as an `nnx.StateSharding` would."""

    shardings: tuple[tuple[tuple[str, ...], Any], ...]

    def map_prefix(self, path: tuple[Any, ...], variable: Any) -> Any:
        names = tuple(map(str, path))
        for start, sharding in self.shardings:
            if names[: len(start)] == start:
                return sharding
        raise ValueError(
            f"The shardings of an nnx object have no entry for {'.'.join(names)}. Make them with "
            "nnx.prefix, from an object of the same structure."
        )


def as_rules(prefix: Any) -> Any:
    """A sharding option, with a `ByPath` for each part that is shaped like an object."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return prefix

    def is_object(node: Any) -> bool:
        return isinstance(node, nnx.Pytree) or _is_split(node)

    def is_end(node: Any) -> bool:
        return node is None or isinstance(node, nnx.Variable)

    def convert(node: Any) -> Any:
        if not is_object(node):
            return node
        entries = jax.tree.leaves_with_path(node.state if _is_split(node) else node, is_end)
        return ByPath(tuple((_names(path), value_of(entry)) for path, entry in entries))

    if not any(map(is_object, jax.tree.leaves(prefix, is_object))):
        return prefix
    return jax.tree.map(convert, prefix, is_leaf=is_object)


def _is_split(node: Any) -> bool:
    """Whether `node` is flax's pair of a graph and a state, whose class is not public."""
    return type(node) is getattr(sys.modules["flax.nnx.extract"], "TreeState", None)


def _names(path: Any) -> tuple[str, ...]:
    return tuple(keystr((key,), simple=True) for key in path)
