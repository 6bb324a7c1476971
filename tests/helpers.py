"""Checks that many tests share."""

import gc
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.pipeline import optimize
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._report.hlo import count_kernels
from jaxopt_fuse._target import named


def held_bytes():
    """Of those that `tracemalloc` has seen, but for garbage and Python's cache of attributes.

    That cache is bounded, but JAX fills it with copies of names, at a rate that differs among runs.
    """
    gc.collect()
    sys._clear_type_cache()
    return tracemalloc.get_traced_memory()[0]


def to_numpy(leaf):
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.array(leaf)  # a copy, because a view would stop the CPU backend from donating


def assert_trees_match(actual, expected, *, rtol=1e-5, atol=1e-6):
    """Same structure, shapes, dtypes and weak types, and close values. NaN matches NaN."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        where = jax.tree_util.keystr(path)
        if not hasattr(e, "dtype"):
            assert a == e, where
            continue
        assert (a.shape, a.dtype) == (e.shape, e.dtype), where
        assert getattr(a, "weak_type", False) == getattr(e, "weak_type", False), where
        a, e = to_numpy(a), to_numpy(e)
        if jnp.issubdtype(e.dtype, jnp.inexact):
            wide = np.complex128 if np.iscomplexobj(e) else np.float64
            np.testing.assert_allclose(a.astype(wide), e.astype(wide), rtol, atol, err_msg=where)
        else:
            np.testing.assert_array_equal(a, e, err_msg=where)


def assert_within_ulps(actual, expected, ulps=4):
    """As `assert_trees_match`, but to `ulps` in the last place of each leaf's largest element."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        unit = 0
        if jnp.issubdtype(e.dtype, jnp.floating):
            sizes = np.abs(to_numpy(e).astype(np.float64))
            unit = float(jnp.finfo(e.dtype).eps) * sizes.max(initial=0, where=np.isfinite(sizes))
        assert_trees_match(a, e, rtol=0, atol=ulps * unit)


def assert_trees_equal(actual, expected):
    assert_trees_match(actual, expected, rtol=0, atol=0)


def kernels(jitted, *args):
    return count_kernels(jitted.lower(*args).compile())


def temp_bytes(jitted, *args):
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


def run_passes(fun, *args, passes, target="cpu", **context):
    """`fun` after the passes, as (function, graph, decisions)."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    context = Context(named(target), **context)
    graph = optimize(ir.read(jaxpr), passes, context)

    def rewritten(*args):
        leaves = ir.emit(graph, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return rewritten, graph, context.decisions


def count_ops(graph, op):
    """How many nodes of `graph`, nested bodies included, apply the primitive called `op`."""
    return sum(node.op == op for node in ir.walk(graph))
