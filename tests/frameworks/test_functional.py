"""Train steps of linen, haiku and equinox, against each one's own jit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.trees import addresses

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
# Adam would turn the rounding noise in the gradient of a bias before a batch norm into steps.
TX = optax.chain(optax.add_decayed_weights(1e-2), optax.sgd(0.05, momentum=0.9))


def key():
    return jax.random.key(0, impl="rbg")  # far quicker to compile than the default


def descend(params, grads, opt_state):
    updates, opt_state = TX.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def linen():
    nn = pytest.importorskip("flax.linen")
    from flax.training import train_state

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))
            return nn.Dense(2)(nn.Dropout(0.25, deterministic=False)(x))

    class State(train_state.TrainState):
        batch_stats: dict
        key: jax.Array

    def step(state, x):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.fold_in(state.key, state.step)}
            y, new = state.apply_fn(variables, x, rngs=rngs, mutable="batch_stats")
            return jnp.mean((y - 1) ** 2), new

        (loss, new), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **new), loss

    model = Model()
    state = State.create(apply_fn=model.apply, tx=TX, key=key(), **jax.jit(model.init)(key(), X))
    return jax.jit, step, state


def haiku():
    hk = pytest.importorskip("haiku")

    @hk.transform_with_state
    def model(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Linear(4)(x), is_training=True)
        return hk.Linear(2)(hk.dropout(hk.next_rng_key(), 0.25, x))

    def step(state, x):
        params, statistics, opt_state, key = state
        key, subkey = jax.random.split(key)

        def loss_fn(params):
            y, new = model.apply(params, statistics, subkey, x)
            return jnp.mean((y - 1) ** 2), new

        (loss, statistics), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        params, opt_state = descend(params, grads, opt_state)
        return (params, statistics, opt_state, key), loss

    params, statistics = jax.jit(model.init)(key(), X)
    return jax.jit, step, (params, statistics, TX.init(params), key())


def equinox():
    eqx = pytest.importorskip("equinox")

    def step(state, x):
        model, opt_state, key = state
        key, *keys = jax.random.split(key, 1 + len(x))

        def loss_fn(model):
            y = jax.vmap(lambda row, key: model(row, key=key))(x, jnp.stack(keys))
            return jnp.mean((y - 1) ** 2)

        loss, grads = eqx.filter_value_and_grad(loss_fn)(model)
        params, opt_state = descend(eqx.filter(model, eqx.is_array), grads, opt_state)
        return (eqx.combine(params, model), opt_state, key), loss

    mlp = eqx.filter_jit(eqx.nn.MLP)(4, 2, 4, 1, activation=jax.nn.gelu, key=key())
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.25), mlp])
    return eqx.filter_jit, step, (model, TX.init(eqx.filter(model, eqx.is_array)), key())


def train(jitted, state):
    losses = []
    for _ in range(3):
        state, loss = jitted(state, X)
        losses.append(loss)
    return state, losses


@functools.cache
def reference(framework):
    own_jit, step, state = framework()
    return step, state, train(own_jit(step), state)


@pytest.mark.parametrize("framework", [linen, haiku, equinox])
@pytest.mark.parametrize("prepare", [jf.snapshot, jf.pack], ids=["plain", "packed"])
def test_train_step(framework, prepare):
    step, initial, expected = reference(framework)
    traces, state = [], prepare(initial)
    outcome = train(jf.jit(lambda *args: traces.append(None) or step(*args)), state)
    assert_trees_match(jf.unpack(outcome), expected)
    assert type(outcome[0]) is type(state) and len(traces) == 1
    if prepare is jf.snapshot:
        assert_trees_equal(state, initial)


@pytest.mark.parametrize("framework", [linen, equinox])
def test_a_plain_state_is_updated_in_place(framework):
    step, state, _ = reference(framework)
    step = jf.jit(step)
    for _ in range(3):
        before, (state, _) = addresses(state), step(state, X)
    assert addresses(state) == before


def test_equinox_settings_are_static():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.Lambda(jnp.abs)])
    apply = jf.jit(lambda model, x: model(x, key=key()))
    np.testing.assert_array_equal(apply(eqx.nn.inference_mode(model), X), np.abs(X))
    assert (np.asarray(apply(model, X)) == 0).any()
    negated = eqx.tree_at(lambda m: m[1].fn, eqx.nn.inference_mode(model), jnp.negative)
    np.testing.assert_array_equal(apply(negated, X), -X)


@pytest.mark.parametrize("wrap", [jf.jit, jf.rewrite])
def test_an_optimizer_made_from_a_filtered_packed_model(wrap):
    eqx = pytest.importorskip("equinox")
    step, (model, _, _), (expected, _) = reference(equinox)
    step, packed = wrap(step), jf.pack(model)
    opt_state = TX.init(eqx.filter(packed, eqx.is_array))
    state, _ = train(step if wrap is jf.jit else eqx.filter_jit(step), (packed, opt_state, key()))
    assert_trees_match(jf.unpack(state), expected)
    assert isinstance(optax.tree.get(state[1], "trace"), jf.Packed)


def test_inference_mode_says_that_it_cannot_reach_into_a_packed_model():
    eqx = pytest.importorskip("equinox")
    packed = jf.pack(eqx.nn.Sequential([eqx.nn.Dropout(0.5)]))
    with pytest.warns(RuntimeWarning, match="inference flags.*unpack") as caught:
        eqx.nn.inference_mode(packed)
    assert {warning.filename for warning in caught} == {__file__}
