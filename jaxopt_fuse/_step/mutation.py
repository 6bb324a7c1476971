"""Catches a function that assigns to an object among its arguments, which is lost on the caller.

Dictionaries and lists are the function's own to change, as under `jax.jit`.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef, keystr, treedef_is_leaf

from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.call.static import is_static
from jaxopt_fuse._step.objects.frozen import is_state


def call_guarded(
    fun: Callable[..., Any],
    call: Arguments,
    watched: Mapping[str, Any],
    may_change: Callable[[Any], bool] = is_state,
) -> Any:
    """Call `fun`. Raise if it changes an object in a `watched` argument, and does not return that.

    It is free to change the inside of a node that `may_change`. An `nnx.State` is one because
    `nnx.merge` lends its variables to a module, which counts random draws even in an evaluation.
    """
    objects = [x for name, tree in watched.items() for x in _objects(name, tree, may_change)]
    result = call.apply(fun)
    for name, node, before in objects:
        after = jax.tree.leaves(node, lambda x, node=node: x is not node)  # type: ignore[misc]
        if not _are_same(after, before) and _holds_its_leaves(node):
            # Read only now, so that a change inside a dictionary shows on both sides.
            _require_returned(name, node, jax.tree.leaves(before, may_change), result, may_change)
    return result


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _holds_its_leaves(node: Any) -> bool:
    """One that computes them each time it is flattened only seems to have changed."""
    return _are_same(jax.tree.leaves(node), jax.tree.leaves(node))


def _objects(
    name: str, tree: Any, may_change: Callable[[Any], bool]
) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each node of `tree` that has attributes for children, with its name and those children."""
    if may_change(tree):
        return
    structure: PyTreeDef
    children, structure = jax.tree.flatten_with_path(tree, lambda node: node is not tree)
    if treedef_is_leaf(structure):
        return
    if not isinstance(tree, MutableMapping | list | tuple):
        yield name, tree, [child for _, child in children]
    for path, child in children:
        if not isinstance(child, jax.core.Tracer):
            yield from _objects(name + keystr(path), child, may_change)


def _require_returned(
    name: str, tree: Any, before: Sequence[Any], result: Any, is_leaf: Callable[[Any], bool]
) -> None:
    after = jax.tree.leaves_with_path(tree, is_leaf)
    returned, remaining = set(map(id, jax.tree.leaves(result, is_leaf))), map(id, before)
    for path, leaf in after:
        if id(leaf) not in returned and id(leaf) not in remaining:  # which it consumes, in order
            raise _lost(f"changes {name}{keystr(path)}", name)
    if len(after) < len(before) and not (after and all(id(x) in returned for _, x in after)):
        raise _lost(f"removes a part of {name}", name)


@contextlib.contextmanager
def guard_static_leaves(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Raise if the block assigns to an object that is static only because it is not a pytree.

    Such an assignment would happen once, while tracing, and is undone.
    """
    watched = [
        (name + keystr(path), vars(node.value), dict(vars(node.value)))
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
    """Those of a `jit` function are its caches, which a call may fill."""
    if not is_static(node) or node.kind.__module__.startswith("jaxopt_fuse."):
        return False
    return isinstance(getattr(node.value, "__dict__", None), dict)


def _holds_tracer(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else [value]  # its keys may not sort
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(list(parts)))


def _lost(change: str, name: str) -> ValueError:
    return ValueError(
        f"The function {change} in place, and its caller would never see the change. Return the "
        "new value; or, if it is only meant for use inside the function, change a copy: "
        f"`jax.tree.map(lambda x: x, {name})`."
    )
