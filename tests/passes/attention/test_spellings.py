"""Attention as libraries and people write it."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse._passes.attention import fused
from tests.passes.attention.checks import (
    HALF,
    HEADS,
    ROWS,
    SIZE,
    STEPS,
    assert_as_accurate,
    attend,
    check,
    operands,
    planned,
    with_gradients,
)
from tests.passes.loops.checks import filled, normal

CAUSAL = np.tril(np.ones((STEPS, STEPS), bool))
VALID = np.arange(STEPS) < np.array([[7], [STEPS]])
PAIRS = (VALID[:, :, None] & VALID[:, None, :])[:, None]  # padded queries see no key
LOWEST = float(jnp.finfo(HALF).min)


def by_hand(scores, axis=-1):
    """Its derivative goes through the maximum."""
    exp = jnp.exp(scores - scores.max(axis, keepdims=True))
    return exp / exp.sum(axis, keepdims=True)


def keys_first(q, k, v):
    scores = jnp.einsum("bsnh,btnh->sbtn", k * 0.25, q, preferred_element_type=jnp.float32)
    return jnp.einsum("bsnh,sbtn->nhbt", v, by_hand(scores, 0).astype(v.dtype))


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = (q @ k.mT).astype(jnp.float32) * lax.rsqrt(jnp.float32(SIZE))
    return (jax.nn.softmax(scores) @ v).astype(v.dtype)


@jax.custom_jvp
def with_its_own_rule(scores):
    return by_hand(scores)


@with_its_own_rule.defjvp
def _rule(primals, tangents):
    weights = with_its_own_rule(*primals)
    return weights, weights * (tangents[0] - (weights * tangents[0]).sum(-1, keepdims=True))


def one_head(q, k, v):
    return jax.nn.softmax(q @ k.T / jnp.sqrt(SIZE).astype(q.dtype)) @ v


@pytest.mark.parametrize(
    "fun",
    [
        attend,
        keys_first,
        heads_first,
        jax.vmap(jax.vmap(one_head, 1, 1)),
        functools.partial(attend, softmax=with_its_own_rule),
        jax.checkpoint(attend),
        nn.dot_product_attention,
        jax.nn.dot_product_attention,
    ],
)
def test_without_a_mask(fun):
    assert "no mask" in check(with_gradients(fun), *operands())


@pytest.mark.parametrize("argnums", [(), (0,), (2,)])
def test_with_only_some_gradients(argnums):
    check(with_gradients(attend, argnums) if argnums else attend, *operands())


def test_grouped_queries_across_sequences_of_odd_lengths():
    check(with_gradients(jax.nn.dot_product_attention), *operands(7, 13, key_heads=2))


@pytest.mark.parametrize(
    ("fun", "named"),
    [
        (functools.partial(attend, change=lambda x: jnp.where(CAUSAL, x, -jnp.inf)), "causal"),
        (functools.partial(attend, change=lambda x: x + (~CAUSAL * -1e9).astype(HALF)), "causal"),
        (functools.partial(jax.nn.dot_product_attention, is_causal=True), "causal"),
        (functools.partial(jax.nn.dot_product_attention, local_window_size=(3, 0)), "window of 4"),
        (functools.partial(attend, change=lambda x: jnp.where(CAUSAL.T, x, -1e9)), "array"),
        (functools.partial(attend, change=lambda x: jnp.where(CAUSAL, LOWEST, x)), "array"),
    ],
)
def test_known_masks(fun, named):
    assert named in check(with_gradients(fun), *operands())


@pytest.mark.parametrize("mask", [VALID[:, None, None], PAIRS], ids=["keys", "empty rows"])
@pytest.mark.parametrize(
    "hide",
    [
        lambda mask, x: jnp.where(mask, x, LOWEST),
        lambda mask, x: jnp.where(mask, x, -jnp.inf),
        lambda mask, x: jnp.where(CAUSAL, jnp.where(~mask, -1e9, x), LOWEST),
        lambda mask, x: x + jnp.where(mask, 0, -1e9).astype(x.dtype),
    ],
    ids=["lowest", "infinity", "two fills", "added"],
)
def test_masks_that_are_arguments(hide, mask):
    fun = lambda q, k, v, mask: attend(q, k, v, functools.partial(hide, mask))
    check(with_gradients(fun), *operands(), mask)


@pytest.mark.parametrize("shape", [(HEADS, STEPS, STEPS), (STEPS, STEPS)])
def test_a_learned_bias(shape):
    fun = lambda q, k, v, bias: attend(q, k, v, lambda x: jnp.where(CAUSAL, (x + bias) * 2, LOWEST))
    check(with_gradients(fun, (0, 1, 2, 3)), *operands(), normal(*shape, dtype=HALF))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="the reference has no float16 on a CPU")
def test_float16():
    fun = lambda q, k, v, mask: nn.dot_product_attention(q, k, v, mask=mask)
    check(with_gradients(fun), *operands(dtype=jnp.float16), PAIRS)


X = normal(ROWS, STEPS, HEADS * SIZE, dtype=HALF)


def halved(shapes):
    return jax.tree.map(lambda x: (x / 3).astype(HALF), filled(shapes))


def test_two_flax_layers():
    layer = nn.MultiHeadDotProductAttention(HEADS, param_dtype=HALF)
    params = halved(jax.eval_shape(layer.init, jax.random.key(0), X))

    def model(params, x):
        mask = nn.make_causal_mask(x[..., 0])
        return layer.apply(params, x + layer.apply(params, x, mask=mask), mask=mask)

    assert check(with_gradients(model, (0, 1)), params, X).count("causal") == 2


def test_equinox():
    eqx = pytest.importorskip("equinox")
    make = lambda: eqx.nn.MultiheadAttention(HEADS, HEADS * SIZE, key=jax.random.key(0))
    shapes, rest = eqx.partition(eqx.filter_eval_shape(make), lambda x: hasattr(x, "shape"))
    row = lambda layer, x, mask: eqx.combine(layer, rest)(x, x, x, mask)
    check(with_gradients(jax.vmap(row, (None, 0, 0)), (0, 1)), halved(shapes), X, PAIRS[:, 0])


def test_haiku():
    hk = pytest.importorskip("haiku")
    layer = lambda x, mask: hk.MultiHeadAttention(HEADS, SIZE, 1.0)(x, x, x, mask)
    init, apply = hk.without_apply_rng(hk.transform(layer))
    params = halved(jax.eval_shape(init, jax.random.key(0), X, PAIRS))
    check(with_gradients(apply, (0, 1)), params, X, PAIRS)


def test_checkpointed_layers_under_a_scan():
    def model(q, ks, vs):
        return lax.scan(jax.checkpoint(lambda q, kv: (q + attend(q, *kv), None)), q, (ks, vs))[0]

    q, k, v = operands()
    check(with_gradients(model), q, np.stack([k, v]), np.stack([v, k]))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_inside_a_shard_map():
    mesh = jax.make_mesh(
        (2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2]
    )
    fun = jax.shard_map(with_gradients(attend), mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    check(fun, *jax.device_put(operands(), jax.NamedSharding(mesh, P("rows"))))


@pytest.mark.parametrize(
    "transform",
    [
        lambda fun: lambda *args: jax.jvp(fun, args, args),
        lambda fun: with_gradients(lambda *args: fun(*args)[0][1]),
        lambda fun: lambda *args: jax.vmap(fun)(*(x[None] for x in args)),
    ],
    ids=["jvp", "second derivative", "vmap"],
)
def test_transformations_around_it(transform):
    fun = with_gradients(attend)
    assert_as_accurate(transform(planned(fun, *operands()).fun), transform(fun), operands())


def test_a_call_that_has_a_partitioning_rule_as_cudnns_has(monkeypatch):
    partitioned = custom_partitioning(lambda x: x)
    partitioned.def_partition(None, sharding_rule="... -> ...")
    call = fused._call
    monkeypatch.setattr(fused, "_call", lambda *args: partitioned(call(*args)))
    check(attend, *operands())


def test_an_export_holds_the_attention_as_written():
    fun = jf.jit(with_gradients(attend), target="sm_90")
    assert "fused_attention" in str(fun.trace(*operands()).jaxpr)
    text = jax.export.export(fun, platforms=["cuda"])(*operands()).mlir_module()
    assert "cudnn" not in text and "stablehlo.exponential" in text
