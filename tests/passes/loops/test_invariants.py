"""What no step changes is stored once, whether JAX or the model stacks it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from jaxopt_fuse import _ir as ir
from tests.passes.loops.checks import BATCH, WIDTH, check, normal, rewrite, with_gradients

W = normal(WIDTH, WIDTH, scale=0.3)
XS = normal(5, BATCH, WIDTH)


def stacks_of_weights(result):
    scans = [node for node in ir.walk(result.graph) if node.op == "scan"]
    values = [value for node in scans for value in (*node.inputs, *node.outputs)]
    return [value for value in values if value.ndim > 2 and value.shape[-2:] == W.shape]


def derived(w, xs):
    def step(h, x):
        h = jnp.tanh(x + h @ (w * jnp.cos(w)))
        return h, h

    return lax.scan(step, xs[0], xs)[1]


def derived_in_chunks(w, xs):
    return lax.map(lambda chunk: derived(w, chunk), jnp.stack([xs, -xs]))


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("model", [derived, derived_in_chunks, jax.checkpoint(derived)])
def test_weights_that_a_step_derives_are_not_stacked(model, target):
    result = check(with_gradients(model), W, XS, target=target)
    assert not stacks_of_weights(result)
    assert set(result.matmuls) == {1}


@pytest.mark.parametrize("model", [derived, derived_in_chunks, jax.checkpoint(derived)])
def test_nor_are_half_precision_ones(model):
    w, xs = (array.astype(jnp.bfloat16) for array in (W, XS))
    assert not stacks_of_weights(rewrite(with_gradients(model), w, xs))


def beside_a_gradient(fun):
    return lambda w, xs: (fun(w, xs), with_gradients(derived)(w, xs))


def stack(w, xs):
    return lax.scan(lambda h, x: (h + x, (jnp.sin(w), h)), xs[0], xs)[1]


def read(ws, hs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ x[0] + x[1]), None), hs[0], (ws, hs), reverse=True)


def handed_on(w, xs):
    return read(*stack(w, xs))


def handed_on_in_chunks(w, xs):
    stacks = lax.map(lambda chunk: stack(w, chunk), jnp.stack([xs, -xs]))
    return lax.map(lambda chunk: read(*chunk), stacks)


@pytest.mark.parametrize("fun", [handed_on, handed_on_in_chunks])
def test_a_stack_of_one_value_becomes_a_constant_of_its_reader(fun):
    result = check(beside_a_gradient(fun), W, XS)
    assert not stacks_of_weights(result)
    assert "unstacked" in result.codes


@pytest.mark.parametrize("length", [0, 1, 3])
def test_returned_stacks_keep_their_values_and_types(length):
    def fun(w, xs):
        key = jax.random.key(1)

        def step(count, _):
            return count + 1, (w, w > 0, 2.0, np.arange(3), jax.random.fold_in(key, 2), count)

        return lax.scan(step, 0, length=length)

    result = check(beside_a_gradient(fun), W, XS)
    assert not stacks_of_weights(result) or length < 2


def test_a_value_that_reads_the_carry_stays_stacked():
    def fun(w, xs):
        return read(lax.scan(lambda scale, _: (scale / 2, scale * w), 1.0, xs)[1], xs)

    assert stacks_of_weights(check(beside_a_gradient(fun), W, XS))


two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
ROWS = normal(5, 4, WIDTH)


def mesh_of(kind):
    return jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices()[:2])


@two_devices
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("model", [derived, lambda w, xs: derived_in_chunks(w, xs)[0]])
def test_nor_are_weights_stacked_between_the_shard_maps_of_a_gradient(model, kind, check_vma):
    mesh, rows = mesh_of(kind), jax.P(None, "rows")
    layer = jax.shard_map(model, in_specs=(jax.P(), rows), out_specs=rows, check_vma=check_vma)
    with jax.set_mesh(mesh):
        result = check(with_gradients(layer), W, jax.device_put(ROWS, rows))
    assert not stacks_of_weights(result)


@two_devices
@pytest.mark.parametrize(
    ("joined", "split", "is_returned", "is_stacked"),
    [
        (jax.P("rows"), jax.P("rows"), False, False),
        (jax.P("rows"), jax.P("rows"), True, True),
        (jax.P("rows"), jax.P(), False, True),
        (jax.P(None, "rows"), jax.P(None, "rows"), False, True),
    ],
    ids=["handed over", "returned", "split otherwise", "joined along another axis"],
)
def test_a_stack_that_differs_among_shards(joined, split, is_returned, is_stacked):
    rows = jax.P(None, "rows")

    def first(w, xs):
        return stack(w * (1 + lax.axis_index("rows")), xs)[0]

    def second(ws, xs):
        return read(ws[-5:] if split == jax.P() else ws, xs)[0][None]

    def fun(w, xs):
        ws = jax.shard_map(first, in_specs=(jax.P(), rows), out_specs=joined)(w, xs)
        h = jax.shard_map(second, in_specs=(split, rows), out_specs=rows)(ws, xs)
        return h, ws if is_returned else None

    with jax.set_mesh(mesh_of(AxisType.Auto)):
        result = check(beside_a_gradient(fun), W, ROWS)
    assert bool(stacks_of_weights(result)) == is_stacked
