"""Train steps of two transformers in bfloat16, with flax's own attention."""

from collections.abc import Iterator
from functools import partial

from examples.benchmarks import training
from examples.benchmarks.case import Case
from examples.models.transformer import MaskedTransformer


def cases(tiny: bool) -> Iterator[Case]:
    """A causal one of 8 x 1024 tokens, and one of 32 x 512 whose rows are padded."""
    for name, model, size in [
        ("gpt", MaskedTransformer(50304, is_causal=True), (8, 1024, None)),
        ("bert", MaskedTransformer(30528, is_causal=False), (32, 512, 64)),
    ]:
        if tiny:
            model, size = model.clone(vocabulary=99, width=24, layers=1), (2, 8, 3)
        tx = training.clipped_adamw()
        build = partial(training.language_modelling, model, tx, *size, by_moment=True)
        yield Case(name, build, tolerance=0.05, min_calls=training.PIPELINED_STEPS)
