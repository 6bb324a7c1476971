"""Which leaves share a buffer, in which order, and under which key.

A layout depends only on paths, shapes, dtypes, placement and `max_leaf_size`. It is part of the
stored format, which docs/packing.md describes.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import re
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxopt_fuse._ir import is_split, may_be_partitioned
from jaxopt_fuse._packing.buffers import placement_of
from jaxopt_fuse._packing.flat import MAX_OPERANDS
from jaxopt_fuse._packing.roles import find_roles
from jaxopt_fuse._packing.structure import LEAF, graft

Shape = tuple[int, ...]

FORMAT = 1
DEFAULT_MAX_LEAF_SIZE = 2**22

# Writing out a concatenation of small leaves costs less than one more buffer per call, so their
# buckets are bounded in elements only. Those of large leaves have to fuse, so also in members.
_SMALL_LEAF = 2**16
_SMALL_BUCKET = 2**22
_LARGE_BUCKET = 2**26

_ARRAYS = jax.Array | np.ndarray | jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Bucket:
    dtype: np.dtype
    members: tuple[int, ...]  # positions among the plain tree's leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Equal layouts are one object, so JAX compares them on each call in constant time."""

    treedef: PyTreeDef
    shapes: tuple[Shape, ...]
    buckets: tuple[Bucket, ...]

    @functools.cached_property
    def loose(self) -> tuple[int, ...]:
        """The positions of the leaves that stay as they are."""
        packed = {member for bucket in self.buckets for member in bucket.members}
        return tuple(index for index in range(len(self.shapes)) if index not in packed)

    @functools.cached_property
    def firsts(self) -> tuple[int, ...]:
        """For each bucket and then each loose leaf, the position of the first leaf it holds."""
        return *(min(bucket.members) for bucket in self.buckets), *self.loose

    @functools.cached_property
    def paths(self) -> tuple[Any, ...]:
        return tuple(path for path, _ in jax.tree.leaves_with_path(self.stand_in()))

    def stand_in(self) -> Any:
        """The plain tree, of zeros that take no memory. A constructor may look at their shapes."""
        shapes = ([n if isinstance(n, int) else 1 for n in shape] for shape in self.shapes)
        return self.treedef.unflatten(np.broadcast_to(np.float32(0), shape) for shape in shapes)

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        """A name for each bucket, then for each loose leaf, ending in a digest of its content."""
        names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in self.paths]

        def digest(members: Iterable[int]) -> str:
            lines = [f"{FORMAT}", *(f"{names[index]} {self.shapes[index]}" for index in members)]
            return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]

        return (
            *(f"{bucket.dtype.name}-{digest(bucket.members)}" for bucket in self.buckets),
            *(f"{re.sub(r'[^A-Za-z0-9]', '_', names[i])[-60:]}-{digest([i])}" for i in self.loose),
        )

    @functools.cached_property
    def has_optimizer_state(self) -> bool:
        """Whether the tree holds one of optax's states, whose fields optax finds by name."""
        parts = [self.treedef]
        for part in parts:
            parts += part.children()
        kinds = {(part.node_data() or (object,))[0] for part in parts}
        return any(x.__module__.startswith("optax.") and "State" in x.__name__ for x in kinds)

    def shapes_of(self, bucket: Bucket) -> tuple[Shape, ...]:
        return tuple(self.shapes[member] for member in bucket.members)

    def require_whole(self, bucket: Bucket, array: Any, owner: str) -> None:
        """Raise unless `array` has just the room for the members of `bucket`."""
        size = sum(map(math.prod, self.shapes_of(bucket)))
        if shape_of(array)[-1:] != (size,):
            held = f"shape {array.shape}" if hasattr(array, "shape") else f"{array!r:.40}"
            raise ValueError(
                f"{owner} has {held} in place of the flat buffer of {size} elements that holds "
                f"{jax.tree_util.keystr(self.paths[min(bucket.members)])} and "
                f"{len(bucket.members) - 1} more. If it was stored, restore an intact copy. To "
                "filter, replace or reshape leaves, work on jaxopt_fuse.unpack(tree) instead."
            )

    def batch(self, bucket: Bucket, leaves: Sequence[Any]) -> Shape:
        """The leading axes that `vmap` or `scan` has added to the members of `bucket`."""
        first = bucket.members[0]
        shape = shape_of(leaves[first])
        return shape[: max(len(shape) - len(self.shapes[first]), 0)]

    def misfit(self, leaves: Sequence[Any]) -> int | None:
        """The position of a leaf that this layout cannot hold, if there is one."""
        for index in self.loose:
            shape = self.shapes[index]
            if shape and shape_of(leaves[index])[-len(shape) :] != shape:
                return index
        for bucket in self.buckets:
            batch = self.batch(bucket, leaves)
            for member in bucket.members:
                leaf = leaves[member]
                actual = shape_of(leaf), getattr(leaf, "dtype", None)
                if actual != (batch + self.shapes[member], bucket.dtype) or is_split(
                    jax.typeof(leaf)
                ):
                    return member
        return None

    def refit(self, leaves: Sequence[Any]) -> Layout | None:
        """The layout nearest to this one that holds `leaves`, if they have kept their shapes.

        A bucket follows its members into another dtype, and is split if they no longer agree.
        """
        buckets: list[Bucket] = []
        for bucket in self.buckets:
            groups: dict[tuple[Any, Any], list[int]] = {}
            for member in bucket.members:
                if not _has_packable_dtype(leaf := leaves[member]):
                    return None
                groups.setdefault((leaf.dtype, jax.typeof(leaf).memory_space), []).append(member)
            buckets += (Bucket(key[0], tuple(x)) for key, x in groups.items() if len(x) > 1)
        layout = _intern(self.treedef, self.shapes, tuple(buckets))
        return layout if layout.misfit(leaves) is None else None

    def without(self, gaps: Collection[int]) -> Layout:
        """The layout of the tree that has None for the loose leaves at these positions."""
        positions = range(len(self.shapes))
        kept = {old: new for new, old in enumerate(x for x in positions if x not in gaps)}
        parts = (LEAF if index in kept else jax.tree.structure(None) for index in positions)
        return _intern(
            graft(self.treedef, lambda _: next(parts)),
            tuple(self.shapes[index] for index in kept),
            tuple(Bucket(x.dtype, tuple(map(kept.__getitem__, x.members))) for x in self.buckets),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.treedef, self.shapes, self.buckets)

    def __repr__(self) -> str:
        return f"Layout({len(self.shapes)} leaves as {', '.join(self.keys)})"


