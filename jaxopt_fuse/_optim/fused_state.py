"""The state of `fuse(tx)`: that of `tx`, with each parameter-shaped part packed."""

from typing import Any

import jax
from jax.tree_util import PyTreeDef, keystr, treedef_is_leaf

from jaxopt_fuse._host.arguments import MismatchError
from jaxopt_fuse._packing.api import open_tree, pack_tree
from jaxopt_fuse._packing.buffers import copy_leaf
from jaxopt_fuse._packing.layout import Layout, shape_of
from jaxopt_fuse._packing.mismatch import require_same_structure
from jaxopt_fuse._packing.packed import is_packed, pack_leaves


def pack_state(state: Any, params: Any) -> Any:
    structure = jax.tree.structure(params)
    if treedef_is_leaf(structure):
        return state

    def is_part(node: Any) -> bool:
        return type(node) is type(params) and _is_shaped_like(node, structure)

    given = set(map(id, jax.tree.leaves(params)))

    def pack_part(part: Any) -> Any:
        """A step consumes a `Packed`, so it must not hold the caller's own parameters."""
        return jax.tree.map(lambda x: copy_leaf(x) if id(x) in given else x, pack_tree(part))

    return jax.tree.map(lambda x: pack_part(x) if is_part(x) else x, state, is_leaf=is_part)


def _is_shaped_like(node: Any, params: PyTreeDef) -> bool:
    """Whether `node` has an array for each parameter, or a gap where a mask leaves one out."""
    try:
        pieces: list[Any] = [jax.tree.structure(piece) for piece in params.flatten_up_to(node)]
    except (TypeError, ValueError):
        return False
    return all(map(treedef_is_leaf, pieces)) and any(piece.num_leaves for piece in pieces)


def open_state(state: Any, gradients: Any) -> Any:
    """The plain state, after checking that it was made for `gradients`."""
    if is_packed(state):  # packed as a whole, so its parts are not marked
        return open_tree(state)
    structure: Any = jax.tree.structure(gradients)

    def open_part(node: Any) -> Any:
        if not is_packed(node):
            return node
        part = open_tree(node)
        if type(part) is not type(gradients) or _is_shaped_like(part, structure):
            return part
        # A framework may hand `init` parameters in wrappers that it strips for `update`.
        try:
            return structure.unflatten(map(_unwrapped, structure.flatten_up_to(part)))
        except (TypeError, ValueError):
            require_same_structure(gradients, node._layout.treedef, "updates")
            raise

    return jax.tree.map(open_part, state, is_leaf=is_packed)


def _unwrapped(piece: Any) -> Any:
    structure: Any = jax.tree.structure(piece)
    while len(structure.children()) == 1:
        (structure,) = structure.children()
    if not treedef_is_leaf(structure):
        raise ValueError("a part of the state has several arrays for one gradient")
    return structure.unflatten(jax.tree.leaves(piece))


def repack_state(new: Any, old: Any) -> Any:
    """`new`, packed as `old` is."""

    def repack(model: Any, part: Any) -> Any:
        if not is_packed(model):
            return part
        layout, leaves = model._layout, jax.tree.leaves(part)
        if len(leaves) == len(layout.shapes):
            _require_shapes_kept(layout, leaves)
            if layout.misfit(leaves) is None:
                return pack_leaves(layout, leaves)
        return pack_tree(part)  # `tx` changed a dtype, as it does when gradients are wider

    return jax.tree.map(repack, old, new, is_leaf=is_packed)


def _require_shapes_kept(layout: Layout, leaves: list[Any]) -> None:
    for path, leaf, shape in zip(layout.paths, leaves, layout.shapes, strict=True):
        if shape_of(leaf) != shape:
            raise _mismatch(path, shape_of(leaf), shape)


def require_no_growth(gradients: Any, updates: Any) -> None:
    """Raise if a gradient was too small for its state, and was quietly broadcast."""
    structure: Any = jax.tree.structure(gradients)
    if structure == jax.tree.structure(updates):
        pairs = zip(jax.tree.leaves_with_path(gradients), jax.tree.leaves(updates), strict=True)
        for (path, gradient), update in pairs:
            if getattr(update, "size", 1) > getattr(gradient, "size", 1):
                raise _mismatch(path, shape_of(gradient), shape_of(update))


def require_same_shapes(gradients: Any, state: Any) -> None:
    """After `tx` failed: raise if the state agrees on a shape that the gradient does not have."""
    held: dict[Any, list[tuple[int, ...]]] = {}
    for part in filter(is_packed, jax.tree.leaves(state, is_leaf=is_packed)):
        for path, shape in zip(part._layout.paths, part._layout.shapes, strict=True):
            held.setdefault(path, []).append(shape)
    for path, gradient in jax.tree.leaves_with_path(gradients):
        shapes = held.get(path, [])
        if len(set(shapes)) == 1 and shapes[0] and shapes[0] != shape_of(gradient):
            raise _mismatch(path, shape_of(gradient), shapes[0])


def _mismatch(path: Any, given: tuple[int, ...], expected: tuple[int, ...]) -> MismatchError:
    return MismatchError(
        f"updates{keystr(path)} has shape {given}, but the optimizer's state was made for "
        f"{expected}. After a change to the model, initialise the state again."
    )
