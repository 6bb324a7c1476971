"""Dynamic loss scaling as an optax wrapper, with every decision taken on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_fuse._host.arguments import as_flag, diagnosing, require_arrays, require_function
from jaxopt_fuse._optim.diagnosis import diagnosed
from jaxopt_fuse._optim.loss_scale_check import warn_if_unscaled
from jaxopt_fuse._optim.loss_scale_rule import ScaleRule
from jaxopt_fuse._optim.loss_scale_select import select_tree
from jaxopt_fuse._optim.loss_scale_state import LossScaleState, loss_scale_status
from jaxopt_fuse._optim.transformation import require_transformation
from jaxopt_fuse._packing.api import plain_structure


def loss_scaled(
    tx: optax.GradientTransformation,
    *,
    initial_scale: float = 2.0**16,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    backoff_interval: int = 1,
    min_scale: float = 1.0,
    max_scale: float = 2.0**24,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that it holds a loss scale and skips the steps that overflow.

    Take the gradients with `scaled_value_and_grad`; a traced step that uses `jax.grad` instead gets
    a warning. If any of them is not finite, the updates are zero and the state of `tx` stays
    exactly as it was, however often that happens. The scale `s` then follows

        s <- max(s * backoff_factor, min_scale)  after `backoff_interval` overflows in a row,
        s <- min(s * growth_factor, max_scale)   after `growth_interval` clean steps in a row.

    Args:
        tx: The whole optimizer, including any clipping, weight decay and `optax.MultiSteps`.
        initial_scale: The scale of the first step.
        growth_factor: Greater than 1.
        backoff_factor: Between 0 and 1.
        growth_interval: The number of clean steps in a row after which the scale grows.
        backoff_interval: The number of overflows in a row after which it backs off.
        min_scale: The lower bound. A step that overflows here is reported as `stuck`.
        max_scale: The upper bound. Give all three scales one value for a fixed scale.

    Returns:
        An optax transformation, which passes extra arguments on to `tx`.

    Raises:
        TypeError: If `tx` is not an optax transformation, or a setting is not a number.
        ValueError: If a setting is out of range.

    Example:
        >>> tx = jf.loss_scaled(optax.sgd(0.5), initial_scale=1024)
        >>> w = jnp.ones(2)
        >>> updates, state = tx.update(jnp.array([1.0, jnp.inf]), tx.init(w), w)
        >>> updates.tolist(), float(jf.loss_scale_status(state).scale)
        ([0.0, 0.0], 512.0)
    """
    inner = require_transformation(tx, "loss_scaled")
    rule = ScaleRule.checked(
        initial_scale=initial_scale,
        growth_factor=growth_factor,
        backoff_factor=backoff_factor,
        growth_interval=growth_interval,
        backoff_interval=backoff_interval,
        min_scale=min_scale,
        max_scale=max_scale,
    )

    def init(params: optax.Params) -> LossScaleState:
        return rule.start(_init_for_wide_gradients(inner, params))

    def update(
        updates: optax.Updates, state: LossScaleState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, LossScaleState]:
        warn_if_unscaled(updates, state.scale)
        overflow = _on_any_shard(~_all_finite(updates), state.scale)
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        updates = jax.tree.map(functools.partial(_zero_if, overflow), updates)
        inner_state = select_tree(overflow, state.inner_state, inner_state)
        return updates, rule.advance(state, overflow)._replace(inner_state=inner_state)

    return diagnosed(init, update)


