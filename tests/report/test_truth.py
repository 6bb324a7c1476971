"""What `explain` claims happens, and its advice comes true when it is followed."""

import dataclasses
import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxopt_fuse as jf
from jaxopt_fuse._report import borrowed
from tests.trees import addresses, layers, on_device

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
ROWS = 2**12 + 8


def make_params():
    return on_device({"w": X[:4], "b": X[0]})


def descend(params, x):
    grads = jax.grad(lambda p: jnp.mean(jnp.tanh(x @ p["w"] + p["b"]) ** 2))(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)


def reasons(report):
    return {x.argument: x.reason for x in report.donation}


class TestEveryFunctionThatJitTakes:
    @pytest.mark.parametrize("has_unused", [False, True])
    def test_one_that_closes_over_a_ref(self, has_unused):
        calls = jax.new_ref(jnp.zeros(()))

        @jf.jit(donate_argnames="x")
        def count(*unused, x):
            calls[...] += 1
            return x * calls[...]

        report = jf.explain(count, *[X[0]] * has_unused, x=on_device(X), measure=True)
        expected = [(16, 0)] * has_unused + [(128, 128)]
        assert [(x.bytes, x.reused_bytes) for x in report.donation] == expected
        assert report.measurement.differences[0].largest == calls[...] == 0

    def test_a_partial_of_one_keeps_its_options(self):
        head = jf.jit(lambda n, x: x[:n] + 1, static_argnums=0, donate="warn")
        report = jf.explain(functools.partial(head, 8), X)
        assert report.donation[0].reused_bytes == X.nbytes

    def test_a_gradient_by_an_integer(self):
        report = jf.explain(jax.grad(lambda _: 1.0, allow_int=True), np.int32(1), measure=True)
        assert report.measurement.differences == []


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("source", ["its own", "lent by numpy", "viewed by numpy", "passed twice"])
def test_the_reuse_that_is_claimed_is_the_reuse_that_happens(source):
    raw = np.ones(4096 + 16, np.float32)
    start = -raw.ctypes.data % 64 // 4  # which JAX takes without a copy
    w = jax.device_put(raw[start : start + 4096]) if source == "lent by numpy" else jnp.ones(4096)
    view = np.asarray(w) if source == "viewed by numpy" else None
    args = jax.block_until_ready((w, w if source == "passed twice" else 1.0))
    step = jf.jit(lambda w, other: w - jnp.sin(other), donate_argnums=0)
    donation, before = jf.explain(step, *args).donation[0], addresses(w)
    is_reused = addresses(step(*args)) == before
    assert donation.reused_bytes == 4 * 4096 * is_reused
    assert is_reused == (source == "its own") == ("is copied" not in donation.reason)
    del view


@pytest.mark.usefixtures("on_cpu")
def test_a_view_is_found_once_however_many_containers_share_it():
    w = jnp.ones(4096)
    shared = (np.asarray(w),)
    for _ in range(12):
        gc.collect(0)  # which stops tracking it
        shared = shared, shared
    assert not gc.is_tracked(shared[0])
    found = [x for x in borrowed._numpy_arrays() if x.ctypes.data == w.unsafe_buffer_pointer()]
    assert len(found) == 1


def test_the_search_for_views_opens_no_module_but_sees_its_variables(monkeypatch):
    """On Python 3.12.3, opening `_asyncio` corrupts its free list."""
    opened, referents, array = set(), gc.get_referents, np.ones(3)
    address = array.ctypes.data
    monkeypatch.setitem(globals(), "HELD", array)
    del array
    monkeypatch.setattr(
        gc, "get_referents", lambda *xs: opened.update(map(type, xs)) or referents(*xs)
    )
    assert address in [x.ctypes.data for x in borrowed._numpy_arrays()]
    assert dict in opened and type(gc) not in opened


class TestReasons:
    def test_an_average_with_a_traced_rate_is_a_next_value(self):
        def step(online, target, x, rate):
            online = descend(online, x + target["b"])
            return online, optax.incremental_update(online, target, rate)

        report = jf.explain(step, make_params(), make_params(), X, 0.005)
        assert reasons(report)["target"].startswith("its next value is returned")
        assert report.donation[1].reused_bytes == 80

    def test_a_next_value_that_is_not_recognised_is_not_called_missing(self):
        def step(online, target, x, count):
            return descend(online, x), optax.periodic_update(online, target, count, 4)

        found = reasons(jf.explain(step, make_params(), make_params(), X, 3))
        assert "not recognised" in found["target"] and "not returned" in found["x"]

    def test_a_ref(self):
        def count(calls):
            calls[...] += 1

        assert "jax.Ref" in reasons(jf.explain(count, jax.new_ref(jnp.zeros(()))))["calls"]


def sample_and_learn(params, buffer, x):
    buffer = buffer.at[:8].set(x)
    return descend(params, buffer[4:12]), buffer


def shift_and_learn(params, buffer, x):
    return descend(params, x), jnp.concatenate([buffer[8:], x])


