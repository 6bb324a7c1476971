"""Sharded loops keep their values and layouts, and weight gradients are reduced once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxopt_fuse import _ir as ir
from tests.helpers import assert_within_ulps
from tests.passes.loops.checks import QUICK, WIDTH, lstm, lstm_weights, normal, rewrite

STEPS = 4
W = lstm_weights()
XS = normal(STEPS, 8, WIDTH)
BY_ROW = P(None, "d")
LAYOUTS = {  # of the matrices, the bias and the inputs
    "data": (P(), P(), BY_ROW),
    "fsdp": (P("d"), P("d"), BY_ROW),
    "tensor": (P(None, "d"), P("d"), P()),
}
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(")


def make_mesh(axis_type):
    return Mesh(np.array(jax.devices("cpu")), ("d",), axis_types=(axis_type,))


def place(mesh, layout):
    matrix, bias, inputs = (NamedSharding(mesh, spec) for spec in LAYOUTS[layout])
    return jax.device_put((W, XS), ({"x": matrix, "h": matrix, "b": bias}, inputs))


def collectives(compiled):
    """How many run in the loops, and how many outside."""
    inside, outside = compiled.as_text().split("\nENTRY ")
    return len(COLLECTIVE.findall(inside)), len(COLLECTIVE.findall(outside))


def compare(fun, *args, target="cpu"):
    """Assert equal results and shardings; return the rewrite and each version's collectives."""
    result = rewrite(fun, *args, target=target)
    ours, plain = (jax.jit(f).lower(*args).compile(QUICK) for f in (result.fun, fun))
    actual, expected = ours(*args), plain(*args)
    assert_within_ulps(actual, expected, 8)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(e.sharding, a.ndim)
    return result, collectives(ours), collectives(plain)


def loss(w, xs):
    return jnp.sum(jnp.sin(lstm(w, xs)[1]))


def sgd_step(w, xs):
    return jax.tree.map(jnp.subtract, w, jax.grad(loss)(w, xs))


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_data_parallel_gradients_are_reduced_after_the_loop(axis_type, target):
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        result, ours, plain = compare(sgd_step, *place(mesh, "data"), target=target)
    assert result.matmuls == [1, 1]
    assert ours[0] == 0 < plain[0]
    assert ours[1] <= STEPS * plain[0] + plain[1]


@pytest.mark.parametrize("layout", ["fsdp", "tensor"])
def test_partitioned_weights_need_no_more_collectives(layout):
    result, ours, plain = compare(sgd_step, *place(make_mesh(AxisType.Auto), layout))
    assert result.matmuls == [1, 1]
    assert STEPS * ours[0] + ours[1] <= STEPS * plain[0] + plain[1]


def test_explicitly_partitioned_weights_are_not_joined():
    def model(w, xs):
        def step(h, x):
            dot = lambda a, b: jnp.dot(a, b, out_sharding=P(None, "d"))
            h = jnp.tanh(dot(x, w["x"]) + dot(h, w["h"])) * jnp.cos(dot(h, w["x"]))
            return jax.reshard(h, P())[:, :WIDTH], h

        return jnp.sum(lax.scan(step, xs[0], xs)[1] ** 2)

    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        result, *_ = compare(jax.grad(model), *place(mesh, "tensor"), target="gpu")
    assert result.matmuls == [2, 2]


def small_rnn(weights, xs):
    return lax.scan(lambda h, x: (jnp.tanh(x + h @ weights()), None), xs[0], xs)[0].sum()


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_reduced_weights(target):
    def model(w, xs):
        square = jax.reshard(w["h"][:, :WIDTH], P(reduced={"d"}))
        return small_rnn(lambda: square, xs)

    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        assert "thinned" in compare(jax.grad(model), *place(mesh, "data"), target=target)[0].codes


def test_weights_derived_under_auto_axes():
    def model(w, xs):
        derive = jax.sharding.auto_axes(jnp.sin, out_sharding=P())
        return small_rnn(lambda: derive(w["h"][:, :WIDTH]), xs)

    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        assert "thinned" in compare(jax.grad(model), *place(mesh, "data"))[0].codes


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_loop_inside_shard_map(check_vma):
    mesh = make_mesh(AxisType.Auto)

    def shard(w, xs):
        grads = jax.grad(loss)(w, xs)
        return grads if check_vma else lax.psum(grads, "d")

    mapped = jax.shard_map(
        shard, mesh=mesh, in_specs=(P(), BY_ROW), out_specs=P(), check_vma=check_vma
    )
    result, ours, _ = compare(mapped, *place(mesh, "data"), target="gpu")
    assert result.matmuls == [1, 1]
    assert not any("psum" in node.op for scan in result.loops for node in ir.walk(scan.body))
    assert ours[0] == 0
