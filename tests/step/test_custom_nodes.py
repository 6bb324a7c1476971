"""Pytree classes that take nothing but arrays as leaves, which `jax.jit` accepts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import valid_jaxtype

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match

X = np.linspace(-1, 1, 4, dtype=np.float32)
TX = optax.sgd(0.1, momentum=0.9)


@jax.tree_util.register_pytree_node_class
class Converts:
    """Its constructor runs whenever it is unflattened."""

    def __init__(self, a, b):
        self.a, self.b = jnp.asarray(a), jnp.asarray(b)
        self.width = self.a.shape[0]

    def tree_flatten(self):
        return (self.a, self.b), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@jax.tree_util.register_pytree_node_class
class Sorts:
    """Whatever is not an array is static, as in a distribution of distrax."""

    def __init__(self, a, b):
        self.a, self.b = a, b

    def tree_flatten(self):
        if isinstance(self.a, int) or not valid_jaxtype(self.a):
            return (), (self.a, self.b)
        return (self.a, self.b), ()

    @classmethod
    def tree_unflatten(cls, statics, children):
        return cls(*statics, *children)


each_class = pytest.mark.parametrize("kind", [Converts, Sorts])


def make_state(kind, tx=TX):
    params = {"layer": kind(jnp.array(X), jnp.array(X + 1))}
    return params, tx.init(params)


def step(state):
    params, opt_state = state
    grads = jax.grad(lambda p: jnp.sum(p["layer"].a * p["layer"].b))(params)
    updates, opt_state = TX.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state


@each_class
@pytest.mark.parametrize("prepare", [tuple, jf.pack], ids=["plain", "packed"])
@pytest.mark.parametrize("is_placed", [False, True])
def test_a_train_step(kind, prepare, is_placed):
    here = jax.sharding.make_single_device_sharding(jax.devices()[0])
    options = {"in_shardings": here, "out_shardings": (here, None)} if is_placed else {}
    ours, theirs = jf.jit(step, **options), jax.jit(step)
    state, expected = prepare(make_state(kind)), make_state(kind)
    for _ in range(4):
        state, expected = ours(state), theirs(expected)
    assert_trees_match(jf.unpack(state), expected)
    assert_trees_match(state[0]["layer"], expected[0]["layer"])


@each_class
def test_a_result_beside_static_leaves(kind):
    made, name, shape = jf.jit(lambda x: (kind(x, 2 * x), "name", jax.eval_shape(lambda: x)))(X)
    assert_trees_match(made, kind(jnp.array(X), jnp.array(2 * X)))
    assert (name, shape.shape) == ("name", X.shape)


@each_class
def test_the_optimizer_wrappers(kind):
    params, state = make_state(kind, jf.fuse(TX))
    updates, _ = jf.fuse(TX).update(params, state)
    assert_trees_match(updates, TX.update(params, TX.init(params))[0])
    assert jf.loss_scale_status(jf.pack(make_state(kind, jf.loss_scaled(TX)))).scale == 2**16


def test_leaves_that_are_computed_by_flattening_are_not_taken_for_a_change():
    @jax.tree_util.register_pytree_node_class
    class Pair:
        def __init__(self, both):
            self.both = both

        def tree_flatten(self):
            return (self.both[0], self.both[1]), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(jnp.stack(children))

    assert jf.jit(lambda pair: pair.both.sum())(Pair(jnp.array([1.0, 2.0]))) == 3


def test_a_jitted_function_as_a_static_leaf():
    double = jf.jit(lambda x: 2 * x)
    assert_trees_match(jf.jit(lambda fun, x: fun(x))(double, X), 2 * X)
