"""`jf.jit` wherever `jax.jit` works."""

import collections
import concurrent.futures
import dataclasses
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_fuse as jf
from tests.helpers import assert_trees_match, held_bytes

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def make_params(dtype=np.float32):
    return {"w": jnp.asarray(np.eye(3, dtype=dtype)), "b": jnp.asarray(np.ones(3, dtype))}


def loss(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"] + params["b"]) ** 2)


def sgd(params, x, rate=0.5):
    return jax.tree.map(lambda p, g: p - rate * g, params, jax.grad(loss)(params, x))


plain_sgd = jax.jit(sgd)


@jf.jit
def decorated(x):
    return x + 1


def is_alive(tree):
    return not any(leaf.is_deleted() for leaf in jax.tree.leaves(tree))


plain_and_packed = pytest.mark.parametrize("prepare", [dict, jf.pack], ids=["plain", "packed"])


class TestArguments:
    @pytest.mark.parametrize(
        "options", [{"static_argnums": 1}, {"static_argnames": "shape"}], ids=["number", "name"]
    )
    def test_static_by_position_or_keyword(self, options):
        traces = []
        fill = jf.jit(lambda x, shape: traces.append(shape) or jnp.full(shape, x), **options)
        results = [fill(1.0, (2,)), fill(2.0, (2,)), fill(1.0, shape=(3,)), fill(1.0, (1, 1))]
        assert [result.shape for result in results] == [(2,), (2,), (3,), (1, 1)]
        assert traces == [(2,), (3,), (1, 1)]

    def test_negative_static_position(self):
        assert jf.jit(lambda x, n: jnp.tile(x, n), static_argnums=-1)(X[0], 2).shape == (6,)

    @plain_and_packed
    def test_keywords_are_donated_and_repacked_too(self, prepare):
        step, expected = jf.jit(sgd), plain_sgd(make_params(), X)
        for call in lambda p: step(x=X, params=p), lambda p: step(p, X), lambda p: step(p, x=X):
            for _ in range(2):
                params = prepare(make_params())
                result = call(params)
                assert type(result) is type(params)
                assert is_alive(params) != isinstance(params, jf.Packed)
                assert_trees_match(jf.unpack(result), expected)

    def test_leaves_that_are_not_arrays_are_static_in_and_out(self):
        apply = jf.jit(lambda f, x: (f["op"](x), f["name"]) if isinstance(f, dict) else x)
        apply(X, X), apply(X, X)
        for op in jnp.abs, jnp.negative, jnp.abs:
            assert_trees_match(apply({"op": op, "name": "n"}, X), (op(X), "n"))

    def test_an_unhashable_leaf_is_named(self):
        with pytest.raises(TypeError, match=r"config\['tags'\] is a set"):
            jf.jit(lambda config: None)({"tags": {"a"}})

    def test_refs(self):
        @jf.jit
        def step(params, total, x):
            total[...] += loss(params, x)
            return sgd(params, x)

        total = jax.new_ref(jnp.zeros(()))
        for _ in range(3):
            result = step(jf.pack(make_params()), total, X)
        np.testing.assert_allclose(total[...], 3 * jax.jit(loss)(make_params(), X), rtol=1e-6)
        assert_trees_match(jf.unpack(result), plain_sgd(make_params(), X))

    def test_methods(self):
        @dataclasses.dataclass(frozen=True)
        class Scaler:
            factor: int

            @jf.jit
            def implicit(self, x):
                return x * self.factor

            @jf.jit(static_argnums=0)
            def declared(self, x):
                return x * self.factor

        assert [Scaler(2).implicit(1), Scaler(3).implicit(1), Scaler(4).declared(1)] == [2, 3, 4]
        assert Scaler.implicit.lower(Scaler(2), 1).out_info.shape == ()

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({"passes": "buckets"}, TypeError, "tuple of names"),
            ({"passes": ("bucket",)}, ValueError, "no pass called 'bucket'"),
            ({"memory_budget": "half"}, ValueError, "memory_budget"),
            ({"static_argnum": 1}, TypeError, "static_argnum"),
            ({"static_argnums": 7}, ValueError, "static_argnums"),
            ({"static_argnums": 1.0}, TypeError, "static_argnums"),
            ({"static_argnames": "y"}, ValueError, "static_argnames"),
            ({"static_argnums": 0, "donate_argnums": 0}, ValueError, "cannot intersect"),
            ({"in_shardings": "x"}, TypeError, "in_shardings"),
            ({"out_shardings": "x"}, TypeError, "out_shardings"),
        ],
    )
    def test_bad_options_fail_at_once(self, options, error, message):
        with pytest.raises(error, match=message):
            jf.jit(sgd, **options)

    def test_a_setting_in_place_of_the_function(self):
        with pytest.raises(TypeError, match="Pass settings by keyword"):
            jf.jit(("buckets",))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Holder:
    w: object
    parts: dict


