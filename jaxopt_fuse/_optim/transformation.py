"""The check on an optimizer that one of ours is to wrap."""

from typing import Any

import optax


def require_transformation(tx: Any, caller: str) -> optax.GradientTransformationExtraArgs:
    """`tx`, taking extra arguments."""
    if not all(callable(getattr(tx, method, None)) for method in ("init", "update")):
        hint = " Call it first, as in optax.adam(1e-3)." if callable(tx) else ""
        raise TypeError(f"{caller} needs an optax transformation as tx; got {tx!r}.{hint}")
    return optax.with_extra_args_support(tx)
