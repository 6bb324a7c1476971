"""The GPT of `transformers` with other libraries' attention, and with other masks.

Two of the cases need equinox and dm-haiku.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from examples.benchmarks import training
from examples.benchmarks.case import Case
from examples.models.transformer import MaskedTransformer

_WINDOW = 256
_DOCUMENT = 256  # one token in this many starts a document


class _Equinox(MaskedTransformer):
    def attend(self, x: jax.Array, mask: jax.Array, layer: int) -> jax.Array:
        import equinox as eqx

        make = partial(eqx.nn.MultiheadAttention, self.heads, self.width)
        weights, static = eqx.partition(make(key=jax.random.key(layer)), eqx.is_array)
        leaves, structure = jax.tree.flatten(weights)
        leaves = self.param(f"attention_{layer}", lambda _: leaves)
        attention = eqx.combine(structure.unflatten(_cast(leaves, self.dtype)), static)
        return jax.vmap(attention, (0, 0, 0, None))(x, x, x, mask[0, 0] > 0)


class _Haiku(MaskedTransformer):
    def attend(self, x: jax.Array, mask: jax.Array, layer: int) -> jax.Array:
        import haiku as hk

        @hk.transform
        def attention(x: jax.Array) -> jax.Array:
            init = hk.initializers.VarianceScaling()
            module = hk.MultiHeadAttention(self.heads, self.width // self.heads, w_init=init)
            return module(x, x, x, mask)

        weights = self.param(f"attention_{layer}", attention.init, x.astype(jnp.float32))
        return attention.apply(_cast(weights, self.dtype), None, x)


class _Window(MaskedTransformer):
    def attend(self, x: jax.Array, mask: jax.Array, layer: int) -> jax.Array:
        qkv = nn.Dense(3 * self.width, dtype=self.dtype)(x)
        heads = jnp.split(qkv.reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(
            *heads, is_causal=True, local_window_size=(_WINDOW - 1, 0)
        )
        return nn.Dense(self.width, dtype=self.dtype)(attended.reshape(x.shape))


class _Segments(MaskedTransformer):
    def make_mask(self, tokens: jax.Array) -> jax.Array:
        document = jnp.cumsum(tokens % _DOCUMENT == 0, axis=1)
        is_same = nn.make_attention_mask(document, document, jnp.equal)
        return nn.combine_masks(super().make_mask(tokens), is_same)


def _cast(weights: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda weight: weight.astype(dtype), weights)


def cases(tiny: bool) -> Iterator[Case]:
    """Two libraries' causal attention, a sliding window, and documents packed into rows."""
    kinds = {"equinox": _Equinox, "haiku": _Haiku, "window": _Window, "segments": _Segments}
    for name, kind in kinds.items():
        model, size = kind(50304, is_causal=True), (8, 1024)
        if tiny:
            model, size = model.clone(vocabulary=99, width=24, layers=1), (2, 8)
        tx = training.clipped_adamw()
        build = partial(training.language_modelling, model, tx, *size, by_moment=True)
        yield Case(name, build, tolerance=0.05, min_calls=training.PIPELINED_STEPS)
