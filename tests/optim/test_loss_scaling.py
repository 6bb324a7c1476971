import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse import _ir as ir
from jaxopt_fuse._report.hlo import count_kernels

PARAMS = {"b": np.array([0.5, -1.0], np.float32), "w": np.ones((2, 3), np.float32)}


def loss_fn(params, gain):
    return gain * sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(params))


def train_step(tx):
    def step(state, gain):
        loss, grads = jf.scaled_value_and_grad(loss_fn, state["opt"])(state["params"], gain)
        updates, opt = tx.update(grads, state["opt"], state["params"])
        new = {"params": optax.apply_updates(state["params"], updates), "opt": opt}
        return new, {"loss": loss, "scaler": jf.loss_scale_status(opt)}

    return step


def start(tx, params=PARAMS):
    return jax.jit(lambda params: {"params": params, "opt": tx.init(params)})(params)


def bits(tree):
    return [(x.dtype, np.array(x).tobytes()) for x in jax.tree.leaves(jf.unpack(tree))]


def statuses(overflows, state=None, **settings):
    """The status after each step of a run with these overflows, and the last state."""
    tx = jf.loss_scaled(optax.identity(), **settings)

    def step(state, gradient):
        state = tx.update(gradient, state)[1]
        return state, jf.loss_scale_status(state)

    gradients = np.where(overflows, np.inf, 1).astype(np.float32)
    state, status = jax.lax.scan(step, state or tx.init(0.0), gradients)
    return jax.device_get(status), state


def with_flag():
    """A transformation whose state is a boolean and a key."""

    def update(updates, state, params=None):
        return updates, (~state[0], jax.random.split(state[1])[0])

    return optax.GradientTransformation(lambda _: (jnp.bool_(True), jax.random.key(0)), update)


def accumulating_adamw():
    adamw = optax.adamw(optax.linear_schedule(0.1, 0.0, 10))
    return optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), adamw), 2)


@pytest.mark.parametrize("mode", ["jax.jit", "fuse inside", "fuse outside", "jf.jit", "packed"])
def test_a_run_with_overflows_is_the_clean_run_with_those_steps_left_out(mode):
    inner = accumulating_adamw()
    tx = jf.loss_scaled(jf.fuse(inner) if mode == "fuse inside" else inner, growth_interval=2)
    tx = jf.fuse(tx) if mode == "fuse outside" else tx
    step = (jf.jit if mode in ("jf.jit", "packed") else jax.jit)(train_step(tx))
    state = jf.pack(start(tx)) if mode == "packed" else start(tx)

    @jax.jit
    def plain_step(params, opt, gain):
        loss, grads = jax.value_and_grad(loss_fn)(params, gain)
        updates, opt = inner.update(grads, opt, params)
        return optax.apply_updates(params, updates), opt, loss

    params, opt = PARAMS, inner.init(PARAMS)
    for gain in np.array([1, np.inf, 2, 3, np.nan, 1e37, 0.5, 1, 2], np.float32):
        before = bits((state["params"], state["opt"].inner_state))
        state, metrics = step(state, gain)
        assert metrics["scaler"].skipped == jf.loss_scale_status(state).skipped == (not gain < 9)
        if gain < 9:
            params, opt, loss = plain_step(params, opt, gain)
            np.testing.assert_allclose(metrics["loss"], loss, rtol=1e-5)
        else:
            assert bits((state["params"], state["opt"].inner_state)) == before
    assert jf.loss_scale_status(state).total_skipped == 3
    for name in params:
        np.testing.assert_allclose(state["params"][name], params[name], rtol=1e-5)


def test_boolean_and_key_leaves_are_kept_and_it_never_gives_up(strict):
    tx = jf.loss_scaled(optax.chain(with_flag(), optax.sgd(1.0)))
    step = lambda state, gradient: tx.update(gradient, state)[::-1]
    state, updates = jax.lax.scan(step, tx.init(0.0), np.full(500, np.nan, np.float32))
    assert not updates.any()
    assert state.inner_state[0] == with_flag().init(None)
    assert not step(state, jnp.float32(1))[0].inner_state[0][0]


def test_a_bad_loss_with_finite_gradients_is_skipped():
    tx = jf.loss_scaled(optax.sgd(1.0))
    state = tx.init(1.0)
    loss, grad = jf.scaled_value_and_grad(lambda w: jnp.where(w > 0, jnp.inf, w), state)(1.0)
    assert loss == np.inf
    assert jf.loss_scale_status(tx.update(grad, state)[1]).skipped


