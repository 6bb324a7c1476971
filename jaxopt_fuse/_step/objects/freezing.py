"""Flax nnx objects into pytrees and back, with shared parts staying shared."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._packing.structure import ends, root
from jaxopt_fuse._step.call.shardings import is_none, is_rule
from jaxopt_fuse._step.call.static import Static, show_statics
from jaxopt_fuse._step.objects.frozen import Frozen, Outline, is_frozen, is_state
from jaxopt_fuse._step.objects.modes import Mode


def holds_objects(trees: Iterable[Any], mode: Mode | None = None) -> bool:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return False
    objects = nnx.Pytree, nnx.Variable
    ends = *objects, nnx.State, Frozen
    nodes = jax.tree.leaves(trees, is_leaf=lambda node: isinstance(node, ends))
    if mode is Mode.GRAPH and any(isinstance(node, jax.Ref) for node in nodes):
        return True
    return any(issubclass(kind, objects) for kind in set(map(type, nodes)))


class Freezer:
    """Freezes objects in turn. `holders` has the variables and bare arrays of each of `frozen`.

    In `Mode.GRAPH` a bare `jax.Ref` is an object too, as it is to flax, and so can be returned.
    """

    def __init__(self, context: Any, mode: Mode | None = None, *, are_new: bool = False) -> None:
        self._context = context
        self._mode = mode
        self._are_new = are_new
        self.frozen: list[Frozen] = []
        self.holders: list[Sequence[Any]] = []

    def tree(self, tree: Any, prefix: Any) -> Any:
        parts, treedef = _flatten(tree, is_whole)
        if not any(map(self._takes, parts)):
            return tree
        pairs = zip(parts, broadcast(prefix, tree), strict=True)
        return treedef.unflatten(self.one(x, rule) if self._takes(x) else x for x, rule in pairs)

    def one(self, node: Any, rule: Any) -> Frozen:
        graphdef, state = self._context.flatten(node)
        values = list(map(value_of, state.leaves))
        shardings = None
        if rule is not None:
            shardings = tuple(rule.map_prefix(*pair) if is_rule(rule) else rule for pair in state)
        outline = Outline(graphdef, tuple(state.paths), shardings, self._are_new)
        self.holders.append(state.leaves)
        self.frozen.append(Frozen(outline, values))
        return self.frozen[-1]

    def _takes(self, node: Any) -> bool:
        return _is_object(node) or (self._mode is Mode.GRAPH and isinstance(node, jax.Ref))


def value_of(holder: Any) -> Any:
    """What a variable holds. A bare array is its own value."""
    return holder.get_raw_value() if isinstance(holder, flax_nnx().Variable) else holder


def thaw(context: Any, tree: Any, wanted: Callable[[Any], bool] = is_frozen) -> Any:
    parts, treedef = _flatten(tree, is_frozen)
    if not any(map(wanted, parts)):
        return tree
    return treedef.unflatten(
        context.unflatten(x.outline.graphdef, list(x.values)) if wanted(x) else x for x in parts
    )


def freeze_new(result: Any, out_shardings: Any) -> Any:
    """The result of a function that took no objects, with any that it made frozen."""
    if not holds_objects([result]):
        return result
    with flax_nnx().split_context() as context:
        return Freezer(context, are_new=True).tree(result, out_shardings)


def holds_new(tree: Any) -> bool:
    return any(map(_is_new, jax.tree.leaves(tree, is_frozen)))


def hides_parts(result: PyTreeDef) -> bool:
    """Whether `reveal` has anything to do for a result of this structure."""
    has_statics = any(kind is Static for kind, _ in map(root, ends(result, Static)))
    objects = (data for kind, data in map(root, ends(result, Frozen)) if kind is Frozen)
    return has_statics or any(outline.is_new for outline in objects)


def reveal(result: Any) -> Any:
    """`result` as the user's function returned it: with its static leaves and new objects."""
    result = show_statics(result)
    if not holds_new(result):
        return result
    with flax_nnx().merge_context() as context:
        return thaw(context, result, _is_new)


def broadcast(prefix: Any, tree: Any) -> list[Any]:
    """The entry of `prefix` for each of `nodes(tree)`."""
    entries, treedef = _flatten(prefix, is_none)
    pairs = zip(entries, treedef.flatten_up_to(tree), strict=True)
    return [entry for entry, part in pairs for _ in nodes(part)]


def nodes(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_whole)


def is_whole(node: Any) -> bool:
    """Whether `node` counts as one leaf: an object, frozen or not, or an `nnx.State`."""
    return is_frozen(node) or _is_object(node) or is_state(node)


def flax_nnx() -> Any:
    """Whoever has made an nnx object has imported the module."""
    return sys.modules["flax.nnx"]


def _is_new(node: Any) -> bool:
    return is_frozen(node) and node.outline.is_new


def _is_object(node: Any) -> bool:
    nnx = flax_nnx()
    return isinstance(node, (nnx.Pytree, nnx.Variable))


def _flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], PyTreeDef]:
    return jax.tree.flatten(tree, is_leaf)
