"""Random inputs and parameters, made in NumPy so that nothing compiles."""

import functools
import math
import zlib
from typing import Any

import jax
import numpy as np

_POOL_SIZE = 2**20 + 7  # odd, so that the rows of a larger matrix don't repeat


@functools.cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_POOL_SIZE, dtype=np.float32)


def normal(
    shape: tuple[int, ...], dtype: Any = np.float32, *, scale: float = 1.0, seed: int = 0
) -> np.ndarray:
    """Normal values, cut or tiled from one pool: far faster than drawing each of them."""
    start = np.random.default_rng(seed).integers(_POOL_SIZE)
    positions = np.arange(start, start + min(math.prod(shape), _POOL_SIZE))
    values = (scale * _pool().take(positions, mode="wrap")).astype(dtype)
    return np.resize(values, shape)


def integers(shape: tuple[int, ...], limit: int, *, seed: int = 0) -> np.ndarray:
    """Tokens or labels below `limit`."""
    return np.random.default_rng(seed).integers(limit, size=shape, dtype=np.int32)


def random_like(tree: Any, *, seed: int = 0) -> Any:
    """Plausible values for a tree of flax variables, or of their shapes."""

    def fill(path: Any, leaf: Any) -> np.ndarray:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if name.endswith(("scale", "var")):
            # Norms that gate a residual branch or a memory start nearly shut: wide open, they
            # make a deep network chaotic, and then no two programs agree.
            return np.full(leaf.shape, 0.1 if "gate" in name else 1.0, leaf.dtype)
        is_matrix = leaf.ndim > 1 and not name.endswith("embedding")
        scale = math.prod(leaf.shape[:-1]) ** -0.5 if is_matrix else 0.02
        return normal(leaf.shape, leaf.dtype, scale=scale, seed=zlib.crc32(name.encode(), seed))

    return jax.tree.map_with_path(fill, tree)


def variable_shapes(model: Any, *inputs: Any) -> Any:
    """The shapes and dtypes of a flax model's variables."""
    return jax.eval_shape(lambda *xs: model.init(jax.random.key(0), *xs), *inputs)


def random_variables(model: Any, *inputs: Any) -> Any:
    """Stand in for a flax model's `init`, which takes seconds to compile."""
    return random_like(variable_shapes(model, *inputs))
