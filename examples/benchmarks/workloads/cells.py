"""Recurrent cells whose weights fit on a GPU's chip, with float32 parameters."""

from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp

from examples.benchmarks.case import Case
from examples.benchmarks.workloads.rnn import Size, rnn_case
from examples.models.rnn import LayerNormLSTMCell, ReLUCell, SLSTMCell

IN_CUDNN = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell, "relu": ReLUCell}
CELLS = {**IN_CUDNN, "layer-norm-lstm": LayerNormLSTMCell, "slstm": SLSTMCell}
SIZES = [
    ("lstm", "float32", 1024, 64, 64),
    ("gru", "float32", 128, 64, 128),
    ("relu", "float32", 512, 64, 256),
    ("lstm", "bfloat16", 512, 64, 128),
    ("lstm", "bfloat16", 512, 64, 256),
    ("gru", "bfloat16", 512, 64, 256),
    ("lstm", "bfloat16", 512, 64, 512),
    ("lstm", "bfloat16", 1024, 16, 768),
    ("layer-norm-lstm", "float32", 512, 64, 64),
    ("layer-norm-lstm", "bfloat16", 512, 64, 256),
    ("slstm", "float32", 512, 64, 64),
    ("slstm", "bfloat16", 512, 64, 256),
    ("lstm", "float16", 300, 1, 100),
    ("gru", "float32", 200, 37, 300),
]


def cases(tiny: bool) -> Iterator[Case]:
    """Those that cuDNN has run beside it."""
    for cell, dtype, *shape in SIZES:
        size = Size(*((6, 3, 8) if tiny else shape), getattr(jnp, dtype), mixed=True)
        name = f"{cell}/{dtype}/{'x'.join(map(str, shape))}"
        yield rnn_case(name, CELLS[cell], size, with_peers=cell in IN_CUDNN)
