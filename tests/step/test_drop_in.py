"""What users of `jax.jit` and `eqx.filter_jit` rely on besides the results."""

import contextlib
import functools
import gc
import inspect
import pickle
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jaxopt_fuse as jf
from jaxopt_fuse._step.call import programs
from tests.helpers import assert_trees_match
from tests.trees import deleted, on_device

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)


def make_params():
    return on_device({"w": X, "b": X[0]})


def descend(params, x=X):
    grads = jax.grad(lambda p: jnp.sum((x * p["w"] + p["b"]) ** 2))(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)


def counted(fun):
    def wrapper(*args, **kwargs):
        traces.append(None)
        return fun(*args, **kwargs)

    traces = []
    return wrapper, traces


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class TestSharedPrograms:
    @pytest.mark.parametrize("prepare", [dict, jf.pack], ids=["plain", "packed"])
    def test_a_wrapper_made_in_a_loop_compiles_once(self, prepare):
        step, traces = counted(descend)
        params, expected = prepare(make_params()), make_params()
        for _ in range(3):
            params, expected = jf.jit(step)(params), jax.jit(descend)(expected)
        assert (len(traces), jf.jit(step)._cache_size()) == (1, 1)
        assert_trees_match(jf.unpack(params), expected)
        jf.jit(step).clear_cache()
        jf.jit(step)(params)
        assert len(traces) == 2

    def test_other_options_get_other_programs(self):
        params = jf.pack(make_params())
        jf.jit(descend, donate_argnums=())(params)
        assert not deleted(params)
        jf.jit(descend)(params)
        assert deleted(params)

    def test_one_wrapper_never_consumes_the_results_of_another(self):
        first, second, params = jf.jit(descend), jf.jit(descend), make_params()
        for _ in range(4):
            params = first(params)
        second(params), second(params)
        assert not deleted(params)

    def test_a_warm_wrapper_reveals_what_another_one_traced(self):
        label = lambda x: (x, "matrix") if x.ndim == 2 else x
        first, second = jf.jit(label), jf.jit(label)
        first(X[0]), first(X[0]), second(X)
        assert first(X)[1] == "matrix"

    @pytest.mark.parametrize("make", [jnp.array, np.array], ids=["jax", "numpy"])
    @pytest.mark.parametrize("prepare", [dict, jf.pack], ids=["plain", "packed"])
    def test_dropping_the_wrapper_frees_what_it_closed_over_at_once(self, prepare, make):
        def run(table):
            step = jf.jit(lambda params: descend(params, table))
            jax.block_until_ready(step(step(prepare(make_params()))))
            return step, weakref.ref(table)

        with no_collector():
            step, table = run(make(X))
            assert table() is not None and programs._shared
            del step
            assert table() is None and not programs._shared

    def test_a_trace_outlives_its_function(self):
        def make(table):
            return jf.jit(lambda x: jax.lax.scan(lambda h, x: (h * table + x, h), x, X)[0])

        traced = jax.jit(lambda x: make(jnp.array(X[1]))(x)).trace(X[0])
        gc.collect()
        assert_trees_match(traced.lower().compile()(X[0]), make(X[1]).__wrapped__(X[0]))

    def test_a_callable_that_cannot_be_shared_still_works(self):
        class Slotted:
            __slots__ = ()

            def __call__(self, x):
                return x + 1

        assert jf.jit(Slotted())(1) == 2


