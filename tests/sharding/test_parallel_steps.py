"""Data-parallel, FSDP and tensor-parallel steps, held to `jax.jit` in values and collectives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match
from tests.sharding.meshes import assert_same_outcome, collectives, make_mesh, normal, place
from tests.trees import addresses, deleted

# The partitioning of the two weight matrices, and of the batch.
STRATEGIES = {
    "data": ((), (), ("x",)),
    "fsdp": (("x",), ("x",), ("x",)),
    "tensor": ((None, "x"), ("x",), ()),
}
TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))

every_mesh = pytest.mark.parametrize("kind", ["Auto", "Explicit"])


def setting(kind, strategy, tx=TX):
    """The mesh, a step, its initial state and a batch."""
    mesh, (up, down, rows) = make_mesh(kind), STRATEGIES[strategy]
    params = {
        "up": place(mesh, normal(0, 8, 16), *up),
        "down": place(mesh, normal(1, 16, 8), *down),
        "scale": place(mesh, normal(2, 8)),
        "bias": place(mesh, normal(3, 8)),
    }
    hidden, output = jax.P(*(rows or up)), jax.P(*rows)

    def dot(a, b, spec):
        return jnp.dot(a, b, out_sharding=spec if kind == "Explicit" else None)

    def loss_fn(params, x):
        h = jnp.tanh(dot(x * params["scale"], params["up"], hidden))
        return jnp.mean((dot(h, params["down"], output) + params["bias"] - x) ** 2)

    def step(state, x):
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params, x)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    with jax.set_mesh(mesh):
        return mesh, step, (params, tx.init(params)), place(mesh, normal(4, 8, 8), *rows)


def train(mesh, jitted, state, x):
    with jax.set_mesh(mesh):
        counts = collectives(jitted.lower(state, x).compile())
        for _ in range(2):
            state, loss = jitted(state, x)
    return (state, loss), counts


@functools.cache
def baseline(kind, strategy):
    mesh, step, state, x = setting(kind, strategy)
    return train(mesh, jax.jit(step, donate_argnums=0), state, x)


@every_mesh
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("variant", ["plain", "packed", "fused"])
def test_step(kind, strategy, variant):
    mesh, step, state, x = setting(kind, strategy, jf.fuse(TX) if variant == "fused" else TX)
    jitted = jax.jit(step, donate_argnums=0) if variant == "fused" else jf.jit(step)
    if variant == "packed":
        plain, state = state, jf.pack(state)
        assert len(jax.tree.leaves(state)) < len(jax.tree.leaves(plain))
    outcome, counts = train(mesh, jitted, state, x)
    expected, allowed = baseline(kind, strategy)
    assert_same_outcome(outcome, expected)
    assert counts <= allowed and allowed.total() > 0
    assert deleted(state) == (variant != "plain")
    assert jax.tree.structure(outcome[0]) == jax.tree.structure(state)


@every_mesh
def test_a_sharded_state_is_updated_in_place_and_may_be_aliased(kind):
    mesh, step, state, x = setting(kind, "fsdp")
    jitted = jf.jit(lambda state, anchor, x: step(state, x + anchor["bias"])[0])
    with jax.set_mesh(mesh):
        anchor = state[0]
        for _ in range(5):
            before, state = addresses(state), jitted(state, anchor, x)
        assert addresses(state) == before
        anchor = jax.tree.map(lambda leaf: jax.device_put(leaf, leaf.sharding), state[0])
        expected = jf.snapshot(anchor)
        state = jitted(state, anchor, x)
    assert_trees_match(anchor, expected)


@every_mesh
def test_a_frozen_leaf_comes_back_where_jax_jit_puts_it(kind):
    mesh = make_mesh(kind)

    def step(state):
        grad = jax.grad(lambda w: jnp.sum(w**2) * state["base"].sum())(state["w"])
        return {**state, "w": state["w"] - 0.1 * grad}

    state = {"w": place(mesh, normal(0, 8), "x"), "base": jnp.ones(2), "n": 3}
    with jax.set_mesh(mesh):
        first = jf.jit(step)(state)
        assert_same_outcome(first, jax.jit(step)(state))
        assert jf.jit(step)(first)["base"] is first["base"]


@pytest.mark.parametrize("axes", [(), ("x",)], ids=["replicated", "partitioned"])
def test_the_same_sharded_buffer_twice(axes):
    @jf.jit(donate_argnums=(0, 1))
    def step(params, average):
        params = jax.tree.map(lambda p: p - 0.25 * jnp.ones_like(p), params)
        return params, optax.incremental_update(params, average, 0.125)

    mesh = make_mesh()
    for is_warm in False, True:
        w = place(mesh, np.ones(8, np.float32), *axes)
        twin = jax.device_put(w, w.sharding) if is_warm else w
        params, average = step([w, w], [twin, w])
        assert w.is_deleted()
        np.testing.assert_array_equal(
            [*params, *average], np.repeat([[0.75], [0.96875]], 2, 0) * np.ones(8)
        )


@every_mesh
def test_one_overflowing_shard_stops_the_whole_packed_update(kind):
    mesh, tx = make_mesh(kind), jf.loss_scaled(optax.sgd(0.5, momentum=0.5), initial_scale=4.0)

    @jf.jit
    def step(state, x):
        params, opt_state = state
        loss = lambda p: jnp.sum(p["split"] * x) + p["a"].sum() + p["b"].sum()
        _, grads = jf.scaled_value_and_grad(loss, opt_state)(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    zeros = np.zeros(4, np.float32)
    params = {"split": place(mesh, zeros, "x"), "a": place(mesh, zeros), "b": place(mesh, zeros)}
    with jax.set_mesh(mesh):
        state = jf.pack((params, tx.init(params)))
        state = step(state, place(mesh, np.float32([1, 1, 1, 3e38]), "x"))
        skipped, opt_state = jf.unpack(state)
        scale = jf.loss_scale_status(opt_state).scale
        assert [float(shard.data) for shard in scale.addressable_shards] == [2.0] * 4
        assert_trees_match(skipped, params)
        taken, _ = jf.unpack(step(state, place(mesh, zeros + 1, "x")))
    assert_trees_match(taken, dict.fromkeys(params, zeros - 0.5))


class TestShardingOptions:
    """They describe the plain trees."""

    def test_packed_arguments_and_results(self):
        mesh, step, state, x = setting("Auto", "fsdp")
        state = jax.tree.map(lambda leaf: leaf if leaf.ndim else place(mesh, leaf), state)
        layout = jax.tree.map(lambda leaf: leaf.sharding, state)
        jitted = jf.jit(step, in_shardings=(layout, x.sharding), out_shardings=(layout, None))
        outcome, counts = train(mesh, jitted, jf.pack(state), np.asarray(x))
        expected, allowed = baseline("Auto", "fsdp")
        assert isinstance(outcome[0], jf.Packed) and counts <= allowed
        assert_same_outcome(outcome, expected)

    def test_static_leaves_and_arguments_and_an_outer_jit(self):
        split = jax.NamedSharding(make_mesh(), jax.P("x"))
        jitted = jf.jit(
            lambda n, layer: {"y": layer["act"](layer["w"]) * n, "name": "out"},
            static_argnums=0,
            in_shardings=({"act": None, "w": split},),
            out_shardings={"y": split, "name": split},
        )
        result = jitted(2, {"act": jnp.negative, "w": np.ones(4, np.float32)})
        assert result["name"] == "out" and result["y"].sharding == split
        outer = jax.jit(lambda w: jitted(2, {"act": jnp.negative, "w": w})["y"])
        assert_same_outcome(outer(np.ones(4, np.float32)), result["y"])

    def test_a_reduced_packed_leaf_is_an_error(self):
        tree = jf.pack({"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)})
        specs = {"a": None, "b": jax.P(reduced={"x"})}
        with (
            jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))),
            pytest.raises(ValueError, match=r"out_shardings\['b'\] makes a packed leaf reduced"),
        ):
            jf.jit(lambda tree: tree, out_shardings=specs)(tree)

    def test_partitioning_a_packed_leaf_is_an_error(self):
        split = jax.NamedSharding(make_mesh(), jax.P("x"))
        tree = jf.pack({"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)})
        with pytest.raises(ValueError, match=r"in_shardings\[0\]\['b'\] partitions a leaf"):
            jf.jit(lambda tree: tree, in_shardings=({"a": None, "b": split},))(tree)
