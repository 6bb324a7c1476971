"""Catches a function that writes to its arguments, which `jax.jit` would drop without a word."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxopt_fuse._step.call.static import is_static


class LostChange(ValueError):
    """The function changed an argument in a way that cannot reach its caller."""


def require_no_lost_changes(
    name: str,
    argument: Any,
    before: Sequence[Any],
    returned: Sequence[Any],
    is_leaf: Callable[[Any], bool] | None = None,
) -> None:
    """Raise if the leaves of `argument` are no longer `before`, unless the change is `returned`."""
    after = jax.tree.leaves(argument, is_leaf)
    if len(after) == len(before) and all(map(operator.is_, after, before)):
        return
    results, remaining = set(map(id, returned)), map(id, before)
    for path, leaf in jax.tree.leaves_with_path(argument, is_leaf):
        if id(leaf) not in results and id(leaf) not in remaining:  # which it consumes, in order
            raise _lost(f"changes {name}{jax.tree_util.keystr(path)}", _copy_of(name, argument))
    if len(after) < len(before) and not (after and results.issuperset(map(id, after))):
        raise _lost(f"removes a part of {name}", _copy_of(name, argument))


@contextlib.contextmanager
def guard_static_leaves(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Raise if the block assigns to an object that is static only because it is not a pytree.

    Such an assignment would happen once, while tracing, and is undone.
    """
    watched = [
        (name + jax.tree_util.keystr(path), vars(node.value), dict(vars(node.value)))
        for name, tree in arguments.items()
        if any(map(_has_attributes, jax.tree.leaves(tree, is_static)))
        for path, node in jax.tree.leaves_with_path(tree, is_static)
        if _has_attributes(node)
    ]
    yield
    for name, attributes, before in watched:
        for key, value in attributes.items():
            # A new attribute that holds no traced value is most likely a cache.
            if value is not before.get(key, value) or _holds_tracer(value):
                attributes.clear()
                attributes.update(before)
                raise LostChange(
                    f"The function assigns to {name}.{key}, but {name} is neither an array nor a "
                    "pytree, so that would happen only once, while tracing. Register its class "
                    "as a pytree and return the new value."
                )


def _has_attributes(node: Any) -> bool:
    return is_static(node) and isinstance(getattr(node.value, "__dict__", None), dict)


def _holds_tracer(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else [value]  # its keys may not sort
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(list(parts)))


def _copy_of(name: str, argument: Any) -> str:
    nnx = sys.modules.get("flax.nnx")
    parts = argument if isinstance(argument, tuple | list) else [argument]
    if nnx is not None and any(isinstance(part, nnx.State) for part in parts):
        return "nnx.merge(..., copy=True)"
    return f"{name} = jax.tree.map(lambda x: x, {name})"


def _lost(change: str, copy: str) -> LostChange:
    return LostChange(
        f"The function {change} in place, and its caller would never see the change. Return the "
        f"new value; or, if it is only meant for use inside the function, change a copy: `{copy}`."
    )
