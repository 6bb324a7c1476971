"""PaddingRNN, the Penn Treebank language model of PaddlePaddle's benchmarks."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from examples.models.rnn import LSTMState, lstm_update

Carry = tuple[LSTMState, ...]


class _AllLayers(nn.Module):
    """One time step of every layer; each has one matrix for its input and state together."""

    dropout: float

    @nn.compact
    def __call__(self, carry: Carry, x: jax.Array) -> tuple[Carry, jax.Array]:
        states = []
        for memory, hidden in carry:
            gates = nn.Dense(4 * hidden.shape[-1])(jnp.concatenate([x, hidden], axis=-1))
            memory, read = lstm_update(memory, gates)
            hidden = read * jnp.tanh(memory)
            states.append((memory, hidden))
            x = nn.Dropout(self.dropout, deterministic=False)(hidden)
        return tuple(states), x


class PaddingRNN(nn.Module):
    """Maps a carry and tokens `(time, batch)` to the next carry and logits.

    The carry has a `(memory, hidden)` pair for each layer. The defaults are the large model.
    """

    vocabulary: int = 10_000
    width: int = 1500
    dropout: float = 0.65

    @nn.compact
    def __call__(self, carry: Carry, tokens: jax.Array) -> tuple[Carry, jax.Array]:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x = nn.Dropout(self.dropout, deterministic=False)(x)
        over_time = nn.scan(
            _AllLayers, variable_broadcast="params", split_rngs={"params": False, "dropout": True}
        )
        carry, x = over_time(self.dropout)(carry, x)
        return carry, nn.Dense(self.vocabulary)(x)
