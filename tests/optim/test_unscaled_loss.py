import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxopt_fuse as jf

PARAMS = {"w": jnp.ones((4, 4)), "b": jnp.ones(4)}
X = jnp.ones((4, 2, 4))
SCALED = jf.loss_scaled(optax.adam(0.1))


def loss(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"] + params["b"]) / x.sum())


def divided(tree, divisor):
    return jax.tree.map(lambda leaf: leaf / divisor, tree)


def plain(params, x, *_):
    return jax.grad(loss)(params, x)


def scaled(params, x, state, *_):
    return jf.scaled_value_and_grad(loss, state)(params, x)[1]


def by_hand(params, x, scale, divide=divided):
    return divide(jax.grad(lambda params: scale * loss(params, x))(params), scale)


def accumulated(gradient):
    def mean(params, xs, *others):
        add = lambda total, x: (jax.tree.map(jnp.add, total, gradient(params, x, *others)), None)
        return divided(lax.scan(add, jax.tree.map(jnp.zeros_like, params), xs)[0], len(xs))

    return mean


def clipped(params, x, *_):
    grads = plain(params, x)
    return divided(grads, jnp.maximum(optax.tree.norm(grads), 1))


def warnings_of(gradient, tx=SCALED, wrap=jax.jit, pack=lambda state: state):
    def step(params, state, x, scale):
        return tx.update(gradient(params, x, state, scale), state, params)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrap(step).trace(PARAMS, pack(tx.init(PARAMS)), X, jnp.float32(8))
    return caught


@pytest.mark.parametrize(
    "gradient",
    [
        plain,
        lambda params, x, *_: jax.jit(plain)(params, x),
        accumulated(plain),
        clipped,
        lambda params, x, *_: jax.grad(jax.checkpoint(loss))(params, x),
    ],
)
def test_plain_gradients_are_reported_with_the_fix(gradient):
    (warning,) = warnings_of(gradient)
    assert "jf.scaled_value_and_grad" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    "gradient",
    [
        scaled,
        jax.jit(scaled),
        accumulated(scaled),
        lambda params, *_: params,  # as if another compiled function had computed them
        lambda params, x, state, _: by_hand(params, x, state.scale),
        lambda params, x, state, _: by_hand(params, x, jf.loss_scale_status(state).scale),
        lambda params, x, _, scale: by_hand(params, x, scale),
        lambda params, x, _, scale: by_hand(params, x, scale, jax.jit(divided)),
        accumulated(lambda params, x, _, scale: by_hand(params, x, scale)),
        lambda params, x, *_: by_hand(params, x, 1024.0),
    ],
)
def test_gradients_that_may_have_been_scaled_are_not(gradient):
    assert not warnings_of(gradient)


@pytest.mark.parametrize(
    "options",
    [
        {"wrap": jf.jit},
        {"wrap": jf.jit, "pack": jf.pack},
        {"tx": jf.fuse(SCALED)},
        {"tx": jf.fuse(SCALED), "wrap": jf.jit},
        {"tx": jf.loss_scaled(jf.fuse(optax.adam(0.1)))},
        {"wrap": lambda step: jax.jit(jax.vmap(step, (None, None, 0, None)))},
    ],
)
def test_however_the_step_is_compiled(options):
    assert len(warnings_of(plain, **options)) == 1
    assert not warnings_of(scaled, **options)
