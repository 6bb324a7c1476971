import pytest

from tests.passes.attention.forcing import fused_at_any_size


@pytest.fixture(autouse=True)
def _fuse_at_any_size():
    with fused_at_any_size():
        yield
