"""Forward and backward of two stacked recurrent layers, with gradients for weights and inputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from examples.benchmarks import cudnn, data, lineups
from examples.benchmarks.case import Case, Contender, Peer
from examples.models.rnn import LayerNormLSTMCell, ReLUCell, StackedRNN


class Size(NamedTuple):
    """Inputs are as wide as the state, and weights have the inputs' dtype unless `mixed`."""

    length: int
    batch: int
    width: int
    dtype: Any = jnp.float32
    mixed: bool = False


SIZES = {
    "cpu": Size(35, 20, 256),
    "ptb-large": Size(35, 20, 1500),
    "long": Size(512, 64, 512, jnp.bfloat16),
    "narrow": Size(1024, 64, 64),
}
CELLS = {
    "optimized-lstm": nn.OptimizedLSTMCell,
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
    "layer-norm-lstm": LayerNormLSTMCell,
}


def cases(tiny: bool) -> Iterator[Case]:
    """Every cell at every size."""
    for size_name, size in SIZES.items():
        for cell_name, cell in CELLS.items():
            shrunk = Size(6, 3, 8, size.dtype) if tiny else size
            with_peers = cell is not LayerNormLSTMCell
            yield rnn_case(f"{size_name}/{cell_name}", cell, shrunk, with_peers=with_peers)


def rnn_case(name: str, cell: Any, size: Size, *, with_peers: bool) -> Case:
    """One cell at one size, beside cuDNN if `with_peers`."""
    # A GPU's float32 matmul keeps ten bits. In bfloat16 the baseline is the inaccurate one: it
    # adds each step's weight gradient to a bfloat16 sum.
    # With ten bits, some inputs of a ReLU also change their sign, and so lose their gradient.
    tolerance = 0.02 if size.dtype == jnp.float32 and cell is not ReLUCell else 0.15
    steps = StackedRNN.layers * size.length
    return Case(name, partial(_contenders, cell, size, with_peers), tolerance, steps=steps)


def _contenders(cell: Any, size: Size, with_peers: bool) -> list[Contender | Peer]:
    model = StackedRNN(size.width, cell, **{"dtype" if size.mixed else "param_dtype": size.dtype})
    inputs = data.normal(size[:3], size.dtype)
    cotangent = data.normal(size[:3], size.dtype, seed=1)
    params = data.random_variables(model, inputs)["params"]

    def objective(params: Any, inputs: jax.Array, cotangent: jax.Array) -> jax.Array:
        outputs: Any = model.apply({"params": params}, inputs)
        return jnp.sum(outputs * cotangent)

    def result(grads: Any) -> dict[str, Any]:
        return {"weights": grads[0], "inputs": grads[1]}

    args = (params, inputs, cotangent)
    ours = lineups.stateless(jax.grad(objective, argnums=(0, 1)), args, result)
    return [*ours, *(cudnn.peers(*args) if with_peers else [])]
