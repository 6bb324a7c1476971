import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match, kernels
from tests.trees import EDGES, deleted, layers, on_device, updater

TX = optax.adam(0.1)


def apart(params, opt_state, grads):
    return updater(TX)((params, opt_state), grads)


def is_packed(tree):
    return isinstance(tree, jf.Packed)


@pytest.mark.parametrize("packs", [(), (0,), (1,), (0, 1), (2,), (0, 1, 2)], ids=str)
def test_each_argument_comes_back_as_it_went_in(packs):
    args = layers(2), TX.init(layers(2)), layers(2, seed=1)
    expected = jax.jit(apart)(*args)
    result = jf.jit(apart)(*(jf.pack(x) if i in packs else x for i, x in enumerate(args)))
    assert [is_packed(part) for part in result] == [0 in packs, 1 in packs]
    assert not is_packed(jf.unpack(result[1])[0].mu)
    assert_trees_match(jf.unpack(result), expected)


def test_packing_apart_fuses_as_well_as_packing_together():
    params, grads = layers(12), layers(12, seed=1)
    together = kernels(jf.jit(updater(TX)), jf.pack((params, TX.init(params))), grads)
    assert kernels(jf.jit(apart), jf.pack(params), jf.pack(TX.init(params)), grads) == together
    assert together <= 8


def test_a_result_of_other_types_or_structure_stays_plain():
    def parts(state):
        return state["params"], jax.tree.map(lambda x: x.astype(jnp.float16), state)

    params, halved = jf.jit(parts)(jf.pack({"params": layers(2), "n": jnp.ones(())}))
    assert not is_packed(params)
    assert not is_packed(halved)


@pytest.mark.parametrize("make", EDGES.values(), ids=EDGES)
def test_odd_leaves_cross_a_packed_call_as_they_cross_a_plain_one(make):
    identity = jf.jit(lambda tree: tree)
    assert_trees_equal(jf.unpack(identity(jf.pack(make()))), identity(make()))


def test_a_packed_result_fed_back_in_compiles_nothing():
    traces, compiles = [], []

    @jf.jit
    def step(state, grads):
        traces.append(type(state))
        return state.apply_gradients(grads=grads)

    def listen(event, duration, **_):
        compiles.extend([event] if event.endswith("backend_compile_duration") else [])

    state, grads = jf.pack(TrainState.create(apply_fn=None, params=layers(), tx=TX)), layers()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for _ in range(4):
            state = step(state, grads)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert (traces, len(compiles), int(state.step)) == ([TrainState], 1, 4)


def test_a_failed_trace_keeps_the_arguments_and_ends_in_the_users_code():
    def step(state, grads):
        state = updater(TX)(state, grads)
        if len(grads) == 1:
            raise KeyError("mine")
        return state

    jitted = jf.jit(step)
    jitted((layers(2), TX.init(layers(2))), layers(2))
    state = on_device((layers(1), TX.init(layers(1))))
    with pytest.raises(KeyError, match="mine") as caught:
        jitted(state, layers(1))
    assert traceback.extract_tb(caught.tb)[-1].name == "step"
    assert not deleted(state)


def test_tracer_errors_name_the_users_function_and_argument():
    def branchy(state, threshold):
        return state if threshold > 0 else None

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)branchy.*threshold"):
        jf.jit(branchy)(jf.pack(layers(1)), 1.0)


def test_an_unknown_primitive_is_replayed():
    triple = Primitive("triple")
    triple.def_abstract_eval(lambda x: x)
    mlir.register_lowering(triple, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))
    step = lambda tree: jax.tree.map(lambda x: triple.bind(x + 1) - x, tree)
    assert_trees_match(jf.unpack(jf.jit(step)(jf.pack(layers(2)))), jax.jit(step)(layers(2)))


def test_a_failing_pass_is_skipped_with_one_warning(monkeypatch):
    def broken(graph, context):
        raise ZeroDivisionError("oops")

    monkeypatch.setattr("jaxopt_fuse._passes.loops.run", broken)
    step, state = jf.jit(updater(TX)), (layers(2), TX.init(layers(2)))
    with pytest.warns(RuntimeWarning, match="'loops' pass.*oops") as warnings:
        result = step(step(jf.pack(state), layers(2)), layers(2))
    assert len(warnings) == 1
    expected = updater(TX)(updater(TX)(state, layers(2)), layers(2))
    assert_trees_match(jf.unpack(result), expected)
    with pytest.raises(RuntimeWarning):  # as the tests are configured
        jf.jit(lambda x: x)(1.0)


def test_no_pass_runs_if_products_with_flags_cannot_be_kept(monkeypatch):
    monkeypatch.setattr("jaxopt_fuse._passes.pipeline.select_by_flags", lambda graph: 1 / 0)
    monkeypatch.setattr("jaxopt_fuse._passes.pipeline._run", lambda *_: pytest.fail("a pass ran"))
    with pytest.warns(RuntimeWarning, match=r"ZeroDivisionError.*passes=\(\)"):
        assert jf.jit(lambda x: x + 1)(1.0) == 2
    assert jf.jit(lambda x: x + 1, passes=())(1.0) == 2


def test_rewrite_fuses_under_the_callers_jit_and_donates_nothing():
    def step(state, grads, repeats):
        for _ in range(repeats):
            state = updater(TX)(state, grads)
        return state

    state, grads = (layers(12), TX.init(layers(12))), layers(12, seed=1)
    packed, rewritten = jf.pack(state), jax.jit(jf.rewrite(step), static_argnums=2)
    expected = jax.jit(step, static_argnums=2)(state, grads, 1)
    assert_trees_match(jf.unpack(rewritten(packed, grads, 1)), expected)
    assert rewritten.lower(packed, grads, 1).as_text().count("stablehlo.sqrt") == 1
    assert not deleted(packed)


def test_the_wrapper_looks_like_the_function():
    def double(x):
        """Twice x."""
        traces.append(x)
        return 2 * x

    traces, jitted = [], jf.jit()(double)
    assert (jitted.__name__, jitted.__doc__, jitted.__wrapped__) == ("double", "Twice x.", double)
    assert jitted.eval_shape(np.ones(3, "f")).shape == (3,)
    assert jitted(np.ones(3, "f")).tolist() == [2, 2, 2]
    assert len(traces) == 1
    jitted.clear_cache()
    jitted(np.ones(3, "f"))
    assert len(traces) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": "buckets"}, "tuple of names"),
        ({"passes": ["bucket"]}, "no pass called 'bucket'"),
        ({"memory_budget": "half"}, "memory_budget"),
        ({"static_args": 1}, "static_args"),
    ],
)
def test_bad_options_fail_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.jit(lambda x: x, **options)
