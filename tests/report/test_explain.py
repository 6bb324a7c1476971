import copy
import dataclasses
import functools
import html.parser
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse._report import hlo
from jaxopt_fuse._report.findings import format_bytes
from jaxopt_fuse._report.measure import difference

TX = optax.adam(0.1)
X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
STATE_BYTES = 3 * 4 * (16 + 4) * 4 + 4


def mlp_loss(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return jnp.mean(x**2)


def train_step(state, batch):
    loss, grads = jax.value_and_grad(mlp_loss)(state["params"], batch)
    updates, opt = TX.update(grads, state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss


@jax.jit
def new_state():
    params = [{"w": jnp.eye(4) * (i + 1), "b": jnp.zeros(4)} for i in range(4)]
    return {"params": params, "opt": TX.init(params)}


@jax.grad
def rnn_gradient(weights, xs):
    cell = lambda h, x: (jnp.tanh(h @ weights[0] + x @ weights[1]), None)
    return lax.scan(cell, jnp.zeros_like(xs[0]), xs)[0].sum()


def line_of(fun, offset):
    return f"{__file__}:{fun.__code__.co_firstlineno + offset}"


def peak(compiled):
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return held + memory.temp_size_in_bytes - memory.alias_size_in_bytes


@pytest.fixture(scope="module")
def packed():
    step, state = jf.jit(train_step), jf.pack(new_state())
    return step, state, jf.explain(step, state, X, measure=True)


def test_before_and_after_are_the_two_compiled_programs(packed):
    step, state, report = packed
    for costs, compiled in [
        (report.before, jax.jit(train_step).lower(new_state(), X).compile()),
        (report.after, step.lower(state, X).compile()),
    ]:
        assert costs.kernels == hlo.count_kernels(compiled)
        assert costs.temp_bytes == compiled.memory_analysis().temp_size_in_bytes
        assert costs.peak_bytes == peak(compiled)
        assert (costs.collectives, costs.kernels_per_loop_step) == (0, None)
    assert (report.before.buffers, report.after.buffers) == (26, len(jax.tree.leaves(state)) + 1)
    assert report.after.kernels < report.before.kernels
    assert any(x.applied and x.pass_name == "buckets" for x in report.rewrites)
    assert (report.stalls, report.advice) == ([], [])


def test_donation_is_per_argument_and_nothing_is_consumed(packed):
    _, state, report = packed
    rows = [dataclasses.astuple(x)[:4] for x in report.donation]
    assert rows == [("state", *[STATE_BYTES] * 3), ("batch", X.nbytes, 0, 0)]
    assert "not returned" in report.donation[1].reason
    jax.tree.map(np.testing.assert_array_equal, jf.unpack(state), new_state())


def test_measuring_times_both_and_compares_every_output(packed):
    measurement = packed[2].measurement
    assert measurement.before_seconds > 0 < measurement.after_seconds
    by_name = {x.output: x for x in measurement.differences}
    assert len(by_name) == 26
    assert max(x.largest for x in by_name.values()) < 1e-5
    loss = mlp_loss(new_state()["params"], X)
    assert by_name["result[1]"].magnitude == pytest.approx(float(loss), rel=1e-5)


def test_shapes_give_the_same_figures_as_arrays(packed):
    step, state, report = packed
    shapes = jax.eval_shape(lambda *args: args, state, X)
    assert jf.explain(step, *shapes) == dataclasses.replace(report, measurement=None)


@pytest.mark.parametrize(
    ("old", "new", "largest"),
    [
        ([1, 2], [1.5, 1.75], 0.5),
        ([np.nan, np.inf, 2], [np.nan, np.inf, 2], 0),
        ([1, 2], [np.nan, 2], np.inf),
        ([2j], [3 - 2j], 5),
    ],
)
def test_differences(old, new, largest):
    assert dataclasses.astuple(difference("x", np.array(old), np.array(new))) == ("x", largest, 2)


def test_the_advice_to_pack_comes_true(packed):
    report = jf.explain(train_step, new_state(), batch=X)
    expected = f"Packing `state` takes 26 buffers per call down to {packed[2].after.buffers}."
    assert [text[: len(expected)] for text in report.advice] == [expected]


def test_donation_by_hand_that_is_wasted_or_missing():
    report = jf.explain(jf.jit(train_step, donate_argnames="batch"), new_state(), X)
    assert [(x.offered_bytes, x.reused_bytes) for x in report.donation] == [(0, 0), (X.nbytes, 0)]
    assert f"would donate `state` and reuse {STATE_BYTES} B more" in report.advice[0]
    assert "Donating `batch` saves nothing" in report.advice[1]


def test_bytes_are_charged_to_the_right_argument_past_static_unused_and_token_ones():
    @jf.jit(static_argnums=0, donate_argnames=("unused", "x"))
    def fun(mode, unused, y, *, x, activation):
        jax.debug.print("{}", y[0], ordered=True)
        return activation(x) + y.sum()

    arrays = jnp.ones(2), jnp.ones(3)
    report = jf.explain(fun, "train", *arrays, x=jnp.ones(5), activation=jnp.tanh)
    rows = [dataclasses.astuple(x)[:4] for x in report.donation]
    assert rows == [("unused", 8, 8, 0), ("y", 12, 0, 0), ("x", 20, 20, 20)]


def test_a_scan_gets_its_rewrites_kernels_per_step_and_a_budget_that_comes_true():
    arguments = [np.eye(16, dtype=np.float32)] * 2, np.ones((100, 8, 16), np.float32)
    arguments = jax.device_put(arguments, jax.devices("cpu")[0])
    report = jf.explain(rnn_gradient, *arguments)
    sources = {x.source for x in report.rewrites if x.applied and x.pass_name == "loops"}
    assert sources == {line_of(rnn_gradient.__wrapped__, 3)}
    assert 1 <= report.after.kernels_per_loop_step < report.before.kernels_per_loop_step < 20
    budgeted = jf.jit(rnn_gradient, memory_budget="sqrt").lower(*arguments).compile()
    saved = format_bytes(report.after.peak_bytes - peak(budgeted))
    assert f'`memory_budget="sqrt"` would save {saved} of' in report.advice[0]


def test_stalls_are_listed_with_their_lines_and_nothing_runs():
    calls = []

    def fun(x):
        x = lax.while_loop(lambda x: x < 9, lambda x: x * 2, x)
        x = lax.cond(x > 3, jnp.sin, jnp.cos, x)
        lax.map(lambda x: jax.debug.callback(calls.append, x), x[None])
        return lax.fori_loop(0, 3, lambda _, x: x + 1, x)

    report = jf.explain(jf.jit(fun, passes=("loops",)), 1.0)
    expected = [(kind, line_of(fun, i)) for i, kind in enumerate(["while", "cond", "callback"], 1)]
    assert [(x.kind, x.source) for x in report.stalls] == expected
    assert "MetricLog" in report.advice[0]
    assert not calls


def test_collectives_count_each_trip_and_bytes_are_per_device():
    mesh = Mesh(np.array(jax.devices("cpu")), ("x",))

    @jf.jit(passes=())
    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def fun(x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.sin(x) + lax.psum(x, "x"), x)

    report = jf.explain(fun, jax.device_put(X, NamedSharding(mesh, P("x"))))
    assert (report.before.collectives, report.after.collectives) == (5, 5)
    assert (report.device, report.donation[0].bytes) == ("cpu x 4", X.nbytes // 4)


def test_methods_partials_jax_jit_and_debug_functions():
    @jax.tree_util.register_static
    class Model:
        @jf.jit
        def double(self, x):
            return 2 * x

    negative = functools.partial(jnp.multiply, -1)
    for fun in Model().double, negative, jax.jit(negative), jf.jit(negative, debug=True):
        report = jf.explain(fun, X)
        assert (report.after.kernels, report.after.buffers) == (1, 1)


def test_measuring_leaves_a_mutable_reference_alone():
    def count(calls, key):
        calls[...] += 1
        return calls[...], jax.random.split(key)

    calls = jax.new_ref(jnp.zeros(()))
    report = jf.explain(count, calls, jax.random.key(0), measure=True)
    assert [x.largest for x in report.measurement.differences] == [0, 0]
    assert calls[...] == 0


def test_nnx_objects_are_neither_changed_nor_consumed():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    optimizer, kernel = nnx.Optimizer(model, TX, wrt=nnx.Param), np.array(model.kernel[...])

    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: model(x).var())(model)
        optimizer.update(model, grads)
        return loss

    report = jf.explain(step, model, optimizer, X, measure=True)
    np.testing.assert_array_equal(model.kernel[...], kernel)
    assert optimizer.step[...] == 0
    assert [(x.argument, x.reused_bytes) for x in report.donation][::2] == [("model", 80), ("x", 0)]
    assert report.measurement.differences[-1].output == "result"


def test_text_fits_the_terminal(packed, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = packed[2]
    text = str(report)
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(rf"kernels +{report.before.kernels} +{report.after.kernels} +-\d+%", text)
    for heading in "Rewrites", "Before and after", "Donation", "Differences", "Advice":
        assert f"\n{heading}" in text


def test_code_in_advice_is_not_broken_across_lines(packed, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    report = dataclasses.replace(packed[2], advice=["Before the loop, write `a = jf.pack(a)`."])
    assert str(report).endswith("  - Before the loop, write\n    `a = jf.pack(a)`.")


def test_a_change_that_rounds_to_nothing_is_left_out(packed):
    before = dataclasses.replace(packed[2].before, kernels=1000)
    after = dataclasses.replace(before, kernels=999)
    assert "%" not in str(
        dataclasses.replace(packed[2], before=before, after=after, measurement=None)
    )


def test_names_are_escaped(packed):
    name = "<script>&\x1b[2J`<img>`"
    report = copy.deepcopy(packed[2])
    report.rewrites[0] = dataclasses.replace(report.rewrites[0], source=name)
    report.donation[0] = dataclasses.replace(report.donation[0], argument=name)
    report = dataclasses.replace(report, function=name, advice=[name])

    tags, parser = set(), html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(report._repr_html_())
    assert "table" in tags
    assert not tags & {"script", "img"}
    assert report._repr_html_().count("&lt;script&gt;&amp;") == 4
    assert "\x1b" not in str(report)


def test_to_dict_is_strict_json(packed):
    report = copy.deepcopy(packed[2])
    report.measurement.differences[0] = difference("x", np.ones(1), np.full(1, np.nan))
    data = report.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert data["after"]["kernels"] == report.after.kernels
    assert data["measurement"]["differences"][0]["largest"] == "inf"


def test_misuse():
    with pytest.raises(TypeError, match="function, fun, and then its arguments"):
        jf.explain(X)
    with pytest.raises(TypeError, match="batch is only a shape"):
        jf.explain(train_step, {}, jax.ShapeDtypeStruct((2,), np.float32), measure=True)
    with pytest.raises(TypeError, match="is being traced"):
        jax.jit(lambda x: jf.explain(jnp.sin, x))(X)
    state = new_state()
    state["params"][0]["w"].delete()
    with pytest.raises(RuntimeError, match=r"state\['params'\]\[0\]\['w'\] has been deleted"):
        jf.explain(train_step, state, X)


ADVISED = {
    "a simulation": (
        lambda rate, s: [s[0] - rate * s[1], s[1] + s[0] ** 2],
        (0.1, [X[0], X[1]]),
        {},
    ),
    "a replay buffer": (lambda buffer, row: buffer.at[0].set(row), (X,), {"row": X[0]}),
    "by keyword": (lambda x, ema: 0.99 * ema + 0.01 * x, (X,), {"ema": X}),
    "any function of a tree": (lambda tree: jax.tree.map(jnp.tanh, tree), ([X, X],), {}),
}


@pytest.mark.parametrize(("fun", "args", "kwargs"), ADVISED.values(), ids=ADVISED)
def test_the_option_that_would_donate_is_spelled_out(fun, args, kwargs):
    report = jf.explain(fun, *args, **kwargs)
    assert not any(x.offered_bytes for x in report.donation)
    option, gain = re.match(r"`(.+?)` would donate .* reuse (\d+) B", report.advice[0]).groups()
    followed = jf.explain(jf.jit(fun, **eval(f"dict({option})")), *args, **kwargs)
    assert sum(x.reused_bytes for x in followed.donation) == int(gain) > 0
    assert followed.advice == []


def test_no_donation_is_advised_for_a_gradient_or_a_prediction():
    params = new_state()["params"]
    assert jf.explain(jax.grad(mlp_loss), params, X).advice == []
    assert jf.explain(lambda params, x: jnp.tanh(x @ params[0]["w"]), params, X).advice == []
