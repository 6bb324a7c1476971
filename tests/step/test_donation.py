"""Which functions donate by themselves, and which arguments."""

import gc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax
from jax.tree import map as tree_map

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match
from tests.trees import addresses, deleted, on_device, updater

ADAM = optax.adamw(optax.cosine_decay_schedule(0.1, 10))
ADAFACTOR = optax.adafactor(0.1)


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return on_device({"w": rng.normal(size=(4, 4)).astype("f"), "b": np.ones(4, "f")})


def batch():
    return jnp.ones((3, 4))


def predict(params, x):
    return x + jnp.tanh(x @ params["w"] + params["b"])


def loss(params, x):
    return jnp.mean(predict(params, x) ** 2)


def sgd(params, grads):
    return tree_map(lambda p, g: p - 0.1 * g, params, grads)


def descend(params, x):
    return sgd(params, jax.grad(loss)(params, x))


def average(ema, params, decay=0.99):
    return tree_map(lambda e, p: decay * e + (1 - decay) * p, ema, params)


def adam_apart(params, opt_state, x):
    return updater(ADAM)((params, opt_state), jax.grad(loss)(params, x))


def with_ema(params, ema, x, decay=0.99):
    params = descend(params, x)
    return average(ema, params, decay), params


def with_statistics(params, stats, x):
    return descend(params, x), average(stats, {"mean": x.mean(0), "var": x.var(0)}, 0.5)


def distil(student, teacher, x):
    grads = jax.grad(lambda p: jnp.sum((predict(p, x) - predict(teacher, x)) ** 2))(student)
    return sgd(student, grads)


def momentum_by_hand(params, grads, velocity):
    velocity = tree_map(lambda v, g: 0.9 * v + g, velocity, grads)
    return sgd(params, velocity), velocity


def rnn(params, carry, xs):
    def cell(carry, x):
        h, c = carry
        c = 0.5 * c + predict(params, h + x)
        return (jnp.tanh(c), c), h

    carry, ys = lax.scan(cell, carry, xs)
    return jnp.sum(ys), carry


def truncated_bptt(params, carry, xs):
    grads, carry = jax.grad(rnn, has_aux=True)(params, carry, xs)
    return sgd(params, grads), carry


def through_layers(stack, x):
    def run(stack):
        y, _ = lax.scan(lambda x, layer: (predict(layer, x), None), x, stack)
        return jnp.sum(y), y

    grads, y = jax.grad(run, has_aux=True)(stack)
    return sgd(stack, grads), y


def noised(params, x):
    x = 0.9 * x + 0.1 * jax.random.normal(jax.random.key(0), x.shape)
    return descend(params, x), x


def l2_loss(params, x):
    return loss(params, x) + 0.45 * sum(jnp.sum(p**2) for p in params.values())


def unless_overflow(params, x):
    return lax.cond(jnp.isfinite(x).all(), descend, lambda params, _: params, params, x)


def residual_after_update(params, x, y):
    grads = jax.grad(lambda p: jnp.sum((predict(p, x) - y) ** 2))(params)
    params = sgd(params, grads)
    return params, y - predict(params, x)


def drift(student, teacher, x):
    student = distil(student, teacher, x)
    return student, tree_map(jnp.subtract, teacher, student)


def reduced_variance(params, anchor, mean, x):
    now, then = (jax.grad(loss)(p, x) for p in (params, anchor))
    return tree_map(lambda a, b, c: a - b + c, now, then, mean)


def with_targets(params, data):
    targets = data["reward"] + 0.99 * jnp.tanh(data["x"] @ params["w"])
    return descend(params, data["x"]), {**data, "reward": targets}


def repeated(layer, steps):
    """A train step for a network that uses the same weights for each of `steps`."""

    def run(params, x):
        y, _ = lax.scan(lambda x, step: (layer(predict(params, x), step), None), x, steps())
        return jnp.sum(y), y

    def step(params, x):
        grads, y = jax.grad(run, has_aux=True)(params, x)
        return sgd(params, grads), y

    return step


def decayed_by_hand(params, x, rate):
    grads = jax.grad(loss)(params, x)
    return tree_map(lambda p, g: p * (1 - rate * 0.01) - rate * g, params, grads)


def adversarial(first, second, x):
    second = descend(second, predict(first, x))
    grads = jax.grad(lambda p: loss(second, predict(p, x)))(first)
    return sgd(first, {"w": grads["w"] @ grads["w"].T, "b": grads["b"]}), second


def transitions():
    return {"x": batch(), "reward": batch()}


def scalar():
    return jnp.ones(())


