"""Shapes and models that nothing was tuned on, to check that no rewrite makes a step worse."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from examples.benchmarks import training
from examples.benchmarks.case import Case
from examples.benchmarks.workloads.rnn import CELLS, Size, rnn_case
from examples.models.convnet import DenseNet
from examples.models.transformer import ViT

# The eight corners of length x batch x width, and some points between them.
_GPU_RNNS = [
    ("optimized-lstm", Size(8, 1, 32)),
    ("gru", Size(8, 1, 2048)),
    ("gru", Size(8, 256, 32)),
    ("optimized-lstm", Size(8, 256, 2048)),
    ("gru", Size(2048, 1, 32)),
    ("optimized-lstm", Size(2048, 1, 2048)),
    ("optimized-lstm", Size(2048, 256, 32)),
    ("gru", Size(256, 256, 2048, jnp.bfloat16)),  # shortened, to fit in memory
    ("lstm", Size(100, 32, 256)),
    ("layer-norm-lstm", Size(61, 128, 1024)),
    ("layer-norm-lstm", Size(12, 4, 48)),
    ("gru", Size(9, 16, 128)),
    ("lstm", Size(20, 1, 96)),
]
_CPU_RNNS = [
    ("optimized-lstm", Size(8, 1, 32)),
    ("gru", Size(8, 1, 512)),
    ("gru", Size(8, 256, 32)),
    ("optimized-lstm", Size(8, 128, 256)),
    ("gru", Size(2048, 1, 32)),
    ("optimized-lstm", Size(128, 1, 256)),
    ("optimized-lstm", Size(256, 64, 32)),
    ("lstm", Size(100, 32, 128)),
    ("layer-norm-lstm", Size(61, 16, 128)),
]


def cases(tiny: bool) -> Iterator[Case]:
    """RNNs, a vision transformer and a DenseNet, at sizes that suit the device."""
    on_cpu = jax.default_backend() == "cpu"
    for cell, size in [("gru", Size(4, 1, 4))] if tiny else _CPU_RNNS if on_cpu else _GPU_RNNS:
        name = f"{cell}/length{size.length}-batch{size.batch}-width{size.width}"
        yield replace(rnn_case(name, CELLS[cell], size, with_peers=False), laps=3)

    if tiny:
        vit, densenet = ViT(4, width=12, layers=1), DenseNet(4, width=4, stages=(1, 1), growth=2)
        images = (2, 32)
    elif on_cpu:
        vit, densenet = ViT(10, patch=8, width=48), DenseNet(10, width=16, stages=(4, 4), growth=8)
        images = (8, 32)
    else:
        vit, densenet = ViT(dtype=jnp.bfloat16), DenseNet(dtype=jnp.bfloat16)
        images = (32, 224)
    for name, model, tx in [
        ("vit", vit, training.clipped_adamw()),
        ("densenet", densenet, training.momentum()),
    ]:
        build = partial(training.image_classification, model, tx, *images)
        yield Case(
            name, build, training.HALF_PRECISION_TOLERANCE, min_calls=training.PIPELINED_STEPS
        )
