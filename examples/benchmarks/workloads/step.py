"""Whole train steps: forward, backward and update."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp

from examples.benchmarks import training
from examples.benchmarks.case import Case
from examples.models.convnet import ResNet
from examples.models.mlp import DeepMLP
from examples.models.transformer import GPT


def cases(tiny: bool) -> Iterator[Case]:
    """A small MLP that suits a CPU, then four half-precision models for a GPU."""
    adamw, momentum = training.clipped_adamw(), training.momentum()
    half_precision = partial(Case, tolerance=training.HALF_PRECISION_TOLERANCE)

    small = DeepMLP(blocks=1 if tiny else 16, hidden=64)
    yield Case("cpu-mlp", partial(training.regression, small, adamw, (32, 32)), tolerance=0.01)

    deep = DeepMLP(blocks=1 if tiny else 32, dtype=jnp.float16)
    yield half_precision("deep-mlp", partial(training.regression, deep, adamw, (256, 128)))

    nano = GPT(256, context=128, width=128, layers=1 if tiny else 12, heads=4, dtype=jnp.bfloat16)
    size = (2, 8) if tiny else (16, 128)
    yield half_precision("nano-gpt", partial(training.language_modelling, nano, adamw, *size))

    resnet = ResNet(dtype=jnp.bfloat16)
    resnet, size = (resnet.clone(width=4, stages=(1,)), (4, 16)) if tiny else (resnet, (32, 224))
    yield half_precision(
        "resnet50", partial(training.image_classification, resnet, momentum, *size)
    )

    gpt2 = GPT(dtype=jnp.bfloat16)
    gpt2, size = (
        (gpt2.clone(vocabulary=99, width=24, layers=1), (2, 8)) if tiny else (gpt2, (4, 512))
    )
    yield half_precision("gpt2", partial(training.language_modelling, gpt2, adamw, *size))
