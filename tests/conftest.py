"""Settings that every test shares."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from jaxopt_fuse._ir import verify_rewrite
from jaxopt_fuse._passes import pipeline

jax.config.update("jax_num_cpu_devices", 4)
# A GPU's default float32 matmul keeps ten bits, which would hide real disagreements.
jax.config.update("jax_default_matmul_precision", "highest")
pipeline._verify = verify_rewrite


@pytest.fixture
def strict():
    """Turn implicit dtype and rank promotion into errors."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rewrite_tiny_loops(monkeypatch):
    """Rewrite even a loop that is too little work to gain."""
    monkeypatch.setattr("jaxopt_fuse._passes.loops.analyse.network._is_tiny", lambda *args: False)


@pytest.fixture
def on_cpu():
    """For a test of what only a CPU does the same way twice, or does as the program says."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
