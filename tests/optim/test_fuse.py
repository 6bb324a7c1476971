import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxopt_fuse as jf
from jaxopt_fuse._ir import trace
from tests.helpers import assert_trees_equal, assert_trees_match, count_ops
from tests.trees import deleted, layers, on_device, updater


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def adam(learning_rate=0.1):
    return optax.adamw(learning_rate, weight_decay=0.1, mask=matrices)


def train(tx, wrap=jax.jit, prepare=lambda state: state, steps=3):
    params = on_device(layers(3))
    state, step = prepare((params, tx.init(params))), wrap(updater(tx))
    structure = jax.tree.structure(state)
    for seed in range(steps):
        state = step(state, layers(3, seed + 1))
    assert jax.tree.structure(state) == structure
    return jf.unpack(state)


def test_the_state_keeps_its_outer_structure():
    params = layers(3)
    state = jf.fuse(adam()).init(params)
    assert isinstance(state[0], optax.ScaleByAdamState)
    assert [type(part) for part in state[0][1:]] == [jf.Packed] * 2
    assert len(jax.tree.leaves(state)) == 3
    assert_trees_equal(jf.unpack(state), adam().init(params))


@pytest.mark.parametrize(
    ("wrap", "prepare"),
    [
        (jax.jit, lambda state: state),
        (jf.jit, lambda state: state),
        (jf.jit, jf.pack),
        (lambda step: step, lambda state: state),
        (jax.jit, jf.unpack),
        (jax.jit, lambda state: (state[0], jf.pack(state[1]))),
    ],
    ids=["jax.jit", "jf.jit", "packed", "eager", "plain state", "state packed whole"],
)
def test_every_way_to_call_it(wrap, prepare):
    assert_trees_match(train(jf.fuse(adam()), wrap, prepare), train(adam()))


WRAPPERS = {
    "chain": lambda make: optax.chain(optax.clip_by_global_norm(1.0), make()),
    "masked": lambda make: optax.masked(make(), lambda p: {k: k != "layer1" for k in p}),
    "partition": lambda make: optax.partition({True: make(), False: optax.sgd(0.1)}, matrices),
    "MultiSteps": lambda make: optax.MultiSteps(make(), 2),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(make)(learning_rate=0.1),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(), 2),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_inside_and_outside_optax_wrappers(wrapper):
    expected = train(wrapper(adam))
    assert_trees_match(train(jf.fuse(wrapper(adam))), expected)
    inside = wrapper(lambda learning_rate=0.1: jf.fuse(adam(learning_rate)))
    assert_trees_match(train(inside), expected)
    assert_trees_match(train(inside, jf.jit), expected)


def test_editing_hyperparams_takes_effect():
    tx, params = jf.fuse(optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.0)), layers(2)
    _, state = tx.update(params, tx.init(params))
    state.hyperparams["learning_rate"] = jnp.float32(2.0)
    assert_trees_match(tx.update(params, state)[0], jax.tree.map(lambda x: -2 * x, params))


def test_per_leaf_norms_are_batched_under_plain_jit():
    def reductions(tx, count):
        params = layers(count)
        return count_ops(trace(updater(tx), (params, tx.init(params)), params), "reduce_sum")

    lamb = optax.lamb(0.1, weight_decay=0.1)
    assert reductions(jf.fuse(lamb), 6) == reductions(jf.fuse(lamb), 12) < reductions(lamb, 6)


def test_under_vmap_and_scan():
    def run(tx, params, grads):
        step = lambda state, grads: (updater(tx)(state, grads), None)
        return jax.lax.scan(step, (params, tx.init(params)), grads)[0]

    stack = lambda seeds: jax.tree.map(lambda *xs: np.stack(xs), *(layers(2, s) for s in seeds))
    fused, plain = (
        jax.jit(jax.vmap(lambda p, tx=tx: run(tx, p, stack([2, 3, 4]))))(stack([0, 1]))
        for tx in (jf.fuse(optax.lamb(0.1)), optax.lamb(0.1))
    )
    assert_trees_match(jf.unpack(fused), plain)


def test_gradients_flow_through_an_update():
    def outcome(learning_rate, wrap):
        tx, params = wrap(adam(learning_rate)), layers(2)
        return optax.tree.norm(updater(tx)((params, tx.init(params)), layers(2, 1))[0])

    slope = jax.jit(jax.grad(outcome), static_argnums=1)
    assert_trees_match(slope(0.1, jf.fuse), slope(0.1, lambda tx: tx))


