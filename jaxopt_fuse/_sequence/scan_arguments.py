"""Checks of the arguments that `scan` shares with `lax.scan`, whose own errors name few of them."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_fuse._host.arguments import require_arrays, shown


def check_unroll(unroll: Any) -> None:
    if unroll is None:
        return
    if not isinstance(unroll, numbers.Integral) and not _is_host_integer(unroll):
        raise TypeError(f"unroll must be a whole number of steps or a bool; got {shown(unroll)}.")
    if unroll < 0:
        raise ValueError(f"unroll must be 1 or more, or 0 or True for all steps; got {unroll}.")


def _is_host_integer(value: Any) -> bool:
    is_scalar = getattr(value, "shape", None) == () and not isinstance(value, jax.Array)
    return is_scalar and value.dtype.kind in "biu"


def check_operands(init: Any, xs: Any, length: Any) -> None:
    """For a scan that has failed: raise if one of these is why."""
    require_arrays(init, "init")
    require_arrays(xs, "xs")
    steps = {} if length is None else {"length": _as_steps(length)}
    for path, x in jax.tree.leaves_with_path(xs):
        name = f"xs{jax.tree_util.keystr(path)}"
        if not jnp.shape(x):
            raise ValueError(
                f"{name} is a scalar, with no leading axis to scan over. Stack its values over "
                "time into one array, or have f close over it."
            )
        steps[name] = jnp.shape(x)[0]
    if not steps:
        raise ValueError("xs holds no array, so scan needs the number of steps: pass length.")
    (first, expected), *others = steps.items()
    for name, count in others:
        if count != expected:
            raise ValueError(
                f"{name} has {count} steps, but {first} gives {expected}. Put the time axis first, "
                "and give all of them one length."
            )


def _as_steps(length: Any) -> Any:
    if jax.export.is_symbolic_dim(length):
        return length
    try:
        steps = int(length)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"length must be a whole number of steps; got {shown(length)}.") from None
    if steps < 0:
        raise ValueError(f"length must be 0 or more; got {length}.")
    return steps
