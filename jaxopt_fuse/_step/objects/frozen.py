"""The arrays of a flax nnx object, as a pytree that `jax.jit` can take without untying them."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Outline:
    """All of an object but its arrays.

    Attributes:
      graphdef: Flax's account of it, in which a part shared with an earlier object is a reference.
      paths: Where each value is in the object.
      shardings: Where `in_shardings` or `out_shardings` puts each value, if either is given.
      is_new: Whether the function made it, and it can share no part with an argument.
    """

    graphdef: Any
    paths: tuple[tuple[Any, ...], ...] = dataclasses.field(compare=False)
    shardings: tuple[Any, ...] | None
    is_new: bool = False

    def types(self) -> list[type]:
        """Those of its modules and variables."""
        kinds = (getattr(node, "type", None) for node in self.graphdef.nodes)
        return [kind for kind in kinds if isinstance(kind, type)]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    outline: Outline
    values: Sequence[Any]

    def tree_flatten(self) -> tuple[Sequence[Any], Outline]:
        return self.values, self.outline

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Outline]:
        names = (".".join(map(str, path)) or "value" for path in self.outline.paths)
        return list(
            zip(map(jax.tree_util.GetAttrKey, names), self.values, strict=True)
        ), self.outline

    @classmethod
    def tree_unflatten(cls, outline: Outline, values: Sequence[Any]) -> "Frozen":
        return cls(outline, values)


def is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def is_state(node: Any) -> bool:
    """Whether `node` is an `nnx.State`, which is plain data although it holds variables."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.State)
