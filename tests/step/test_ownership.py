"""Which arrays a train step consumes, call by call."""

import collections
import contextlib
import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import serialize_executable

import jaxopt_fuse as jf
from jaxopt_fuse._step.donation import copies, room
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.step.training import GRADS, after, fresh, settled, update
from tests.trees import addresses, deleted, layers, on_device, updater


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, duration, **_):
        events.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


WAYS = {
    "directly": lambda: jf.jit(update),
    "through a wrapper": lambda: (lambda step: lambda *args: step(*args))(jf.jit(update)),
    "by keyword": lambda: (lambda step: lambda s, g: step(grads=g, state=s))(jf.jit(update)),
    "with static arguments": lambda: functools.partial(
        jf.jit(lambda mode, s, g: update(s, g), static_argnums=0), ("train", None)
    ),
    "with static leaves": lambda: functools.partial(
        jf.jit(lambda config, s, g: update(s, g)), {"act": jnp.tanh, "name": "adam"}
    ),
    "compiled": lambda: jf.jit(update).lower(fresh(), GRADS).compile(),
}


@pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)
def test_a_loop_is_in_place_from_its_third_call_and_compiles_once(make):
    state = initial = fresh()
    in_place = []
    with compilations() as events:
        step = make()
        for _ in range(6):
            before, state = addresses(state), step(state, GRADS)
            in_place.append(addresses(state) == before)
    assert in_place == [False, False, True, True, True, True]
    assert len(events) == 1
    assert_trees_equal(initial, fresh())
    assert_trees_match(state, after(6))


@pytest.mark.parametrize("frozen", [(), (jnp.ones(2),)], ids=["all updated", "one unchanged"])
def test_lowering_first_traces_and_compiles_for_the_call_too(frozen):
    step = jf.jit(lambda state, g: traces.append(None) or (*update(state[:2], g), *state[2:]))
    traces, state = [], (*fresh(), *frozen)
    with compilations() as events:
        step.eval_shape(state, GRADS)
        step.lower(state, GRADS).compile()
        settled(step, state)
    assert len(events) == len(traces) == 1


def test_a_static_argument_that_is_changed_compiles_again():
    config = dataclasses.make_dataclass("Config", ["scale"], unsafe_hash=True)(1.0)
    step = jf.jit(lambda config, s, g: (update(s, g), jnp.float32(config.scale)), static_argnums=0)
    state = fresh()
    for config.scale in 1.0, 1.0, 1.0, 2.0, 2.0, 1.0:
        state, scale = step(config, state, GRADS)
        assert scale == config.scale


@pytest.mark.parametrize("length", [None, 2], ids=["every state", "the last two"])
def test_a_loop_that_keeps_its_states_never_is(length):
    step = jf.jit(update)
    settled(step)  # that another run let go counts for nothing
    states = collections.deque([fresh()], length)
    for calls in range(6):
        states.append(step(states[-1], GRADS))
        assert_trees_match(states[-2], after(calls))


def test_what_the_caller_makes_in_mid_run_is_spared():
    step = jf.jit(update)
    (params, opt_state), loaded = settled(step), on_device(layers(2))
    for _ in range(4):
        params["layer0"] = loaded["layer0"]
        before = addresses((params["layer1"], opt_state))
        params, opt_state = step((params, opt_state), GRADS)
    assert addresses((params["layer1"], opt_state)) == before
    assert_trees_equal(loaded, on_device(layers(2)))


def test_the_results_of_another_function_are_spared():
    step = jf.jit(update)
    state, other = settled(step), jf.jit(update)
    other(state, GRADS)
    assert not deleted(state)


def test_runs_that_take_turns_are_each_in_place():
    step = jf.jit(update)
    states = [fresh() for _ in range(3)]
    for _ in range(3):
        before, states = addresses(states), [step(state, GRADS) for state in states]
    assert addresses(states) == before


def test_signatures_that_take_turns_are_in_place():
    step = jf.jit(lambda state, grads, name: update(state, grads), static_argnums=2)
    state = fresh()
    for name in "ababab":
        before, state = addresses(state), step(state, GRADS, name)
    assert addresses(state) == before


def fine_tune(state, x):
    grad = jax.grad(lambda head: jnp.sum((x @ state["base"] @ head) ** 2))(state["head"])
    return {**state, "head": state["head"] - 0.01 * grad}


def tunable():
    return on_device({"base": np.eye(4, dtype="f"), "head": np.ones((4, 1), "f")})


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_an_unchanged_leaf_is_neither_deleted_nor_copied(ahead_of_time):
    step, x = jf.jit(fine_tune), jnp.ones((2, 4))
    step = step.lower(tunable(), x).compile() if ahead_of_time else step
    state = initial = tunable()
    for _ in range(5):
        before, state = addresses(state), step(state, x)
        assert state["base"] is initial["base"]
    assert addresses(state) == before and not deleted(initial)


@pytest.mark.parametrize("base", [np.eye(4), np.eye(4, dtype="f")], ids=["float64", "float32"])
def test_an_unchanged_leaf_comes_back_as_an_array_of_its_own(base):
    base, x = base.copy(), jnp.ones((2, 4))
    state = {**tunable(), "base": base, "epoch": 3}
    expected = jax.block_until_ready(jf.snapshot(jax.jit(fine_tune)(state, x)))
    result = jax.block_until_ready(jf.jit(fine_tune)(state, x))
    base[...] = 0
    assert_trees_match(result, expected)


