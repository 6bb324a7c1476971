"""A small train step, and the states that it goes through."""

import functools

import jax
import optax

from tests.trees import layers, on_device, updater

TX = optax.adam(0.1)
GRADS = on_device(layers(2, seed=1))
update = updater(TX)


def fresh():
    params = on_device(layers(2))
    return params, on_device(TX.init(params))


@functools.cache
def after(calls):
    return jax.jit(update)(after(calls - 1), GRADS) if calls else fresh()


def settled(step, state=None):
    state = fresh() if state is None else state
    for _ in range(4):
        state = step(state, GRADS)
    return state
