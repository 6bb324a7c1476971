"""Teaches `flax.serialization` and `jax.export` about `Packed`. Orbax needs only its keys."""

import base64
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxopt_fuse._packing.layout import FORMAT, Layout, restore_layout

Assemble = Callable[..., Any]  # of a layout and its arrays


@functools.cache
def register_with_flax(kind: type, assemble: Assemble) -> None:
    """Called when the first `Packed` is made, so that importing us does not import flax."""
    try:
        from flax import serialization
    except ImportError:
        return
    from_dict = functools.partial(_from_dict, assemble)
    serialization.register_serialization_state(kind, _to_dict, from_dict, override=True)


def register_with_export(kind: type, assemble: Assemble) -> None:
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jaxopt_fuse.Packed.{FORMAT}",
        serialize_auxdata=_layout_to_bytes,
        deserialize_auxdata=_layout_from_bytes,
        from_children=assemble,
    )


def _layout_to_bytes(layout: Layout) -> bytes:
    """JAX writes a tree's structure only as part of an export, so an empty one carries it.

    The plain tree's nodes then need the same registration as they would without packing.
    """
    skeleton = layout.treedef.unflatten([False] * len(layout.shapes))
    carrier = jax.export.export(jax.jit(lambda tree: None), platforms=["cpu"])(skeleton)
    buckets = [(bucket.dtype.name, bucket.members) for bucket in layout.buckets]
    structure = base64.b64encode(carrier.serialize()).decode()
    return json.dumps([structure, layout.shapes, buckets]).encode()


def _layout_from_bytes(data: bytes) -> Layout:
    structure, shapes, buckets = json.loads(data)
    carrier = jax.export.deserialize(bytearray(base64.b64decode(structure)))
    (skeleton,), _ = jax.tree.unflatten(carrier.in_tree, [False] * len(shapes))
    return restore_layout(jax.tree.structure(skeleton), shapes, buckets)


def _to_dict(packed: Any) -> dict[str, Any]:
    return dict(zip(packed._layout.keys, packed._arrays, strict=True))


def _from_dict(assemble: Assemble, target: Any, stored: Mapping[str, Any]) -> Any:
    layout, keys = target._layout, target._layout.keys
    stored = stored if isinstance(stored, Mapping) else {type(stored).__name__: stored}
    if set(stored) != set(keys):
        raise ValueError(
            "The checkpoint does not have the layout of the Packed it is restored into: it lacks "
            f"{sorted(set(keys) - set(stored))} and has {sorted(set(stored) - set(keys))} instead. "
            "A layer was renamed, added, removed or reshaped, a dtype, the sharding or "
            "max_leaf_size differs, or the checkpoint is not packed. Restore it into the tree it "
            "was saved from, and change the result of jaxopt_fuse.unpack."
        )
    for bucket, key in zip(layout.buckets, keys, strict=False):
        layout.require_whole(bucket, stored[key], "The checkpoint")
    return assemble(layout, [stored[key] for key in keys])
