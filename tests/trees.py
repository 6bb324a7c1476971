"""Parameter trees, and an optimizer step over them."""

import jax
import numpy as np
import optax


def layers(count=6, seed=0, dtype=np.float32):
    """Weights and biases of several sizes, as NumPy arrays, which no call can consume."""
    rng = np.random.default_rng(seed)
    return {
        f"layer{i}": {
            "w": rng.normal(size=(3 + i % 3, 8)).astype(dtype),
            "b": rng.normal(size=8).astype(dtype),
        }
        for i in range(count)
    }


def on_device(tree):
    """Arrays that own their buffers: the CPU backend cannot donate memory that NumPy lent it."""
    return jax.tree.map(lambda leaf: jax.device_put(leaf).copy(), tree)


def updater(tx):
    def step(state, grads):
        params, opt_state = state
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return step


def deleted(tree):
    """Whether all of `tree` was donated. Some of it, but not all, is a failure."""
    (answer,) = {leaf.is_deleted() for leaf in jax.tree.leaves(tree)}
    return answer
