"""Each differs from an attention that is fused in one thing that the matcher has to prove."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_fuse._passes import attention
from tests.helpers import count_ops
from tests.passes.attention.checks import HALF, STEPS, attend, operands, planned, with_gradients
from tests.passes.loops.checks import normal, rewrite


def with_backward(rule):
    """A softmax whose cotangent is `rule(weights, their cotangent)`."""
    softmax = jax.custom_vjp(lambda x: jax.nn.softmax(x))
    softmax.defvjp(lambda x: (jax.nn.softmax(x),) * 2, lambda p, g: (rule(p, g),))
    return functools.partial(attend, softmax=softmax)


def with_cotangent(change):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (change(g),))
    return identity


def by_hand(q, k, v, cotangent, other="", swap=False):
    """The whole gradient written out, with another array in one place if `other` names it."""
    pick = lambda name, x: -x if other == name else x
    p = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k))
    g = jnp.einsum("btnh,bsnh->bnst" if swap else "btnh,bsnh->bnts", cotangent, pick("v", v))
    d = p * (g - (p * g).sum(-1, keepdims=True))
    return (
        jnp.einsum("bnts,bsnh->btnh", p, v),
        jnp.einsum("bnts,bsnh->btnh", d, pick("k", k)),
        jnp.einsum("bnts,btnh->bsnh", d, pick("q", q)),
        jnp.einsum("bnts,btnh->bsnh", p, pick("cotangent", cotangent)),
    )


def codes(fun, *args):
    result = planned(fun, *(args or operands()))
    assert bool(count_ops(result.graph, "fused_attention")) == ("fused-attention" in result.codes)
    return result.codes


def test_the_misses_are_near():
    right = with_backward(lambda p, g: p * g - p * (g * p).sum(-1, keepdims=True))
    assert codes(with_gradients(right)) == ["fused-attention"]
    assert codes(by_hand, *operands(), operands()[0]) == ["fused-attention"]


@pytest.mark.parametrize(
    "fun",
    [
        with_backward(lambda p, g: p * g),
        with_backward(lambda p, g: p * (g - (g * p).sum(-2, keepdims=True))),
        with_backward(lambda p, g: p * (g - g.sum(-1, keepdims=True))),
        functools.partial(attend, change=with_cotangent(lambda g: 2 * g)),
        functools.partial(attend, change=with_cotangent(lambda g: jnp.clip(g, -1, 1))),
        functools.partial(attend, change=with_cotangent(jnp.tril)),
        functools.partial(attend, softmax=lambda x: with_cotangent(jnp.sin)(jax.nn.softmax(x))),
    ],
)
def test_a_backward_pass_that_is_not_the_derivative(fun):
    assert codes(with_gradients(fun)) == ["weights-read"]


@pytest.mark.parametrize(
    "miss", [*({"other": x} for x in ("q", "k", "v", "cotangent")), {"swap": True}], ids=str
)
def test_a_backward_pass_of_other_operands(miss):
    assert codes(functools.partial(by_hand, **miss), *operands(), operands()[0]) == ["weights-read"]


@pytest.mark.parametrize(
    "read", [lambda p: p, lambda p: (p * jnp.log(p)).sum(), lambda p: p.mean(1)]
)
def test_weights_that_are_read_elsewhere(read):
    def fun(*args):
        kept = []
        return attend(*args, softmax=lambda x: kept.append(jax.nn.softmax(x)) or kept[0]), read(
            kept[0]
        )

    assert codes(fun) == ["weights-read"]


def test_dropout():
    drop = lambda p: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, p.shape), p / 0.9, 0)
    fun = functools.partial(attend, softmax=lambda x: drop(jax.nn.softmax(x)))
    assert codes(with_gradients(fun)) == ["dropout"]


def shifted_by(shift, scores):
    exp = jnp.exp(scores - shift)
    return exp / exp.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "options",
    [
        {"softmax": functools.partial(jax.nn.softmax, axis=-2)},
        {"softmax": functools.partial(jax.nn.softmax, axis=1)},
        {"softmax": lambda x: jnp.exp(x - x.max(-1, keepdims=True))},
        {"softmax": lambda x: shifted_by(x.max(-1, keepdims=True).mT, x)},
        {"softmax": lambda x: shifted_by((9 * x).max(-1, keepdims=True), x)},
        {"softmax": lambda x: 2 * jax.nn.softmax(x)},
        {"change": jnp.tanh},
        {"change": lambda x: x * jnp.tri(STEPS, dtype=HALF)},
        {"change": lambda x: x * np.arange(STEPS).astype(HALF)},
        {"change": lambda x: jnp.where(np.eye(STEPS, dtype=bool), -5, x)},
        {"change": lambda x: -jnp.where(np.eye(STEPS, dtype=bool), -1e9, x) * 1},
        {"change": lambda x: lax.rev(x, [3])},
    ],
)
def test_another_function(options):
    assert "fused-attention" not in codes(functools.partial(attend, **options))


@pytest.mark.parametrize(
    "softmax",
    [
        lambda m, x: jnp.where(m.T, jax.nn.softmax(jnp.where(m, x, -1e9)), 0),
        lambda m, x: jnp.where(m, 0, jax.nn.softmax(jnp.where(m, x, -1e9))),
        lambda m, x: jnp.where(m, jax.nn.softmax(x), 0),
        lambda m, x: (
            (e := jnp.exp((y := jnp.where(m, x, -1e9)) - y.max(-1, keepdims=True)))
            / e.sum(-1, keepdims=True, where=m)
        ),
    ],
    ids=["another mask", "its opposite", "only afterwards", "only the sum"],
)
def test_weights_that_are_masked_otherwise_than_the_scores(softmax):
    fun = lambda q, k, v, mask: attend(q, k, v, softmax=functools.partial(softmax, mask))
    assert "fused-attention" not in codes(fun, *operands(), normal(STEPS, STEPS) > 0)


def test_a_mask_that_needs_a_branch_needs_more_scores(monkeypatch):
    monkeypatch.setattr(attention, "_FEWEST_SCORES", 100)
    args = *operands(), normal(2, 1, 1, STEPS, dtype=HALF)
    assert codes(lambda q, k, v, b: attend(q, k, v, lambda x: x + b), *args) == ["no-gain"]
    hidden = lambda q, k, v, b: attend(q, k, v, lambda x: jnp.where(b > 0, x, -1e9))
    assert codes(hidden, *args) == ["fused-attention"]


def test_float32_is_advised_against():
    (verdict,) = planned(attend, *operands(dtype=np.float32)).decisions
    assert (
        verdict.code == "full-precision" and "bfloat16 would spare 9,216 bytes" in verdict.message
    )


def test_a_head_that_cudnn_has_no_kernel_for():
    assert codes(attend, *operands(size=12)) == ["head-size"]


def test_a_learned_bias_beside_a_mask_for_each_row():
    fun = lambda q, k, v, bias, mask: attend(q, k, v, lambda x: jnp.where(mask, x + bias, -1e9))
    args = *operands(), normal(STEPS, STEPS, dtype=HALF), normal(2, 1, 1, STEPS) > 0
    assert codes(with_gradients(fun, (0, 3)), *args) == ["bias-per-row"]


def test_a_short_sequence(monkeypatch):
    monkeypatch.setattr(attention, "_FEWEST_STEPS", STEPS + 1)
    assert codes(attend) == ["no-gain"]


def test_a_classifier_gets_no_verdict():
    loss = lambda w, x: -jnp.log(jax.nn.softmax(x @ w))[:, 0].sum()
    assert codes(jax.grad(loss, (0, 1)), normal(16, 8, dtype=HALF), normal(8, 16, dtype=HALF)) == []


@pytest.mark.parametrize("target", ["cpu", "gpu", "sm_75"])
def test_only_a_card_with_cudnns_attention_gets_it(target):
    assert not rewrite(attend, *operands(), target=target, passes=("attention",)).decisions


def test_an_output_that_is_returned_in_float32():
    fun = lambda q, k, v: jax.nn.softmax((q @ k.mT).astype(jnp.float32)) @ v
    assert codes(fun) == ["full-precision"]


def test_a_fill_that_is_an_argument():
    fun = lambda q, k, v, fill: attend(q, k, v, lambda x: jnp.where(np.tri(STEPS), x, fill))
    assert codes(with_gradients(fun), *operands(), HALF(-1e9)) == ["mask-too-weak"]


def test_a_product_that_keeps_the_nan_of_an_empty_row():
    softmax = lambda mask, x: jax.nn.softmax(jnp.where(mask, x, -jnp.inf)) * mask
    fun = lambda q, k, v, mask: attend(q, k, v, softmax=functools.partial(softmax, mask))
    assert codes(fun, *operands(), normal(STEPS, STEPS) > 0) == ["weights-read"]


@pytest.mark.parametrize("empty", [np.s_[:0], np.s_[:, :, :0]], ids=["no rows", "no heads"])
def test_an_empty_attention_gets_no_verdict(empty):
    assert codes(with_gradients(attend), *(x[empty] for x in operands())) == []
