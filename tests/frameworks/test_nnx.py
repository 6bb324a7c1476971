"""`jf.jit` in place of `nnx.jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_equal, assert_trees_match, to_numpy
from tests.trees import addresses

nnx = pytest.importorskip("flax.nnx")

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


def seeded(key, shape, dtype=jnp.float32):
    """An initializer with nothing to compile."""
    seed = to_numpy(key).tolist()
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype) / 2)


def linear(rngs):
    return nnx.Linear(4, 4, kernel_init=seeded, rngs=rngs)


class Model(nnx.Module):
    def __init__(self, tied=True):
        rngs = nnx.Rngs(0)
        self.first, self.last = linear(rngs), linear(rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        if tied:
            self.last.kernel = self.first.kernel

    def __call__(self, x):
        return self.last(self.dropout(self.norm(jnp.tanh(self.first(x)))))


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros((), jnp.int32))

    @jf.jit
    def add(self, amount):
        self.count[...] += amount
        return self.count[...]


ADAM = optax.adam(1e-2)


def train(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - 1) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def fresh(tx=ADAM):
    model = Model()
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def run(step, tx=ADAM):
    model, optimizer = fresh(tx)
    return [step(model, optimizer, X) for _ in range(3)], model, optimizer


@functools.cache
def reference():
    losses, model, optimizer = run(nnx.jit(train))
    return losses, nnx.state(model), nnx.state(optimizer)


def arrays(node):
    return jax.tree.leaves(nnx.state(node))


@pytest.mark.parametrize("wrap", [jf.jit, lambda f: nnx.jit(jf.rewrite(f))], ids=["jit", "rewrite"])
def test_train_step_matches_nnx_jit(wrap):
    losses, model, optimizer = run(wrap(train))
    assert_trees_match((losses, nnx.state(model), nnx.state(optimizer)), reference())
    assert model.last.kernel is model.first.kernel


def test_fused_optimizer():
    losses, model, optimizer = run(jf.jit(train), jf.fuse(ADAM))
    assert_trees_match((losses, nnx.state(model)), reference()[:2])
    assert len(arrays(optimizer)) == 4  # two counts and two moments


def test_state_stays_packed():
    kinds = nnx.Param, nnx.OptState, ...
    graphdef, *plain = nnx.split(fresh(), *kinds)

    def step(state, x):
        model, optimizer = nnx.merge(graphdef, *state)
        loss = train(model, optimizer, x)
        return nnx.state((model, optimizer), *kinds), loss

    state, fast, losses = tuple(map(jf.pack, plain)), jf.jit(step), []
    assert str(fast.trace(state, X).jaxpr).count("= sqrt") == 1  # one Adam update for five leaves
    for _ in range(3):
        before = addresses(state)
        state, loss = fast(state, X)
        losses.append(loss)
    assert all(isinstance(part, jf.Packed) for part in state)
    assert addresses(state) == before
    model, optimizer = nnx.merge(graphdef, *jf.unpack(state))
    assert_trees_match((losses, nnx.state(model), nnx.state(optimizer)), reference())
    assert model.last.kernel is model.first.kernel


def test_training_donates_the_updated_objects_only_and_traces_once():
    traces = []

    @jf.jit
    def step(teacher, x, *, student):
        traces.append(None)
        return train(student["model"], student["optimizer"], teacher(x))

    model, teacher, x = linear(nnx.Rngs(0)), linear(nnx.Rngs(1)), jnp.asarray(X)
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    initial = arrays((model, optimizer, teacher))
    for call in range(4):
        before = addresses(arrays((model, optimizer)))
        step(teacher, x, student={"model": model, "optimizer": optimizer})
        assert (addresses(arrays((model, optimizer))) == before) == (call >= 2)
    assert not any(leaf.is_deleted() for leaf in (*initial, x))
    assert len(traces) == 1


def test_evaluation_donates_nothing_and_leaves_the_model_alone():
    model, metrics = Model(), nnx.MultiMetric(loss=nnx.metrics.Average())
    model.eval()
    weights, totals = arrays(model), arrays(metrics)
    evaluate = jf.jit(lambda model, metrics, x: metrics.update(values=model(x)))
    evaluate(model, metrics, X)
    np.testing.assert_allclose(
        metrics.compute()["loss"], jax.jit(Model.__call__)(model, X).mean(), 1e-5
    )
    assert all(a is b for a, b in zip(arrays(model), weights, strict=True))
    assert not any(leaf.is_deleted() for leaf in (*weights, *totals))


def test_an_object_donated_by_hand_stays_usable():
    layer = linear(nnx.Rngs(0))
    kernel = to_numpy(layer.kernel[...])
    jf.jit(lambda layer, x: layer(x), donate_argnums=0)(layer, X)
    np.testing.assert_array_equal(layer.kernel[...], kernel)


def test_tying_is_part_of_the_signature():
    @jf.jit
    def bump(first, second):
        first.count[...] += 1
        return second.count[...]

    a, b = Counter(), Counter()
    assert [bump(a, b), bump(a, a), bump(second=a, first=a), bump(a, b)] == [0, 2, 3, 0]


def test_a_warm_plain_function_still_sees_objects():
    @jf.jit
    def bump(thing):
        if isinstance(thing, Counter):
            thing.count[...] += 1
        return jax.tree.leaves(thing) if isinstance(thing, list) else None

    class Opaque(Counter, pytree=False):
        pass

    counter, opaque = Counter(), Opaque()
    for _ in range(2):
        bump([X]), bump([X]), bump(counter), bump([X]), bump(opaque)
    assert (counter.count[...], opaque.count[...]) == (2, 2)


def test_an_object_may_refer_to_itself():
    counter = Counter()
    counter.me = counter
    assert [counter.add(1), counter.add(1)] == [1, 2] and counter.me is counter


def test_methods_and_static_arguments():
    counter = Counter()
    assert [counter.add(2), counter.add(amount=3)] == [2, 5]
    repeat = jf.jit(lambda n, counter: [counter.add(1) for _ in range(n)], static_argnums=0)
    assert repeat(2, counter) == [6, 7] and counter.count[...] == 7


def test_rngs_advance():
    draw = lambda rngs: jax.random.key_data(rngs.noise())
    streams = [(jit(draw), nnx.Rngs(noise=1)) for jit in (jf.jit, nnx.jit)]
    ours, theirs = ([to_numpy(f(rngs)).tolist() for _ in range(2)] for f, rngs in streams)
    assert ours == theirs and ours[0] != ours[1]


def test_results_keep_identity_and_new_objects_come_back():
    @jf.jit
    def step(counter):
        counter.count[...] += 1
        twin = Counter()
        twin.count = counter.count
        return {"same": counter, "twin": twin, "label": "done"}

    counter = Counter()
    for expected in 1, 2:
        result = step(counter)
        assert result["same"] is counter and result["twin"].count is counter.count
        assert (counter.count[...], result["label"]) == (expected, "done")


def test_changes_of_structure_and_attributes_are_carried_out():
    @jf.jit
    def step(counter, x):
        counter.seen = nnx.Intermediate(x)
        counter.mode = "used"
        counter.total = counter.total + x

    counter = Counter()
    counter.total = jnp.zeros(())
    step(counter, 2.0), step(counter, 3.0)
    assert (counter.seen[...], counter.mode, counter.total) == (3, "used", 5)


def test_bare_variables_are_updated():
    counter = Counter()
    jf.jit(lambda count: count.set_value(count[...] + 1))(counter.count)
    assert counter.count[...] == 1


@pytest.mark.parametrize("wrap", [jf.jit, jf.rewrite, functools.partial(jf.jit, debug=True)])
@pytest.mark.parametrize("prepare", [jf.snapshot, jf.pack], ids=["plain", "packed"])
def test_an_evaluation_leaves_a_state_alone(wrap, prepare):
    graphdef, plain = nnx.split(Model())

    def evaluate(state, x, counter=None):
        if counter is not None:
            counter.add(1)
        return nnx.merge(graphdef, state["model"])(x)

    state, counter = {"model": prepare(plain)}, Counter()
    expected = jax.jit(evaluate)({"model": plain}, X)
    for extra in (), (), (counter,):
        assert_trees_match(wrap(evaluate)(state, X, *extra), expected, atol=1e-5)
    assert_trees_equal(jf.unpack(state)["model"], plain)
    assert counter.count[...] == 1


class Tied(nnx.Module):
    def __init__(self, scale):
        self.first = nnx.Param(scale * jnp.ones(2))
        self.last = self.first


@pytest.mark.parametrize(
    "wrap",
    [
        jf.jit,
        jf.rewrite,
        functools.partial(jf.jit, debug=True),
        lambda fun: jf.jit(fun).lower(2.0).compile(),
        lambda fun: jf.jit(fun).eval_shape,
    ],
    ids=["jit", "rewrite", "debug", "compiled", "eval_shape"],
)
def test_a_module_made_inside_keeps_its_ties(wrap):
    def make(scale):
        traces.append(None)
        return {"model": (model := Tied(scale)), "part": model.last}

    traces = []
    wrapped = wrap(make)
    for _ in range(2):
        made = wrapped(2.0)
        assert made["model"].first is made["model"].last is made["part"]
        assert made["part"].shape == (2,)
    assert wrap is not jf.jit or len(traces) == 1


def test_variables_that_hold_refs():
    counter = Counter()
    counter.count = nnx.Variable(jnp.zeros((), jnp.int32), ref=True)
    assert [counter.add(2), counter.add(3), counter.count[...]] == [2, 5, 5]


def test_cached_partial():
    counter = Counter()
    add = nnx.cached_partial(Counter.add, counter)
    assert [add(1), add(2), counter.count[...]] == [1, 3, 3]


@pytest.mark.parametrize("mode", ["debug", "disable_jit"])
def test_uncompiled_modes(mode):
    counter = Counter()
    with jax.disable_jit(mode == "disable_jit"):
        jf.jit(Counter.add.__wrapped__, debug=mode == "debug")(counter, 2)
    assert counter.count[...] == 2


def test_ahead_of_time():
    counter = Counter()
    assert Counter.add.eval_shape(counter, 1).dtype == jnp.int32
    compiled = Counter.add.lower(counter, 1).compile()
    assert counter.count[...] == 0
    assert [compiled(counter, 1), compiled(counter, 2), counter.count[...]] == [1, 3, 3]


def test_state_sharding():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    split, whole = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
    rule = nnx.StateSharding({nnx.PathContains("kernel"): split, ...: whole})

    def step(layer, x):
        layer.kernel[...] -= 0.5 * x.T @ layer(x)
        return layer(x)

    outcomes = []
    for jit in jf.jit, nnx.jit:
        layer, jitted = (
            linear(nnx.Rngs(0)),
            jit(step, in_shardings=(rule, split), out_shardings=whole),
        )
        outcomes.append([jitted(layer, X), jitted(layer, X), *arrays(layer)])
    assert_trees_match(*outcomes)
    assert [leaf.sharding for leaf in outcomes[0]] == [whole, whole, whole, split]


def test_the_lists_and_dictionaries_around_objects_are_the_functions_own():
    parts, batch = [Counter()], {"labels": 2}
    assert jf.jit(lambda parts, batch: parts.pop().add(batch.pop("labels")))(parts, batch) == 2
    assert (parts[0].count[...], batch) == (2, {"labels": 2})


def test_a_module_that_is_the_function_is_traced_for_each_wrapper():
    layer = linear(nnx.Rngs(0))
    before = jf.jit(layer)(X)
    layer.bias[...] += 1
    np.testing.assert_allclose(jf.jit(layer)(X), before + 1, atol=1e-6)
