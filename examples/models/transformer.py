"""GPT-2 and the vision transformer, which share their block, and one with flax's attention."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Block(nn.Module):
    """Pre-norm self-attention and MLP."""

    heads: int
    is_causal: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        qkv = nn.Dense(3 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        query, key, value = jnp.split(qkv.reshape(batch, length, 3 * self.heads, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=self.is_causal)
        x = x + nn.Dense(width, dtype=self.dtype)(attended.reshape(x.shape))
        hidden = nn.Dense(4 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        return x + nn.Dense(width, dtype=self.dtype)(nn.gelu(hidden))


class GPT(nn.Module):
    """Tokens `(batch, time)` to logits, with tied embeddings. The defaults are GPT-2 small."""

    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        positions = self.param(
            "positions", nn.initializers.normal(0.02), (self.context, self.width)
        )
        x = embed(tokens) + positions[: tokens.shape[1]].astype(self.dtype)
        for _ in range(self.layers):
            x = Block(self.heads, is_causal=True, dtype=self.dtype)(x)
        return embed.attend(nn.LayerNorm(dtype=self.dtype)(x))


class ViT(nn.Module):
    """Images `(batch, height, width, 3)` to logits, mean-pooled. The defaults are ViT-S/16."""

    classes: int = 1000
    patch: int = 16
    width: int = 384
    layers: int = 12
    heads: int = 6
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        patch = (self.patch, self.patch)
        x = nn.Conv(self.width, patch, strides=patch, dtype=self.dtype)(images)
        x = x.reshape(len(images), -1, self.width)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(self.dtype)
        for _ in range(self.layers):
            x = Block(self.heads, is_causal=False, dtype=self.dtype)(x)
        pooled = nn.LayerNorm(dtype=self.dtype)(x).mean(axis=1)
        return nn.Dense(self.classes, dtype=self.dtype)(pooled)


class MaskedTransformer(nn.Module):
    """Tokens `(batch, time)` to logits. Unless it is causal, token 0 is padding, as for BERT."""

    vocabulary: int
    is_causal: bool
    width: int = 768
    layers: int = 12
    heads: int = 12
    dtype: Any = jnp.bfloat16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        norm, dense = partial(nn.LayerNorm, dtype=self.dtype), partial(nn.Dense, dtype=self.dtype)
        mask = self.make_mask(tokens)
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        length = tokens.shape[1]
        x = embed(tokens) + nn.Embed(length, self.width, dtype=self.dtype)(jnp.arange(length))
        for layer in range(self.layers):
            x += self.attend(norm()(x), mask, layer)
            x += dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x))))
        return embed.attend(norm()(x))

    def make_mask(self, tokens: jax.Array) -> jax.Array:
        """Nonzero where a query sees a key. It broadcasts to `(batch, heads, time, time)`."""
        return nn.make_causal_mask(tokens) if self.is_causal else (tokens > 0)[:, None, None]

    def attend(self, x: jax.Array, mask: jax.Array, layer: int) -> jax.Array:
        """The self-attention of one layer. A subclass can name its parameters by `layer`."""
        return nn.MultiHeadDotProductAttention(self.heads, self.dtype)(x, mask=mask)