def test_the_step_has_no_branch_or_callback_and_checks_each_gradient_once():
    tx = jf.loss_scaled(optax.adam(0.1))
    ops = [node.op for node in ir.walk(ir.trace(train_step(tx), start(tx), 1.0))]
    assert not [op for op in ops if op in ("cond", "while") or "callback" in op]
    assert ops.count("is_finite") == len(PARAMS) + 1


def test_the_scaler_adds_two_buffers_to_a_packed_state():
    adam = optax.adam(0.1)
    plain, scaled = (jax.tree.leaves(jf.pack(start(tx))) for tx in (adam, jf.loss_scaled(adam)))
    assert len(scaled) <= len(plain) + 2


def test_the_kernels_of_a_packed_update_do_not_grow_with_the_leaves():
    tx = jf.loss_scaled(optax.adam(0.1))

    def update(state, grads):
        updates, opt = tx.update(grads, state["opt"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt}

    def kernels(leaves):
        params = [np.ones(3 + i, np.float32) for i in range(leaves)]
        arguments = jf.pack(start(tx, params)), jf.pack(params)
        return count_kernels(jf.jit(update).lower(*arguments).compile())

    assert kernels(24) <= kernels(6) + 4


@pytest.mark.parametrize(("growth_interval", "backoff_interval"), [(1, 1), (3, 1), (2, 3)])
def test_the_scale_follows_a_plain_python_scaler(growth_interval, backoff_interval):
    overflows = np.repeat(np.arange(60) % 2 == 1, np.random.default_rng(0).integers(1, 9, 60))
    scale, good, bad, expected = 8.0, 0, 0, []
    for overflow in overflows:
        stuck = overflow and scale == 2
        good, bad = (0, bad + 1) if overflow else (good + 1, 0)
        if good == growth_interval:
            scale, good = min(scale * 2, 32), 0
        if bad == backoff_interval:
            scale, bad = max(scale / 4, 2), 0
        expected.append((scale, stuck))
    status, _ = statuses(
        overflows,
        initial_scale=8,
        backoff_factor=0.25,
        growth_interval=growth_interval,
        backoff_interval=backoff_interval,
        min_scale=2,
        max_scale=32,
    )
    assert list(zip(status.scale, status.stuck, strict=True)) == expected
    assert {(2, True), (2, False), (32, False)} <= set(expected)
    np.testing.assert_array_equal(status.skipped, overflows)
    np.testing.assert_array_equal(status.total_skipped, overflows.cumsum())


def test_the_defaults_are_those_of_torch():
    scale = statuses(np.arange(2001) == 0)[0].scale
    assert scale[[0, 1999, 2000]].tolist() == [2**15, 2**15, 2**16]


@pytest.mark.parametrize("initial_scale", [1024, np.float16(1024), np.float64(1024)])
def test_the_scale_is_float32_whatever_was_passed(initial_scale, x64):
    status, state = statuses([False] * 7, initial_scale=initial_scale, growth_interval=1)
    assert (state.scale.dtype, status.total_skipped.dtype) == (np.float32, np.int32)
    assert status.scale[-1] == 2**17


def test_dtypes_of_gradients_and_the_unscaled_loss(strict):
    names = ["float16", "bfloat16", "float32", "complex64"]
    params = {name: jnp.full(2, 1 + 2j if "complex" in name else 3, name) for name in names}

    def loss(params, *, gain):
        total = sum(jnp.sum(jnp.abs(x).astype(jnp.float32) ** 2) for x in params.values())
        return (gain * total).astype(jnp.float16), "aux"

    state = jf.loss_scaled(optax.sgd(1.0), initial_scale=2048).init(params)
    (value, aux), grads = jf.scaled_value_and_grad(loss, state, has_aux=True)(params, gain=1.0)
    assert (value, value.dtype, aux) == (64, np.float16, "aux")
    for name, grad in grads.items():
        assert grad.dtype == (np.complex64 if "complex" in name else np.float32)
        np.testing.assert_allclose(grad, 2 - 4j if "complex" in name else 6, rtol=1e-5)


@pytest.mark.parametrize("wrapper", [None, "fuse", "master_weights"])
def test_the_state_of_half_precision_parameters_keeps_its_types(wrapper):
    adam = optax.adam(0.25)
    tx = jf.loss_scaled(getattr(jf, wrapper)(adam) if wrapper else adam, initial_scale=8)
    state = start(tx, {"b": PARAMS["b"].astype(np.float16), "w": PARAMS["w"]})
    state, _ = jax.lax.scan(train_step(tx), state, np.array([np.inf, 1], np.float32))
    np.testing.assert_allclose(state["params"]["b"], PARAMS["b"] - 0.25, rtol=1e-2)


def test_extra_arguments_reach_the_inner_transformation():
    tx = jf.loss_scaled(optax.polyak_sgd())
    w = jnp.ones(1, jnp.float16)
    assert tx.update(2 * w, tx.init(w), w, value=1.0)[0] == -0.5


def test_keep_if_skipped():
    new = {"mean": jnp.full(2, np.nan, jnp.float32), "n": 2}
    old = {"mean": jnp.ones(2, jnp.float16), "n": 1}
    for overflow, expected in [(True, old), (False, new)]:
        state = statuses([overflow])[1]
        kept = jf.keep_if_skipped(state, {**new, "f": jnp.tanh}, {**old, "f": jnp.tanh})
        assert (kept["n"], kept["mean"].dtype, kept["f"]) == (expected["n"], np.float32, jnp.tanh)
        np.testing.assert_array_equal(kept["mean"], expected["mean"])
    with pytest.raises(ValueError, match=r"\['mean'\].*\(2,\).*\(\)"):
        jf.keep_if_skipped(state, new, {"mean": 0.0, "n": 1})
    with pytest.raises(ValueError, match="structure"):
        jf.keep_if_skipped(state, new, {"n": 1})


def test_the_status_of_a_packed_state_outlives_it_and_compiles_once(caplog):
    tx = jf.loss_scaled(optax.adam(0.1))
    step, state = jf.jit(train_step(tx)), jf.pack(start(tx))
    history = [jf.loss_scale_status(state)]
    state, _ = step(state, np.inf)
    with jax.log_compiles():
        history.append(jf.loss_scale_status(state))
    step(state, np.inf)
    assert "Compiling" not in caplog.text
    assert [status.scale for status in history] == [2**16, 2**15]


def test_logging_a_stuck_scale_warns_once():
    tx = jf.loss_scaled(optax.sgd(0.1), initial_scale=2)
    step, state = jax.jit(train_step(tx), donate_argnums=0), start(tx)
    with pytest.warns(RuntimeWarning, match="stuck") as caught, jf.MetricLog(every=1) as log:
        for _ in range(4):
            state, _ = step(state, np.nan)
            log.add(jf.loss_scale_status(state))
    assert len(caught) == 1
    assert log.history["stuck"].tolist() == [False, True, True, True]


def test_a_scaler_is_found_inside_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jf.loss_scaled(optax.sgd(0.1)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        graph, params = nnx.split(model)
        loss = lambda params: nnx.merge(graph, params)(x).sum()
        optimizer.update(model, jf.scaled_value_and_grad(loss, optimizer.opt_state)(params)[1])

    for x in (np.inf, 1.0):
        step(model, optimizer, jnp.full(2, x))
    assert jf.loss_scale_status(optimizer.opt_state).total_skipped == 1
    np.testing.assert_allclose(model.bias[...], -0.1)


class TestShards:
    """Only the last of four shards overflows."""

    tx = jf.loss_scaled(optax.sgd(1.0, momentum=0.5))

    def run(self, wrap, axis_type, gradient):
        mesh = Mesh(np.array(jax.devices("cpu")), ("x",), axis_types=(axis_type,))
        w, x = jax.device_put((np.zeros(4, np.float32), gradient), NamedSharding(mesh, P("x")))

        def step(w, x):
            state = self.tx.init(w)
            _, grads = jf.scaled_value_and_grad(lambda w: jnp.sum(w * x), state)(w)
            updates, state = self.tx.update(grads, state)
            return updates, state.scale

        with jax.set_mesh(mesh):
            return wrap(step)(w, x)

    @pytest.mark.parametrize("last", [1.0, 1e38, np.inf])
    @pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map", "unchecked shard_map"])
    def test_every_shard_takes_the_same_decision(self, mode, last):
        def wrap(step):
            if "shard_map" in mode:
                specs = {"in_specs": P("x"), "out_specs": (P("x"), P())}
                step = jax.shard_map(step, **specs, check_vma=mode == "shard_map")
            return jf.jit(step)

        axis_type = AxisType.Auto if mode == "auto" else AxisType.Explicit
        updates, scale = self.run(wrap, axis_type, np.array([1, 1, 1, last], np.float32))
        assert updates.tolist() == [-1 if last == 1 else 0] * 4
        expected = 2**16 if last == 1 else 2**15
        assert [float(shard.data) for shard in scale.addressable_shards] == [expected] * 4

    def test_data_parallel_gradients_stay_replicated_and_need_no_further_psum(self):
        mesh = Mesh(np.array(jax.devices("cpu")), ("x",))

        @jax.shard_map(mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
        def step(w, x):
            state = self.tx.init(w)
            loss = lambda w: jax.lax.pmean(jnp.sum(w * x), "x")
            return self.tx.update(jf.scaled_value_and_grad(loss, state)(w)[1], state)[0]

        arguments = np.float32(0), np.arange(4, dtype=np.float32)
        assert jax.jit(step)(*arguments) == -1.5
        sums = [node for node in ir.walk(ir.trace(step, *arguments)) if "psum" in node.op]
        assert [node.outputs[0].dtype for node in sums] == [np.float32] * 2


class TestCheckpoints:
    def through_flax(self, state, folder):
        return flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))

    def through_orbax(self, state, folder):
        checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()
        with checkpointer:
            checkpointer.save(folder / "state", state)
            checkpointer.wait_until_finished()
            return checkpointer.restore(folder / "state", state)

    @pytest.mark.parametrize("through", [through_flax, through_orbax])
    def test_a_restored_run_goes_on_exactly(self, through, tmp_path):
        tx = jf.loss_scaled(optax.adam(0.1), growth_interval=3, backoff_interval=2)
        run = jax.jit(lambda state, gains: jax.lax.scan(train_step(tx), state, gains))
        state, _ = run(start(tx), np.array([1, 1, 1, 1, np.inf], np.float32))
        rest = np.array([np.inf, 1, 1, 1, 1], np.float32)
        assert bits(run(through(self, state, tmp_path), rest)) == bits(run(state, rest))

    def test_resuming_with_smaller_intervals(self):
        _, state = statuses([False] * 10)
        status, _ = statuses([False] * 4, state, growth_interval=3)
        assert status.scale.tolist() == [2**17] * 3 + [2**18]
        _, state = statuses([True] * 3, backoff_interval=5)
        assert statuses([True], state, backoff_interval=2)[0].scale == 2**15

    def test_a_checkpoint_written_by_release_0_1_still_opens(self, request):
        """Never regenerate the file: it stands for the checkpoints that users already have."""
        stored = request.path.with_name("loss_scale_state_0_1.msgpack").read_bytes()
        tx = jf.loss_scaled(optax.trace(0.5), growth_interval=3)
        state = flax.serialization.from_bytes(tx.init(jnp.zeros(2)), stored)
        assert jf.loss_scale_status(state) == (2**15, False, 1, False)
        assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(jnp.zeros(2)))
        updates, state = tx.update(jnp.ones(2), state)
        assert (updates.tolist(), state.scale) == ([1.75, 1.75], 2**16)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("initial_scale", x) for x in (0, 2.0**25, np.nan, "big")],
        *[("growth_factor", x) for x in (1, 0.5, np.inf)],
        *[("backoff_factor", x) for x in (0, 1, None)],
        *[("growth_interval", x) for x in (0, 2.5, 2**31, True)],
        ("backoff_interval", -1),
        *[("min_scale", x) for x in (0, 2.0**30)],
        *[("max_scale", x) for x in (np.inf, 1e39)],
    ],
)
def test_nonsensical_settings_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^`{name}`"):
        jf.loss_scaled(optax.sgd(0.1), **{name: value})


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda scaled: optax.adam(0.1), "no loss scaler"),
        (lambda scaled: optax.chain(scaled, scaled), r"2 loss scalers.*\[0\].*\[1\]"),
        (lambda scaled: jf.loss_scaled(scaled), r"2 loss scalers.*\.inner_state"),
        (lambda scaled: optax.MultiSteps(optax.chain(scaled), 2), "inside optax.MultiSteps"),
    ],
)
def test_a_missing_or_misplaced_scaler(build, message, packed):
    state = build(jf.loss_scaled(optax.sgd(0.1))).init(PARAMS)
    with pytest.raises(ValueError, match=message):
        jf.scaled_value_and_grad(loss_fn, jf.pack(state) if packed else state)


def test_misuse():
    with pytest.raises(TypeError, match="optax transformation"):
        jf.loss_scaled(optax.adam)
    state = jf.loss_scaled(optax.sgd(0.1)).init(1.0)
    for fun, has_aux, message in [
        (lambda w: (w, w), False, "Pass has_aux=True"),
        (lambda w: w, True, "must return a pair"),
        (lambda w: w * jnp.ones(2), False, r"scalar, not float32\[2\]"),
    ]:
        with pytest.raises(TypeError, match=message):
            jf.scaled_value_and_grad(fun, state, has_aux=has_aux)(1.0)
