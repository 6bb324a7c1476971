"""A call that fails loses nothing, or says what it has lost, and the next call works."""

import _thread
import concurrent.futures
import contextlib
import functools
import itertools
import signal
import sys
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxopt_fuse as jf
from jaxopt_fuse._passes import buckets
from jaxopt_fuse._step.donation.ledger import Ledger
from tests.helpers import assert_trees_match, held_bytes
from tests.trees import deleted, layers, on_device

X = np.ones((2, 8), np.float32)
either = pytest.mark.parametrize("prepare", [jf.snapshot, jf.pack], ids=["plain", "packed"])


def descend(params, x):
    loss = lambda p: sum(jnp.mean((x @ y["w"].T + y["b"].sum()) ** 2) for y in p.values())
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(loss)(params))


def start(seed=0):
    return on_device(layers(2, seed))


@functools.cache
def after(steps, seed=0):
    return functools.reduce(jax.jit(descend), [X] * steps, start(seed))


def notes(caught):
    return " ".join(getattr(caught.value, "__notes__", ()))


def fail_on(call, step, state, expected, x=X):
    """Train until a call raises, which must be number `call`. Returns what that one was given."""
    with pytest.raises(expected) as caught:
        for done in itertools.count():
            assert done <= call
            state = step(state, x if done == call else X)
            jax.block_until_ready(state)
    assert done == call
    return state, caught


@either
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_while_a_settled_step_is_traced_again(prepare, error):
    def fun(params, x):
        if len(x) == 1:
            raise error
        return descend(params, x)

    step = jf.jit(fun)
    state, caught = fail_on(5, step, prepare(start()), error, X[:1])
    assert "consumed" not in notes(caught)
    assert_trees_match(jf.unpack(step(state, X)), after(6))


@pytest.fixture
def ctrl_c():
    """A function that presses Ctrl-C, even in a background job, where a shell has it ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield _thread.interrupt_main
    signal.signal(signal.SIGINT, inherited)


@either
@pytest.mark.parametrize("stage", ["pass", "backend_compile"])
def test_ctrl_c_during_a_compilation(prepare, stage, monkeypatch, ctrl_c):
    step, state, x = jf.jit(descend), prepare(start()), np.ones((3, 8), np.float32)
    for _ in range(5):
        state = step(state, X)

    def interrupt(event=stage, *_, **__):
        if not isinstance(event, str) or stage in event:
            ctrl_c()

    with contextlib.ExitStack() as stack, monkeypatch.context() as patch:
        if stage == "pass":
            patch.setattr(buckets, "run", interrupt)
        else:
            jax.monitoring.register_event_duration_secs_listener(interrupt)
            stack.callback(jax.monitoring.unregister_event_duration_listener, interrupt)
        with pytest.raises(KeyboardInterrupt):
            step(state, x)
    assert_trees_match(jf.unpack(step(state, x)), jax.jit(descend)(after(5), x))


@contextlib.contextmanager
def ctrl_c_at(count):
    """Raise KeyboardInterrupt as that many calls have returned to our own code, as a signal can."""
    returns = itertools.count(1)

    def watch(frame, event, _):
        caller = frame if event == "c_return" else frame.f_back
        is_ours = caller.f_globals["__name__"].startswith("jaxopt_fuse")
        is_last = caller.f_code.co_name == "__call__" and "jitted" in caller.f_code.co_filename
        if event.endswith("return") and is_ours and not is_last and next(returns) == count:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@either
def test_ctrl_c_anywhere_in_a_call_leaves_the_state_or_hands_over_the_next(prepare):
    step, state, done, handed_over = jf.jit(descend), prepare(start()), 0, 0
    for count in itertools.count(1):
        for _ in range(5):
            state, done = step(state, X), done + 1
        try:
            with ctrl_c_at(count):
                state, done = step(state, X), done + 1
            break
        except KeyboardInterrupt as interrupt:
            if deleted(state):
                assert "sys.last_value.result" in interrupt.__notes__[0]
                state, done, handed_over = interrupt.result, done + 1, handed_over + 1
    assert 0 < handed_over < count - 1
    assert_trees_match(jf.unpack(state), after(done))


def test_ctrl_c_after_the_program_has_run_still_updates_nnx_objects(monkeypatch, ctrl_c):
    nnx = pytest.importorskip("flax.nnx")

    def fun(model, x):
        grads = nnx.grad(lambda model: jnp.sum(model(x) ** 2))(model)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.01 * g, nnx.state(model), grads))
        return x.sum()

    ours, theirs = (nnx.Linear(8, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    step, plain = jf.jit(fun), nnx.jit(fun)
    for _ in range(6):
        step(ours, X)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(Ledger, "record", lambda *_: ctrl_c())
        step(ours, X)
    assert caught.value.result == 16 and not notes(caught)
    step(ours, X)
    for _ in range(8):
        plain(theirs, X)
    assert_trees_match(nnx.state(ours), nnx.state(theirs))


def with_callback(kind):
    """A step whose callback raises if the batch is negative."""

    def inspect(x):
        if x.sum() < 0:
            raise OSError("could not donate to the log, which has been deleted")
        return x

    def fun(params, x):
        if kind == "debug":
            jax.debug.callback(inspect, x)
            return descend(params, x)
        return descend(params, (io_callback if kind == "io" else jax.pure_callback)(inspect, X, x))

    return fun


FAILED = jax.errors.JaxRuntimeError, ValueError  # JAX's fast path raises the second


@pytest.fixture
def forget_failed_effects():
    """JAX would raise a callback's error once more, in the next test that waits for effects."""
    yield
    with contextlib.suppress(*FAILED):
        jax.effects_barrier()
    jax.jit(lambda: jax.debug.callback(int))()
    jax.effects_barrier()


