"""Two simulations whose steps branch, draw random numbers or decide when to stop."""

import jax
import jax.numpy as jnp
from jax import Array, lax

Policy = tuple[Array, Array, Array]


def cart_pole(
    policy: Policy, key: Array, steps: int, players: tuple[int, ...] = ()
) -> tuple[Array, Array]:
    """The actions of one player or of an array of `players`, and where their episodes start anew.

    The physics are those of Barto, Sutton and Anderson (1983), in steps of 0.02 s.
    """
    weights, bias, head = policy

    def start(key: Array) -> Array:
        return jax.random.uniform(key, (*players, 4), minval=-0.05, maxval=0.05)

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        state, key = carry
        key, to_act, to_start = jax.random.split(key, 3)
        action = jax.random.categorical(to_act, jnp.tanh(state @ weights + bias) @ head)
        _, speed, angle, spin = jnp.unstack(state, axis=-1)
        sine, cosine = jnp.sin(angle), jnp.cos(angle)
        push = (jnp.where(action == 1, 10.0, -10.0) + 0.05 * spin**2 * sine) / 1.1
        turn = (9.8 * sine - cosine * push) / (2 / 3 - 0.05 * cosine**2 / 1.1)
        state += 0.02 * jnp.stack([speed, push - 0.05 * turn * cosine / 1.1, spin, turn], -1)
        has_ended = (jnp.abs(state[..., 0]) > 2.4) | (jnp.abs(state[..., 2]) > 0.21)
        return (jnp.where(has_ended[..., None], start(to_start), state), key), (action, has_ended)

    first, key = jax.random.split(key)
    actions, ends = lax.scan(step, (start(first), key), length=steps)[1]
    return actions, ends


def van_der_pol(damping: Array, duration: float) -> Array:
    """An oscillator's last state, by Heun's method with steps that adapt to its error.

    `damping` may be a batch, which is masked by hand until all of it has arrived.
    """
    State = tuple[Array, Array, Array]

    def slope(y: Array) -> Array:
        position, speed = y[..., 0], y[..., 1]
        return jnp.stack([speed, damping * (1 - position**2) * speed - position], -1)

    def attempt(state: State) -> State:
        time, dt, y = state
        dt = jnp.minimum(dt, duration - time)
        span = dt[..., None]
        first = slope(y)
        second = slope(y + span * first)
        error = jnp.linalg.norm(span * (second - first) / 2, axis=-1) / 1e-3
        is_good = error <= 1
        y = jnp.where(is_good[..., None], y + span * (first + second) / 2, y)
        factor = jnp.clip(0.9 * lax.rsqrt(error), 0.2, 2.0)
        return jnp.where(is_good, time + dt, time), dt * factor, y

    def masked(state: State) -> State:
        is_active = state[0] < duration
        masks = is_active, is_active, is_active[..., None]
        return jax.tree.map(jnp.where, masks, attempt(state), state)

    rows = jnp.shape(damping)
    y = jnp.broadcast_to(jnp.array([2.0, 0.0], jnp.float32), (*rows, 2))
    start = jnp.zeros(rows, jnp.float32), jnp.full(rows, 0.01, jnp.float32), y
    step = masked if rows else attempt
    return lax.while_loop(lambda state: (state[0] < duration).any(), step, start)[2]
