"""Cells, data and checks that the tests of the loops pass share."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from tests.helpers import run_passes
from tests.properties.agreement import assert_agrees

STEPS, BATCH, WIDTH = 4, 3, 8

# These tests check what the pass writes, not what LLVM makes of it.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def filled(shapes):
    """Random weights with the shapes and dtypes of a tree."""
    leaves, treedef = jax.tree.flatten(shapes)
    arrays = [normal(*x.shape, seed=i, scale=0.3, dtype=x.dtype) for i, x in enumerate(leaves)]
    return treedef.unflatten(arrays)


def lstm_weights(width=WIDTH, seed=0, dtype=np.float32):
    shapes = {"x": (width, 4 * width), "h": (width, 4 * width), "b": (4 * width,)}
    return {
        name: normal(*shape, seed=3 * seed + i, scale=width**-0.5, dtype=dtype)
        for i, (name, shape) in enumerate(shapes.items())
    }


def lstm_gates(c, gates):
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (c, h), h


def lstm_cell(w, state, x):
    return lstm_gates(state[0], x @ w["x"] + state[1] @ w["h"] + w["b"])


def zero_state(xs):
    return jnp.zeros_like(xs[0]), jnp.zeros_like(xs[0])


def lstm(w, xs, **options):
    return lax.scan(lambda state, x: lstm_cell(w, state, x), zero_state(xs), xs, **options)


def with_gradients(model, argnums=(0, 1)):
    """`model`'s outputs, and the gradients of a loss that every float among them affects."""

    def loss(*args):
        outputs = model(*args)
        floats = [x for x in jax.tree.leaves(outputs) if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum(jnp.sum(jnp.sin(x + 1)) for x in floats), outputs

    return jax.grad(loss, argnums, has_aux=True)


def evaluate(fun, *args):
    return jax.jit(fun, compiler_options=QUICK)(*args)


@dataclasses.dataclass
class Rewritten:
    fun: object
    graph: ir.Graph
    decisions: list

    @property
    def loops(self):
        """The innermost scans."""
        scans = [ir.Scan.of(node) for node in ir.walk(self.graph) if node.op == "scan"]
        return [s for s in scans if not any(node.op == "scan" for node in ir.walk(s.body))]

    @property
    def matmuls(self):
        """How many matmuls a step of each innermost scan runs."""
        names = ("dot_general", "conv_general_dilated")
        return [sum(node.op in names for node in ir.walk(scan.body)) for scan in self.loops]

    @property
    def block_loops(self):
        """The scans over blocks: each takes matmuls for a block, around a scan over its steps."""
        scans = [ir.Scan.of(node) for node in ir.walk(self.graph) if node.op == "scan"]
        return [s for s in scans if {"scan", "dot_general"} <= {n.op for n in s.body.nodes}]

    @property
    def codes(self):
        return [decision.code for decision in self.decisions]

    @property
    def applied(self):
        return any(decision.applied for decision in self.decisions)


def rewrite(fun, *args, target="gpu", passes=("loops",), **context):
    return Rewritten(*run_passes(fun, *args, passes=passes, target=target, **context))


def assert_same_results(rewritten, fun, *args):
    """To a few ulp, or else at most twice as far from float64, with the slack of one long sum."""
    sequences = [x.shape for x in jax.tree.leaves(args) if np.ndim(x) > 2]
    rows = max((math.prod(shape[:-1]) for shape in sequences), default=0)
    assert_agrees(rewritten, fun, args, QUICK, rows)


def check(fun, *args, **options):
    """Rewrite `fun`, and assert that its results stay the same."""
    result = rewrite(fun, *args, **options)
    assert_same_results(result.fun, fun, *args)
    return result


def peak_bytes(fun, *args):
    memory = jax.jit(fun).lower(*args).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
