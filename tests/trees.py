"""Parameter trees, and an optimizer step over them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

EDGES = {
    "empty": dict,
    "none": lambda: None,
    "holes": lambda: {"a": None, "b": [(), {}]},
    "bare array": lambda: jnp.arange(3.0),
    "python scalars": lambda: {"i": 1, "f": 2.5, "b": True, "c": 1j, "w": jnp.ones(2)},
    "not arrays": lambda: {"name": "mlp", "act": jax.nn.relu, "w": jnp.ones(2), "b": jnp.ones(1)},
    "numpy": lambda: [np.ones(2, np.float32), np.arange(3, dtype=np.float32), np.float32(2)],
    "wide numpy": lambda: [np.array([1 + 1e-12]), np.array([2**40]), np.array([0.1, 0.2])],
    "zero size": lambda: [jnp.ones((0, 3)), jnp.ones(2), jnp.ones((2, 0)), jnp.ones(())],
    "weak": lambda: [jnp.asarray(1.0), jnp.full(3, 2.0), jnp.ones(2), jnp.ones(3)],
    "keys": lambda: [jax.random.key(0), jax.random.split(jax.random.key(1)), jax.random.PRNGKey(2)],
    "special values": lambda: [jnp.array([np.nan, -0.0]), jnp.array([np.inf, 1e-45])],
    "dtypes": lambda: [
        jnp.asarray(np.arange(size).astype(dtype))
        for dtype in (bool, np.int8, np.uint32, np.float16, jnp.bfloat16, np.complex64, jnp.int4)
        for size in (2, 3)
    ],
}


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


def addresses(tree):
    """Where the buffers are. Unlike the arrays, these can be kept without anyone noticing."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return [array.addressable_data(0).unsafe_buffer_pointer() for array in arrays]
