"""Has the pass fuse attention that is too small to gain."""

import contextlib
from unittest import mock

import jax
from jax.interpreters import mlir

from jaxopt_fuse._ir.stand_in import lower_plain
from jaxopt_fuse._passes import attention


@contextlib.contextmanager
def fused_at_any_size():
    """Without a GPU, JAX's reference attention takes the place of cuDNN."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(attention, _FEWEST_STEPS=2, _FEWEST_SCORES=0))
        if jax.default_backend() != "gpu":
            stack.enter_context(mock.patch.object(attention.fused, "IMPLEMENTATION", "xla"))
            mlir.register_lowering(attention.fused_attention, attention.lower_fast, platform="cpu")
            stack.callback(
                mlir.register_lowering, attention.fused_attention, lower_plain, platform="cpu"
            )
        yield