def carry():
    return batch(), batch()


def sequence():
    return jnp.ones((5, 3, 4))


def stack():
    return tree_map(lambda *xs: jnp.stack(xs), weights(), weights(1))


def adam_state():
    return ADAM.init(weights())


def statistics():
    return {"mean": jnp.zeros(4), "var": jnp.ones(4)}


# name: (function, what makes its arguments, the positions that it donates)
CASES = {
    "params": (descend, [weights, batch], {0}),
    "params and optimizer apart": (adam_apart, [weights, adam_state, batch], {0, 1}),
    "together in, apart out": (
        lambda state, x: (*adam_apart(*state, x), 0.0),
        [lambda: (weights(), adam_state()), batch],
        {0},
    ),
    "ema": (with_ema, [weights, weights, batch], {0, 1}),
    "ema with a traced decay": (with_ema, [weights, weights, batch, scalar], {0, 1}),
    "batch statistics": (with_statistics, [weights, statistics, batch], {0, 1}),
    "rnn carry": (truncated_bptt, [weights, carry, sequence], {0, 1}),
    "update in a cond": (unless_overflow, [weights, batch], {0}),
    "updates in a scan": (
        lambda p, xs: lax.scan(lambda p, x: (descend(p, x), None), p, xs)[0],
        [weights, sequence],
        {0},
    ),
    "gradients that go into the state": (
        lambda state, g: {"n": state["n"] + 1, "last": sgd(g, state["last"])},
        [lambda: {"n": jnp.zeros((), int), "last": weights()}, weights],
        set(),
    ),
    "optax update alone": (ADAM.update, [weights, adam_state, weights], {1}),
    "a step of size one": (
        lambda p, x: tree_map(jnp.subtract, p, jax.grad(loss)(p, x)),
        [weights, batch],
        {0},
    ),
    "decay by hand with a traced rate": (decayed_by_hand, [weights, batch, scalar], {0}),
    "one update after another": (adversarial, [weights, weights, batch], {0, 1}),
    "a bare array": (
        lambda w, data: w - 0.1 * jax.grad(lambda w: jnp.sum(data["x"] * w))(w),
        [batch, transitions],
        set(),
    ),
    "ascent": (
        lambda p, x: tree_map(lambda p, g: p + 0.1 * g, p, jax.grad(loss)(p, x)),
        [weights, batch],
        {0},
    ),
    "a replay buffer": (
        lambda p, buffer, x: (descend(p, x), buffer.at[0].set(x)),
        [weights, sequence, batch],
        {0, 1},
    ),
    "an optimizer without state": (
        lambda p, state, g: updater(optax.sgd(0.1))((p, state), g),
        [weights, lambda: optax.sgd(0.1).init(None), weights],
        {0},
    ),
    "evaluation of a train state": (
        lambda state, x: x - 0.1 * predict(state[0], x),
        [lambda: (weights(), adam_state()), batch],
        set(),
    ),
    "residual after the update": (residual_after_update, [weights, batch, batch], {0}),
    "drift from a teacher": (drift, [weights, weights, batch], {0}),
    "difference of gradients": (
        lambda old, p, x: tree_map(jnp.subtract, old, jax.grad(loss)(p, x)),
        [weights, weights, batch],
        set(),
    ),
    "variance reduction": (reduced_variance, [weights, weights, weights, batch], set()),
    "targets beside the update": (
        lambda p, x, reward, value: (descend(p, x), reward + 0.99 * value, reward - 0.5 * value),
        [weights, batch, batch, batch],
        {0},
    ),
    "attack on the batch": (
        lambda p, x: x - 0.03 * jnp.sign(jax.grad(loss, 1)(p, x)),
        [weights, batch],
        set(),
    ),
    "a key that is chosen": (
        lambda key, x: lax.cond(x > 0, lambda: key, lambda: jax.random.split(key)[0]),
        [lambda: jax.random.key(0), scalar],
        set(),
    ),
    "a state with unused placeholders": (
        lambda p, state, g: updater(ADAFACTOR)((p, state), g),
        [weights, lambda: ADAFACTOR.init(weights()), weights],
        {0, 1},
    ),
    "teacher": (distil, [weights, weights, batch], {0}),
    "teacher handed back": (lambda s, t, x: (distil(s, t, x), t), [weights, weights, batch], {0}),
    "prediction like the batch": (
        lambda p, x: (descend(p, x), predict(p, x)),
        [weights, batch],
        {0},
    ),
    "noised batch": (noised, [weights, batch], {0}),
    "grad": (jax.grad(loss), [weights, batch], set()),
    "grad with an l2 term": (jax.grad(l2_loss), [weights, batch], set()),
    "grad with decay added by hand": (
        lambda p, x: tree_map(lambda g, p: g + 1e-4 * p, jax.grad(loss)(p, x), p),
        [weights, batch],
        set(),
    ),
    "evaluation": (lambda p, x: (p, predict(p, x)), [weights, batch], set()),
    "evaluation with a total": (
        lambda p, total, x: tree_map(lambda t: t + predict(p, x).sum(0), total),
        [weights, statistics, batch],
        set(),
    ),
    "evaluation of an rnn": (rnn, [weights, carry, sequence], set()),
    "difference": (lambda a, b: tree_map(jnp.subtract, a, b), [weights, weights], set()),
    "arithmetic": (lambda x, y: x - 0.1 * y, [batch, batch], set()),
    "preprocessing": (lambda b: tree_map(lambda x: (x - x.mean()) / 2, b), [weights], set()),
}

