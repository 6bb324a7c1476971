"""How the loss scale grows and backs off."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_fuse._host.arguments import shown
from jaxopt_fuse._optim.loss_scale_state import COUNTS, LossScaleState

# Both a scale and its reciprocal have to be normal float32 numbers.
_LARGEST_SCALE = 2.0**126


class ScaleRule(NamedTuple):
    """The settings of `loss_scaled`, as Python numbers."""

    initial_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    backoff_interval: int
    min_scale: float
    max_scale: float

    @classmethod
    def checked(cls, **settings: Any) -> "ScaleRule":
        """The rule with these settings, or an error that names the one that makes no sense."""
        numbers: dict[str, Any] = {
            name: _interval(name, value) if name.endswith("interval") else _real(name, value)
            for name, value in settings.items()
        }
        rule = cls(**numbers)
        for name in ("min_scale", "max_scale"):
            if not 1 / _LARGEST_SCALE <= numbers[name] <= _LARGEST_SCALE:
                raise ValueError(f"`{name}` must be from 2**-126 to 2**126, not {numbers[name]}.")
        if rule.min_scale > rule.max_scale:
            raise ValueError(f"`min_scale` {rule.min_scale} exceeds `max_scale` {rule.max_scale}.")
        if not rule.min_scale <= rule.initial_scale <= rule.max_scale:
            raise ValueError(
                f"`initial_scale` must be from `min_scale` {rule.min_scale} to `max_scale` "
                f"{rule.max_scale}, not {rule.initial_scale}."
            )
        if not 1 < rule.growth_factor <= _LARGEST_SCALE:
            raise ValueError(
                f"`growth_factor` must be finite and greater than 1, not {rule.growth_factor}. "
                "For a fixed scale, give initial_scale, min_scale and max_scale the same value."
            )
        if not 0 < rule.backoff_factor < 1:
            raise ValueError(f"`backoff_factor` must be between 0 and 1: {rule.backoff_factor}")
        return rule

    def start(self, inner_state: Any) -> LossScaleState:
        counts = {name: jnp.zeros((), jnp.int32) for name in COUNTS}
        return LossScaleState(jnp.asarray(self.initial_scale, jnp.float32), counts, inner_state)

    def advance(self, state: LossScaleState, overflow: jax.Array) -> LossScaleState:
        """The scale and counts after one more step."""
        scale = jnp.asarray(state.scale, jnp.float32)
        clean_streak = jnp.where(overflow, 0, state.counts["clean_streak"] + 1)
        overflow_streak = jnp.where(overflow, state.counts["overflow_streak"] + 1, 0)
        # `>=`, because a restored streak may be longer than this run's interval.
        grow = clean_streak >= self.growth_interval
        back_off = overflow_streak >= self.backoff_interval
        grown = jnp.where(grow, scale * self.growth_factor, scale)
        next_scale = jnp.where(back_off, scale * self.backoff_factor, grown)
        total = state.counts["total_skipped"]
        counts = {
            "clean_streak": jnp.where(grow, 0, clean_streak),
            "overflow_streak": jnp.where(back_off, 0, overflow_streak),
            "total_skipped": jnp.where(overflow, optax.safe_increment(total), total),
            "skipped": overflow.astype(jnp.int32),
            "stuck": (overflow & (scale <= self.min_scale)).astype(jnp.int32),
        }
        next_scale = jnp.clip(next_scale, self.min_scale, self.max_scale)
        return state._replace(scale=next_scale, counts=counts)


def _real(name: str, value: Any) -> float:
    if hasattr(value, "__float__") and not isinstance(value, bool | str | jax.core.Tracer):
        with contextlib.suppress(TypeError, ValueError):
            return float(value)
    raise TypeError(f"`{name}` must be a constant number, not {shown(value)}.")


def _interval(name: str, value: Any) -> int:
    steps = _real(name, value)
    if not (steps.is_integer() and 1 <= steps < 2**31):
        raise ValueError(f"`{name}` must be a whole number from 1 to 2**31 - 1, not {value!r}.")
    return int(steps)
