"""RNNs whose batch is partitioned."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxopt_fuse as jf
from tests.properties.check import watching_passes
from tests.sharding.meshes import (
    assert_same_outcome,
    collectives,
    make_mesh,
    normal,
    place,
)

STEPS, BATCH, WIDTH = 24, 16, 32
LENGTHS = np.arange(BATCH, dtype=np.int32) + 3


def cell(params, h, x):
    h = jnp.tanh(x @ params["input"] + h @ params["hidden"] + params["bias"])
    return h, h


def plain_loss(params, h, xs):
    _, ys = lax.scan(lambda h, x: cell(params, h, x), h, xs)
    return jnp.mean(ys**2)


def inputs(mesh):
    params = {
        "input": normal(0, 8, WIDTH) / 2,
        "hidden": normal(1, WIDTH, WIDTH) / 4,
        "bias": normal(2, WIDTH),
    }
    h, xs = normal(3, BATCH, WIDTH), normal(4, STEPS, BATCH, 8)
    return place(mesh, params), place(mesh, h, "x"), place(mesh, xs, None, "x")


def compare(mesh, ours, theirs, *arguments):
    with jax.set_mesh(mesh):
        programs = [jitted.lower(*arguments).compile() for jitted in (ours, theirs)]
        assert_same_outcome(*(program(*arguments) for program in programs))
    return map(collectives, programs)


@pytest.mark.parametrize("mode", ["Auto", "Explicit", "shard_map"])
def test_weight_gradients_are_summed_over_devices_after_the_loop(mode):
    mesh, gradient = make_mesh(mode.replace("shard_map", "Auto")), jax.grad(plain_loss)
    if mode == "shard_map":
        mean = jax.grad(lambda *arguments: lax.pmean(plain_loss(*arguments), "x"))
        gradient = jax.shard_map(mean, in_specs=(P(), P("x"), P(None, "x")), out_specs=P())
    ours, theirs = compare(mesh, jf.jit(gradient), jax.jit(gradient), *inputs(mesh))
    assert ours == {"all-reduce": 1} and theirs["all-reduce"] >= STEPS


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("budget", [None, "sqrt"])
def test_scan_with_lengths_gathers_nothing(kind, budget):
    def scanned(params, h, xs, lengths):
        step = lambda h, x: cell(params, h, x)
        h, _ = jf.scan(step, h, xs, lengths=lengths, memory_budget=budget)
        return jnp.mean(h**2)

    def masked(params, h, xs, lengths):
        def step(h, pair):
            return jnp.where((pair[0] < lengths)[:, None], cell(params, h, pair[1])[0], h), None

        return jnp.mean(lax.scan(step, h, (jnp.arange(STEPS), xs))[0] ** 2)

    mesh = make_mesh(kind)
    gradients = jf.jit(jax.grad(scanned, (0, 1))), jax.jit(jax.grad(masked, (0, 1)))
    ours, theirs = compare(mesh, *gradients, *inputs(mesh), place(mesh, LENGTHS, "x"))
    assert ours <= theirs


@pytest.mark.parametrize("is_set", [True, False])
def test_steps_are_numbered_on_an_explicit_mesh(is_set):
    def numbered(xs):
        def step(carry, x):
            count, h = carry
            return (count + 1, jnp.tanh(h + x)), (count, x.sum(0))

        return lax.scan(step, (0, xs[0]), xs)

    mesh = make_mesh("Explicit")
    xs = place(mesh, normal(0, 67, BATCH, 8), None, "x")
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext(), watching_passes() as fired:
        assert_same_outcome(jf.jit(numbered, target="gpu")(xs), jax.jit(numbered)(xs))
    assert "loops/unrolled" in fired


def running(scan, xs, **options):
    return scan(lambda h, x: (jnp.tanh(h + x),) * 2, xs[0], xs, **options)[1]


@pytest.mark.parametrize("options", [{"memory_budget": "sqrt"}, {"lengths": np.full(BATCH, 23)}])
def test_a_scan_on_a_mesh_with_both_kinds_of_axis(options):
    kinds = jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("x", "y"), kinds, devices=jax.devices("cpu"))
    xs = place(mesh, normal(0, 23, BATCH, 8), None, "x")
    with jax.set_mesh(mesh):
        ours = jax.jit(lambda xs: running(jf.scan, xs, **options))(xs)
        assert_same_outcome(ours, jax.jit(lambda xs: running(lax.scan, xs))(xs))


@pytest.mark.parametrize("budget", ["sqrt", 2**20])
def test_a_budget_in_a_shard_map_over_some_axes(budget, on_cpu):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))
    xs = place(mesh, normal(0, 23, BATCH, 8), None, "x")

    def run(scan, **options):
        specs = {"in_specs": P(None, "x"), "out_specs": P(None, "x"), "axis_names": {"x"}}
        return jax.jit(jax.shard_map(lambda x: running(scan, x, **options), mesh=mesh, **specs))(xs)

    assert_same_outcome(run(jf.scan, memory_budget=budget), run(lax.scan))


def test_a_step_that_looks_up_embeddings_on_an_explicit_mesh():
    def loss(params, h, tokens):
        def step(h, token):
            return cell(params, h, params["hidden"][:, :8].at[token].get(out_sharding=P("x")))

        return lax.scan(step, h, tokens)[1].mean()

    mesh = make_mesh("Explicit")
    params, h, _ = inputs(mesh)
    tokens = place(mesh, np.arange(37 * BATCH, dtype=np.int32).reshape(37, -1) % WIDTH, None, "x")
    gradients = jf.jit(jax.grad(loss), target="gpu"), jax.jit(jax.grad(loss))
    ours, theirs = compare(mesh, *gradients, params, h, tokens)
    assert ours <= theirs
