"""The recurrent layers of flax linen and equinox, unmodified."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.passes.loops.checks import BATCH, WIDTH, check, filled, normal, with_gradients

nn = pytest.importorskip("flax.linen")

XS = normal(BATCH, 3, WIDTH)


def check_linen(layer, xs=XS, **options):
    variables = filled(jax.eval_shape(layer.init, jax.random.key(0), xs))
    return check(with_gradients(lambda v, xs: layer.apply(v, xs, **options)), variables, xs)


@pytest.mark.parametrize(
    ("cell", "matmuls"),
    [("SimpleCell", 1), ("LSTMCell", 1), ("OptimizedLSTMCell", 1), ("GRUCell", 1), ("MGUCell", 1)],
)
def test_linen_cells(cell, matmuls):
    assert check_linen(nn.RNN(getattr(nn, cell)(WIDTH))).matmuls == [matmuls] * 2


def test_linen_convolutional_cell():
    layer = nn.RNN(nn.ConvLSTMCell(2, (3,)))
    assert check_linen(layer, normal(2, 3, 5, 2)).matmuls == [1, 1]


def test_linen_bidirectional_with_lengths():
    layer = nn.Bidirectional(nn.RNN(nn.GRUCell(WIDTH)), nn.RNN(nn.SimpleCell(WIDTH)))
    result = check_linen(layer, seq_lengths=np.array([3, 1, 2]), return_carry=True)
    assert result.matmuls == [1] * 4


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_equinox_cells_under_vmap(name):
    eqx = pytest.importorskip("equinox")
    cell = filled(
        jax.eval_shape(lambda: getattr(eqx.nn, name)(WIDTH, WIDTH, key=jax.random.key(0)))
    )

    def one_row(cell, xs):
        zeros = jnp.zeros(WIDTH)
        init = (zeros, zeros) if name == "LSTMCell" else zeros
        return lax.scan(lambda state, x: (cell(x, state),) * 2, init, xs)

    assert check(with_gradients(jax.vmap(one_row, (None, 0))), cell, XS).matmuls == [1, 1]
