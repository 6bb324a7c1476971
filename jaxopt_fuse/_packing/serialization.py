"""Teaches `flax.serialization` about `Packed`. Orbax needs only its pytree keys."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxopt_fuse._packing.packed import Packed, assemble


@functools.cache
def register_with_flax() -> None:
    """Called on the first packing, so that importing us does not import flax."""
    try:
        from flax import serialization
    except ImportError:
        return
    serialization.register_serialization_state(Packed, _to_dict, _from_dict, override=True)


def _to_dict(packed: Packed) -> dict[str, Any]:
    return dict(zip(packed._layout.keys, packed._arrays, strict=True))


def _from_dict(target: Packed, stored: Mapping[str, Any]) -> Packed:
    keys = target._layout.keys
    if set(stored) != set(keys):
        raise ValueError(
            "The checkpoint does not have the layout of the Packed it is restored into: it lacks "
            f"{sorted(set(keys) - set(stored))} and has {sorted(set(stored) - set(keys))} instead. "
            "A layer was renamed, added, removed or reshaped, a dtype, the sharding or "
            "max_leaf_size differs, or the checkpoint is not packed. Restore it into the tree it "
            "was saved from, and change the result of jaxopt_fuse.unpack."
        )
    return assemble(target._layout, [stored[key] for key in keys])
