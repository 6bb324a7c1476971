"""Checks of the arguments of public functions. Each error names the argument and the fix."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SYMPTOMS = TypeError, ValueError, AttributeError, LookupError, RuntimeError


class MismatchError(ValueError):
    """Two arguments do not fit each other, and the message says where. It needs no diagnosis."""


@contextlib.contextmanager
def diagnosing(check: Callable[..., None], *args: Any) -> Iterator[None]:
    """If the block fails, let `check(*args)` raise a clearer error.

    So a check costs nothing on a call that works, and cannot refuse one.
    """
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, RecursionError, MismatchError):
        raise
    except _SYMPTOMS:
        check(*args)
        raise


def shown(value: Any) -> str:
    """`value` in a few words."""
    if isinstance(value, jax.Array | np.ndarray):
        return f"an array of {value.dtype}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"a {type(value).__name__}"


def as_flag(value: Any, name: str) -> bool:
    """A setting that is on or off. None is off."""
    is_known = hasattr(value, "dtype") and not isinstance(value, jax.core.Tracer)
    is_scalar = is_known and value.shape == () and getattr(value.dtype, "kind", "V") in "biu"
    if not (value is None or isinstance(value, numbers.Integral) or is_scalar):
        static = " Under jit, make it static." if isinstance(value, jax.core.Tracer) else ""
        raise TypeError(f"{name} must be True or False; got {shown(value)}.{static}")
    return bool(value)


def require_function(value: Any, name: str, form: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function {form}; got {shown(value)}.")


def as_jax_array(value: Any, name: str) -> jax.Array:
    """`jnp.asarray`."""
    require_not_deleted(value, name)
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{name} must be one array of numbers; got {shown(value)}. Pad ragged rows to one "
            "length, and use jax.tree.map for a tree of arrays."
        ) from error


def require_arrays(tree: Any, name: str) -> None:
    """Raise unless JAX can compute with each leaf of `tree`."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        where = name + jax.tree_util.keystr(path)
        require_not_deleted(leaf, where)
        if not is_array_like(leaf):
            raise TypeError(
                f"{where} must be a number or an array of numbers; got {shown(leaf)}. Leave it "
                f"out of {name}, or put None in its place."
            )


def is_array_like(leaf: Any) -> bool:
    try:
        jax.typeof(leaf)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def is_deleted(leaf: Any) -> bool:
    return is_concrete(leaf) and leaf.is_deleted()


def require_not_deleted(leaf: Any, name: str) -> None:
    if is_deleted(leaf):
        raise deleted_error(name) from None


def deleted_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} has been deleted, most likely because an earlier call donated its buffer to a "
        "result. Use the state that the call returned. To keep the old one too, take "
        "jf.snapshot(state) before the call, or turn donation off with "
        "jf.jit(..., donate_argnums=())."
    )
