"""`in_shardings` and `out_shardings` describe the user's trees. `jax.jit` is given other ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.tree_util import PyTreeDef, keystr, treedef_is_leaf

from jaxopt_fuse._packing.layout import Layout
from jaxopt_fuse._packing.packed import Packed, assemble, is_packed
from jaxopt_fuse._packing.structure import root, shell, up_to
from jaxopt_fuse._step.call.static import Static
from jaxopt_fuse._step.objects.frozen import Frozen, is_frozen


class AsArguments:
    """Stands for the shardings that nnx objects had as arguments."""


@dataclasses.dataclass(frozen=True)
class Shardings:
    """A tree of shardings, flat so that it can be hashed."""

    leaves: tuple[Any, ...]
    treedef: PyTreeDef

    @property
    def tree(self) -> Any:
        return self.treedef.unflatten(self.leaves)


def is_none(node: Any) -> bool:
    return node is None


def is_rule(node: Any) -> bool:
    """Whether `node` chooses a sharding for each variable, as `nnx.StateSharding` does."""
    return hasattr(node, "map_prefix")


def sharding_of(option: Any) -> Any:
    """One leaf of a sharding option, without the layout that a `Format` adds."""
    return option.sharding if isinstance(option, Format) else option


def replicated(sharding: Any) -> Any:
    """A whole copy in the memory of each of the devices of `sharding`."""
    sharding = sharding.with_memory_kind("device")
    return sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding


def without_rules(prefix: Any) -> Any:
    """`prefix` as `jax.jit` can check it before any tree is known."""
    return jax.tree.map(lambda x: None if is_rule(x) or x is AsArguments else x, prefix)


def fit(prefix: Any, structure: PyTreeDef, name: str) -> Shardings:
    """The option `name`, for a tree with packed parts, hidden static leaves or frozen objects."""
    leaves, treedef = jax.tree.flatten(_fit(prefix, structure, name), is_leaf=is_none)
    return Shardings(tuple(leaves), treedef)


def _fit(prefix: Any, structure: PyTreeDef, name: str) -> Any:
    kind, data = root(structure)
    if kind is Static:
        return None
    if is_rule(prefix) or prefix is AsArguments:
        skeleton = structure.unflatten([0] * structure.num_leaves)
        return jax.tree.map(_own_shardings, skeleton, is_leaf=is_frozen)
    parts, node = _children(prefix)
    if treedef_is_leaf(node):
        return prefix
    if kind is Packed and not is_packed(prefix):
        return _fit_packed(prefix, data, name)
    if node != shell(structure):
        return prefix  # for `jax.jit` to explain
    return node.unflatten(
        _fit(part, subtree, name + keystr(path))
        for (path, part), subtree in zip(parts, structure.children(), strict=True)
    )


def broadcast(prefix: Any, structure: PyTreeDef) -> tuple[Any, ...]:
    """The entry of `prefix` for each leaf of `structure`. Raises ValueError if it is no prefix."""
    treedef: PyTreeDef
    entries, treedef = jax.tree.flatten(prefix, is_none)
    pairs = zip(entries, up_to(treedef, structure), strict=True)
    return tuple(entry for entry, part in pairs for _ in range(part.num_leaves))


def _children(tree: Any) -> tuple[list[tuple[Any, Any]], PyTreeDef]:
    return jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)


def _own_shardings(node: Any) -> Frozen | None:
    if is_frozen(node) and node.outline.shardings is not None:
        return Frozen(node.outline, node.outline.shardings)
    return None


def _fit_packed(prefix: Any, layout: Layout, name: str) -> Any:
    try:
        each = broadcast(prefix, layout.treedef)
    except ValueError as error:
        raise ValueError(f"{name} must be a tree prefix of the plain tree: {error}") from None
    buckets = [_for_bucket(each, bucket.members, layout, name) for bucket in layout.buckets]
    loose = [None if callable(each[index]) else each[index] for index in layout.loose]
    return assemble(layout, [*buckets, *loose])


def _for_bucket(each: Sequence[Any], members: Sequence[int], layout: Layout, name: str) -> Any:
    chosen = None
    for member in members:
        sharding = sharding_of(each[member])  # a member has no layout of its own
        if sharding is None:
            continue
        is_spec = isinstance(sharding, jax.P)
        spec = sharding if is_spec else getattr(sharding, "spec", jax.P())
        if spec.reduced or spec.unreduced:
            raise ValueError(
                f"{name}{keystr(layout.paths[member])} makes a packed leaf reduced or unreduced, "
                "which its bucket can't be. Pass that leaf outside the packed tree."
            )
        if any(spec) if is_spec else not sharding.is_fully_replicated:
            raise ValueError(
                f"{name}{keystr(layout.paths[member])} partitions a leaf that is packed, and only "
                "replicated leaves can be. Place the tree with jax.device_put before "
                "jaxopt_fuse.pack, which then leaves the partitioned leaves alone."
            )
        chosen = jax.P() if is_spec else sharding
    return chosen.update(spec=jax.P()) if isinstance(chosen, jax.NamedSharding) else chosen
