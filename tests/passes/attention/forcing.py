"""Has the pass fuse attention that is too small to gain."""

import contextlib
from unittest import mock

import jax
from jax.interpreters import mlir

from jaxopt_fuse._ir.stand_in import lower_plain
from jaxopt_fuse._passes import attention

_call = attention.fused._call


def _in_float32(query, key, value, *lengths, **options):
    """On a CPU the reference has no float16, and jaxlib 0.11.2 can get it 1% wrong in bfloat16."""
    widened = (x.astype("float32") for x in (query, key, value))
    return _call(*widened, *lengths, **options).astype(query.dtype)


@contextlib.contextmanager
def fused_at_any_size():
    """Without a GPU, JAX's reference attention takes the place of cuDNN."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(attention, _FEWEST_STEPS=2, _FEWEST_SCORES=0))
        if jax.default_backend() != "gpu":
            stack.enter_context(mock.patch.object(attention.fused, "IMPLEMENTATION", "xla"))
            stack.enter_context(mock.patch.object(attention.fused, "_call", _in_float32))
            mlir.register_lowering(attention.fused_attention, attention.lower_fast, platform="cpu")
            stack.callback(
                mlir.register_lowering, attention.fused_attention, lower_plain, platform="cpu"
            )
        yield
