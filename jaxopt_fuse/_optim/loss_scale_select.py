"""Choose between two versions of a state, either of which may be packed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._packing.api import open_tree, pack_like, plain_structure


def select_tree(skipped: jax.Array, old: Any, new: Any) -> Any:
    """`old` if `skipped`, else `new`. The result is packed as `new` is."""
    if len({jax.tree.structure(old), jax.tree.structure(new)}) > 1:
        if plain_structure(old) != plain_structure(new):
            raise ValueError(
                "A step can only be undone if it keeps the structure of its state, but `old` is "
                f"{plain_structure(old)} and `new` is {plain_structure(new)}."
            )
        return pack_like(select_tree(skipped, open_tree(old), open_tree(new)), new)

    def select(path: Any, old: Any, new: Any) -> Any:
        if new is old:
            return new
        if np.shape(new) != np.shape(old):
            raise ValueError(
                f"new{jax.tree_util.keystr(path)} has shape {np.shape(new)}, and its old value "
                f"{np.shape(old)}. A step can only be undone if it keeps the shapes of its state."
            )
        return jnp.where(skipped, old, new)

    with jax.numpy_dtype_promotion("standard"):  # to the wider of two dtypes, which loses nothing
        return jax.tree.map_with_path(select, old, new)
