"""Random elementwise functions, and other small pieces that all kinds of program share.

Every function here is continuous and keeps values near 1, so rounding is neither amplified nor
turned into another branch.
"""

import jax
import jax.numpy as jnp
import numpy as np

EFFECTS = []  # what the programs' callbacks saw, in order


def cast(x, dtype):
    """Float64 stays as it is: the reference is the same program on float64 arguments."""
    return x if x.dtype == jnp.float64 else x.astype(dtype)


def is_float(x):
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def report(tag, x):
    jax.debug.callback(lambda value: EFFECTS.append((tag, np.array(value))), x, ordered=True)
    return x


# Neither rule is the true derivative, so losing one changes the gradient.
@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 1.5 * tangents[0]))


@jax.custom_vjp
def gated(x, y):
    return x * jnp.tanh(y)


gated.defvjp(lambda x, y: (x * jnp.tanh(y), y), lambda y, g: (jnp.tanh(g), -g * y))

UNARY = [
    jnp.tanh,
    jnp.sin,
    jnp.negative,
    jax.nn.sigmoid,
    jax.nn.relu,
    steep,
    jax.lax.stop_gradient,
    lambda x: 0.7 * x,
    lambda x: x * 0.9,
    lambda x: x / 3,
    lambda x: 1 - x,
    lambda x: 0.5 * x**2,
    lambda x: jnp.sqrt(x * x + 0.5),
    lambda x: jnp.clip(x, -0.6, 0.8),
    lambda x: jnp.where(x > 0, x, 0.1 * x),
    lambda x: jnp.where(jnp.isfinite(x), x, 0),
]
BINARY = [
    jnp.add,
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.maximum,
    gated,
    lambda x, y: x - 0.1 * y,
    lambda x, y: 0.9 * x + 0.1 * y,
    lambda x, y: x / (1 + y * y),
]


def weights_like(x, phase=0):
    """Fixed factors that differ by position, so that a sum notices elements changing places."""
    return np.cos(np.arange(x.size) + phase).reshape(x.shape).astype(np.float32)


def checksum(tree):
    """One number that depends on every floating-point element of `tree`."""
    leaves = [x for x in jax.tree.leaves(tree) if is_float(x)]
    return sum(jnp.vdot(x, weights_like(x, phase)) for phase, x in enumerate(leaves))
