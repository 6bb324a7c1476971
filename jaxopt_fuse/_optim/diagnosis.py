"""Says which argument is at fault when `init` or `update` of one of our optimizers fails."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxopt_fuse._host.arguments import (
    MismatchError,
    diagnosing,
    is_array_like,
    require_arrays,
    shown,
)
from jaxopt_fuse._packing.api import unpacked_shapes
from jaxopt_fuse._packing.buffers import require_alive

_Shapes = dict[str, tuple[int, ...]]


def diagnosed(
    init: Callable[..., Any], update: Callable[..., Any]
) -> optax.GradientTransformationExtraArgs:
    """The transformation of these two functions."""

    def diagnosed_init(params: optax.Params) -> optax.OptState:
        with diagnosing(require_arrays, params, "params"):
            return init(params)

    def diagnosed_update(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        with diagnosing(_check_update, init, updates, state, params):
            return update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(diagnosed_init, diagnosed_update)


def _check_update(init: Callable[..., Any], updates: Any, state: Any, params: Any) -> None:
    for name, tree in ("updates", updates), ("state", state), ("params", params):
        require_alive(tree, name)
    require_arrays(updates, "updates")
    updates, params = unpacked_shapes(updates), unpacked_shapes(params)
    if params is not None and (difference := _compare(updates, "updates", params)):
        raise MismatchError(
            f"updates does not fit params: {difference}. Call tx.update(grads, state, params) "
            "with the gradients of those parameters."
        )
    expected = state
    with contextlib.suppress(TypeError, ValueError):
        expected = jax.eval_shape(init, updates if params is None else params)
    is_same_kind = type(unpacked_shapes(state)) is type(expected)
    # Without `params`, a wrapper for half precision cannot tell what else its state holds.
    difference = _compare(
        unpacked_shapes(state), "state", unpacked_shapes(expected), params is None
    )
    if expected is not state and (difference or not is_same_kind):
        raise MismatchError(
            f"state does not fit this optimizer and these updates: "
            f"{difference if is_same_kind else f'it is {shown(state)}'}. Pass what tx.init(params) "
            "or the last tx.update returned. After a change to the model, initialise it again."
        )


def _compare(tree: Any, name: str, expected: Any, may_hold_more: bool = False) -> str | None:
    """How the arrays of `tree` differ. A framework may wrap them in one tree and not the other."""
    has, wants = _shapes(tree), _shapes(expected)
    if list(has.values()) == list(wants.values()):
        return None
    for path, shape in wants.items():
        if path not in has:
            return f"{name}{path} is missing"
        if has[path] != shape:
            return f"{name}{path} has shape {has[path]}, not {shape}"
    extra = [path for path in has if path not in wants and not may_hold_more]
    return f"{name}{extra[0]} has no counterpart" if extra else None


def _shapes(tree: Any) -> _Shapes:
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(path): jnp.shape(leaf) for path, leaf in leaves if is_array_like(leaf)}
