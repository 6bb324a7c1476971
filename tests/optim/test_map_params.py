import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from optax import tree_map_params

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match

PARAMS = {"a": jnp.ones((2, 4)), "b": jnp.ones(4), "c": jnp.ones((4, 3), jnp.float16)}
PARAMS |= {"d": jnp.ones((3, 3))}
SPECS = {"a": P(None, "x"), "b": P(), "c": P("x"), "d": P()}
MASK = {"a": True, "b": True, "c": True, "d": False}
ADAM = optax.adam(0.1, eps=1e-3)


def groups(fuse):
    labels = {"a": "x", "b": "x", "c": "y", "d": "y"}
    return optax.partition({"x": fuse(ADAM), "y": fuse(optax.sgd(0.1, 0.9))}, labels)


def momentum(fuse):
    if fuse is jf.fuse:
        return jf.momentum(0.1)
    return optax.chain(optax.scale(1.0), optax.identity(), optax.trace(0.9), optax.scale(-0.1))


BUILDERS = {
    "adam": lambda fuse: fuse(ADAM),
    "two in a chain": lambda fuse: optax.chain(fuse(optax.trace(0.5)), fuse(ADAM)),
    "masked inside": lambda fuse: fuse(optax.masked(ADAM, MASK)),
    "masked outside": lambda fuse: optax.masked(fuse(ADAM), MASK),
    "partition inside": lambda fuse: fuse(groups(lambda tx: tx)),
    "partition outside": groups,
    "scaler inside": lambda fuse: fuse(jf.loss_scaled(ADAM)),
    "scaler outside": lambda fuse: jf.loss_scaled(fuse(ADAM)),
    "master weights inside": lambda fuse: fuse(jf.master_weights(ADAM)),
    "master weights outside": lambda fuse: jf.master_weights(fuse(ADAM)),
    "momentum": momentum,
}


def is_gap(node):
    return isinstance(node, optax.MaskedNode)


@pytest.fixture(params=BUILDERS)
def pair(request):
    return BUILDERS[request.param](jf.fuse), BUILDERS[request.param](lambda tx: tx)


def test_a_function_sees_each_leaf_once_and_the_state_stays_fused(pair):
    seen = {tx: [] for tx in pair}

    def mapped(tx):
        def shift(leaf):
            seen[tx].append(leaf.shape)
            return leaf + leaf.ndim

        return tree_map_params(tx, shift, tx.init(PARAMS), transform_non_params=lambda x: x + 1)

    (fused, plain), (actual, expected) = pair, map(mapped, pair)
    assert seen[fused] == seen[plain] != []
    assert_trees_equal(jf.unpack(actual), expected)
    assert jax.tree.structure(actual) == jax.tree.structure(fused.init(PARAMS))
    assert_trees_match(
        jax.jit(fused.update)(PARAMS, actual, PARAMS)[0],
        jax.jit(plain.update)(PARAMS, expected, PARAMS)[0],
        rtol=2e-3,
    )


@pytest.mark.parametrize("is_abstract", [False, True])
def test_other_trees_are_matched_leaf_by_leaf(pair, is_abstract):
    def specs(tx):
        state = jax.eval_shape(tx.init, PARAMS) if is_abstract else tx.init(PARAMS)
        describe = lambda x, spec: x if is_gap(x) else f"{x.dtype} {x.shape} {spec}"
        options = {"transform_non_params": lambda _: None, "is_leaf": is_gap}
        return tree_map_params(tx.init, describe, state, SPECS, **options)

    assert specs(pair[0]) == specs(pair[1])


@pytest.mark.parametrize("jit", [jax.jit, jf.jit])
def test_inside_a_compiled_function(jit):
    tx = jf.fuse(ADAM)
    state = jit(lambda s: tree_map_params(tx, lambda x, p: x + p.ndim, s, PARAMS))(tx.init(PARAMS))
    assert (state[0].mu["a"] == 2).all() and (state[0].nu["b"] == 1).all()


def test_one_sharding_for_all_leaves_still_describes_the_fused_state():
    tx, everywhere = jf.fuse(ADAM), NamedSharding(Mesh(np.array(jax.devices("cpu")), "x"), P())
    constant = lambda _: everywhere
    shapes = jax.eval_shape(tx.init, PARAMS)
    shardings = tree_map_params(tx, constant, shapes, transform_non_params=constant)
    state = jax.jit(tx.init, out_shardings=shardings)(PARAMS)
    assert {leaf.sharding for leaf in jax.tree.leaves(state)} == {everywhere}


def test_the_shapes_of_a_fused_state_stay_those_of_a_fused_state():
    tx = jf.fuse(ADAM)
    shapes = jax.eval_shape(tx.init, PARAMS)
    assert jax.tree.flatten(tree_map_params(tx, lambda x: x, shapes)) == jax.tree.flatten(shapes)


def test_a_new_dtype_gives_a_state_that_update_accepts():
    tx = jf.fuse(optax.trace(0.5))
    state = tree_map_params(tx, lambda x: (x + 2).astype(jnp.bfloat16), tx.init(PARAMS))
    assert isinstance(state.trace, jf.Packed)
    assert (tx.update(PARAMS, state)[0]["a"] == 2).all()


def test_a_state_packed_as_a_whole():
    tx = jf.fuse(ADAM)
    state = tree_map_params(tx, lambda x: x + x.ndim, jf.pack(tx.init(PARAMS)))
    assert (state[0].mu["a"] == 2).all()


def test_a_part_is_got_and_set_by_its_name():
    tx = jf.fuse(optax.trace(0.5))
    state = optax.tree_utils.tree_set(tx.init(PARAMS), trace=PARAMS)
    assert (tx.update(PARAMS, state)[0]["a"] == 1.5).all()
    assert optax.tree_utils.tree_get(tx.init(PARAMS), "trace")["a"].shape == (2, 4)
