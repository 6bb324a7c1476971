"""How far a contender's results are from the baseline's."""

import math
from typing import Any

import jax
import numpy as np

_SAMPLE_SIZE = 2**16


def sample(leaf: Any) -> np.ndarray:
    """Evenly spread elements of a large array, or all those of a small one, in float64."""
    flat = np.asarray(leaf).reshape(-1)
    if flat.size > _SAMPLE_SIZE:
        flat = flat[np.linspace(0, flat.size - 1, _SAMPLE_SIZE).astype(np.int64)]
    return flat.astype(np.float64)


def change(new: Any, old: Any) -> list[np.ndarray]:
    """What a step added to each parameter. The parameters themselves would hide a wrong update."""
    return jax.tree.leaves(jax.tree.map(lambda a, b: sample(a) - sample(b), new, old))


def distance(result: Any, reference: Any) -> float:
    """The largest relative L2 distance of any leaf; infinite if shapes differ or on NaN or Inf.

    A dict is compared on its own keys, so a peer may leave out what it lays out differently.
    """
    if isinstance(result, dict) and isinstance(reference, dict):
        reference = {key: reference.get(key) for key in result}
    leaves, expected = jax.tree.leaves(result), jax.tree.leaves(reference)
    if not leaves or list(map(np.shape, leaves)) != list(map(np.shape, expected)):
        return math.inf
    return max(map(_leaf_distance, map(sample, leaves), map(sample, expected)))


def _leaf_distance(leaf: np.ndarray, expected: np.ndarray) -> float:
    if not (np.isfinite(leaf).all() and np.isfinite(expected).all()):
        return math.inf
    size = max(np.linalg.norm(leaf), np.linalg.norm(expected))
    return float(np.linalg.norm(leaf - expected) / size) if size else 0.0
