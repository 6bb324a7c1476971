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
    dtype: Any = None

    @nn.compact
    def __call__(self, state: LSTMState, x: jax.Array) -> tuple[LSTMState, jax.Array]:
        memory, hidden = state
        types = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        dense = partial(nn.Dense, 4 * self.features, use_bias=False, **types)
        gates = dense()(x) + dense(kernel_init=self.recurrent_kernel_init)(hidden)
        gates = nn.LayerNorm(name="gate_norm", **types)(gates)
        memory, read = lstm_update(memory, gates)
        hidden = read * jnp.tanh(nn.LayerNorm(**types)(memory))
        return (memory, hidden.astype(memory.dtype)), hidden

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array, input_shape: tuple[int, ...]) -> LSTMState:
        zeros = jnp.zeros((*input_shape[:-1], self.features), self.param_dtype)
        return zeros, zeros

    @property
    def num_feature_axes(self) -> int:
        return 1


class SLSTMCell(nn.RNNCellBase):
    """The sLSTM of Beck et al., "xLSTM" (2024): exponential gates, and a matrix for each head."""

    features: int
    param_dtype: Any = jnp.float32
    recurrent_kernel_init: Any = orthogonal
    dtype: Any = None
    heads: int = 4

    @nn.compact
    def __call__(self, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        memory, normalizer, stabilizer, hidden = state
        size = self.features // self.heads
        shape = self.heads, size, 4, size
        weights = self.param("recurrent", self.recurrent_kernel_init, shape, self.param_dtype)
        gates = nn.Dense(4 * self.features, dtype=self.dtype, param_dtype=self.param_dtype)(x)
        heads = hidden.reshape(-1, self.heads, size).astype(gates.dtype)
        recurrent = jnp.einsum("bhk,hkgn->bghn", heads, weights.astype(gates.dtype))
        write, keep, candidate, read = jnp.split(gates + recurrent.reshape(gates.shape), 4, axis=-1)
        keep = nn.log_sigmoid(keep) + stabilizer
        stabilizer = jnp.maximum(keep, write)
        write, keep = jnp.exp(write - stabilizer), jnp.exp(keep - stabilizer)
        memory = keep * memory + write * jnp.tanh(candidate)
        normalizer = keep * normalizer + write
        hidden = nn.sigmoid(read) * memory / normalizer
        return (memory, normalizer, stabilizer, hidden), hidden

    @nn.nowrap
    def initialize_carry(self, rng: jax.Array, input_shape: tuple[int, ...]) -> Any:
        zeros = jnp.zeros((*input_shape[:-1], self.features), self.param_dtype)
        return zeros, zeros + 1, zeros, zeros

    @property
    def num_feature_axes(self) -> int:
        return 1


ReLUCell = partial(nn.SimpleCell, activation_fn=nn.relu)


class StackedRNN(nn.Module):
    """Layers of one kind of cell over `(time, batch, features)`, each layer in its own loop.

    With a `dtype`, the cells compute in that, whatever their `param_dtype`.
    """

    width: int
    cell: Any = nn.OptimizedLSTMCell
    layers: int = 2
    param_dtype: Any = jnp.float32
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Any) -> jax.Array:
        mixed = {} if self.dtype is None else {"dtype": self.dtype}
        for layer in range(self.layers):
            cell = self.cell(
                self.width,
                param_dtype=self.param_dtype,
                recurrent_kernel_init=orthogonal,
                name=f"layer_{layer}",
                **mixed,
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
