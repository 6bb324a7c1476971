"""A deep, narrow residual MLP: many small parameters and little arithmetic."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class DeepMLP(nn.Module):
    """Residual blocks of layer norm, dense, GELU, dense. The output has the input's shape."""

    blocks: int = 32
    hidden: int = 256
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(self.dtype)
        for _ in range(self.blocks):
            y = nn.LayerNorm(dtype=self.dtype)(x)
            y = nn.gelu(nn.Dense(self.hidden, dtype=self.dtype)(y))
            x = x + nn.Dense(x.shape[-1], dtype=self.dtype)(y)
        return x