@pytest.mark.usefixtures("on_cpu", "forget_failed_effects")
@pytest.mark.parametrize("kind", ["pure", "io", "debug"])
class TestACallbackThatRaises:
    def test_spares_the_callers_own_arrays(self, kind):
        step = jf.jit(with_callback(kind))
        state, caught = fail_on(0, step, start(), FAILED, -X)
        assert "could not donate" in str(caught.value) and "consumed" not in notes(caught)
        assert_trees_match(step(state, X), after(1))

    def test_loses_nothing_without_donation(self, kind):
        step = jf.jit(with_callback(kind), donate_argnums=())
        state, caught = fail_on(5, step, start(), FAILED, -X)
        assert "consumed" not in notes(caught)
        assert_trees_match(step(state, X), after(6))

    @pytest.mark.parametrize("how", ["plain", "packed", "by hand", "ahead of time"])
    def test_says_which_donated_state_is_lost(self, kind, how):
        prepare = jf.pack if how == "packed" else jf.snapshot
        step = jf.jit(with_callback(kind), donate_argnums=0 if how == "by hand" else None)
        step = step.lower(start(), X).compile() if how == "ahead of time" else step
        state, caught = fail_on(5, step, prepare(start()), FAILED, -X)
        assert deleted(state) and "could not donate" in str(caught.value)
        assert "donated to it: params['layer0']['b']" in notes(caught)
        assert "jf.snapshot" in notes(caught)
        assert_trees_match(jf.unpack(step(prepare(start()), X)), after(1))


def greedy(params, x):
    """Asks for a petabyte if the batch has one row."""
    if len(x) == 1:
        x = x + jnp.sort(jnp.broadcast_to(x[0, 0], (2**24, 2**24)) * jnp.arange(2**24))[7, 7]
    return descend(params, x)


@pytest.mark.usefixtures("on_cpu")
def test_running_out_of_memory_spares_the_callers_own_arrays():
    step, state = jf.jit(greedy), start()
    with pytest.raises(FAILED, match="Out of memory"):
        jax.block_until_ready(step(state, X[:1]))
    assert_trees_match(step(state, X), after(1))


@either
@pytest.mark.usefixtures("on_cpu", "forget_failed_effects")
def test_running_out_of_memory_says_if_donated_state_is_lost(prepare):
    def fun(params, x):
        jax.debug.callback(int)  # with which a CPU fails during the call, as a GPU does
        return greedy(params, x)

    step = jf.jit(fun)
    state, caught = fail_on(5, step, prepare(start()), FAILED, X[:1])
    assert "Out of memory" in str(caught.value)
    assert deleted(state) == ("consumed the arrays" in notes(caught))
    state = prepare(after(5)) if deleted(state) else state
    assert_trees_match(jf.unpack(step(state, X)), after(6))


@pytest.mark.usefixtures("on_cpu")
def test_a_log_outlives_a_step_that_failed_on_the_device():
    step, log = jax.jit(lambda x: greedy(start(), x)["layer0"]["b"][0]), jf.MetricLog()
    log.add(step(X))
    log.flush()
    with pytest.raises(FAILED, match="Out of memory") as caught:
        log.add(step(X))
        log.add(step(X[:1]))
        log.flush()
    assert "steps 1 to 2" in notes(caught)
    log.add(step(X))
    log.flush()
    assert log.steps["value"].tolist() == [0, 3]


@either
def test_eight_threads_train_with_one_step(prepare):
    step, barrier, shared = jf.jit(descend), threading.Barrier(8), start(8)

    def train(state):
        state = state.pop()
        barrier.wait()
        for _ in range(50):
            state = step(state, X)
        return state, step(shared, X)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = list(pool.map(train, [[prepare(start(seed))] for seed in range(8)]))
    finally:
        sys.setswitchinterval(interval)
    for seed, (state, once) in enumerate(results):
        assert_trees_match((jf.unpack(state), once), (after(50, seed), after(1, 8)))


def test_on_flush_raising_loses_no_row():
    delivered = []

    def on_flush(rows):
        delivered.extend(rows["step"].tolist())
        if 2 in rows["step"] or 4 in rows["step"]:
            raise OSError("the disk is full")

    log, failures = jf.MetricLog(every=2, on_flush=on_flush), 0
    steps = [functools.partial(log.add, {"step": jnp.int32(step)}) for step in range(9)]
    for action in [*steps, *[log.flush] * 3]:
        try:
            action()
        except OSError:
            failures += 1
    assert failures == 2
    assert delivered == log.history["step"].tolist() == log.steps["step"].tolist() == [*range(9)]


@pytest.mark.parametrize("how", ["plain", "kept"])
def test_memory_stays_flat(how):
    step, state, best = jf.jit(descend), start(), None

    def run(calls):
        nonlocal state, best
        for call in range(calls):
            state = step(state, X)
            best = state if how == "kept" and call % 10 == 0 else best
        jax.block_until_ready(state)
        host = held_bytes()
        return sum(x.nbytes for x in jax.live_arrays()), host

    run(10)
    tracemalloc.start()
    try:
        (device_before, host_before), (device, host) = run(100), run(400)
    finally:
        tracemalloc.stop()
    assert device <= device_before
    assert host - host_before < 16 * 400  # less than one object for each call