# These have neither an optimizer nor a gradient step, so they donate only what is packed.
UPDATES = {
    "ema alone": (average, [weights, weights], {0}),
    "gradient accumulator": (
        lambda total, p, x: tree_map(jnp.add, total, jax.grad(loss)(p, x)),
        [weights, weights, batch],
        {0},
    ),
    "gradients passed in": (sgd, [weights, weights], {0}),
    "gradients between the states": (momentum_by_hand, [weights] * 3, {0, 2}),
}

# A result looks like the next value of the last argument, and is not.
DOUBTFUL = {
    "batch with one field changed": (with_targets, [weights, transitions]),
    "batch through a solver": (repeated(jnp.multiply, lambda: jnp.ones(3)), [weights, batch]),
    "batch as a carry over layers": (through_layers, [stack, batch]),
    "prediction after the update": (
        lambda p, x, y: (p := descend(p, x), predict(p, y)),
        [weights, batch, batch],
    ),
}


def packed_if_trees(args):
    return [arg if isinstance(arg, jax.Array) else jf.pack(arg) for arg in args]


def donated(jitted, *args):
    positional, _ = jitted.trace(*args).args_info
    return {i for i, arg in enumerate(positional) if any(x.donated for x in jax.tree.leaves(arg))}


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize(("fun", "makers", "expected"), CASES.values(), ids=CASES)
def test_only_what_is_replaced_is_donated(fun, makers, expected, packed):
    args = [make() for make in makers]
    assert donated(jf.jit(fun), *(packed_if_trees(args) if packed else args)) == expected


@pytest.mark.parametrize(("fun", "makers", "expected"), UPDATES.values(), ids=UPDATES)
def test_an_update_is_a_train_step_only_if_it_is_packed(fun, makers, expected):
    args = [make() for make in makers]
    assert donated(jf.jit(fun), *args) == set()
    assert donated(jf.jit(fun), *packed_if_trees(args)) == expected


