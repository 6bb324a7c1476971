"""Settings that every test shares."""

import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from jaxopt_fuse._ir import verify_rewrite
from jaxopt_fuse._passes import pipeline
from jaxopt_fuse._step.call import programs
from tests.kernels import guards, host

jax.config.update("jax_num_cpu_devices", 4)
# A GPU's default float32 matmul keeps ten bits, which would hide real disagreements.
jax.config.update("jax_default_matmul_precision", "highest")
pipeline._verify = verify_rewrite


def pytest_addoption(parser):
    parser.addoption("--guard-bands", action="store_true", help=guards.__doc__.splitlines()[0])


def pytest_configure(config):
    if config.getoption("--guard-bands"):
        guards.guard_all_kernels()


@pytest.fixture(autouse=True)
def own_programs():
    """A test that patches a pass must not meet what another test compiled for the same function."""
    programs._shared.clear()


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


@pytest.fixture
def kernels_run():
    """Generated kernels are launched on a GPU. Anywhere else, they run on the host."""
    if jax.default_backend() == "gpu":
        yield
        return
    if host.COMPILER is None:
        pytest.skip("running kernels without a GPU needs a C++ compiler: install g++")
    if importlib.util.find_spec("cuda") is None:
        pytest.skip("compiling kernels needs NVRTC, which this platform has no package for")
    with host.kernels_on_the_host():
        yield
