"""Stacked recurrent layers, from flax's cells or a hand-written one."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

LSTMState = tuple[jax.Array, jax.Array]


def lstm_update(memory: jax.Array, gates: jax.Array) -> LSTMState:
    """The next memory, and the output gate, from pre-activations in the order i, f, g, o."""
    write, keep, candidate, read = jnp.split(gates, 4, axis=-1)
    memory = nn.sigmoid(keep) * memory + nn.sigmoid(write) * jnp.tanh(candidate)
    return memory, nn.sigmoid(read)


def orthogonal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """flax's initializer for recurrent weights, whose QR decomposition needs float32."""
    return nn.initializers.orthogonal()(key, shape, jnp.float32).astype(dtype)


class LayerNormLSTMCell(nn.RNNCellBase):
    """An LSTM with layer norm on its gates and on its memory: a cell that cuDNN doesn't have."""

    features: int
    param_dtype: Any = jnp.float32
    recurrent_kernel_init: Any = orthogonal

    @nn.compact
    def __call__(self, state: LSTMState, x: jax.Array) -> tuple[LSTMState, jax.Array]:
        memory, hidden = state
        dtype = self.param_dtype
        dense = partial(nn.Dense, 4 * self.features, use_bias=False, param_dtype=dtype)
        gates = dense()(x) + dense(kernel_init=self.recurrent_kernel_init)(hidden)
        gates = nn.LayerNorm(param_dtype=dtype, name="gate_norm")(gates)
        memory, read = lstm_update(memory, gates)
        hidden = read * jnp.tanh(nn.LayerNorm(param_dtype=dtype)(memory))
        return (memory, hidden), hidden

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array, input_shape: tuple[int, ...]) -> LSTMState:
        zeros = jnp.zeros((*input_shape[:-1], self.features), self.param_dtype)
        return zeros, zeros

    @property
    def num_feature_axes(self) -> int:
        return 1


class StackedRNN(nn.Module):
    """Layers of one kind of cell over `(time, batch, features)`, each layer in its own loop."""

    width: int
    cell: Any = nn.OptimizedLSTMCell
    layers: int = 2
    param_dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        for layer in range(self.layers):
            cell = self.cell(
                self.width,
                param_dtype=self.param_dtype,
                recurrent_kernel_init=orthogonal,
                name=f"layer_{layer}",
            )
            x = nn.RNN(cell, time_major=True)(x)
        return x


class RNNLanguageModel(nn.Module):
    """Tokens `(batch, time)` to logits."""

    vocabulary: int
    width: int
    cell: Any = nn.OptimizedLSTMCell
    layers: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width, embedding_init=nn.initializers.normal(1.0))
        hidden = StackedRNN(self.width, self.cell, self.layers)(embed(tokens.T))
        return nn.Dense(self.vocabulary)(hidden).swapaxes(0, 1)
