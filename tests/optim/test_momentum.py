import jax
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match
from tests.trees import layers, updater


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(
    "rate", [0.1, optax.linear_schedule(0.1, 0.02, 4)], ids=["fixed", "schedule"]
)
def test_the_rule(rate, nesterov):
    tx = jf.momentum(rate, 0.8, nesterov=nesterov, weight_decay=0.3, rescale_grad=0.5)
    state, step = (layers(2), tx.init(layers(2))), jax.jit(updater(tx))
    params, structure = jax.tree.flatten(layers(2))
    velocity = [np.zeros_like(p) for p in params]
    for count in range(4):
        state = step(state, layers(2, count + 1))
        lr = float(rate(count)) if callable(rate) else rate
        for i, grad in enumerate(jax.tree.leaves(layers(2, count + 1))):
            g = grad * 0.5 + 0.3 * params[i]
            velocity[i] = 0.8 * velocity[i] + g
            params[i] = params[i] - lr * (g + 0.8 * velocity[i] if nesterov else velocity[i])
    assert_trees_match(state[0], structure.unflatten(params))
    assert len(jax.tree.leaves(state[1])) == 1 + callable(rate)


def test_params_are_needed_only_for_weight_decay():
    grads = layers(1)
    tx = jf.momentum(1.0)
    assert_trees_match(tx.update(grads, tx.init(grads))[0], jax.tree.map(np.negative, grads))
    tx = jf.momentum(1.0, weight_decay=0.1)
    with pytest.raises(ValueError, match="params"):
        tx.update(grads, tx.init(grads))


def test_its_settings_can_be_injected():
    tx, grads = optax.inject_hyperparams(jf.momentum)(0.5), layers(1)
    updates, _ = jax.jit(tx.update)(grads, tx.init(grads), grads)
    assert_trees_match(updates, jax.tree.map(lambda g: -0.5 * g, grads))


@pytest.mark.parametrize("name", ["learning_rate", "momentum", "weight_decay", "rescale_grad"])
@pytest.mark.parametrize("value", [-0.1, float("nan"), "0.9"])
def test_bad_settings_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        jf.momentum(**{"learning_rate": 0.1, name: value})