_layouts: weakref.WeakValueDictionary[Hashable, Layout] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _intern(treedef: PyTreeDef, shapes: tuple[Shape, ...], buckets: tuple[Bucket, ...]) -> Layout:
    with _lock:
        return _layouts.setdefault((treedef, shapes, buckets), Layout(treedef, shapes, buckets))


def shape_of(leaf: Any) -> Shape:
    return tuple(getattr(leaf, "shape", ()))


def make_layout(treedef: PyTreeDef, leaves: Sequence[Any], max_leaf_size: int) -> Layout:
    shapes = tuple(map(shape_of, leaves))
    buckets: list[Bucket] = []
    for role in find_roles(treedef, shapes):
        groups: dict[tuple[np.dtype, Hashable], list[int]] = {}
        for index in role:
            place = _placement(leaves[index]) if _can_pack(leaves[index], max_leaf_size) else None
            if place is not None:
                groups.setdefault((leaves[index].dtype, place), []).append(index)
        for (dtype, _), members in groups.items():
            buckets += (Bucket(dtype, group) for group in fill_buckets(members, shapes))
    return _intern(treedef, shapes, tuple(buckets))


def fill_buckets(members: Iterable[int], shapes: Sequence[Shape]) -> Iterator[tuple[int, ...]]:
    """Order the leaves at these positions, which share a role and a dtype, and cut them up."""
    sizes = {member: math.prod(shapes[member]) for member in members}
    # Vectors come first, so the usual weight-decay mask changes once. Leaves of one size are
    # neighbours, so their norms are the rows of one reduction.
    ordered = sorted(sizes, key=lambda member: (len(shapes[member]) > 1, sizes[member]))
    small = [member for member in ordered if sizes[member] <= _SMALL_LEAF]
    large = [member for member in ordered if sizes[member] > _SMALL_LEAF]
    for group, room, most in (small, _SMALL_BUCKET, None), (large, _LARGE_BUCKET, MAX_OPERANDS):
        filled: list[list[int]] = [[]]
        used = 0
        for member in group:
            if used + sizes[member] > room or len(filled[-1]) == most:
                filled.append([])
                used = 0
            filled[-1].append(member)
            used += sizes[member]
        yield from (tuple(bucket) for bucket in filled if len(bucket) > 1)


def _can_pack(leaf: Any, max_leaf_size: int) -> bool:
    """Whether `leaf` would come out of a bucket just as it went in."""
    return (
        _has_packable_dtype(leaf)
        and all(isinstance(length, int) for length in leaf.shape)
        and 0 < leaf.size <= max_leaf_size
        and not jax.typeof(leaf).weak_type
    )


def _has_packable_dtype(leaf: Any) -> bool:
    if not isinstance(leaf, _ARRAYS) or not isinstance(leaf.dtype, np.dtype):
        return False
    return (
        (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
        and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
        and jax.dtypes.itemsize_bits(leaf.dtype) >= 8
    )


def _placement(leaf: Any) -> Hashable | None:
    """What the members of a bucket must share, or None for a leaf that may be partitioned."""
    if isinstance(leaf, jax.core.Tracer):
        aval = jax.typeof(leaf)
        if is_split(aval) or may_be_partitioned(aval):
            return None
        return aval.manual_axis_type, aval.memory_space
    sharding = placement_of(leaf)
    if sharding is None:
        return "default"
    mesh = getattr(sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):  # as `jax.eval_shape` gives, with no devices
        return None if is_split(jax.typeof(leaf)) else (mesh, jax.typeof(leaf).memory_space)
    if not sharding.is_fully_replicated:
        return None
    memory = sharding.memory_kind, jax.typeof(leaf).memory_space
    return mesh, frozenset(sharding.device_set), memory


def restore_layout(treedef: PyTreeDef, shapes: Iterable[Any], buckets: Iterable[Any]) -> Layout:
    """The layout with these lists for shapes, and these pairs of a dtype's name and members."""
    made = tuple(Bucket(jnp.dtype(dtype), tuple(members)) for dtype, members in buckets)
    return _intern(treedef, tuple(map(tuple, shapes)), made)
