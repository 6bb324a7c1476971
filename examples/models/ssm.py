"""A language model of selective state-space layers, each written with a plain `lax.scan`."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class SelectiveLayer(nn.Module):
    """Each channel has `states` decaying memories. The input says what to write, keep and read."""

    states: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        _, batch, width = x.shape
        value, gate, pace = jnp.split(nn.Dense(3 * width)(x), 3, axis=-1)
        write, read = jnp.split(nn.Dense(2 * self.states)(x), 2, axis=-1)
        slowest_first = jnp.linspace(-2.0, 1.5, self.states)
        rates = jnp.exp(self.param("log_rates", lambda _: jnp.tile(slowest_first, (width, 1))))

        def step(memory: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            value, pace, write, read = token
            kept = jnp.exp(-pace[..., None] * rates) * memory
            memory = kept + (pace * value)[..., None] * write[:, None]
            return memory, jnp.mean(memory * read[:, None], axis=-1)

        empty = jnp.zeros((batch, width, self.states))
        _, recalled = jax.lax.scan(step, empty, (value, nn.sigmoid(pace), write, read))
        return nn.Dense(width)((recalled + value) * nn.silu(gate))


class StateSpaceLanguageModel(nn.Module):
    """Maps tokens of shape (batch, time) to the logits of each next token."""

    vocabulary: int
    width: int
    layers: int
    states: int = 8

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens.T)
        for _ in range(self.layers):
            x += SelectiveLayer(self.states)(nn.RMSNorm()(x))
        return nn.Dense(self.vocabulary)(nn.RMSNorm()(x)).swapaxes(0, 1)
