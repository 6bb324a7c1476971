"""A whole train step of PaddingRNN large, with the state carried from batch to batch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples.benchmarks import data, lineups, training
from examples.benchmarks.case import Case, Contender
from examples.models.padding_rnn import PaddingRNN

_LAYERS = 2


def cases(tiny: bool) -> Iterator[Case]:
    """35 steps of 20 rows."""
    size = (PaddingRNN(vocabulary=32, width=8), 5, 2) if tiny else (PaddingRNN(), 35, 20)
    yield Case("large", partial(_contenders, *size), tolerance=0.02, check_calls=2)


def _contenders(model: PaddingRNN, length: int, batch: int) -> list[Contender]:
    tx = optax.chain(optax.clip_by_global_norm(10.0), optax.sgd(1.0))
    tokens = data.integers((length + 1, batch), model.vocabulary)
    zeros = np.zeros((batch, model.width), np.float32)
    carry = ((zeros, zeros),) * _LAYERS
    initial = data.random_variables(model, carry, tokens[:-1])

    def init(params: Any) -> tuple[Any, ...]:
        return params, tx.init(params), carry, jax.random.key(0)

    def step(state: tuple[Any, ...], tokens: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state, carry, key = state
        key, dropout_key = jax.random.split(key)

        def objective(params: Any) -> tuple[jax.Array, Any]:
            last, logits = model.apply(params, carry, tokens[:-1], rngs={"dropout": dropout_key})
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:])
            return jnp.sum(losses.mean(axis=1)), last

        (loss, carry), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, opt_state = tx.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
        return (params, opt_state, carry, key), loss

    def result(output: Any) -> Any:
        (params, *_), loss = output
        return training.loss_and_change(loss, params, initial)

    donated, *ours = lineups.stateful(step, init, (initial, tokens), result)
    return [replace(donated, name="jax.jit", fn=jax.jit(lineups.fresh(step))), donated, *ours]