@pytest.mark.parametrize(("fun", "makers"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_wrong_guess_deletes_nothing(fun, makers):
    state, *data = packed_if_trees([make() for make in makers])
    step = jf.jit(fun)
    for _ in range(4):
        state, _ = step(state, *data)
    assert not deleted(data)


def test_a_step_uphill_on_packed_parameters_may_be_a_probe():
    params = jf.pack(weights())
    jf.jit(CASES["ascent"][0])(params, batch())
    assert not deleted(params)


@pytest.mark.parametrize("prepare", [lambda state: state, jf.pack], ids=["plain", "packed"])
def test_a_train_state_is_reused_in_place(prepare):
    class State(TrainState):
        batch_stats: dict
        key: jax.Array

    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(False), nn.Dense(4)])

    def step(state, x):
        def objective(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            y, changed = model.apply(variables, x, mutable="batch_stats")
            return jnp.mean((y - x) ** 2), changed

        grads, changed = jax.grad(objective, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, key=jax.random.split(state.key)[0], **changed)

    x, key = jnp.arange(12.0).reshape(3, 4), jax.random.key(0)
    tx = optax.sgd(0.1, 0.9)
    start = State.create(apply_fn=None, tx=tx, key=key, **jax.jit(model.init)(key, x))
    reference, fused = jax.jit(step), jf.jit(step)
    expected = reference(reference(reference(start, x), x), x)
    state = prepare(start)
    compiled = fused.lower(state, x).compile().memory_analysis()
    for _ in range(3):
        before, state = addresses(state), fused(state, x)
    assert addresses(state) == before
    assert compiled.alias_size_in_bytes >= sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    assert not deleted((start.params, x))
    assert_trees_match(jf.unpack(state), expected, atol=1e-5)


@pytest.mark.parametrize(
    "outer",
    [
        lambda f: jax.jit(f),
        lambda f: jax.vmap(f, (None, 0)),
        lambda f: jax.grad(lambda p, x: f(p, x)["w"].sum(), 1),
    ],
    ids=["jit", "vmap", "grad"],
)
def test_a_call_on_tracers_donates_nothing(outer):
    step, params = jf.jit(descend), jf.pack(weights())
    step(jf.pack(weights()), batch())  # so that there is a warm path to avoid
    assert_trees_match(jf.unpack(outer(step)(params, batch())), outer(descend)(weights(), batch()))
    assert not deleted(params)


def test_donation_by_hand_replaces_the_automatic_kind():
    args = weights(), weights(1), batch()
    assert donated(jf.jit(with_ema, donate_argnums=()), *args) == set()
    assert donated(jf.jit(with_ema, donate_argnums=1), *args) == {1}
    assert donated(jf.jit(with_ema, donate_argnames="params"), *args) == {0}


def test_keyword_arguments_are_donated_too():
    params, x = jf.pack(weights()), batch()
    jf.jit(descend)(x=x, params=params)
    assert (deleted(params), deleted(x)) == (True, False)


def test_signatures_that_donate_differently_can_alternate():
    traces = []

    @jf.jit(static_argnames="train")
    def step(params, x, train):
        traces.append(train)
        return descend(params, x) if train else jax.grad(loss)(params, x)

    for train in (True, False) * 3:
        params = jf.pack(weights())
        step(params, batch(), train)
        assert deleted(params) == train
    assert traces == [True, False]


@pytest.mark.parametrize("warm", [False, True], ids=["first call", "later call"])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: jax.device_put(x, x.sharding)])
@pytest.mark.parametrize("by_hand", [False, True], ids=["packed", "by hand"])
def test_duplicate_buffers_just_work(alias, warm, by_hand):
    prepare = on_device if by_hand else jf.pack
    for fun, numbers in (with_ema, (0, 1)), (distil, 0):
        step = jf.jit(fun, donate_argnums=numbers if by_hand else None)
        if warm:
            step(prepare(weights()), prepare(weights()), batch())
        params = prepare(weights())
        other = tree_map(alias, params)
        result = jf.unpack(step(params, other, batch()))
        assert_trees_match(result, fun(weights(), weights(), batch()))
    assert_trees_equal(jf.unpack(other), weights())  # the teacher survives


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_an_rnn_may_start_h_and_c_from_one_array(target, request):
    """No cycle that planning leaves behind may hold the first state."""
    gc.disable()
    request.addfinalizer(gc.enable)
    step, zeros = jf.jit(truncated_bptt, target=target), jnp.zeros((3, 4))
    expected = truncated_bptt(weights(), (zeros, zeros), sequence())
    state = step(weights(), (zeros, zeros), sequence())
    assert_trees_match(state, expected, atol=1e-4)
    for _ in range(2):
        before, state = addresses(state), step(*state, sequence())
    assert addresses(state) == before and not deleted(zeros)


@pytest.mark.parametrize("make", [optax.contrib.prodigy, optax.contrib.dog])
def test_optimizers_whose_state_starts_as_the_params(make):
    tx, params = make(), weights()
    expected = updater(tx)((weights(), tx.init(weights())), weights(1))
    assert_trees_match(jf.jit(updater(tx))((params, tx.init(params)), weights(1)), expected)


def test_an_array_that_the_step_closes_over_survives():
    anchor = jf.pack(weights())
    (bucket,) = jax.tree.leaves(anchor)
    jf.jit(lambda params, x: descend(params, x * bucket[0]))(anchor, batch())
    assert not deleted(anchor)


@pytest.mark.parametrize("warm", [False, True], ids=["first call", "later call"])
def test_a_donated_argument_passed_again_is_named(warm):
    step, params = jf.jit(descend), jf.pack(weights())
    kept = jf.snapshot(params)
    step(params, batch())
    with pytest.raises(RuntimeError, match=r"params\['b'\].*snapshot.*donate_argnums=\(\)"):
        (step if warm else jf.jit(descend))(params, batch())
    assert_trees_equal(jf.unpack(kept), weights())


def test_a_donated_pack_cannot_be_read():
    packed = jf.pack(weights())
    jf.jit(descend)(packed, batch())
    for read in jf.unpack, jf.snapshot, lambda packed: packed["w"]:
        with pytest.raises(RuntimeError, match=r"\['b'\] has been deleted.*snapshot"):
            read(packed)
