"""Makes sure that a buffer is donated only if nothing else in the call needs it."""

from collections.abc import Collection, Iterable
from typing import Any

import jax

from jaxopt_fuse._packing.buffers import copy_leaf, is_concrete
from jaxopt_fuse._step.call.signature import Arguments, Key


def separate(
    call: Arguments, donated: Collection[Key], skipped: Collection[Key], kept: Iterable[Any] = ()
) -> Arguments:
    """`call`, with a copy for each donated leaf whose buffer is also another's, or one of `kept`.

    The same object comes back if nothing needed copying. `skipped` arguments are not looked into.
    """
    if not donated:
        return call
    others = [tree for key, tree in call.items() if key not in donated and key not in skipped]
    taken = {address for leaf in (*jax.tree.leaves(others), *kept) for address in _addresses(leaf)}
    changed: dict[Key, Any] = {}
    for key, tree in call.items():
        if key in donated:
            leaves, treedef = jax.tree.flatten(tree)
            for index, leaf in enumerate(leaves):
                addresses = _addresses(leaf)
                if taken.isdisjoint(addresses):
                    taken.update(addresses)
                else:
                    leaves[index] = copy_leaf(leaf)
                    changed[key] = treedef, leaves
    if not changed:
        return call
    trees = {key: treedef.unflatten(leaves) for key, (treedef, leaves) in changed.items()}
    return call.map(trees.get)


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
