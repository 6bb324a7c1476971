"""The guard bands catch what they are there for."""

import jax
import numpy as np
import pytest

from jaxopt_fuse._kernels.kernel import NAME, Kernel
from tests.kernels.guards import call_guarded


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[0] = x[1]; y[1] = x[0];", [2, 1]),
        ("y[0] = x[2]; y[1] = x[-1];", [np.nan, np.nan]),
        ("y[0] = x[0];", [1, np.nan]),
        ("y[0] = y[1] = y[2] = x[0];", [np.nan, np.nan]),
    ],
    ids=["right", "reads outside", "leaves one out", "writes outside"],
)
def test_a_planted_fault_gives_nan(body, expected):
    kernel = Kernel(f'extern "C" __global__ void {NAME}(const float* x, float* y) {{{body}}}', 1, 1)
    (result,) = jax.jit(lambda x: call_guarded(kernel, [jax.typeof(x)], x))(np.float32([1, 2]))
    np.testing.assert_array_equal(result, expected)