class TestChangesInPlace:
    @pytest.mark.parametrize("wrap", [jf.jit, jf.rewrite, lambda f: jf.jit(f, debug=True)])
    @pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
    def test_dictionaries_and_lists_are_the_functions_own(self, wrap, kind):
        def step(batch, holder):
            batch["x"] = batch["x"] * batch.pop("labels")
            batch["more"].append(holder.parts.pop("b"))
            batch["more"].reverse()
            return batch["x"] + batch["more"][0]

        batch, holder = kind(x=X, labels=2 * X, more=[X]), Holder(X, make_params())
        assert_trees_match(wrap(step)(batch, holder), jax.jit(step)(batch, holder))
        assert (len(batch), len(batch["more"]), len(holder.parts)) == (3, 1, 2)

    def test_a_train_step_that_pops_its_labels_stays_in_place(self):
        step = jf.jit(lambda params, batch: sgd(params, batch.pop("labels") * batch["x"]))
        params = jf.pack(make_params())
        result = step(params, {"x": X, "labels": 1.0})
        assert not is_alive(params)
        assert_trees_match(jf.unpack(result), plain_sgd(make_params(), X))

    @pytest.mark.parametrize("wrap", [jf.jit, jf.rewrite])
    @pytest.mark.parametrize(
        ("value", "message"),
        [(lambda w: w * 2, r"changes state\[0\]\.w"), (lambda w: None, r"a part of state\[0\]")],
        ids=["assign", "remove"],
    )
    def test_a_lost_change_to_an_object_is_an_error(self, wrap, value, message):
        def change(state):
            state[0].w = value(state[0].w)

        with pytest.raises(ValueError, match=message):
            wrap(change)([Holder(jnp.asarray(X), {})])

    def test_a_returned_change_is_not(self):
        def step(state):
            state.w = state.w + state.parts["b"]
            return state

        assert jf.jit(step)(Holder(1.0, make_params())).w.tolist() == [2, 2, 2]

    def test_assigning_to_an_ordinary_object_is_an_error_and_is_undone(self):
        class Model:
            def __init__(self):
                self.w = 1.0

            @jf.jit
            def update(self, gradient):
                self.w = self.w - gradient

        model = Model()
        with pytest.raises(ValueError, match=r"assigns to self\.w"):
            model.update(0.5)
        assert vars(model) == {"w": 1.0}


@plain_and_packed
class TestTransformations:
    """None of them lets the function donate, even after calls that did."""

    @pytest.mark.parametrize(
        "transform",
        [
            lambda f: jax.jit(lambda p: f(f(p, X), X)),
            lambda f: jf.jit(lambda p: f(p, X), donate_argnums=()),
            lambda f: jax.grad(lambda p: f(p, X)["w"].sum()),
            lambda f: lambda p: jax.vmap(f, (None, 0))(p, np.stack([X, -X])),
            lambda f: lambda p: jax.lax.scan(lambda p, _: (f(p, X), None), p, length=2)[0],
        ],
        ids=["jit", "jf.jit", "grad", "vmap", "scan"],
    )
    def test_around(self, prepare, transform):
        step, params = self.warm(prepare), prepare(make_params())
        assert_trees_match(jf.unpack(transform(step)(params)), transform(plain_sgd)(make_params()))
        assert is_alive(params)

    def test_closed_over_arguments_survive(self, prepare):
        step, params = self.warm(prepare), prepare(make_params())
        jax.grad(lambda scale: scale * step(params, X)["w"].sum())(1.0)
        assert is_alive(params)

    def test_disable_jit(self, prepare):
        step, params = self.warm(prepare), prepare(make_params())
        with jax.disable_jit():
            result = step(params, X)
            assert jf.jit(lambda p: float(p["b"][0]))(params) == 1
        assert type(result) is type(params) and is_alive(params)
        assert_trees_match(jf.unpack(result), plain_sgd(make_params(), X))

    def test_debug_nans(self, prepare):
        step, params = self.warm(prepare), prepare(make_params())
        with jax.debug_nans(True):
            assert_trees_match(jf.unpack(step(params, X)), plain_sgd(make_params(), X))
            with pytest.raises(FloatingPointError, match="dot_general"):
                step(params, X * np.inf)
        assert is_alive(params)

    step = jf.jit(sgd)

    @classmethod
    def warm(cls, prepare):
        cls.step(cls.step(prepare(make_params()), X), X)
        return cls.step


