"""`pack`, `unpack` and `snapshot`."""

import numbers
from typing import Any, TypeVar

import jax

from jaxopt_fuse._packing.buffers import as_shape, copy_leaf, require_alive, require_untied
from jaxopt_fuse._packing.edits import as_members
from jaxopt_fuse._packing.layout import DEFAULT_MAX_LEAF_SIZE, make_layout
from jaxopt_fuse._packing.mismatch import require_same_structure
from jaxopt_fuse._packing.packed import (
    Packed,
    assemble,
    copied_leaves,
    is_packed,
    open_tree,
    pack_leaves,
    warn_of_lost_writes,
)
from jaxopt_fuse._packing.structure import flatten_with_nodes, graft, root

Tree = TypeVar("Tree")


def pack(tree: Any, *, max_leaf_size: int = DEFAULT_MAX_LEAF_SIZE, like: Any = None) -> Any:
    """Copy the small leaves of `tree` into a few flat buffers.

    A step under `jit` still sees the plain tree, but it is handed a few buffers instead of
    hundreds, and updates each with one kernel. Leaves that are large, empty, weakly typed,
    partitioned over devices, PRNG keys or not arrays keep a place of their own.

    Args:
      tree: Any pytree. It stays valid, and shares no buffer with the result. Leaves that are
        `jax.ShapeDtypeStruct`s are laid out as their arrays would be.
      max_leaf_size: Leaves with more elements than this are left alone.
      like: A tree of the same structure, packed wholly or in parts, whose layout is to be used.
        `pack(state, like=fuse(tx).init(params))` turns the state of `tx` into that of `fuse(tx)`.

    Returns:
      A `Packed`; with `like`, a tree that is packed where `like` is.

    Raises:
      ValueError: If `max_leaf_size` is negative, or `tree` does not fit `like`.

    >>> state = {"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}
    >>> [leaf.shape for leaf in jax.tree.leaves(jf.pack(state))]
    [(9,)]
    """
    if isinstance(max_leaf_size, bool) or not isinstance(max_leaf_size, numbers.Integral):
        raise TypeError(f"max_leaf_size must be a whole number of elements; got {max_leaf_size!r}.")
    if max_leaf_size < 0:
        raise ValueError(f"max_leaf_size must be 0 or more; got {max_leaf_size}.")
    require_alive(tree, "tree")
    require_untied(tree, "pack")
    plain = open_tree(tree)
    packed = pack_tree(plain, max_leaf_size) if like is None else pack_like(plain, like)
    shared = {id(leaf) for leaf in jax.tree.leaves(tree)}
    return jax.tree.map(lambda leaf: copy_leaf(leaf) if id(leaf) in shared else leaf, packed)


def unpack(tree: Any) -> Any:
    """Replace every `Packed` in `tree` by a copy of its plain tree. All else passes through.

    >>> jf.unpack(jf.pack({"w": jnp.ones(2), "b": jnp.zeros(1)}))
    {'b': Array([0.], dtype=float32), 'w': Array([1., 1.], dtype=float32)}
    """

    def copy_out(path: Any, node: Any) -> Any:
        if not is_packed(node):
            return node
        require_alive(node, f"tree{jax.tree_util.keystr(path)}")
        warn_of_lost_writes(node)
        treedef = node._layout.treedef
        return treedef.unflatten(copied_leaves(node, range(treedef.num_leaves)))

    if not holds_packed(tree):
        return tree
    return jax.tree.map_with_path(copy_out, tree, is_leaf=is_packed)


def snapshot(tree: Tree) -> Tree:
    """A copy of `tree`, packed or plain, that a later donation of `tree` cannot delete.

    The copy stays on the device, and making it does not wait for the device.

    >>> best = jf.snapshot({"w": jnp.ones(2)})
    """
    require_alive(tree, "tree")
    require_untied(tree, "snapshot")
    return jax.tree.map(copy_leaf, tree)


def holds_packed(tree: Any) -> bool:
    return any(map(is_packed, jax.tree.leaves(tree, is_leaf=is_packed)))


def close_gaps(tree: Any) -> Any:
    """`tree`, where a `Packed` counts no None among its leaves; the same object if none did.

    `equinox.filter` puts None in the place of a loose leaf, so the plain tree has one leaf fewer.
    """
    nodes = flatten_with_nodes(tree)[2]
    if Packed not in map(type, nodes) or not any(map(_gaps, nodes)):
        return tree

    def close(node: Any) -> Any:
        if not (gaps := _gaps(node)):
            return node
        count = len(node._layout.buckets)
        loose = [leaf for leaf in node._arrays[count:] if leaf is not None]
        return assemble(node._layout.without(gaps), [*node._arrays[:count], *loose])

    return jax.tree.map(close, tree, is_leaf=is_packed)


def _gaps(node: Any) -> set[int]:
    if not is_packed(node):
        return set()
    pairs = zip(node._layout.loose, node._arrays[len(node._layout.buckets) :], strict=True)
    return {index for index, leaf in pairs if leaf is None}


def pack_tree(plain: Any, max_leaf_size: int = DEFAULT_MAX_LEAF_SIZE) -> Packed:
    """`pack` without copies, of a tree that holds no `Packed`."""
    leaves, treedef = jax.tree.flatten(plain)
    return pack_leaves(make_layout(treedef, leaves, max_leaf_size), leaves)


def pack_like(plain: Any, like: Any, name: str = "tree") -> Any:
    """`plain`, packed where and as `like` is."""
    model = "like" if name == "tree" else "the packed state"
    require_same_structure(plain, plain_structure(like), name, model)

    def pack_node(path: Any, model: Any, part: Any) -> Any:
        if not is_packed(model):
            return part
        layout = model._layout
        leaves = as_members(layout, jax.tree.leaves(part))
        index = layout.misfit(leaves)
        if index is not None:
            where = jax.tree_util.keystr((*path, *layout.paths[index]))
            held = next((b.dtype.name for b in layout.buckets if index in b.members), "shape ")
            raise ValueError(
                f"{name}{where} is {jax.typeof(leaves[index]).str_short()}, but its place in the "
                f"packed layout holds {held}{list(layout.shapes[index])}. Give it that type, or "
                "pack the tree anew."
            )
        return pack_leaves(layout, leaves)

    return jax.tree.map_with_path(pack_node, like, plain, is_leaf=is_packed)


def plain_structure(tree: Any) -> jax.tree_util.PyTreeDef:
    """The structure that `tree` has when it is unpacked."""

    def plain(part: jax.tree_util.PyTreeDef) -> jax.tree_util.PyTreeDef:
        kind, layout = root(part)
        return layout.treedef if kind is Packed else part

    return graft(jax.tree.structure(tree), plain, Packed)


def unpacked_shapes(tree: Any) -> Any:
    """`tree` unpacked, with shapes for the leaves of its buckets, so that it needs no memory."""

    def without_buckets(node: Any) -> Any:
        if not is_packed(node):
            return node
        count, arrays = len(node._layout.buckets), node._arrays
        return assemble(node._layout, [*map(as_shape, arrays[:count]), *arrays[count:]])

    return open_tree(jax.tree.map(without_buckets, tree, is_leaf=is_packed))
