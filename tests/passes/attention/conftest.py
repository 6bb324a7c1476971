import jax
import pytest
from jax.interpreters import mlir

from jaxopt_fuse._ir.stand_in import lower_plain
from jaxopt_fuse._passes import attention


@pytest.fixture(autouse=True)
def _fuse_at_any_size(monkeypatch):
    """Without a GPU, JAX's reference attention takes the place of cuDNN."""
    monkeypatch.setattr(attention, "_FEWEST_STEPS", 2)
    monkeypatch.setattr(attention, "_FEWEST_SCORES", 0)
    if jax.default_backend() == "gpu":
        yield
        return
    monkeypatch.setattr(attention.fused, "IMPLEMENTATION", "xla")
    mlir.register_lowering(attention.fused_attention, attention.lower_fast, platform="cpu")
    yield
    mlir.register_lowering(attention.fused_attention, lower_plain, platform="cpu")