def recording(seen):
    def update(updates, state, params=None, **extra):
        seen.append((params, extra))
        return updates, state

    return optax.chain(
        optax.GradientTransformationExtraArgs(lambda _: (), update), optax.trace(0.9)
    )


def test_eager_calls_trace_once_and_pass_extra_arguments():
    seen, grads = [], on_device(layers(2))
    tx = jf.fuse(recording(seen))
    state = tx.init(grads)
    for value in 1.0, 2.0, 3.0:
        _, state = tx.update(grads, state, value=value, mode="train", flag=True)
    ((params, extra),) = seen
    assert (params, extra["mode"], extra["flag"]) == (None, "train", True)


def test_a_line_search_sees_what_its_function_reads_now():
    target = [1.0]

    def objective(params):
        return sum(jnp.sum((x - target[0]) ** 2) for x in params.values())

    def solve(tx):
        params = {"a": jnp.zeros(2), "b": jnp.zeros(3)}
        state = tx.init(params)
        for target[0] in 1.0, 5.0:
            value, grad = jax.value_and_grad(objective)(params)
            extra = {"value": value, "grad": grad, "value_fn": objective}
            updates, state = tx.update(grad, state, params, **extra)
            params = optax.apply_updates(params, updates)
        return params

    tx = optax.chain(optax.sgd(1.0, 0.1), optax.scale_by_backtracking_linesearch(5))
    assert_trees_match(solve(jf.fuse(tx)), solve(tx))


def test_a_transformation_that_needs_concrete_values_still_runs_eagerly():
    sign = optax.stateless(lambda g, _: g if g["a"].sum() > 0 else jax.tree.map(jnp.negative, g))
    tx, grads = jf.fuse(optax.chain(sign, optax.trace(0.9))), {"a": -jnp.ones(2), "b": jnp.ones(1)}
    assert tx.update(grads, tx.init(grads))[0]["b"].tolist() == [-1]


def test_in_a_flax_train_state():
    def run(tx):
        state = TrainState.create(apply_fn=None, params=layers(2), tx=tx)
        state = jax.jit(lambda state: state.apply_gradients(grads=layers(2, 1)))(state)
        return state.params, jf.unpack(state.opt_state)

    assert_trees_match(run(jf.fuse(adam())), run(adam()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: {"layer0": g["layer0"], "head": g["layer1"]}, r"\['layer1'\]\['b'\] is missing"),
        (lambda g: g | {"head": g["layer1"]}, r"\['head'\]\['b'\] has no counterpart"),
        *(
            (
                lambda g, shape=shape: g | {"layer1": g["layer1"] | {"b": np.ones(shape, "f")}},
                rf"\['layer1'\]\['b'\] has shape \({shape[0]},.*made for \(8,\)",
            )
            for shape in [(9,), (1,), (2, 8)]
        ),
    ],
    ids=["renamed", "added", "reshaped", "broadcast gradient", "broadcast state"],
)
def test_gradients_that_do_not_match_the_state_are_named(change, message):
    tx = jf.fuse(optax.adam(0.1))
    with pytest.raises(ValueError, match=message):
        tx.update(change(layers(2)), tx.init(layers(2)))


def test_a_factory_in_place_of_a_transformation():
    with pytest.raises(TypeError, match="Call it first"):
        jf.fuse(optax.adam)


def test_a_batch_of_fused_states_stays_packed_and_is_donated():
    tx, grads = (
        jf.fuse(optax.adam(0.1)),
        jax.tree.map(lambda *xs: np.stack(xs), layers(2), layers(2, 1)),
    )
    state = jax.vmap(tx.init)(grads)
    expected = jax.vmap(tx.update)(grads, state)
    assert_trees_match(jf.jit(jax.vmap(tx.update))(grads, state), expected)
    assert deleted((state[0].mu, state[0].nu))


def test_a_state_that_starts_as_the_parameters_does_not_take_them_along():
    params = on_device({"w": np.ones(3, "f"), "half": np.ones(2, np.float16)})  # no bucket forms
    average = optax.GradientTransformation(
        lambda params: optax.EmaState(0, params),
        lambda grads, state, params: (grads, state._replace(ema=optax.tree.add(state.ema, grads))),
    )
    tx = jf.fuse(average)
    state = tx.init(params)
    jf.jit(tx.update)(params, state, params)
    assert deleted(state.ema) and not deleted(params)
