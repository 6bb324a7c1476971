"""Attention as libraries and people write it."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

import jaxopt_fuse as jf
from jaxopt_fuse._passes.attention import fused, keys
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


@pytest.mark.parametrize(
    "hide",
    [
        lambda mask, x: jnp.where(mask, x, LOWEST),
        lambda mask, x: jnp.where(mask, x, -jnp.inf),
        lambda mask, x: jnp.where(CAUSAL, jnp.where(~mask, -1e9, x), LOWEST),
        lambda mask, x: x + jnp.where(mask, 0, -1e9).astype(x.dtype),
        lambda mask, x: x - (1 - mask.astype(x.dtype)) * -LOWEST,
        lambda mask, x: x + jnp.where(~mask, -jnp.inf, 0),
        lambda mask, x: x.astype(jnp.float32) + ~mask * -1e4,
        lambda mask, x: x + jnp.log(mask.astype(x.dtype) / 2 + 1e-38) * 1e30,
    ],
    ids=["lowest", "infinity", "two fills", "added", "taken off", "added infinity", "mild", "any"],
)
def test_masks_that_are_arguments_and_leave_queries_without_a_key(hide):
    fun = lambda q, k, v, mask: attend(q, k, v, functools.partial(hide, mask))
    check(with_gradients(fun), *operands(), PAIRS)


@pytest.mark.parametrize(
    ("shape", "named"),
    [
        ((ROWS, 1, 1, 13), "lengths"),
        ((13,), "lengths"),
        ((ROWS, 1, 1, 1), "lengths"),
        ((ROWS, HEADS, 1, 13), "array"),
        ((ROWS, 1, STEPS, 1), "array"),
    ],
)
def test_a_mask_of_keys_with_gaps_becomes_lengths(shape, named):
    fun = lambda q, k, v, mask: attend(q, k, v, lambda x: jnp.where(mask, x, LOWEST))
    mask = np.arange(np.prod(shape)).reshape(shape) % 7 % 3 > 0
    assert named in check(with_gradients(fun), *operands(key_steps=13), mask)


@pytest.mark.parametrize("most_compared", [4, 3], ids=["compared", "sorted"])
def test_what_cudnn_leaves_beyond_the_lengths_reaches_no_gradient(
    monkeypatch, strict, most_compared
):
    monkeypatch.setattr(keys, "_MOST_COMPARED", most_compared)
    seen = np.array([[0, 1, 0, 1], [1, 0, 0, 0]], bool)
    x = np.arange(8.0).reshape(2, 4, 1, 1)
    moved, pull_back, lengths = jax.vjp(lambda x: keys.seen_first(seen, x), x, has_aux=True)
    assert lengths.tolist() == [2, 1] and moved.ravel().tolist() == [1, 3, 3, 3, 4, 4, 4, 4]
    (gradient,) = pull_back(jf.sequence_mask(moved, lengths, axis=1, value=np.nan))
    assert gradient.ravel().tolist() == [0, 1, 0, 3, 4, 0, 0, 0]


def test_a_mask_of_keys_that_is_added_to_grouped_queries():
    def fun(q, k, v, valid):
        bias = lax.select(valid, jnp.zeros(valid.shape), jnp.full(valid.shape, LOWEST))
        return jax.nn.dot_product_attention(q, k, v, bias[:, None, None])

    check(with_gradients(fun), *operands(key_heads=2), VALID & [[True], [False]])


@pytest.mark.parametrize(
    "softmax",
    [
        lambda mask, x: jax.nn.softmax(x, where=mask),
        lambda mask, x: jax.nn.softmax(x + normal(STEPS, STEPS, dtype=HALF), where=mask),
        lambda mask, x: jnp.where(mask, jax.nn.softmax(jnp.where(mask, x, -1e9)), 0),
    ],
    ids=["where", "biased", "twice"],
)
def test_weights_that_are_masked_too(softmax):
    fun = lambda q, k, v, mask: attend(q, k, v, softmax=functools.partial(softmax, mask))
    check(with_gradients(fun), *operands(), PAIRS)


@pytest.mark.parametrize(
    ("hide", "branches"),
    [
        (lambda mask, x: x + jnp.where(mask, 0, LOWEST), False),
        (lambda mask, x: jnp.where(CAUSAL, x + normal(HEADS, 1, STEPS, dtype=HALF), LOWEST), False),
        (lambda mask, x: x.astype(jnp.float32) + jnp.where(mask, 0, -1e9), True),
    ],
    ids=["absorbing", "known", "not absorbing"],
)
def test_the_host_waits_for_a_branch_only_where_no_formula_gives_empty_rows(hide, branches):
    fun = lambda q, k, v, mask: attend(q, k, v, functools.partial(hide, mask))
    args = *operands(), PAIRS
    text = jax.jit(planned(fun, *args).fun).lower(*args).as_text()
    assert ("stablehlo.case" in text) == branches


@pytest.mark.parametrize("shape", [(HEADS, STEPS, STEPS), (STEPS, STEPS)])
def test_a_learned_bias(shape):
    fun = lambda q, k, v, bias: attend(q, k, v, lambda x: jnp.where(CAUSAL, (x + bias) * 2, LOWEST))
    check(with_gradients(fun, (0, 1, 2, 3)), *operands(), normal(*shape, dtype=HALF))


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


def test_nnx():
    layer = lambda: nnx.MultiHeadAttention(
        HEADS, HEADS * SIZE, param_dtype=HALF, decode=False, rngs=nnx.Rngs(0)
    )
    structure, shapes = nnx.split(nnx.eval_shape(layer))
    model = lambda state, x, mask: nnx.merge(structure, state)(x, mask=mask)
    check(with_gradients(model, (0, 1)), halved(shapes), X, VALID[:, None, None])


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
    monkeypatch.setattr(fused, "_call", lambda *args, **kw: partitioned(call(*args, **kw)))
    check(attend, *operands())


@pytest.mark.parametrize(("steps", "has_lengths"), [(64, True), (128, False), (192, True)])
def test_cudnn_is_told_where_a_half_filled_tile_of_keys_ends(monkeypatch, steps, has_lengths):
    given = []
    spy = lambda query, *_, key_value_seq_lengths, **options: (
        given.append(key_value_seq_lengths) or query
    )
    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    jax.eval_shape(lambda *qkv: fused._call(*qkv, scale=1.0, band=None), *operands(steps))
    assert (given[0] is not None) == has_lengths


def test_an_export_holds_the_attention_as_written():
    fun = jf.jit(with_gradients(attend), target="sm_90")
    assert "fused_attention" in str(fun.trace(*operands()).jaxpr)
    text = jax.export.export(fun, platforms=["cuda"])(*operands()).mlir_module()
    assert "cudnn" not in text and "stablehlo.exponential" in text


def test_empty_rows_overflow_nothing_in_float16():
    hide = lambda mask, x: x.astype(jnp.float32) + jnp.where(mask, 0, -1e30)
    fun = lambda q, k, v, mask: attend(q, k, v, functools.partial(hide, mask))
    q, k, v = operands(dtype=jnp.float16)
    check(with_gradients(fun, (0,)), q / 30, k * 30, v * 300, PAIRS)


def test_float32_weights_whose_output_is_rounded_after_a_transpose():
    fun = functools.partial(nn.dot_product_attention, force_fp32_for_softmax=True)
    assert planned(lambda *args: fun(*args).astype(HALF), *operands()).codes == ["fused-attention"]


@pytest.mark.parametrize(
    "make",
    [lambda x: -1e4, lambda x: -jnp.ones_like(x) * 1e9, None],
    ids=["rounded", "made", "held"],
)
def test_fills_that_are_no_exact_literal(make):
    held = jnp.array(-1e9, HALF)
    hide = lambda x: jnp.where(CAUSAL, x, make(x) if make else held)
    fun = with_gradients(functools.partial(attend, change=hide))
    assert planned(fun, *operands()).codes == ["fused-attention"]


def test_scores_that_are_shifted_early_and_multiplied_by_their_mask():
    def softmax(mask, x):
        x -= lax.stop_gradient(x.max(-1, keepdims=True))
        return jax.nn.softmax(x * mask - 1e10 * (1 - mask.astype(x.dtype))) * mask

    fun = lambda q, k, v, mask: attend(q, k, v, softmax=functools.partial(softmax, mask))
    check(with_gradients(fun), *operands(), PAIRS)


@pytest.mark.parametrize(
    "hide",
    [
        lambda mask, x: x * mask + -1e9 * ~mask,
        lambda mask, x: x * ~mask - 1e4 * mask,
        lambda mask, x: jnp.where(~mask, 0, x) + jnp.where(mask, 0, -1e9),
    ],
    ids=["of what is seen", "of what is hidden", "where"],
)
def test_scores_that_are_zeroed_and_filled_by_a_mask_and_its_inverse(hide):
    fun = lambda q, k, v, mask: attend(q, k, v, functools.partial(hide, mask))
    check(with_gradients(fun), *operands(), PAIRS)


@pytest.mark.parametrize(
    "hide",
    [lambda mask, x: x * ~mask + -1e9 * ~mask, lambda mask, x: x * mask + -1e9 * ~mask.mT],
    ids=["inverted twice", "transposed"],
)
def test_zeros_that_a_fill_misses(hide):
    fun = lambda q, k, v, mask: attend(q, k, v, functools.partial(hide, mask))
    assert planned(with_gradients(fun), *operands(), PAIRS).codes == ["mask-too-weak"]


def test_a_learned_bias_over_a_batch_of_one():
    fun = lambda q, k, v, bias: jax.nn.softmax(q @ k.mT / 4 + 2 * bias) @ v
    qkv = (x[:1].swapaxes(1, 2) for x in operands())
    check(with_gradients(fun, (0, 3)), *qkv, normal(1, HEADS, STEPS, STEPS, dtype=HALF))
