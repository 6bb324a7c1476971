"""No pass fails on a generated program whose types also say how it lies on a mesh."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import jaxopt_fuse as jf
from jaxopt_fuse._ir import varying_like
from tests.kernels.checks import forced
from tests.properties.check import small_loops_rewritten, watching_passes
from tests.properties.programs import generate
from tests.sharding.meshes import make_mesh, place

SEEDS = range(24)


def over_explicit_rows(program):
    mesh = make_mesh("Explicit")
    first, second, third = program.args
    rows = jax.tree.map(lambda x: place(mesh, jnp.stack([x] * mesh.size), "x"), second)
    return jax.vmap(program.fun, (None, 0, None)), (place(mesh, first), rows, place(mesh, third))


def varying(tree):
    return jax.tree.map(lambda x: varying_like(x, jax.typeof(lax.axis_index("x"))), tree)


def in_shard_map(program):
    scan = lax.scan

    def scan_that_fits(step, init, *args, **kwargs):
        """The generator doesn't know which carries vary."""
        with contextlib.suppress(TypeError):
            return scan(step, init, *args, **kwargs)
        return scan(step, varying(init), *args, **kwargs)

    def shard(first, second, third):
        with mock.patch.object(lax, "scan", scan_that_fits):
            results = program.fun(first, varying(second), third)
        return jax.tree.map(lambda x: x[None], varying(results))

    return jax.shard_map(shard, mesh=make_mesh(), in_specs=P(), out_specs=P("x")), program.args


@pytest.mark.parametrize("spread", [over_explicit_rows, in_shard_map])
@pytest.mark.usefixtures("on_cpu")
def test_every_pass_keeps_the_types(spread):
    with forced(), small_loops_rewritten(), watching_passes() as fired:
        for seed in SEEDS:
            program = generate(seed)
            fun, args = spread(program)
            try:
                jax.jit(fun).trace(*args)
            except Exception:  # JAX has no rule for some operation on a mesh
                continue
            target = "sm_90" if seed % 2 else program.target
            jf.jit(fun, target=target, memory_budget=program.memory_budget and "sqrt").trace(*args)
    assert "loops" in fired
