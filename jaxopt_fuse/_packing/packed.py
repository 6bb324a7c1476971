"""`Packed`, the pytree of flat buffers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jaxopt_fuse._ir import may_be_partitioned
from jaxopt_fuse._packing import flat
from jaxopt_fuse._packing.buffers import copy_leaf, require_alive
from jaxopt_fuse._packing.layout import Layout

_join = jax.jit(flat.join, static_argnums=1)
_cut = jax.jit(flat.cut, static_argnums=1)


class Packed:
    """A pytree whose small leaves live in a few flat buffers. `pack` makes one.

    Its own leaves are those buffers, followed by the leaves that were left alone. Inside `jit` a
    function sees the plain tree instead. Outside, `packed.params` and `packed["params"]` give a
    copy of that part of the plain tree, and `unpack` gives all of it. It cannot be assigned to.

    >>> packed = jf.pack({"params": {"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}, "step": 0})
    >>> packed["params"]["w"].shape
    (2, 3)
    """

    __slots__ = ("__weakref__", "_arrays", "_layout")
    _arrays: tuple[Any, ...]
    _layout: Layout

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Packed cannot be built directly. Use jaxopt_fuse.pack(tree).")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        skeleton = _skeleton(self)
        part = getattr(skeleton, name)
        if getattr(part, "__self__", None) is skeleton:
            raise AttributeError(
                f"{name} is a method of the packed {type(skeleton).__name__}. Call it inside "
                f"jaxopt_fuse.jit, or as jaxopt_fuse.unpack(packed).{name}(...)."
            )
        return _fill(self, part)

    def __getitem__(self, key: Any) -> Any:
        return _fill(self, _skeleton(self)[key])

    def __contains__(self, key: Any) -> bool:
        return key in _skeleton(self)

    def __iter__(self) -> Any:
        return (_fill(self, part) for part in _skeleton(self))

    def __setattr__(self, name: Any, value: Any) -> None:
        raise TypeError(
            f"Cannot assign to {name!r} of a Packed. Change jaxopt_fuse.unpack(packed) and pack "
            "the result."
        )

    __setitem__ = __setattr__

    def _named_arrays(self) -> Iterable[tuple[Any, Any]]:
        """Each array, with the path of the first leaf that it holds."""
        layout = self._layout
        firsts = *(min(bucket.members) for bucket in layout.buckets), *layout.loose
        return zip((layout.paths[index] for index in firsts), self._arrays, strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (self._layout, self._arrays)

    def __repr__(self) -> str:
        layout = self._layout
        kind = (layout.treedef.node_data() or (jax.Array,))[0].__name__
        counts = len(layout.shapes), len(layout.buckets), len(layout.loose)
        return "Packed({}, leaves={}, buckets={}, loose={})".format(kind, *counts)


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def assemble(layout: Layout, arrays: Iterable[Any]) -> Packed:
    """The `Packed` that has these buckets and loose leaves."""
    packed = object.__new__(Packed)
    object.__setattr__(packed, "_layout", layout)
    object.__setattr__(packed, "_arrays", tuple(arrays))
    return packed


def pack_leaves(layout: Layout, leaves: Sequence[Any]) -> Packed:
    """Pack the leaves of a plain tree. The loose ones are shared, not copied."""
    buckets = [
        _join([leaves[member] for member in bucket.members], len(layout.batch(bucket, leaves)))
        for bucket in layout.buckets
    ]
    loose = [leaves[index] for index in layout.loose]
    return assemble(layout, [*map(_keep_replicated, buckets), *loose])


def _keep_replicated(bucket: Any) -> Any:
    """Stop XLA from partitioning a bucket, which would make each of its leaves a gather."""
    aval = jax.typeof(bucket)
    if not isinstance(bucket, jax.core.Tracer) or not may_be_partitioned(aval):
        return bucket
    return jax.lax.with_sharding_constraint(bucket, jax.NamedSharding(aval.sharding.mesh, jax.P()))


def plain_leaves(packed: Packed, wanted: Iterable[int] | None = None) -> list[Any]:
    """The leaves of the plain tree, or at least the `wanted` ones. The loose ones are shared."""
    layout = packed._layout
    needed = set(range(len(layout.shapes)) if wanted is None else wanted)
    leaves: dict[int, Any] = dict(
        zip(layout.loose, packed._arrays[len(layout.buckets) :], strict=True)
    )
    for bucket, array in zip(layout.buckets, packed._arrays, strict=False):
        if not needed.isdisjoint(bucket.members):
            leaves.update(zip(bucket.members, _cut(array, layout.shapes_of(bucket)), strict=True))
    return [leaves.get(index) for index in range(len(layout.shapes))]


def copied_leaves(packed: Packed, wanted: Iterable[int]) -> list[Any]:
    """The `wanted` leaves of the plain tree, sharing no buffer with `packed`."""
    wanted = list(wanted)
    leaves, loose = plain_leaves(packed, wanted), set(packed._layout.loose)
    return [copy_leaf(leaves[index]) if index in loose else leaves[index] for index in wanted]


class _Slot:
    """Stands for a leaf while we find out which part of the tree is asked for."""

    def __init__(self, index: int) -> None:
        self.index = index


def _skeleton(packed: Packed) -> Any:
    treedef = packed._layout.treedef
    return treedef.unflatten(map(_Slot, range(treedef.num_leaves)))


def _fill(packed: Packed, part: Any) -> Any:
    slots = [leaf.index for leaf in jax.tree.leaves(part) if isinstance(leaf, _Slot)]
    if not slots:
        return part
    require_alive(packed, "packed")
    leaves = iter(copied_leaves(packed, slots))
    return jax.tree.map(lambda leaf: next(leaves) if isinstance(leaf, _Slot) else leaf, part)


def _flatten_with_keys(packed: Packed) -> tuple[list[tuple[Any, Any]], Layout]:
    keys = map(jax.tree_util.DictKey, packed._layout.keys)
    return list(zip(keys, packed._arrays, strict=True)), packed._layout


def _flatten(packed: Packed) -> tuple[tuple[Any, ...], Layout]:
    return packed._arrays, packed._layout


jax.tree_util.register_pytree_with_keys(Packed, _flatten_with_keys, assemble, _flatten)
