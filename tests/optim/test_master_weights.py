import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.trees import updater


def params_of(dtype):
    return {"a": np.full(3, 1, dtype), "b": np.full((2, 2), -3, dtype), "norm": np.ones(2, "f")}


def many_small_steps(tx, dtype, jit=jax.jit, prepare=lambda state: state):
    params = params_of(dtype)
    grads, step = jax.tree.map(np.ones_like, params), jit(updater(tx))
    state = prepare((params, tx.init(params)))
    for _ in range(1000):
        state = step(state, grads)
    return jf.unpack(state)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("how", ["plain", "fused", "packed"])
def test_small_updates_add_up_as_in_float32(dtype, how):
    inner = optax.sgd(1e-4, 0.5)
    tx = jf.fuse(jf.master_weights(inner)) if how == "fused" else jf.master_weights(inner)
    params, state = many_small_steps(tx, dtype, *((jf.jit, jf.pack) if how == "packed" else ()))
    exact, inner_state = many_small_steps(inner, np.float32)
    assert_trees_equal(
        params, jax.tree.map(lambda x, p: x.astype(p.dtype), exact, params_of(dtype))
    )
    assert_trees_match(state.inner_state, inner_state)
    assert_trees_match(state.master, exact | {"norm": optax.MaskedNode()})


def test_without_it_they_are_lost():
    params, _ = many_small_steps(optax.sgd(1e-4, 0.5), jnp.bfloat16)
    assert params["a"].tolist() == [1, 1, 1]


def test_a_parameter_changed_from_outside_replaces_its_copy():
    tx, params = jf.master_weights(optax.sgd(0.5)), jnp.ones(2, jnp.bfloat16)
    state = params.at[0].set(8), tx.init(params)
    params, _ = jax.jit(updater(tx))(state, jnp.ones_like(params))
    assert params.tolist() == [7.5, 0.5]


def test_misuse_is_explained():
    tx, params = jf.master_weights(optax.sgd(0.5)), params_of(jnp.float16)
    with pytest.raises(ValueError, match="needs params"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match=r"params\['a'\] is float32.*apply_updates"):
        tx.update(params, tx.init(params), params_of(np.float32))
