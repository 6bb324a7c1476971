"""The tables of primitives keep up with the installed JAX."""

import warnings

import jax
import numpy as np
import pytest
from jax import lax
from jax.extend import core, random

import jaxopt_fuse as jf
from jaxopt_fuse._ir import primitives, trace
from jaxopt_fuse._ir.mobility import Kind, kind
from tests.helpers import assert_within_ulps, count_ops, run_passes

# In no table on purpose, so that each is replayed where it stands.
PINNED = {
    *("after_all", "create_token", "dce_sink", "get", "swap"),  # they order or change something
    *("device_put", "stage"),  # they say where a value is
    *("call", "custom_lin"),  # they hold a function that is not opened
    "rng_uniform",  # it draws from a hidden state
}


def public_primitives():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        modules = lax, lax.linalg, core.primitives, jax.random, random
        members = [getattr(module, name, None) for module in modules for name in dir(module)]
    return {member.name for member in members if isinstance(member, core.Primitive)}


def test_every_public_primitive_is_classified():
    tables = primitives.REPEATABLE | primitives.CALLS | primitives.CONTROL_FLOW
    assert {"add", "scatter-max", "cholesky"} <= public_primitives()
    assert sorted(public_primitives() - tables - PINNED) == []
    assert tables.isdisjoint(PINNED)


ELEMENTWISE = {
    "fma": lambda x: lax.fma(x, x, x),
    "polynomial": lambda x: lax.polynomial(x, [1.0, x, 3.0]),
    "sinpi": lambda x: lax.sinpi(x),
    "exp2m1": lambda x: lax.exp2m1(x),
    "bessel_i0e": lax.bessel_i0e,
}


@pytest.mark.parametrize("name", [name for name in ELEMENTWISE if hasattr(lax, name)])
def test_an_elementwise_primitive_runs_once_for_a_bucket(name):
    tree = [np.linspace(0, 1, size, dtype=np.float32) for size in (2, 3, 4)]
    update = lambda tree: jax.tree.map(ELEMENTWISE[name], tree)
    step = lambda packed: jf.pack(update(jf.unpack(packed)))
    rewritten, graph, _ = run_passes(step, jf.pack(tree), passes=("buckets",))
    assert count_ops(graph, name) == 1
    assert_within_ulps(jf.unpack(rewritten(jf.pack(tree))), update(tree))


@pytest.mark.parametrize("how", ["add", "subtract", "multiply", "min", "max"])
def test_every_scatter_may_move(how):
    graph = trace(lambda x, at: getattr(x.at[at], how)(2.0), np.ones(4), np.array([1, 1]))
    (scatter,) = (node for node in graph.nodes if node.op.startswith("scatter"))
    assert kind(scatter) is Kind.COSTLY