def scaled_value_and_grad(
    fun: Callable[..., Any], opt_state: Any, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, with the backward pass run under the current loss scale.

    For the scale `s` in `opt_state` the gradient is `grad(s * fun) / s`: the factor lifts small
    float16 gradients clear of underflow, and the division is done in float32.

    Args:
        fun: A function with a real scalar result, to differentiate by its first argument.
        opt_state: Any pytree that holds the state of one `loss_scaled` optimizer.
        has_aux: Whether `fun` returns a pair `(loss, aux)`.

    Returns:
        A function that gives `(loss, grads)` or `((loss, aux), grads)`, all unscaled.
        Half-precision gradients come back in float32. If the loss is not finite the gradients
        are NaN, so that the optimizer skips the step.

    Raises:
        ValueError: If `opt_state` has no scaler, or several, or one inside `optax.MultiSteps`.

    Example:
        >>> def loss(w):
        ...     return w.astype(jnp.float16).astype(jnp.float32) * 2.0**-30
        >>> state = jf.loss_scaled(optax.sgd(0.1)).init(1.0)
        >>> w = jnp.float32(1)
        >>> float(jax.grad(loss)(w)), float(jf.scaled_value_and_grad(loss, state)(w)[1] * 2.0**30)
        (0.0, 1.0)
    """
    require_function(fun, "fun", "that returns the loss")
    has_aux = as_flag(has_aux, "has_aux")
    scale = loss_scale_status(opt_state).scale

    def scaled_loss(*args: Any, **kwargs: Any) -> tuple[jax.Array, tuple[jax.Array, Any]]:
        result = fun(*args, **kwargs)
        loss = _loss_in(result, has_aux)
        wide_loss = _widen(loss)
        return wide_loss * scale.astype(wide_loss.dtype), (loss, result)

    def value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        with diagnosing(_check_differentiable, *args[:1]):
            grads, (loss, result) = jax.grad(scaled_loss, has_aux=True)(*args, **kwargs)
        # `update` sees only gradients, and a bad loss can have finite ones.
        bad_loss = _on_any_shard(~jnp.isfinite(loss), scale)
        factor = jnp.where(bad_loss, jnp.nan, 1 / scale)

        @functools.cache  # one value for all leaves, as the buckets pass likes it
        def factor_as(dtype: Any) -> jax.Array:
            return factor.astype(dtype)

        return result, jax.tree.map(lambda g: g * factor_as(g.dtype), jax.tree.map(_widen, grads))

    return value_and_grad


def keep_if_skipped(opt_state: Any, new: Any, old: Any) -> Any:
    """Undo a change to state that lives outside the optimizer, if the last update was skipped.

    An overflow in the forward pass puts NaN into batch statistics, an EMA or an RNN's carry, and
    these would never recover.

    Args:
        opt_state: Any pytree that holds the state that `update` has just returned.
        new: A pytree, as this step computed it.
        old: The same pytree before the step.

    Returns:
        `old` if the last update was skipped, else `new`. Dtypes promote as in `jnp.where`.

    Raises:
        ValueError: If `new` and `old` differ in structure or shapes, or as `loss_scale_status`.

    Example:
        >>> tx = jf.loss_scaled(optax.sgd(0.1))
        >>> _, state = tx.update(jnp.float32(jnp.nan), tx.init(1.0))
        >>> float(jf.keep_if_skipped(state, new=jnp.float32(jnp.nan), old=jnp.float32(3)))
        3.0
    """
    skipped = loss_scale_status(opt_state).skipped
    with diagnosing(require_arrays, new, "new"), diagnosing(require_arrays, old, "old"):
        return select_tree(skipped, old, new)


def _check_differentiable(params: Any = None) -> None:
    require_arrays(params, "params")
    for path, leaf in jax.tree.leaves_with_path(params):
        if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.inexact):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)}, in the first argument, is {dtype} and has no "
                "gradient. Cast it to a floating-point dtype, or pass it as another argument."
            )


def _loss_in(result: Any, has_aux: bool) -> jax.Array:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux=True, `fun` must return a pair (loss, aux).")
    loss = result[0] if has_aux else result
    if not jax.tree_util.all_leaves([loss]):
        raise TypeError(
            f"The loss must be a scalar, not a {type(loss).__name__}. "
            "Pass has_aux=True if `fun` returns (loss, aux)."
        )
    loss = jnp.asarray(loss)
    if loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
        raise TypeError(f"The loss must be a real floating-point scalar, not {jax.typeof(loss)}.")
    return loss


def _is_narrow(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if _is_narrow(x) else x


def _zero_if(overflow: jax.Array, update: jax.Array) -> jax.Array:
    return jnp.where(overflow, jnp.zeros_like(update), update)


def _all_finite(tree: Any) -> jax.Array:
    leaves = [x for x in jax.tree.leaves(tree) if jax.typeof(x).dtype != jax.dtypes.float0]
    flags = [jnp.isfinite(x).all() for x in leaves]
    return functools.reduce(jnp.logical_and, flags) if flags else jnp.bool_(True)


def _on_any_shard(flag: jax.Array, scale: jax.Array) -> jax.Array:
    """Inside `shard_map`, the `or` of `flag` over all the shards that share `scale`."""
    axes = tuple(
        axis
        for axis in jax.sharding.get_abstract_mesh().manual_axes
        # With check_vma=False not even an axis's own index is marked, and anything may vary.
        if not _varies(jax.lax.axis_index(axis), axis)
        or (_varies(flag, axis) and not _varies(scale, axis))
    )
    return jax.lax.psum(flag.astype(jnp.int32), axes) > 0 if axes else flag


def _varies(x: jax.Array, axis: str) -> bool:
    return axis in jax.typeof(x).manual_axis_type.varying


def _init_for_wide_gradients(tx: optax.GradientTransformationExtraArgs, params: Any) -> Any:
    """The state of `tx` for float32 gradients, which is what half-precision parameters get.

    Their moments would otherwise change dtype on the first step, which compiles the step twice and
    cannot be donated or carried by a scan.
    """
    if any(map(_is_narrow, jax.tree.leaves(params))):
        state = tx.init(jax.tree.map(_widen, params))
        # A `tx` that treats half precision specially has made its own arrangements.
        if plain_structure(state) == plain_structure(jax.eval_shape(lambda: tx.init(params))):
            return state
    return tx.init(params)
