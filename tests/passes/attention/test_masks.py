"""cuDNN is given no more of a mask than what varies."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.attention import fused
from jaxopt_fuse._passes.attention.masks import shrink_masks
from tests.passes.attention.checks import HEADS, ROWS, STEPS, check, operands, with_gradients

VALID = np.arange(STEPS) >= np.array([[5], [0]])
LENGTHS, PAIRS = "lengths", (ROWS, 1, STEPS, STEPS)


def of_keys(q, k, v, valid, **options):
    return jax.nn.dot_product_attention(q, k, v, mask=valid[:, None, None], **options)


def added(q, k, v, valid):
    whole = jnp.broadcast_to(valid[:, None, None], (ROWS, HEADS, STEPS, STEPS)).astype(int)
    bias = lax.select(whole > 0, jnp.zeros(whole.shape), jnp.full(whole.shape, -1e30))
    return nn.dot_product_attention(q, k, v, bias.astype(q.dtype))


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (of_keys, LENGTHS),
        (added, LENGTHS),
        (lambda q, k, v, valid: of_keys(q, k[:, :, :2], v[:, :, :2], valid), LENGTHS),
        (lambda q, *x: lax.scan(lambda q, _: (of_keys(q, *x), None), q, length=2)[0], LENGTHS),
        (functools.partial(of_keys, is_causal=True), PAIRS),
    ],
    ids=["jax.nn", "added", "grouped", "in a scan", "causal too"],
)
def test_a_mask_that_is_as_large_as_the_scores(monkeypatch, fun, expected):
    call, given = fused._call, set()

    def spy(*arrays, seen=None, **options):
        given.add(LENGTHS if len(arrays) == 4 else seen.shape)
        return call(*arrays, seen=seen, **options)

    monkeypatch.setattr(fused, "_call", spy)
    check(with_gradients(fun), *operands(), VALID)
    assert given == {expected}


def spread(valid, x):
    return jnp.where(jnp.ones_like(x, bool) & valid[:, None], x, 0)


def shapes_of_ands(graph):
    return [node.outputs[0].shape for node in graph.nodes if node.op == "and"]


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "in a shard_map"])
def test_a_mask_stays_on_its_devices(is_manual):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))

    def shrunk(*args):
        graph = shrink_masks(ir.open_calls(ir.trace(spread, *map(jax.typeof, args))))
        assert shapes_of_ands(graph) == [(2 - is_manual, 1, STEPS)]
        return ir.emit(graph, *args)[0]

    x, spec = np.ones((ROWS, 4, STEPS), np.float32), jax.P("a", "b")
    with jax.set_mesh(mesh):
        args = jax.device_put((VALID, x), (jax.P("a"), spec))
        actual = jax.jit(jax.shard_map(shrunk, out_specs=spec) if is_manual else shrunk)(*args)
    np.testing.assert_array_equal(actual, x * VALID[:, None])


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_what_has_a_derivative_stays_as_it_is(dtype):
    graph = ir.trace(lambda x: 2 * lax.stop_gradient(lax.broadcast(x, (3,))), np.ones(4, dtype))
    assert shrink_masks(graph) is graph


def test_an_empty_mask_beside_an_attention():
    def with_prefix(q, k, v, valid):
        prefix = ~valid[:, :0]
        return of_keys(q, k, v, valid), prefix

    check(with_prefix, *operands(), VALID)
