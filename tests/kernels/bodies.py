"""From a seed to a loop with a random step, and the check that its kernel is right."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.kernels.checks import as_kernels
from tests.passes.loops.checks import QUICK, normal
from tests.properties.agreement import assert_agrees


def _position(x):
    """An index for each row, which rounding cannot change, and which may be out of bounds."""
    return (x[..., :1] * 4).astype(jnp.int32)


def _slots(x):
    return jnp.arange(x.shape[-1])


# Each takes two values of a step, its input and its key, with any batch axes first.
_OPERATIONS = [
    lambda a, b, x, key: a * b,
    lambda a, b, x, key: a - 0.5 * b,
    lambda a, b, x, key: a / (2 + b**2),
    lambda a, b, x, key: jnp.maximum(a, x),
    lambda a, b, x, key: jnp.logaddexp(a, b),
    lambda a, b, x, key: jnp.sin(a) * jax.nn.sigmoid(b),
    lambda a, b, x, key: jnp.where(x > 0, a, b),
    lambda a, b, x, key: a + x.astype(jnp.bfloat16).astype(x.dtype),
    lambda a, b, x, key: jnp.roll(a, 1, -1) + b[..., ::-1],
    lambda a, b, x, key: jnp.concatenate([a[..., 1:], b[..., :1]], -1),
    lambda a, b, x, key: a - b.mean(-1, keepdims=True),
    lambda a, b, x, key: jax.nn.softmax(a) * b,
    lambda a, b, x, key: jnp.cumsum(a, -1) / a.shape[-1],
    lambda a, b, x, key: (a[..., None] * b[..., None, :]).mean(-2),
    lambda a, b, x, key: jnp.einsum("...i,...i->...", a, b)[..., None] * x / a.shape[-1],
    lambda a, b, x, key: jnp.where(_slots(x) == x.argmax(-1, keepdims=True), a, b),
    lambda a, b, x, key: b + jnp.take_along_axis(a, _position(x), -1, mode="clip"),
    lambda a, b, x, key: a.at[..., _position(x).ravel()[0]].add(b[..., 0]),
    lambda a, b, x, key: lax.cond(x.ravel()[0] > 0, jnp.add, jnp.multiply, a, b),
    lambda a, b, x, key: lax.fori_loop(0, 2, lambda i, v: 0.5 * jnp.cos(v) + i * b, a),
    lambda a, b, x, key: a * jax.random.uniform(key, a.shape, jnp.float32),
]


def generate(seed):
    """A function, its arguments, and how many threads take a row, if that is not to be chosen."""
    rng = random.Random(seed)
    steps, width = rng.choice([2, 3, 7, 16, 35]), rng.choice([1, 2, 3, 5, 8, 13, 33])
    batch = rng.choice([(), (1,), (3,), (2, 3), (7,)])
    is_mapped, is_shared, reverse, has_gradient = (rng.random() < 0.5 for _ in range(4))
    plan = [
        (rng.choice(_OPERATIONS), rng.randrange(4 + n), rng.randrange(4 + n))
        for n in range(rng.randint(2, 7))
    ]

    def loop(w, xs):
        def step(carry, x):
            *state, key = carry
            key, subkey = jax.random.split(key)
            values = [*state, x, jnp.broadcast_to(w, x.shape)]
            for operation, first, second in plan:
                values.append(operation(values[first], values[second], x, subkey))
            mixed = sum(values[4:]) / len(plan)
            return (0.5 * jnp.tanh(mixed + x), 0.5 * state[0] + 0.1 * w, key), values[-1]

        start = jnp.zeros_like(xs[0]), jnp.ones_like(xs[0]), jax.random.key(seed)
        carry, ys = lax.scan(step, start, xs, reverse=reverse)
        return carry[0] + carry[1], ys

    model = loop
    for _ in batch * is_mapped:
        model = jax.vmap(model, (None if is_shared else 0, 1), (0, 1))
    loss = lambda *args: sum(jnp.sum(jnp.sin(x)) for x in model(*args))
    w = normal(*batch * (not is_shared), width, seed=seed, scale=0.5)
    xs = normal(steps, *batch, width, seed=seed + 1, scale=0.5)
    if not has_gradient and rng.random() < 0.3:
        xs.flat[rng.randrange(xs.size)] = np.nan
    threads = rng.choice([None, None, 32, 64] + [1, 4] * (width < 13 and is_mapped))
    return jax.grad(loss, (0, 1)) if has_gradient else model, (w, xs), threads


def check_seed(seed):
    """Raises if the kernels are wrong. Returns how many there are."""
    fun, args, threads = generate(seed)
    with jax.default_matmul_precision("highest"):
        result = as_kernels(fun, *args, threads=threads, may_decline=True)
        options = {**QUICK, "xla_allow_excess_precision": False}
        assert_agrees(result.fun, fun, args, options, args[1].size)
    return result.codes.count("one-kernel")
