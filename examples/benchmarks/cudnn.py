"""cuDNN's fixed cells, through JAX and through torch, holding a flax `StackedRNN`'s weights.

Like the flax contenders, each computes the gradients of `sum(outputs * cotangent)` for its weights
and its inputs. The inputs' gradient has passed through every weight, and is what is compared.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.benchmarks import torch_peer
from examples.benchmarks.case import Contender, Peer, Runner


class Layer(NamedTuple):
    """One layer's weights as cuDNN lays them out: transposed, with the gates stacked."""

    weight_ih: np.ndarray
    weight_hh: np.ndarray
    bias_ih: np.ndarray
    bias_hh: np.ndarray


def peers(params: Any, inputs: np.ndarray, cotangent: np.ndarray) -> list[Contender | Peer]:
    """Those that serve this cell, dtype and device. `inputs` is `(time, batch, width)`."""
    layers = layers_of(params)
    kind = {4: "LSTM", 3: "GRU", 1: "RNN"}[len(layers[0].bias_hh) // inputs.shape[-1]]
    start = partial(_start_torch, kind, layers, inputs, cotangent)
    if not torch_peer.on_gpu():
        return [Peer("torch", start, requires="torch")] if inputs.dtype == np.float32 else []
    found: list[Contender | Peer] = [
        Peer("torch cuDNN", start, requires="torch"),
        Peer("torch CUDA graph", partial(start, as_graph=True), requires="torch"),
    ]
    if kind == "LSTM" and inputs.dtype == np.float32:
        found.insert(0, _experimental_rnn(layers, inputs, cotangent))
    return found


def layers_of(params: Any) -> list[Layer]:
    """Convert the parameters of a stack of flax's LSTM, GRU or simple cells."""
    return [_convert(params[name]) for name in sorted(params)]


def _convert(cell: dict[str, Any]) -> Layer:
    gates = "ifgo" if "if" in cell else "rzn" if "ir" in cell else [""]

    def kernels(side: str) -> np.ndarray:
        return np.concatenate([cell[side + gate]["kernel"] for gate in gates], axis=1).T

    def biases(side: str) -> np.ndarray:
        zeros = np.zeros_like(cell[side + gates[0]]["kernel"][0])
        return np.concatenate([cell[side + gate].get("bias", zeros) for gate in gates])

    return Layer(kernels("i"), kernels("h"), biases("i"), biases("h"))


def flat_weights(layers: list[Layer]) -> np.ndarray:
    """The one vector that `jax.experimental.rnn` takes: all matrices, then all biases."""
    matrices = [matrix.ravel() for layer in layers for matrix in layer[:2]]
    return np.concatenate(matrices + [bias for layer in layers for bias in layer[2:]])


def _experimental_rnn(layers: list[Layer], inputs: np.ndarray, cotangent: np.ndarray) -> Contender:
    length, batch, width = inputs.shape

    def objective(weights: jax.Array, inputs: jax.Array, cotangent: jax.Array) -> jax.Array:
        from jax.experimental import rnn

        zeros = jnp.zeros((len(layers), batch, width), jnp.float32)
        lengths = jnp.full(batch, length, jnp.int32)
        sizes = (width, width, len(layers))
        outputs, _, _ = rnn.lstm(inputs, zeros, zeros, weights, lengths, *sizes, 0.0, False)
        return jnp.sum(outputs * cotangent)

    batch_first = [np.ascontiguousarray(x.swapaxes(0, 1)) for x in (inputs, cotangent)]
    return Contender(
        "jax.experimental.rnn",
        jax.jit(jax.grad(objective, argnums=(0, 1))),
        (flat_weights(layers), *batch_first),
        result=lambda grads: {"inputs": grads[1].swapaxes(0, 1)},
    )


def _start_torch(
    kind: str,
    layers: list[Layer],
    inputs: np.ndarray,
    cotangent: np.ndarray,
    as_graph: bool = False,
) -> Runner:
    import torch

    # torch hands float16 to cuDNN, but not bfloat16.
    dtype = torch.float32 if inputs.dtype == np.float32 else torch.float16
    x = torch_peer.to_torch(inputs, dtype).requires_grad_()
    output_grad = torch_peer.to_torch(cotangent, dtype)
    width = inputs.shape[-1]
    options = {
        "device": x.device,
        "dtype": dtype,
        **({"nonlinearity": "relu"} if kind == "RNN" else {}),
    }
    model = getattr(torch.nn, kind)(width, width, len(layers), **options)
    model.load_state_dict(
        {
            f"{name}_l{index}": torch_peer.to_torch(array, dtype)
            for index, layer in enumerate(layers)
            for name, array in layer._asdict().items()
        }
    )
    model.flatten_parameters()
    sources = [x, *model.parameters()]

    def gradients() -> Any:
        return torch.autograd.grad(model(x)[0], sources, output_grad)

    call: Callable[[], Any] = torch_peer.as_cuda_graph(gradients) if as_graph else gradients
    return torch_peer.torch_runner(call, {"inputs": torch_peer.to_numpy(call()[0])})
