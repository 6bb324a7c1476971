"""The recurrent layers of flax nnx, unmodified.

These stand apart because nnx imports private parts of JAX, and so can lag behind a new release.
"""

import pytest

from tests.passes.loops.checks import BATCH, WIDTH, check, normal, with_gradients

nnx = pytest.importorskip("flax.nnx")

XS = normal(BATCH, 3, WIDTH)


def check_nnx(make):
    graphdef, params, rest = nnx.split(make(nnx.Rngs(0)), nnx.Param, ...)

    def model(params, xs):
        return nnx.merge(graphdef, params, rest, copy=True)(xs)

    return check(with_gradients(model), params, XS)


@pytest.mark.parametrize("cell", ["SimpleCell", "LSTMCell", "OptimizedLSTMCell", "GRUCell"])
def test_nnx_cells(cell):
    result = check_nnx(lambda rngs: nnx.RNN(getattr(nnx, cell)(WIDTH, WIDTH, rngs=rngs)))
    assert result.matmuls == [1, 1]


def test_nnx_bidirectional():
    def make(rngs):
        layers = [nnx.RNN(nnx.SimpleCell(WIDTH, WIDTH, rngs=rngs)) for _ in range(2)]
        return nnx.Bidirectional(*layers)

    assert check_nnx(make).matmuls == [1] * 4