@plain_and_packed
@pytest.mark.parametrize("rows", ["5", "rows"], ids=["fixed", "symbolic"])
def test_export(prepare, rows):
    params = prepare(make_params())
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 3"), np.float32)
    exported = jax.export.export(jf.jit(sgd))(params, batch)
    assert_trees_match(jf.unpack(exported.call(params, X)), plain_sgd(make_params(), X))


def test_x64(x64):
    x = X.astype(np.float64)
    result = jf.unpack(jf.jit(sgd)(jf.pack(make_params(np.float64)), x))
    assert result["w"].dtype == np.float64
    assert_trees_match(result, plain_sgd(make_params(np.float64), x), rtol=1e-13, atol=1e-15)


def test_stages_and_clear_cache():
    traces = []
    step = jf.jit(lambda params, x: traces.append(None) or sgd(params, x))
    params = jf.pack(make_params())
    assert isinstance(step.eval_shape(params, X), jf.Packed)
    result = step.lower(params, X).compile()(params, X)
    assert not is_alive(params)
    result = step(result, X)
    assert len(traces) == 1
    step.clear_cache()
    step(result, X)
    assert len(traces) == 2


def test_a_compiled_program_takes_and_returns_static_leaves():
    apply = jf.jit(lambda n, op, x: (op(x) * n, "done"), static_argnums=0)
    compiled = apply.lower(2, jnp.abs, X).compile()
    assert_trees_match(compiled(jnp.abs, X), (2 * np.abs(X), "done"))
    assert "abs" in compiled.as_text()


def test_pickling():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    step = pickle.loads(pickle.dumps(jf.jit(sgd, donate_argnums=())))
    params = make_params()
    assert_trees_match(step(params, X), plain_sgd(params, X))
    assert step.__wrapped__ is sgd and is_alive(params)


def test_threads_that_donate_different_arguments():
    step = jf.jit(lambda p, x, train: sgd(p, x) if train else loss(p, x), static_argnums=2)

    def work(index):
        params = (jf.pack if index % 2 else dict)(make_params())
        for _ in range(20):
            step(params, X, False)
            params = step(params, X, True)
        return jf.unpack(params)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    expected = make_params()
    for _ in range(20):
        expected = plain_sgd(expected, X)
    assert_trees_match(results, [expected] * 4)


CACHED_RUN = """
import sys, jax, numpy as np, optax, jaxopt_fuse as jf
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
tx = optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(0.1))
def loss(p, xs):
    def cell(h, x):
        h = jax.nn.sigmoid(x @ p["a"] + h @ p["b"]) * jax.nn.tanh(x @ p["c"] + h @ p["d"] + p["e"])
        return h, h
    ys = jax.lax.scan(cell, xs[0], xs)[1]
    for row in range(4):
        ys = ys.at[row + 9 :, row].set(0)
    return (ys**2).sum()
@jf.jit
def step(state, xs):
    updates, new = tx.update(jax.grad(loss)(state[0], xs), state[1], state[0])
    return optax.apply_updates(state[0], updates), new
params = {name: np.ones((16, 16), np.float32) for name in "abcd"} | {"e": np.ones(16, np.float32)}
state = jax.eval_shape(lambda: jf.pack((params, tx.init(params))))
step.lower(state, np.ones((32, 16, 16), np.float32)).compile()
"""


def test_the_persistent_cache_is_hit_whatever_the_hash_seed(tmp_path):
    for seed in "1", "2":
        environment = {**os.environ, "PYTHONHASHSEED": seed, "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-c", CACHED_RUN, str(tmp_path)]
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
    assert len(list(tmp_path.glob("jit_step-*-cache"))) == 1


@pytest.mark.parametrize(
    ("extra", "calls"), [(None, 10_000), ("static", 2_000)], ids=["warm", "checked"]
)
def test_many_calls_leak_nothing(extra, calls):
    traces = []
    step = jf.jit(lambda params, x, extra: traces.append(None) or sgd(params, x))

    params = step(jf.pack(make_params()), X, extra)

    def run(count):
        nonlocal params
        for _ in range(count):
            params = step(params, X, extra)
        jax.block_until_ready(params)
        held = held_bytes()
        return len(jax.live_arrays()), held

    tracemalloc.start()
    try:
        arrays_before, bytes_before = run(100)
        arrays, held = run(calls)
    finally:
        tracemalloc.stop()
    assert len(traces) == 1 and arrays <= arrays_before
    assert held - bytes_before < 4 * calls  # half of one pointer for each call