class TestTheWrapper:
    def test_attributes_signature_and_name(self):
        def scale(x: float, *, by=2) -> float:
            return x * by

        scale.unit, scale.lower = "metres", "a name that is taken"
        for fun in scale, functools.partial(scale, by=3), jax.jit(scale), jf.jit(scale):
            ours, theirs = jf.jit(fun), jax.jit(fun)
            assert inspect.signature(ours) == inspect.signature(theirs)
            assert (ours.__name__, ours.__wrapped__) == ("scale", fun)
            assert getattr(ours, "unit", None) == getattr(theirs, "unit", None)
            assert "@jit_scale" in ours.lower(1.0).as_text()

    def test_the_repr_survives_a_broken_one(self):
        class Broken:
            __repr__ = __call__ = lambda self: 1 / 0

        assert repr(jf.jit(descend)) == f"<jaxopt_fuse.jit of {descend!r}>"
        assert repr(jf.jit(Broken())) == "<jaxopt_fuse.jit of Broken>"

    def test_a_static_method_stays_one(self):
        class Maths:
            @jf.jit
            @staticmethod
            def double(x):
                return 2 * x

        assert (Maths.double(1), Maths().double(2)) == (2, 4)

    def test_options_from_before_donate_and_graph_still_unpickle(self):
        step = jf.jit(descend)
        for name in "target", "donate", "mode":
            del vars(step._step.options)[name]
        assert_trees_match(pickle.loads(pickle.dumps(step))(make_params()), descend(make_params()))


def generator(x):
    yield x


MISUSE = {
    "unknown keyword of a decorator": lambda jit: jit(static_argnum=0),
    "generator": lambda jit: jit(generator),
    "not callable": lambda jit: jit(3),
    "unhashable static": lambda jit: jit(descend, static_argnums=1)(make_params(), X),
    "array of text": lambda jit: jit(descend)(make_params(), np.array(["a"])),
    "huge integer": lambda jit: jit(descend)(make_params(), 2**70),
    "shape for an array": lambda jit: jit(descend)(jax.eval_shape(make_params)),
    "missing argument": lambda jit: jit(descend)(),
    "keyword with in_shardings": lambda jit: jit(descend, in_shardings=(None,))(make_params(), x=X),
    "shardings of another tree": lambda jit: jit(descend, out_shardings=[None])(make_params()),
}


@pytest.mark.parametrize("misuse", MISUSE.values(), ids=MISUSE)
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_what_jax_refuses_raises_the_same_kind_of_error(misuse, warm):
    if warm:
        jf.jit(descend)(make_params(), X)
    with pytest.raises((TypeError, ValueError, OverflowError)) as theirs:
        misuse(jax.jit)
    with pytest.raises(theirs.type) as ours:
        misuse(jf.jit)
    assert "runs[" not in str(ours.value)


def test_a_position_may_be_any_integer():
    assert jf.jit(jnp.tile, static_argnums=np.array(1))(X[0], 2).shape == (4,)


class TestPlacement:
    @pytest.fixture
    def split(self):
        return jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("x",)), jax.P("x"))

    @pytest.mark.parametrize("none", [None, (None,)], ids=["whole", "for each"])
    def test_none_places_nothing(self, none):
        def fill(x):
            for row in range(4):
                x = x.at[row, row:].set(0)
            return x

        step = jf.jit(fill, in_shardings=none, out_shardings=None)
        assert [x.code for x in jf.explain(step, np.ones((4, 8))).rewrites] == ["merged-fills"]

    @pytest.mark.parametrize("prepare", [dict, jf.pack], ids=["plain", "packed"])
    def test_formats(self, prepare):
        formats = jax.tree.map(lambda x: x.format, make_params())
        step = jf.jit(descend, in_shardings=(formats,), out_shardings=formats)
        assert_trees_match(jf.unpack(step(prepare(make_params()))), descend(make_params()))

    def test_a_train_step_keeps_the_layout_that_it_is_given(self):
        params = make_params()
        transposed = Format(Layout((1, 0)), params["w"].sharding)
        formats = {"w": transposed, "b": None}
        step = jf.jit(descend, in_shardings=(formats,), out_shardings=formats)
        expected, params["w"] = make_params(), jax.device_put(params["w"], transposed)
        for _ in range(3):
            params, expected = step(params), descend(expected)
        assert params["w"].format.layout.major_to_minor == (1, 0)
        assert_trees_match(params, expected)

    def test_a_format_cannot_partition_a_packed_leaf(self, split):
        step = jf.jit(descend, in_shardings=({"w": Format(None, split), "b": None},))
        with pytest.raises(ValueError, match=r"in_shardings\[0\]\['w'\] partitions"):
            step(jf.pack(make_params()))

    @pytest.mark.parametrize("option", ["in_shardings", "out_shardings"])
    def test_debug_places_as_a_compiled_call_does(self, split, option):
        double = lambda name, x: (2 * x, name)
        given = (split,) if option == "in_shardings" else (split, None)
        result, name = jf.jit(double, static_argnums=0, debug=True, **{option: given})("n", X)
        assert (result.sharding, name) == (split, "n")
        np.testing.assert_array_equal(result, 2 * X)


