"""Checks shared by the tests of the masked ops and of attention."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def poison(x, valid):
    """Return a copy of `x` with NaN and infinities outside `valid`: `(B,)` lengths, or a mask."""
    x, valid = x.copy(), np.asarray(valid)
    if valid.dtype != bool:
        valid = np.arange(x.shape[1]) < valid[:, None]
    junk = np.resize([np.nan, np.inf, np.nan, -np.inf], np.count_nonzero(~valid))
    x[~valid] = junk.reshape(-1, *[1] * (x.ndim - 2))
    return x


def flags(*rows):
    """Read a `(B, T)` mask from one string of zeros and ones for each row."""
    return np.array([[step == "1" for step in row] for row in rows])


def assert_close(actual, expected, tolerance=2e-5):
    """Compare two trees; a NaN on either side is a failure."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, tolerance, tolerance, equal_nan=False)


def rows_sharding(axis_type=AxisType.Auto):
    mesh = Mesh(np.array(jax.devices("cpu")), ("rows",), axis_types=(axis_type,))
    return NamedSharding(mesh, PartitionSpec("rows"))


def moves_data_between_devices(compiled):
    return bool(re.search("all-gather|all-to-all|collective-permute", compiled.as_text()))


def saved_for_backward(fun, *args):
    """Return the types that `jax.vjp` keeps."""
    return jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fun, *args)[1], *args))
