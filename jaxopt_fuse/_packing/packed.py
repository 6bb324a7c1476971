"""`Packed`, the pytree of flat buffers."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxopt_fuse._host.warn import is_called_by, package_of, warn_caller
from jaxopt_fuse._ir import may_be_partitioned
from jaxopt_fuse._packing import flat, serialization
from jaxopt_fuse._packing.buffers import copy_leaf, in_own_memory, require_alive, reshaped
from jaxopt_fuse._packing.cutting import cut_out
from jaxopt_fuse._packing.edits import Copy, as_members, replace_parts
from jaxopt_fuse._packing.layout import DEFAULT_MAX_LEAF_SIZE, Layout, make_layout
from jaxopt_fuse._packing.structure import root

_join = jax.jit(flat.join, static_argnums=1)

_FIX = (
    "a Packed shows its flat buffers, not its fields: pass jaxopt_fuse.unpack(tree), or make the "
    "call under jaxopt_fuse.jit. jaxopt_fuse.pack(changed, like=tree) packs a result again"
)


class _NamesTheFix(type):
    def __repr__(cls) -> str:
        """JAX quotes the classes of two trees that don't match."""
        is_in_an_error = package_of(sys._getframe(1)) == "jax"
        return f"{super().__repr__()} ({_FIX})" if is_in_an_error else super().__repr__()


