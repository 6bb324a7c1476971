import pytest


@pytest.fixture(autouse=True)
def _run_kernels(kernels_run):
    pass
