"""From a seed to an attention in half precision, with random sizes, masks and spelling."""

import random

import jax
import jax.numpy as jnp
import numpy as np

from tests.passes.attention.checks import HALF, with_gradients
from tests.passes.loops.checks import normal

_LOWEST = float(jnp.finfo(HALF).min)

# Each maps the queries' and keys' positions, and the rows' lengths, to the pairs that are kept.
_MASKS = [
    lambda t, s, lengths: s <= t,
    lambda t, s, lengths: (s <= t) & (t - s < 3),
    lambda t, s, lengths: s >= t,
    lambda t, s, lengths: (s + t) % 3 != 1,
    lambda t, s, lengths: s < lengths,
    lambda t, s, lengths: (s < lengths) & (t < lengths),
]
_HIDINGS = [
    lambda kept, x: jnp.where(kept, x, _LOWEST),
    lambda kept, x: jnp.where(kept, x, -jnp.inf),
    lambda kept, x: jnp.where(~kept, -1e9, x),
    lambda kept, x: x + jnp.where(kept, 0, -1e9).astype(x.dtype),
]


def _by_hand(scores):
    exp = jnp.exp(scores - scores.max(-1, keepdims=True))
    return exp / exp.sum(-1, keepdims=True)


def generate(seed):
    """A function and its arguments."""
    rng = random.Random(seed)
    rows, heads, size = rng.randint(1, 3), rng.randint(1, 4), rng.choice([8, 16, 24, 64])
    steps = rng.choice([2, 7, 12, 33, 130])
    key_steps = rng.choice([steps, steps, steps, 5, 16])
    order = "".join(rng.sample("btn", 3)) + "h"
    key_order = order.replace("t", "s")
    masks = [(rng.choice(_MASKS), rng.choice(_HIDINGS)) for _ in range(rng.choice([0, 1, 1, 2]))]
    has_bias, scales_queries, is_wide = (rng.random() < 0.3 for _ in range(3))
    softmax, positions = rng.choice([jax.nn.softmax, _by_hand]), rng.choice([jnp, np]).arange

    factors = random.Random(f"factors {seed}")
    is_widened, is_gated = (factors.random() < 0.2 for _ in range(2))
    gate = np.int32([factors.randint(0, 2) for _ in range(heads)])
    is_spread = factors.random() < 0.3

    def attend(q, k, v, bias, lengths):
        q, k = (x.astype(jnp.float32) if is_widened else x for x in (q, k))
        q = q * size**-0.5 if scales_queries else q
        wide = jnp.float32 if is_wide else None
        scores = jnp.einsum(f"{order},{key_order}->bnts", q, k, preferred_element_type=wide)
        scores = scores if scales_queries else scores / size**0.5
        scores = scores + bias if has_bias else scores
        for mask, hide in masks:
            kept = mask(positions(steps)[:, None], positions(key_steps), lengths)
            scores = hide(kept & jnp.ones(scores.shape, bool) if is_spread else kept, scores)
        weights = softmax(scores).astype(v.dtype)
        weights = jnp.einsum("bnts,n->bnts", weights, gate) if is_gated else weights
        return jnp.einsum(f"bnts,{key_order}->{order}", weights, v)

    sizes = {"b": rows, "t": steps, "s": key_steps, "n": heads, "h": size}
    arrays = [
        normal(*map(sizes.get, axes), seed=seed + n, dtype=HALF)
        for n, axes in enumerate([order, key_order, key_order, "nts"])
    ]
    lengths = np.int32([rng.randint(0, key_steps) for _ in range(rows)]).reshape(rows, 1, 1, 1)
    fun = rng.choice([attend, attend, attend, jax.checkpoint(attend), jax.jit(attend)])
    argnums = rng.choice([(), (0,), (2,), (0, 1, 2), (0, 1, 2), (0, 1, 2, 3)])
    return with_gradients(fun, argnums) if argnums else fun, (*arrays, lengths)
