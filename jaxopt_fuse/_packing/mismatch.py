"""Says where two trees differ."""

from typing import Any

import jax

from jaxopt_fuse._host.arguments import MismatchError


def require_same_structure(
    tree: Any, expected: jax.tree_util.PyTreeDef, name: str, model: str = "the packed state"
) -> None:
    """Raise, naming a path, unless `tree` has the `expected` structure."""
    if jax.tree.structure(tree) == expected:
        return
    has, wants = _paths(tree), _paths(expected.unflatten([0] * expected.num_leaves))
    if missing := [path for path in wants if path not in has]:
        difference = f"{name}{missing[0]} is missing"
    elif extra := [path for path in has if path not in wants]:
        difference = f"{name}{extra[0]} has no counterpart there"
    else:
        difference = f"{name} is {jax.tree.structure(tree)}, not {expected}"
    raise MismatchError(
        f"{name} does not have the structure that {model} was made for: {difference}. "
        "After a change to the model, initialise or pack the state again."
    )


def _paths(tree: Any) -> dict[str, None]:
    return {jax.tree_util.keystr(path): None for path, _ in jax.tree.leaves_with_path(tree)}
