"""Keeps the mesh axes over which an array varies, which inside a `shard_map` are in its type."""

import collections
from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")


def varying_like(array: Any, *types: Any) -> Any:
    """`array`, as one that varies over every axis that any of `types` does."""
    axes = frozenset().union(*map(_axes, types)) - _axes(jax.typeof(array))
    return lax.pcast(array, tuple(sorted(axes, key=str)), to="varying") if axes else array


def zeros_of(like: Any, dtype: Any = None) -> jax.Array:
    """Zeros of an aval, which `jnp.zeros_like` refuses in a `shard_map`."""
    shape = jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak_type)
    zeros = jnp.zeros_like(shape, dtype)
    if like.sharding.mesh.explicit_axes:
        zeros = jax.reshard(zeros, like.sharding)
    return varying_like(zeros, like)


def barrier(tree: Tree) -> Tree:
    """An `optimization_barrier` for each set of axes. On JAX 0.10, one makes all leaves vary."""
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[Hashable, dict[int, Any]] = collections.defaultdict(dict)
    for index, leaf in enumerate(leaves):
        groups[_axes(jax.typeof(leaf))][index] = leaf
    passed = {i: x for group in groups.values() for i, x in lax.optimization_barrier(group).items()}
    return jax.tree.unflatten(structure, map(passed.__getitem__, range(len(leaves))))


def _axes(like: Any) -> frozenset[Hashable]:
    return like.manual_axis_type.varying
