"""State and results in `pinned_host` memory."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match
from tests.trees import addresses, layers, on_device, updater

TX = optax.adam(0.1)
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
either = pytest.mark.parametrize("prepare", [jf.snapshot, jf.pack], ids=["plain", "packed"])


def memory(kind):
    return jnp.ones(1).sharding.with_memory_kind(kind)


def kinds(tree):
    return jax.tree.map(lambda leaf: leaf.sharding.memory_kind, tree)


def fresh(params="device", moments="device"):
    state = on_device((layers(6), TX.init(layers(6))))
    return jax.device_put(state, (memory(params), memory(moments)))


def step(state, grads):
    return updater(TX)(jax.device_put(state, DEVICE), grads)


def offloading(state, grads):
    params, opt_state = step(state, grads)
    return params, jax.device_put(opt_state, HOST)


def offloading_one_leaf(state, grads):
    params, opt_state = step(state, grads)
    params["layer0"]["w"] = jax.device_put(params["layer0"]["w"], HOST)
    return params, opt_state


CASES = {
    "moved by the step": (offloading, {}, None),
    "kept there by the step": (offloading, {"moments": "pinned_host"}, None),
    "fetched by the step": (step, {"params": "pinned_host", "moments": "pinned_host"}, None),
    "one leaf moved": (offloading_one_leaf, {}, None),
    "moved by an option": (step, {}, ("pinned_host", "pinned_host")),
    "kept there by an option": (step, {"moments": "pinned_host"}, ("device", "pinned_host")),
}


@either
@pytest.mark.parametrize(("fun", "start", "out"), CASES.values(), ids=CASES)
def test_each_leaf_ends_where_jax_jit_puts_it(prepare, fun, start, out):
    options = {"out_shardings": tuple(map(memory, out))} if out else {}
    ours, theirs = jf.jit(fun, **options), jax.jit(fun, **options)
    state, expected, grads = prepare(fresh(**start)), fresh(**start), layers(6, seed=1)
    for _ in range(4):
        state, expected = ours(state, grads), theirs(expected, grads)
        assert kinds(jf.unpack(state)) == kinds(expected)
    assert isinstance(state, jf.Packed) == (prepare is jf.pack)
    assert_trees_match(jf.unpack(state), expected)


@either
@pytest.mark.parametrize("out", [None, "device", "pinned_host"])
def test_a_frozen_leaf(prepare, out):
    def fun(state):
        grad = jax.grad(lambda w: jnp.sum(w**2))(state["w"])
        return {**state, "w": state["w"] - 0.1 * grad}

    options = {"out_shardings": memory(out)} if out else {}
    state = {"w": jnp.ones(3), "base": jax.device_put([jnp.ones(2)] * 2, memory("pinned_host"))}
    result = jf.unpack(jf.jit(fun, **options)(prepare(state)))
    assert kinds(result) == kinds(jax.jit(fun, **options)(state))


def by_option(tree):
    """On the host, with the type of an array on the device."""
    return jax.jit(lambda tree: tree, out_shardings=memory("pinned_host"))(tree)


@pytest.mark.parametrize("make", [lambda: fresh(moments="pinned_host"), lambda: by_option(fresh())])
def test_copies_stay_on_the_host(make):
    state = make()
    packed = jf.pack(state)
    for copy in jf.snapshot(state), jf.unpack(packed), (packed[0], packed[1]):
        assert kinds(copy) == kinds(state)


@either
@pytest.mark.usefixtures("on_cpu")
def test_one_trace_serves_both_memories(prepare):
    ours, grads = jf.jit(updater(TX)), layers(6, seed=1)
    for make in fresh, lambda: by_option(fresh()), fresh:
        result, expected = (
            jf.unpack(ours(prepare(make()), grads)),
            jax.jit(updater(TX))(make(), grads),
        )
        assert kinds(result) == kinds(expected)
        assert_trees_match(result, expected)


def test_offloaded_moments_are_updated_in_place():
    shardings = memory("device"), memory("pinned_host")
    ours, state = jf.jit(step, out_shardings=shardings), fresh(moments="pinned_host")
    for _ in range(4):
        before, state = addresses(state), ours(state, layers(6, seed=1))
    assert addresses(state) == before
