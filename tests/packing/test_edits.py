"""Changing a `Packed`: `replace`, methods, and writes that would be lost."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.trees import deleted, layers, on_device, updater

TX = optax.inject_hyperparams(optax.sgd)(learning_rate=1.0, momentum=0.5)
GRADS = layers(2, seed=1)
pytestmark = pytest.mark.filterwarnings("error:.*was written to")


def fresh():
    params = on_device(layers(2))
    return {"params": params, "opt": TX.init(params)}


@jf.jit
def step(state, grads):
    params, opt = updater(TX)((state["params"], state["opt"]), grads)
    return {"params": params, "opt": opt}


def train_state():
    return TrainState.create(apply_fn=None, params=on_device(layers(2)), tx=optax.adam(0.1))


def test_a_property_is_computed_from_the_arrays():
    class State(TrainState):
        is_new = property(lambda self: self.step == 0)
        sizes = property(lambda self: jax.tree.map(lambda x: x.size, self.params))

    plain = State.create(apply_fn=None, params=on_device(layers(2)), tx=optax.adam(0.1))
    packed = jf.pack(plain)
    assert packed.is_new and packed.sizes == plain.sizes


def set_rate(state):
    state["opt"].hyperparams["learning_rate"] = 0.0


def drop_layer(state):
    del state["params"]["layer0"]


def set_after_another_read(state):
    held = state["params"]["layer0"]
    state["params"], state["opt"]
    held["b"] = 0 * held["b"]


@pytest.mark.parametrize("call", [step, jax.jit(jf.rewrite(step.__wrapped__))])
@pytest.mark.parametrize(
    ("write", "path"),
    [
        (set_rate, r"packed\['opt'\].hyperparams\['learning_rate'\]"),
        (drop_layer, r"packed\['params'\]"),
        (set_after_another_read, r"packed\['params'\]\['layer0'\]\['b'\]"),
    ],
)
def test_a_lost_write_is_reported_at_the_next_call(call, write, path):
    state = call(jf.pack(fresh()), GRADS)
    write(state)
    with pytest.warns(RuntimeWarning, match=f"{path} was written to.*replace") as caught:
        call(state, GRADS)
    assert [warning.filename for warning in caught] == [__file__]


def test_reading_warns_of_nothing_and_piles_up_no_copies():
    state = jf.pack(fresh())
    state["params"]
    before = len(jax.live_arrays())
    for _ in range(20):
        state["params"]
    assert len(jax.live_arrays()) == before
    with warnings.catch_warnings(action="error"):
        jf.unpack(state)["params"].clear()
        step(state, GRADS)


@pytest.mark.parametrize("rate", [0.0, 0, np.float32(0), np.float64(0), jnp.zeros(())], ids=repr)
def test_replace_keeps_the_layout_and_the_original(rate):
    state = jf.pack(fresh())
    opt = state["opt"]
    opt.hyperparams["learning_rate"] = rate
    changed = state.replace(opt=opt)
    assert jax.tree.structure(changed) == jax.tree.structure(state)
    assert_trees_equal(step(changed, GRADS)["params"], fresh()["params"])
    assert not deleted((state, opt.inner_state))
    assert_trees_equal(jf.unpack(state), fresh())


def test_replace_takes_other_shapes_packed_parts_and_static_fields():
    state, tx = train_state(), optax.sgd(1.0)
    changed = jf.pack(state).replace(params=jf.pack(layers(3)), tx=tx, step=7)
    expected = state.replace(params=on_device(layers(3)), tx=tx, step=7)
    assert_trees_equal(jf.unpack(changed), expected)
    adam = jf.pack(state.opt_state[0]).replace(count=jnp.int32(5))
    assert adam._replace(count=jnp.int32(6)).count == 6
    assert_trees_equal(jf.unpack(adam), state.opt_state[0]._replace(count=jnp.int32(5)))


def test_replace_names_a_part_that_is_not_there():
    with pytest.raises(ValueError, match=r"'parms'.*\['opt', 'params'\]"):
        jf.pack(fresh()).replace(parms={})


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.jit], ids=["eager", "jax.jit"])
@pytest.mark.parametrize("grads", [lambda: GRADS, lambda: jf.pack(GRADS)], ids=["plain", "packed"])
def test_a_method_returns_packed_state(wrap, grads):
    packed = jf.pack(train_state())
    result = wrap(lambda state, grads: state.apply_gradients(grads=grads))(packed, grads())
    assert isinstance(result, jf.Packed) and result.step == 1
    expected = train_state().apply_gradients(grads=GRADS)
    assert_trees_match((result.params, result.opt_state), (expected.params, expected.opt_state))
    assert_trees_equal(packed.params, train_state().params)


def test_a_method_may_read_but_not_write():
    packed = jf.pack(fresh())
    assert list(packed.keys()) == ["opt", "params"]
    with pytest.raises(TypeError, match=r"update changes packed\['opt'\].*replace"):
        packed.update(opt=jax.tree.map(jnp.zeros_like, packed["opt"]))


@pytest.mark.parametrize("widened", ["all", "some"])
def test_a_state_whose_dtypes_change_stays_packed(widened):
    tx, params = optax.adam(0.1), on_device(layers(3, dtype=jnp.bfloat16))
    grads = layers(3, seed=1)
    if widened == "some":
        grads["layer0"] = params["layer0"]
    fast, plain = jf.jit(updater(tx)), jax.jit(updater(tx))
    expected = params, tx.init(params)
    state = jf.pack(expected)
    for _ in range(3):
        state, expected = fast(state, grads), plain(expected, grads)
        assert len(jax.tree.leaves(state)) <= 6
    assert_trees_match(jf.unpack(state), expected, rtol=2e-2, atol=2e-2)
