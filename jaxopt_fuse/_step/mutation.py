"""Catches a function that writes to its arguments, which `jax.jit` would drop without a word."""

from collections.abc import Sequence
from typing import Any

import jax


def require_no_lost_changes(
    name: str, argument: Any, before: Sequence[Any], returned: Sequence[Any]
) -> None:
    """Raise if `argument` gained a leaf that was not among `before` and is not `returned`."""
    known = set(map(id, before))
    if all(id(leaf) in known for leaf in jax.tree.leaves(argument)):
        return
    known.update(map(id, returned))
    for path, leaf in jax.tree.leaves_with_path(argument):
        if id(leaf) not in known:
            raise ValueError(
                f"The function changes {name}{jax.tree_util.keystr(path)} in place, and its caller "
                f"would never see the change. Return the new value; or, if it is only meant for "
                f"use inside the function, change a copy, as in `{name} = dict({name})`."
            )
