"""Let `optax.tree_map_params` see the leaves of a fused state.

It calls `init` on an empty placeholder to learn where the parameter-shaped parts are, then maps
over whatever the state holds there. For a `Packed` that would be the buckets. That call of `init`
is the only word we get, and nothing it could return changes how the state is flattened. So `init`
finds the call on the stack, does its work on the plain state, and leaves it only the result to
copy. Replacing the function in optax instead would miss whoever had imported it already.
"""

import contextlib
import ctypes
import inspect
import math
import sys
from types import FrameType
from typing import Any

import jax
import optax
from jax.sharding import PartitionSpec, Sharding

from jaxopt_fuse._host.warn import warn_caller
from jaxopt_fuse._packing.api import holds_packed, open_tree, pack_tree
from jaxopt_fuse._packing.layout import Bucket, Layout
from jaxopt_fuse._packing.packed import Packed, assemble, is_packed, pack_leaves

_ARGUMENTS = {"initable", "f", "state", "rest", "transform_non_params", "is_leaf"}


class _DiffersByLeaf(Exception):
    """What a function returned for the leaves of a bucket cannot be said of the bucket."""


def serve_tree_map_params(params: Any) -> None:
    """If `params` is the placeholder of a `tree_map_params` over packed state, finish that call."""
    frame = None if jax.tree.leaves(params) else _find_call()
    if frame is None:
        return
    call = dict(frame.f_locals)
    if not call.keys() >= _ARGUMENTS:
        warn_caller(
            "This release of optax.tree_map_params sees the buckets of a fused state, not its "
            "leaves. Pass it jaxopt_fuse.unpack(state)."
        )
        return
    state = call["state"]
    if call["f"] is _keep or not holds_packed((state, call["rest"])):
        return
    mapped = optax.tree_map_params(
        call["initable"],
        call["f"],
        _open(state),
        *_open(call["rest"]),
        transform_non_params=call["transform_non_params"],
        is_leaf=call["is_leaf"],
    )
    if not is_packed(state):  # optax could not find its way in a state that is packed as a whole
        with contextlib.suppress(_DiffersByLeaf):
            mapped = jax.tree.map(_close, state, mapped, is_leaf=is_packed)
    _assign(frame, state=mapped, f=_keep, rest=(), transform_non_params=None, is_leaf=None)


def skip_gaps_in_tree_map_params(params: Any) -> None:
    """If `params` is the placeholder of such a call, have it pass over each `MaskedNode`.

    The further trees have a leaf in that place, so the call would fail.
    """
    frame = None if jax.tree.leaves(params) else _find_call()
    call = {} if frame is None else dict(frame.f_locals)
    if frame is not None and call.keys() >= _ARGUMENTS and call["rest"] and not call["is_leaf"]:
        _assign(frame, f=lambda x, *rest: x if _is_gap(x) else call["f"](x, *rest), is_leaf=_is_gap)


def _is_gap(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _keep(leaf: Any) -> Any:
    return leaf


def _find_call() -> FrameType | None:
    code = inspect.unwrap(optax.tree_map_params).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def _assign(frame: FrameType, **variables: Any) -> None:
    frame.f_locals.update(variables)
    if sys.version_info < (3, 13):  # before which `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _open(tree: Any) -> Any:
    return jax.tree.map(lambda x: _open_part(x) if is_packed(x) else x, tree, is_leaf=is_packed)


def _open_part(part: Packed) -> Any:
    """The plain tree of `part`, whose buckets may have been replaced by shapes or shardings."""
    layout = part._layout
    buckets = part._arrays[: len(layout.buckets)]
    if all(_is_array(held) or isinstance(held, jax.ShapeDtypeStruct) for held in buckets):
        return open_tree(part)
    leaves = dict(zip(layout.loose, part._arrays[len(buckets) :], strict=True))
    for bucket, held in zip(layout.buckets, buckets, strict=True):
        leaves.update(dict.fromkeys(bucket.members, held))
    return layout.treedef.unflatten(leaves[index] for index in range(len(leaves)))


def _close(model: Any, part: Any) -> Any:
    """`part`, packed if `model` is."""
    if not is_packed(model):
        return part
    layout, leaves = model._layout, jax.tree.leaves(part)
    if jax.tree.structure(part) != layout.treedef:
        raise _DiffersByLeaf
    if all(map(_is_array, leaves)):
        return pack_leaves(layout, leaves) if layout.misfit(leaves) is None else pack_tree(part)
    if not all(isinstance(x, jax.ShapeDtypeStruct) or _is_replicated(x) for x in leaves):
        raise _DiffersByLeaf
    buckets = [_for_bucket(layout, bucket, leaves) for bucket in layout.buckets]
    return assemble(layout, [*buckets, *(leaves[index] for index in layout.loose)])


def _for_bucket(layout: Layout, bucket: Bucket, leaves: list[Any]) -> Any:
    """The one shape or sharding that says of `bucket` what `leaves` say of its members."""
    size = sum(map(math.prod, layout.shapes_of(bucket)))

    def widen(member: int) -> Any:
        leaf = leaves[member]
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        is_whole = leaf.sharding is None or _is_replicated(leaf.sharding)
        if leaf.shape != layout.shapes[member] or not is_whole:
            raise _DiffersByLeaf
        return leaf.update(shape=(size,))

    first, *others = map(widen, bucket.members)
    if any(other != first for other in others):
        raise _DiffersByLeaf
    return first


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") or isinstance(leaf, jax.Array)


def _is_replicated(leaf: Any) -> bool:
    """Whether `leaf` is a sharding that suits an array of any shape."""
    spec = getattr(leaf, "spec", leaf)
    if isinstance(spec, PartitionSpec):
        return len(spec) == 0
    return isinstance(leaf, Sharding) and leaf.is_fully_replicated
