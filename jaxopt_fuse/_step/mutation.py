"""Catches a function that writes to its arguments, which `jax.jit` would drop without a word."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.call.static import is_static
from jaxopt_fuse._step.objects.frozen import is_state


def call_guarded(
    fun: Callable[..., Any],
    call: Arguments,
    watched: Mapping[str, Any],
    may_change: Callable[[Any], bool] = is_state,
) -> Any:
    """Call `fun`. Raise if it changes a `watched` argument, and does not return the change.

    It is free to change the inside of a node that `may_change`. An `nnx.State` is one because
    `nnx.merge` lends its variables to a module, which counts random draws even in an evaluation.
    """
    before = {name: jax.tree.leaves(tree, may_change) for name, tree in watched.items()}
    result = call.apply(fun)
    for name, tree in watched.items():
        after = jax.tree.leaves(tree, may_change)
        if len(after) != len(before[name]) or not all(map(operator.is_, after, before[name])):
            _require_returned(name, tree, before[name], result, may_change)
    return result


def _require_returned(
    name: str, tree: Any, before: Sequence[Any], result: Any, is_leaf: Callable[[Any], bool]
) -> None:
    after = jax.tree.leaves_with_path(tree, is_leaf)
    returned, remaining = set(map(id, jax.tree.leaves(result, is_leaf))), map(id, before)
    for path, leaf in after:
        if id(leaf) not in returned and id(leaf) not in remaining:  # which it consumes, in order
            raise _lost(f"changes {name}{jax.tree_util.keystr(path)}", name)
    if len(after) < len(before) and not (after and all(id(x) in returned for _, x in after)):
        raise _lost(f"removes a part of {name}", name)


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
                raise ValueError(
                    f"The function assigns to {name}.{key}, but {name} is neither an array nor a "
                    "pytree, so that would happen only once, while tracing. Register its class "
                    "as a pytree and return the new value."
                )


def _has_attributes(node: Any) -> bool:
    return is_static(node) and isinstance(getattr(node.value, "__dict__", None), dict)


def _holds_tracer(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else [value]  # its keys may not sort
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(list(parts)))


def _lost(change: str, name: str) -> ValueError:
    return ValueError(
        f"The function {change} in place, and its caller would never see the change. Return the "
        "new value; or, if it is only meant for use inside the function, change a copy: "
        f"`{name} = jax.tree.map(lambda x: x, {name})`."
    )
