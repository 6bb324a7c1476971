"""Momentum, with PaddlePaddle's rule."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_fuse._host.arguments import as_flag, diagnosing, require_not_deleted, shown
from jaxopt_fuse._optim.fuse import fuse


def momentum(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike = 0.9,
    *,
    nesterov: bool = False,
    weight_decay: ArrayLike = 0.0,
    rescale_grad: ArrayLike = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent with momentum, on flat buffers.

    ::

        g = grad * rescale_grad + weight_decay * p
        v = momentum * v + g
        p = p - learning_rate * (g + momentum * v if nesterov else v)

    Args:
      learning_rate: A number, or a schedule: a function of the number of steps taken.
      momentum: The share of the velocity that each step keeps.
      nesterov: Whether to look ahead along the new velocity.
      weight_decay: The L2 coefficient. Unless it is 0, `update` needs `params`.
      rescale_grad: A factor on the gradient alone, such as one over the batch size.

    Raises:
      ValueError: If a setting is negative or not finite.

    >>> tx = jf.momentum(0.5, 0.9)
    >>> params = {"w": jnp.ones(2), "b": jnp.ones(1)}
    >>> updates, state = tx.update(params, tx.init(params))
    >>> updates["b"]
    Array([-0.5], dtype=float32)
    """
    settings = {
        "learning_rate": learning_rate,
        "momentum": momentum,
        "weight_decay": weight_decay,
        "rescale_grad": rescale_grad,
    }
    for name, setting in settings.items():
        if isinstance(setting, numbers.Real):
            if not 0 <= float(setting) < math.inf:
                raise ValueError(f"{name} must be finite and not negative; got {setting}.")
        elif not _is_numeric(setting) and not (name == "learning_rate" and callable(setting)):
            raise TypeError(f"{name} must be a number; got {shown(setting)}.")
    decays = not (isinstance(weight_decay, numbers.Real) and weight_decay == 0)
    tx = fuse(
        optax.chain(
            optax.scale(rescale_grad),
            optax.add_decayed_weights(weight_decay) if decays else optax.identity(),
            optax.trace(momentum, as_flag(nesterov, "nesterov")),
            optax.scale_by_learning_rate(learning_rate),
        )
    )

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        with diagnosing(_require_scalars, settings):
            return tx.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _is_numeric(setting: Any) -> bool:
    dtype = getattr(setting, "dtype", None)
    return dtype is not None and any(jnp.issubdtype(dtype, x) for x in (jnp.number, jnp.bool_))


def _require_scalars(settings: dict[str, Any]) -> None:
    for name, setting in settings.items():
        require_not_deleted(setting, name)
        if getattr(setting, "size", 1) != 1:
            raise ValueError(
                f"{name} is {shown(setting)}, which does not fit every parameter. Pass one number."
            )
