"""Small recurrent cells, and ways to measure the loops built on them."""

import re

import jax
import jax.numpy as jnp
import numpy as np


def normal(seed, *shape, scale=0.5):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


def tanh_cell(w):
    def step(h, x):
        h = jnp.tanh(h @ w + x)
        return h, 2 * h

    return step


def lstm_cell(w):
    """An LSTM with one scalar output for each row."""

    def step(carry, x):
        h, c = carry
        i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ w, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h.sum(-1)

    return step


def total(tree):
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(tree))


def assert_close(actual, expected, tolerance=6e-6):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = np.abs(b).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def temporary_bytes(jitted, *args):
    """Compile for the CPU, where no library adds a workspace of its own."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


def least_in(error):
    return int(re.search(r"the least that can is (\d+) bytes", str(error.value))[1])