class TestFollowingTheAdvice:
    @pytest.mark.parametrize("step", [sample_and_learn, shift_and_learn])
    def test_a_replay_buffer_beside_a_train_step(self, step):
        args = make_params(), jnp.zeros((ROWS, 4)), X
        (advice,) = jf.explain(step, *args).advice
        option = re.match(r"`(.+?)` would donate `buffer` and reuse 64.1 KiB", advice)[1]
        followed, before = jf.jit(step, **eval(f"dict({option})")), addresses(args[:2])
        assert jf.explain(followed, *args).advice == []
        assert addresses(followed(*args)) == before

    def test_a_prediction_beside_a_train_step_replaces_no_batch(self):
        step = lambda params, x: (descend(params, x), jnp.tanh(x @ params["w"]))
        assert jf.explain(step, make_params(), np.zeros((ROWS, 4), "f")).advice == []

    def test_leaving_out_donate(self):
        (advice,) = jf.explain(jf.jit(descend, donate="none"), make_params(), X).advice
        assert advice.startswith("Leaving out `donate` would donate `params` and reuse 80 B")
        assert jf.explain(descend, make_params(), X).donation[0].reused_bytes == 80

    def test_logging_in_place_of_a_callback(self):
        def prints(x):
            jax.debug.print("{}", x.sum())
            return jnp.sin(x)

        (advice,) = jf.explain(prints, X).advice
        assert f"test_truth.py:{prints.__code__.co_firstlineno + 1}`" in advice
        assert "MetricLog" in advice
        followed = jf.explain(lambda x: (jnp.sin(x), x.sum()), X)
        assert followed.advice == followed.stalls == []

    @pytest.mark.parametrize(
        "fun",
        [
            lambda x: jax.pure_callback(np.sin, x, x),
            lambda x: io_callback(np.sin, x, x),
            lambda x: lax.cond(x[0, 0] > 0, lambda: jax.debug.print("bad"), lambda: None),
            lambda x: pytest.importorskip("equinox").error_if(x, x[0, 0] > 0, "bad"),
            lambda x: pytest.importorskip("equinox").debug.store_dce(x),
        ],
        ids=["pure", "with a result", "in a branch", "an error", "a library's"],
    )
    def test_no_log_can_replace_other_callbacks(self, fun):
        assert not any("MetricLog" in text for text in jf.explain(fun, X).advice)

    def test_packing_is_advised_for_shapes_but_not_against_the_shardings(self):
        def step(params):
            grads = jax.grad(optax.tree.norm)(params)
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

        shapes = jax.eval_shape(layers)
        assert "takes 12 buffers per call down to 1." in jf.explain(step, shapes).advice[0]
        assert jf.explain(step, jf.pack(shapes)).after.buffers == 1
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
        columns = lambda x: jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "x"))
        placed = jf.jit(step, in_shardings=(jax.tree.map(columns, shapes),))
        assert jf.explain(placed, shapes).advice == []


@pytest.fixture(scope="module")
def idle():
    return jf.explain(jnp.sin, X)


@pytest.mark.parametrize("flag", ["debug_nans", "debug_infs", "disable_jit"])
def test_a_flag_that_stops_donation_is_named(flag):
    with getattr(jax, flag)(True):
        report = jf.explain(functools.partial(descend), make_params(), X)
        assert not jf.explain(jnp.sin, X).advice
    assert f"Turn off `jax_{flag}`" in report.advice[0]
    assert report.donation == jf.explain(descend, make_params(), X).donation


class TestTheFirstLine:
    def first_line(self, report):
        return " ".join(str(report).partition("\n\n")[0].split())

    def test_when_nothing_is_gained(self, idle):
        expected = f"Nothing gained for sin on {idle.device}: no rewrite applies, and nothing is"
        assert self.first_line(idle).startswith(expected)

    def test_when_rewrites_are_declined(self):
        large = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
        report = jf.explain(lambda x: x.at[0, 5:].set(0).at[1, 9:].set(0), large)
        assert "rewrites were declined (too-sparse)" in self.first_line(report)

    @pytest.mark.usefixtures("on_cpu")
    def test_when_memory_is_gained(self):
        report = jf.explain(descend, make_params(), X)
        assert self.first_line(report) == f"descend on {report.device}"

    @pytest.mark.parametrize(
        ("options", "why"),
        [({}, "donation does not lower the peak"), ({"donate_argnums": 0}, "nothing more is")],
    )
    def test_when_donation_gains_nothing(self, options, why):
        report = jf.explain(jf.jit(descend, **options), make_params(), X)
        report = dataclasses.replace(report, before=report.after, rewrites=[])
        assert why in self.first_line(report)

    def test_names_are_not_read_as_markup(self, idle):
        name = "[b]x[/b]:x:"
        donation = [dataclasses.replace(idle.donation[0], argument=name)]
        report = dataclasses.replace(idle, function=name, donation=donation, advice=[name])
        assert str(report).count(name) == 3
