"""Copies that are donated in place of the caller's arrays."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._host.arguments import is_concrete
from jaxopt_fuse._packing.buffers import copy_leaf, needs_program_to_copy
from jaxopt_fuse._step.call.signature import Arguments, Key

# By then `device_put` has wasted about as much time as compiling a copy takes.
_COPIES_BEFORE_COMPILING = 10_000


class Copier:
    """Copies arrays with their types, placement and layout.

    `device_put` compiles nothing, but takes ten times as long for each array as a compiled program
    does. That matters only to a caller whose state is copied on every call.
    """

    def __init__(self) -> None:
        self._count = 0

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        self._count += len(arrays)
        if self._count > _COPIES_BEFORE_COMPILING:
            # A program commits all of its results or none, and may move them to the device.
            kinds = {(x.committed, x.sharding.memory_kind) for x in arrays}
            is_uniform = kinds in ({(True, "device")}, {(False, "device")})
            if is_uniform and not any(map(_own_format, arrays)):
                return _copy_compiled(arrays)
        return _copy(arrays)


_copy_compiled = jax.jit(lambda arrays: list(arrays))


def _copy(arrays: Sequence[Any]) -> list[Any]:
    if any(map(needs_program_to_copy, arrays)):
        return [copy_leaf(x) if needs_program_to_copy(x) else _copy([x])[0] for x in arrays]
    return jax.device_put(list(arrays), list(map(_own_format, arrays)), may_alias=False)


def _own_format(array: Any) -> Any:
    """The format of an array that is not row-major. Without it, JAX 0.10.2 scrambles a copy."""
    if array.ndim < 2 or not array.committed or (layout := array.format.layout) is None:
        return None
    return None if list(layout.major_to_minor) == sorted(layout.major_to_minor) else array.format


def shared(leaves: Sequence[Any], donated: Iterable[int], kept: Iterable[Any] = ()) -> list[int]:
    """The `donated` positions whose buffer another leaf needs too, or one of `kept`."""
    donated = sorted(donated)
    others = (leaves[index] for index in set(range(len(leaves))).difference(donated))
    taken = {address for leaf in (*others, *kept) for address in _addresses(leaf)}
    found = []
    for index in donated:
        addresses = _addresses(leaves[index])
        if not taken.isdisjoint(addresses):
            found.append(index)
        taken.update(addresses)
    return found


def separate(
    call: Arguments, donated: Collection[Key], skipped: Collection[Key], kept: Iterable[Any] = ()
) -> Arguments:
    """`call`, with a copy for each leaf of a `donated` argument whose buffer is `shared`.

    The same object comes back if nothing needed copying. `skipped` arguments are not looked into.
    """
    if not donated:
        return call
    trees = {key: tree for key, tree in call.items() if key not in skipped}
    keys = [key for key, tree in trees.items() for _ in jax.tree.leaves(tree)]
    treedef: PyTreeDef
    leaves, treedef = jax.tree.flatten(list(trees.values()))
    positions = shared(leaves, (index for index, key in enumerate(keys) if key in donated), kept)
    if not positions:
        return call
    for index, copy in zip(positions, _copy([leaves[i] for i in positions]), strict=True):
        leaves[index] = copy
    return call.map(dict(zip(trees, treedef.unflatten(leaves), strict=True)).get)


def is_spread(leaf: Any) -> bool:
    return is_concrete(leaf) and leaf.sharding.num_devices > 1


def _addresses(leaf: Any) -> list[int]:
    """Identity is not enough: `jax.device_put` can give a new array on the same buffer."""
    if not is_concrete(leaf) or leaf.is_deleted():
        return []
    if leaf.size == 0:  # its address may be null
        return [id(leaf)]
    if leaf.sharding.num_devices == 1:
        return [leaf.unsafe_buffer_pointer()]
    count = len(leaf.sharding.addressable_devices)
    return [leaf.addressable_data(index).unsafe_buffer_pointer() for index in range(count)]