class Packed(metaclass=_NamesTheFix):
    """A pytree whose small leaves live in a few flat buffers. `pack` makes one.

    Its own leaves are those buffers, followed by the leaves that were left alone. Inside `jit` a
    function sees the plain tree instead. Outside, `packed.params` and `packed["params"]` give a
    copy of that part of the plain tree, and `unpack` gives all of it. It cannot be assigned to:
    use `replace`, or a method of the plain tree such as a `TrainState`'s `apply_gradients`.

    >>> packed = jf.pack({"params": {"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}, "step": 0})
    >>> packed["params"]["w"].shape
    (2, 3)
    """

    __slots__ = ("__weakref__", "_arrays", "_copies", "_layout")
    _arrays: tuple[Any, ...]
    _copies: Sequence[Copy]
    _layout: Layout

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Packed cannot be built directly. Use jaxopt_fuse.pack(tree).")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_asdict", "_replace"):  # a named tuple's
            raise AttributeError(name)
        if name == "inference" and is_called_by("equinox"):
            _warn_of_hidden_flags(self._layout)
        kind, _ = root(self._layout.treedef)
        if isinstance(getattr(kind, name, None), property | functools.cached_property):
            return _lend(self, f"packed.{name}", lambda: getattr(_copied(self), name))
        skeleton = _skeleton(self)
        part = getattr(skeleton, name)
        if getattr(part, "__self__", None) is skeleton:
            return functools.partial(_call_method, self, name)
        return _hand_out(self, f"packed.{name}", part)

    def __getitem__(self, key: Any) -> Any:
        return _hand_out(self, f"packed[{key!r}]", _skeleton(self)[key])

    def __contains__(self, key: Any) -> bool:
        return key in _skeleton(self)

    def __len__(self) -> int:
        return len(_skeleton(self))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        return (_hand_out(self, f"packed[{i}]", part) for i, part in enumerate(_skeleton(self)))

    def replace(self, /, **parts: Any) -> Packed:
        """A `Packed` with these fields or keys replaced. It shares no buffer with this one.

        The layout is kept if the new parts fit it, so a step is not compiled again.

        Raises:
          ValueError: If the packed tree has no field or key of such a name.

        >>> packed = jf.pack({"rate": jnp.float32(0.5), "w": jnp.ones(2)})
        >>> packed.replace(rate=0.25)["rate"]
        Array(0.25, dtype=float32)
        """
        for name, part in parts.items():
            require_alive(part, name)
        given = set(map(id, jax.tree.leaves(parts)))
        unused = [x for x in self._copies if given.isdisjoint(map(id, jax.tree.leaves(x.tree)))]
        object.__setattr__(self, "_copies", unused)
        return _pack_again(self, replace_parts(_unpacked(self), open_tree(parts)))

    def __setattr__(self, name: Any, value: Any) -> None:
        raise TypeError(
            f"Cannot assign to {name!r} of a Packed. Use packed.replace(**parts), or change "
            "jaxopt_fuse.unpack(packed) and pack the result."
        )

    __setitem__ = __setattr__

    def _named_arrays(self) -> Iterable[tuple[Any, Any]]:
        """Each array, with the path of the first leaf that it holds."""
        layout = self._layout
        return zip((layout.paths[index] for index in layout.firsts), self._arrays, strict=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (self._layout, self._arrays)

    def __repr__(self) -> str:
        layout = self._layout
        kind = (layout.treedef.node_data() or (jax.Array,))[0].__name__
        counts = len(layout.shapes), len(layout.buckets), len(layout.loose)
        text = "Packed({}, leaves={}, buckets={}, loose={})".format(kind, *counts)
        return f"{text} ({_FIX})" if is_called_by("optax") else text  # in an error


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def assemble(layout: Layout, arrays: Iterable[Any]) -> Packed:
    """The `Packed` that has these buckets and loose leaves. Pickles name this function."""
    serialization.register_with_flax(Packed, _unflatten)
    return _unflatten(layout, arrays)


def _unflatten(layout: Layout, arrays: Iterable[Any]) -> Packed:
    packed = object.__new__(Packed)
    object.__setattr__(packed, "_layout", layout)
    object.__setattr__(packed, "_arrays", tuple(arrays))
    object.__setattr__(packed, "_copies", ())
    return packed


def pack_leaves(layout: Layout, leaves: Sequence[Any]) -> Packed:
    """Pack the leaves of a plain tree. The loose ones are shared, not copied."""
    buckets = []
    for bucket in layout.buckets:
        members = [leaves[member] for member in bucket.members]
        batch = layout.batch(bucket, leaves)
        if shapes := [x for x in members if isinstance(x, jax.ShapeDtypeStruct)]:
            size = sum(map(math.prod, layout.shapes_of(bucket)))
            buckets.append(reshaped(shapes[0], (*batch, size)))
        else:
            buckets.append(in_own_memory(functools.partial(_join, kept=len(batch)), members))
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
            layout.require_whole(bucket, array, "The Packed")
            pieces = cut_out(array, layout.shapes_of(bucket))
            leaves.update(zip(bucket.members, pieces, strict=True))
    return [leaves.get(index) for index in range(len(layout.shapes))]


def open_tree(tree: Any) -> Any:
    """`unpack` without copies, for use while tracing."""

    def open_node(node: Any) -> Any:
        return node._layout.treedef.unflatten(plain_leaves(node)) if is_packed(node) else node

    return jax.tree.map(open_node, tree, is_leaf=is_packed)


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
    """The plain tree, of `_Slot`s; or a copy of it, if one of its classes takes only arrays."""
    treedef = packed._layout.treedef
    slots = list(map(_Slot, range(treedef.num_leaves)))
    with contextlib.suppress(Exception):  # from the user's constructor
        skeleton = treedef.unflatten(slots)
        if list(map(id, jax.tree.leaves(skeleton))) == list(map(id, slots)):
            return skeleton
    return _copied(packed)


def _copied(packed: Packed) -> Any:
    require_alive(packed, "packed")
    treedef = packed._layout.treedef
    return treedef.unflatten(copied_leaves(packed, range(treedef.num_leaves)))


def _fill(packed: Packed, part: Any) -> Any:
    slots = [leaf.index for leaf in jax.tree.leaves(part) if isinstance(leaf, _Slot)]
    if not slots:
        return part
    require_alive(packed, "packed")
    leaves = iter(copied_leaves(packed, slots))
    return jax.tree.map(lambda leaf: next(leaves) if isinstance(leaf, _Slot) else leaf, part)


def _hand_out(packed: Packed, name: str, part: Any) -> Any:
    """A copy of `part`. A container is remembered until `packed` is next used as a whole."""
    structure: Any = jax.tree.structure(part)
    if structure.num_nodes == 1 or not any(isinstance(x, _Slot) for x in jax.tree.leaves(part)):
        return _fill(packed, part)
    return _lend(packed, name, lambda: _fill(packed, part))


def _lend(packed: Packed, name: str, make: Callable[[], Any]) -> Any:
    object.__setattr__(packed, "_copies", [copy for copy in packed._copies if copy.matters()])
    copy = Copy(name, make)
    object.__setattr__(packed, "_copies", [*packed._copies, copy])
    return copy.tree


def warn_of_lost_writes(packed: Packed) -> None:
    copies = packed._copies
    object.__setattr__(packed, "_copies", ())
    if edit := next(filter(None, map(Copy.edit, copies)), None):
        warn_caller(
            f"{edit} was written to, but a part of a Packed is a copy, so the Packed still holds "
            "the old value. Change the part, and pass it to packed.replace(name=part). For a "
            "copy that is yours to change, use jaxopt_fuse.unpack(packed)."
        )


def _warn_of_hidden_flags(layout: Layout) -> None:
    """`equinox.nn.inference_mode` asks each node for its flag, and would find none inside."""
    if any(jax.tree_util.GetAttrKey("inference") in path for path in layout.paths):
        warn_caller(f"equinox cannot set this model's inference flags, since {_FIX}.")


def _unpacked(packed: Packed) -> Any:
    require_alive(packed, "packed")
    return packed._layout.treedef.unflatten(plain_leaves(packed))


def _pack_again(packed: Packed, plain: Any) -> Packed:
    """`plain`, a changed version of `packed`, in buffers of its own and laid out as it can be."""
    leaves, treedef = jax.tree.flatten(plain)
    old, layout = packed._layout, None
    if treedef == old.treedef:
        leaves = as_members(old, leaves)
        layout = old.refit(leaves)
    layout = layout or make_layout(treedef, leaves, DEFAULT_MAX_LEAF_SIZE)
    for index in layout.loose:
        leaves[index] = copy_leaf(leaves[index])
    return pack_leaves(layout, leaves)


def _call_method(packed: Packed, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of the plain tree. What it returns of that tree's own class is packed."""
    copy = Copy("packed", lambda: _fill(packed, _skeleton(packed)))
    kind = type(copy.tree)
    result = getattr(copy.tree, name)(*open_tree(args), **open_tree(kwargs))
    if edit := copy.edit():
        raise TypeError(
            f"{name} changes {edit} in place, which a Packed cannot be. Use "
            "packed.replace(**parts), or call it on jaxopt_fuse.unpack(packed) and pack that."
        )

    def pack_if_own(part: Any) -> Any:
        is_own = type(part) is kind and kind not in (dict, list, tuple)
        return _pack_again(packed, part) if is_own else part

    return tuple(map(pack_if_own, result)) if type(result) is tuple else pack_if_own(result)


def _flatten_with_keys(packed: Packed) -> tuple[list[tuple[Any, Any]], Layout]:
    arrays, layout = _flatten(packed)
    if layout.has_optimizer_state and is_called_by("optax"):
        warn_caller(f"optax cannot search this state, since {_FIX}.")
    return list(zip(map(jax.tree_util.DictKey, layout.keys), arrays, strict=True)), layout


def _flatten(packed: Packed) -> tuple[tuple[Any, ...], Layout]:
    if packed._copies:
        warn_of_lost_writes(packed)
    return packed._arrays, packed._layout


jax.tree_util.register_pytree_with_keys(Packed, _flatten_with_keys, _unflatten, _flatten)
serialization.register_with_export(Packed, assemble)
