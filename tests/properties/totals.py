"""Random running totals beside a recurrence, on data that shows a sum taken in the wrong place."""

import dataclasses
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers import run_passes
from tests.properties.agreement import assert_as_accurate
from tests.properties.arithmetic import cast
from tests.properties.check import quickly

BATCH, WIDTH = 4, 8

# Each maps two large arrays that nearly agree, and a state near 1, to the terms that a step adds.
TERMS = {
    "difference": lambda p, q, h: [p - q],
    "negated": lambda p, q, h: [-q + p + h],
    "two terms": lambda p, q, h: [p, -q],
    "columns": lambda p, q, h: [jnp.stack([p, -q], -1).sum(-1)],
    "products": lambda p, q, h: [h.T @ p - h.T @ q],
    "product": lambda p, q, h: [h.T @ (p - q)],
    "offset": lambda p, q, h: [p - jnp.round(p.mean())],
    "plain": lambda p, q, h: [p],
}
# Each is applied to every term. `big` is near the largest float32.
WRAPPERS = {
    "none": lambda x, big: x,
    "moved": lambda x, big: -x.T[::-1],
    "scaled": lambda x, big: x * big * 1e-3 * 1e-3 / big,
    "shrunk": lambda x, big: jnp.minimum(jnp.abs(x), 1) * big * (1 / big),
    "chosen": lambda x, big: jnp.where(big > 0, x, jnp.inf),
    "float16": lambda x, big: cast(cast(x, jnp.float16), x.dtype),
    "bfloat16": lambda x, big: cast(cast(x, jnp.bfloat16), x.dtype),
}


@dataclasses.dataclass(frozen=True)
class Totals:
    """`fun(*args)` is one total, to be traced with 64-bit types if `x64`."""

    fun: Callable
    args: tuple
    x64: bool
    target: str

    def check(self):
        """Raises if the rewritten total is less accurate. Returns the passes' decisions."""
        # On a GPU, XLA drops a round trip through half precision that lies within one loop. The
        # rewrite may part its two casts, and would be blamed for rounding as the program says.
        options = {**quickly(), "xla_allow_excess_precision": False}
        with jax.enable_x64(self.x64):
            passes = "loops", "buckets"
            fun, _, decisions = run_passes(self.fun, *self.args, passes=passes, target=self.target)
            assert_as_accurate(fun, self.fun, self.args, options)
        return decisions


def running_total(terms, dtype=None, **options):
    """A function of `arguments` that adds up `terms(p, q, h, big)`, in `dtype` if there is one."""

    def fun(w, big, xs, ps, qs):
        def added(p, q, h):
            return [t if dtype is None else t.astype(dtype) for t in terms(p, q, h, big)]

        def step(carry, item):
            h = jnp.tanh(item[0] @ w + carry[0] @ w)
            return (h, sum(added(*item[1:], h), carry[1])), h

        first = jnp.zeros_like(added(ps[0], qs[0], xs[0])[0])
        (h, total), _ = lax.scan(step, (xs[0], first), (xs, ps, qs), **options)
        return jnp.where(h[0, 0] < 2, total, 0)  # always, but it keeps the recurrence alive

    return fun


def arguments(steps=400, offset=3000, difference=0.01, seed=0):
    draw = np.random.default_rng(seed).standard_normal
    shape = steps, BATCH, WIDTH
    ps = offset * (1 + 0.003 * draw(shape))
    arrays = 0.2 * draw((WIDTH, WIDTH)), 1e37, 1 + draw(shape), ps, ps + difference * draw(shape)
    return tuple(np.array(array, np.float32) for array in arrays)


def generate(seed):
    rng = random.Random(seed)
    start = list(TERMS.values())[seed % len(TERMS)]
    wrap, x64 = rng.choice(list(WRAPPERS.values())), rng.random() < 0.3
    fun = running_total(
        lambda p, q, h, big: [wrap(term, big) for term in start(p, q, h)],
        jnp.float64 if x64 else None,
        reverse=rng.random() < 0.3,
    )
    if rng.random() < 0.15:
        fun = _recomputed(fun)
    sizes = rng.choice([256, 301]), rng.choice([-3000, 1000, 20000]), rng.choice([0.01, 0.1])
    return Totals(fun, arguments(*sizes, seed), x64, rng.choice(["cpu", "gpu"]))


def _recomputed(fun):
    """The same total, from the copy of its loop that a checkpoint puts in a backward pass."""

    def gradient(*args):
        scaled = jax.checkpoint(lambda factor, *args: jnp.sum(factor * fun(*args)))
        return jax.grad(scaled)(jnp.ones_like(jax.eval_shape(fun, *args)), *args)

    return gradient