def test_the_old_parameters_can_be_returned_beside_the_new():
    step, state = jf.jit(lambda state, g: (update(state, g), state[0])), fresh()
    for _ in range(5):
        state, previous = step(state, GRADS)
    assert_trees_match((state, previous), (after(5), after(4)[0]))


def test_a_leaf_can_be_replaced_by_another_argument():
    step = jf.jit(lambda state, x: {**fine_tune(state, x), "last": x})
    state, x = {**tunable(), "last": jnp.zeros((2, 4))}, jnp.ones((2, 4))
    for _ in range(4):
        state = step(state, x)
    assert state["last"] is x and not deleted(x)


def test_stages_describe_the_users_trees():
    args = tunable(), jnp.ones((2, 4))
    ours, theirs = (jit(fine_tune).lower(*args) for jit in (jf.jit, jax.jit))
    assert isinstance(ours, jax.stages.Lowered) and isinstance(ours.compile(), jax.stages.Compiled)
    assert jax.tree.map(jnp.shape, ours.out_info) == jax.tree.map(jnp.shape, theirs.out_info)
    for name in "in_tree", "out_tree", "input_shardings", "output_shardings":
        assert getattr(ours.compile(), name) == getattr(theirs.compile(), name), name
    with pytest.raises(TypeError, match="another pytree structure"):
        ours.compile()(*args[::-1])


def test_a_train_step_can_be_exported_and_serialized():
    step, x = jf.jit(fine_tune), jnp.ones((2, 4))
    expected = fine_tune(tunable(), x)
    assert_trees_match(jax.export.export(step)(tunable(), x).call(tunable(), x), expected)
    stored = serialize_executable.serialize(step.lower(tunable(), x).compile())
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:1])
    assert_trees_match(loaded(tunable(), x), expected)


def test_jax_names_the_users_arguments_in_its_errors():
    step = jf.jit(update)
    first, second = jax.devices("cpu")[:2]
    with pytest.raises(ValueError, match=r"argument state\[0\]\['layer0'\]"):
        step(jax.device_put(fresh(), first), jax.device_put(GRADS, second))


def test_no_array_is_kept_alive():
    step = jf.jit(update)
    gc.disable()
    try:
        references = list(map(weakref.ref, jax.tree.leaves(settled(step))))
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_caller_that_always_needs_copies_gets_a_program_for_them(monkeypatch):
    monkeypatch.setattr(copies, "_COPIES_BEFORE_COMPILING", 20)
    step, state = jf.jit(update), fresh()
    step(state, GRADS)
    with compilations() as events:
        results = [step(state, GRADS) for _ in range(4)]
    assert len(events) == 1
    assert_trees_match((state, results[-1]), (after(0), after(1)))


def test_a_settled_loop_does_not_set_off_the_garbage_collector():
    """Python's threshold lies between the number of leaves and twice that."""
    grads = [jnp.ones(()) for _ in range(100)]
    step = jf.jit(updater(optax.sgd(0.1, momentum=0.9)))
    state = grads, optax.sgd(0.1, momentum=0.9).init(grads)
    for _ in range(20):
        state = step(state, grads)
    thresholds = gc.get_threshold()
    gc.collect()
    before = gc.get_stats()[0]["collections"]
    gc.set_threshold(330)
    try:
        for _ in range(20):
            state = step(state, grads)
    finally:
        gc.set_threshold(*thresholds)
    assert gc.get_stats()[0]["collections"] - before <= 1


class TestShortOfMemory:
    @staticmethod
    def leave(monkeypatch, free):
        monkeypatch.setattr(room, "memory_of", lambda device: (10_000 - free, 10_000))

    @pytest.mark.parametrize("fun", [update, lambda p, g: optax.incremental_update(g, p, 0.01)])
    def test_the_state_is_consumed_at_once_with_one_warning(self, monkeypatch, fun):
        make = fresh if fun is update else lambda: fresh()[0]
        step, initial = jf.jit(fun), make()
        self.leave(monkeypatch, 100)
        with pytest.warns(RuntimeWarning, match="does not fit.*donate_argnums") as warnings:
            state = settled(step, initial)
        assert [warning.filename for warning in warnings] == [settled.__code__.co_filename]
        assert deleted(initial) and not deleted(GRADS)
        assert_trees_match(state, settled(jax.jit(fun), make()))

    def test_a_copy_that_just_fits_is_made(self, monkeypatch):
        step = jf.jit(update)
        initial = fresh()
        memory = step.lower(initial, GRADS).compile().memory_analysis()
        self.leave(monkeypatch, memory.output_size_in_bytes + memory.temp_size_in_bytes)
        with compilations() as events:
            settled(step, initial)
        assert not deleted(initial) and not events

    def test_a_copy_that_fails_is_done_without(self, monkeypatch):
        def refuse(arrays):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

        monkeypatch.setattr(copies, "_copy", refuse)
        initial = fresh()
        with pytest.warns(RuntimeWarning, match="does not fit"):
            assert_trees_match(jf.jit(update)(initial, GRADS), after(1))
        assert deleted(initial)