@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="JAX 0.10 has no such option")
@pytest.mark.parametrize("when", ["XLA_EARLY", "XLA_LATE"])
def test_a_nested_jit_that_xla_is_to_inline_stays_a_call(when):
    inner = jax.jit(jnp.sin, inline=jax.Inline[when])
    assert when.lower() in jf.jit(lambda x: inner(x) + 1).lower(X).as_text()


class TestDonate:
    @pytest.mark.parametrize(
        ("donate", "expected"),
        [
            ("all", [True, True, True]),
            ("warn", [True, True, True]),
            ("all-except-first", [False, True, True]),
            ("warn-except-first", [False, True, True]),
            ("none", [False, False, False]),
        ],
    )
    def test_each_value_donates_as_in_equinox(self, donate, expected):
        step = jf.jit(lambda first, *rest, **more: (first, rest, more), donate=donate)
        calls = [
            lambda a, b, c: step(a, b, c),
            lambda a, b, c: step(a, b, name="static", other=c),
            lambda a, b, c: step(other=c, first=a, last=b),
        ]
        for call in calls * 2:
            arrays = on_device([X, X, X])
            call(*arrays)
            assert list(map(deleted, arrays)) == expected

    def test_none_turns_automatic_donation_off(self):
        params = jf.pack(make_params())
        jf.jit(descend, donate="none")(params)
        assert not deleted(params)

    @pytest.mark.parametrize(("donate", "count"), [("all", 0), ("warn", 2)])
    def test_only_warn_tells_of_a_buffer_that_is_not_used(self, donate, count):
        total = jf.jit(lambda x: x.sum(), donate=donate)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            total(on_device(X)), total.lower(X[0])
        assert len(caught) == count

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"donate": True}, "donate must be one of"),
            ({"donate": "all", "donate_argnums": 0}, "only one of them"),
            ({"graph": "yes"}, "graph must be"),
        ],
    )
    def test_bad_values_fail_at_once(self, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            jf.jit(**options)


class TestBranchingOnAPythonNumber:
    @pytest.mark.parametrize("debug", [False, True])
    def test_the_fix_is_named_and_works(self, debug):
        apply = lambda x, rate, training: x * rate if training else x
        with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
            jf.jit(apply, debug=debug)(X, 0.5, training=True)
        assert "training is a Python bool" in str(caught.value)
        assert "static_argnames='training'" in str(caught.value)
        assert "rate is" not in str(caught.value)
        assert_trees_match(jf.jit(apply, static_argnames="training")(X, 0.5, True), X / 2)

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: jf.jit(lambda c: bool(c["on"]))({"on": True}), r"c\['on'\] is a Python bool"),
            (lambda: jf.jit(lambda x, *more: range(more[0]))(X, 2), "static_argnums=1"),
            (lambda: jf.jit(lambda **more: bool(more["on"]))(on=True), "static_argnames='on'"),
            (lambda: jf.jit(lambda a, b: bool(a & b))(True, False), "(?s)a is a .*b is a "),
        ],
    )
    def test_wherever_it_is(self, call, message):
        with pytest.raises(TypeError, match=message):
            call()

    def test_an_array_gets_no_such_advice(self):
        with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
            jf.jit(lambda x, flag: bool(x))(X[0, 0], True)
        assert "static_argnames" not in str(caught.value)
